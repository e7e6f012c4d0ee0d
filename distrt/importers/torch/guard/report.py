"""Say what differs between a program and its module, and where that begins."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import numpy as np
import torch

from distrt.errors import DistrtError
from distrt.importers import trees
from distrt.importers.torch.guard.live import running
from distrt.importers.torch.guard.results import GRADIENT, OUTPUT, Differences, error
from distrt.importers.torch.guard.trials import Trial
from distrt.importers.torch.lines import definition
from distrt.importers.torch.tensors import to_array
from distrt.ir.types import Array

_LISTED = 3


def report(description: str, found: Differences, trial: Trial) -> str:
    """The gradients in `found` are in the order in which the backward pass reached them."""
    lines = [
        f"  {kind} {name}" + ("" if math.isinf(share) else f", by {100 * share:.2g}%")
        for (kind, name), share in found.items()
    ]
    if len(lines) > _LISTED:
        lines[_LISTED:] = [f"  and {len(lines) - _LISTED} more"]
    kind, name = next(iter(found))
    place = ""
    if kind == OUTPUT:
        path = _first_to_differ(trial)
        forward = definition(trial.subject.module.get_submodule(path).forward)
        place = f"The difference begins in {path or 'the module itself'}, at {forward}.\n"
    elif kind == GRADIENT:
        place = f"The outputs agree. The backward pass goes astray before it reaches {name}.\n"
    return (
        f"the export of {description} does not compute what the module does. "
        "On a small probe, these differ:\n" + "\n".join(lines) + f"\n{place}"
        "torch.export records only torch's own operators on plain tensors. Look for code that goes "
        "through NumPy or .data, seeds torch's generator, or asks whether it is being traced or "
        "takes gradients, and for tensor subclasses and views of parameters that are kept"
    )


def _first_to_differ(trial: Trial) -> str:
    """The first submodule to return something that is no value of the program."""
    subject, imported = trial.subject, trial.imported
    returned: list[tuple[str, Array]] = []

    def note(path: str, part: Any, inputs: Any, output: Any) -> None:
        for _, leaf in trees.leaves(output):
            if torch.is_tensor(leaf) and leaf.is_floating_point():
                returned.append((path, to_array(leaf, path).copy()))
                break

    # The program has no values for a submodule whose result is not used.
    used = {operation.origin.path for operation in imported.program.operations}
    used.update(trial.expected.gradients or ())
    with running(subject, trial.probe) as live:
        for path, part in subject.module.named_modules():
            if any(f"{one}.".startswith(f"{path}.") for one in used):
                part.register_forward_hook(functools.partial(note, path))
        live.run(backward=False)
    tolerance = imported.tolerance()
    with contextlib.suppress(DistrtError), np.errstate(all="ignore"):
        for _, value in imported.values():
            returned = [
                (path, output)
                for path, output in returned
                if output.shape != value.shape or error(value, output) > tolerance
            ]
    return returned[0][0] if returned else ""
