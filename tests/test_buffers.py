"""A worker allocates what its plan names, and nothing else."""

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.ir.types import BFLOAT16
from support.models import mlp

WEIGHTS = 4 * (256 * 256 + 256)


@pytest.mark.parametrize(
    ("dtype", "trained", "accumulates", "bytes_a_weight"),
    [
        (np.float32, "fc", False, 16),
        (np.float32, "fc", True, 20),
        (np.float32, "fc3", False, 4 + 12 / 4),
        (BFLOAT16, "fc", False, 18),
    ],
)
def test_planned_memory_is_real_memory(dtype, trained, accumulates, bytes_a_weight):
    case = mlp(width=256)
    layer = distrt.trace(case.fn, {name: one.astype(dtype) for name, one in case.weights.items()})
    tensors = [one for name, one in layer.parameters().items() if name.startswith(trained)]
    batch = case.inputs[0].astype(dtype), case.targets[0].astype(dtype)
    settings = {"stages": 1, "microbatches": 2, "cluster": "inprocess", "loss": ops.mse_loss}
    with distrt.Pipeline(layer, optimizer=distrt.optim.Adam(tensors), **settings) as pipeline:
        if accumulates:
            pipeline.forward_backward(*batch)
        plan = pipeline.plan(*batch)
        pipeline.train_step(*batch)
        (worker,) = pipeline.workers
    (buffers,) = plan.buffers
    state = "weights", "gradients", "earlier gradients", "master weights", "moments"
    assert sum(buffers.get(name, 0) for name in state) == WEIGHTS * bytes_a_weight
    # Costs this small are estimated, so the plan does not know the kernels' workspace.
    assert (
        0
        <= worker.peak_bytes - plan.peak_bytes[0]
        <= 3 * 256 * 256 * 4 * (dtype == BFLOAT16) + 2**15
    )
