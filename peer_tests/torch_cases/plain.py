"""An import that reuses nothing from layer to layer, to hold the ordinary one against."""

import contextlib
from unittest import mock

import distrt
from distrt.importers.torch import capture


def described(module, example, *others):
    """The operations with their origins, for each batch, and how many exports those took."""
    with mock.patch.object(
        capture.torch.export, "export", wraps=capture.torch.export.export
    ) as run:
        layer = distrt.from_torch(module, example, check=False)
        programs = [layer.program(**batch) for batch in (example, *others)]
    origins = [[one.origin for one in program.operations] for program in programs]
    return [str(program).splitlines() for program in programs], origins, run.call_count


def assert_same_as_plain(module, *batches):
    nothing = contextlib.nullcontext
    with mock.patch.multiple(capture, reusing_work=nothing, without_python_code=nothing):
        expected = described(module, *batches)
    assert described(module, *batches) == expected
