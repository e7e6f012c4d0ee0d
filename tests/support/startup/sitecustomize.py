"""Python runs this at the start of each process that has its folder on PYTHONPATH."""

import gc

# By default a sixth of a worker's start goes to looking for cycles among the imported modules.
gc.set_threshold(50_000)
