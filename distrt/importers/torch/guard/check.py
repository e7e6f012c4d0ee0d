"""Compare an export with the module, and tell a real difference from rounding and from ties."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distrt.errors import DistrtError, ProgramError
from distrt.importers.model import Function
from distrt.importers.torch.capture import Call
from distrt.importers.torch.guard import hooks
from distrt.importers.torch.guard.effects import Effects
from distrt.importers.torch.guard.imported import Imported
from distrt.importers.torch.guard.live import Probe, Subject, running
from distrt.importers.torch.guard.report import report
from distrt.importers.torch.guard.results import Results, differences
from distrt.importers.torch.guard.samples import (
    Draw,
    Inputs,
    Weights,
    held_type,
    invented,
    smaller_sizes,
)
from distrt.importers.torch.guard.state import Snapshot
from distrt.importers.torch.program import Exported
from distrt.importers.torch.tensors import to_array
from distrt.ir.types import Array, Shape, TensorType

_log = logging.getLogger(__name__)

_SEEDS = 3  # a tie or a kink is met by chance, and a real difference every time
_JITTER = 4  # units in the last place
_MARGIN = 8  # times what that jitter does to the module's own results
_LARGE_MODEL = 1 << 22  # weights
_MOST_BYTES = 1 << 30  # of all the values of a forward pass, besides a share of the weights


@dataclass(frozen=True)
class Export:
    """One graph of a module, which was made for inputs of these `types`."""

    exported: Exported
    function: Function
    results: Any  # the template
    types: Mapping[str, TensorType]
    description: str

    def accepts(self, shapes: Mapping[str, Shape]) -> bool:
        return self.exported.objection(shapes, trusts_ones=False) is None


@dataclass(frozen=True)
class _Trial:
    """A probe that the module has run."""

    types: Mapping[str, TensorType]
    style: str
    draw: Draw
    probe: Probe
    imported: Imported
    expected: Results
    drew_freely: bool
    has_effects: bool


class _NoProbeError(Exception):
    pass


class Guard:
    """It keeps the small parameters and a corner of each example, and nothing of the module."""

    def __init__(self, module: Any, call: Call, examples: Mapping[str, Any]) -> None:
        self._call, self._weights, self._inputs = call, Weights(module), Inputs(examples)

    def check(self, module: Any, export: Export) -> None:
        subject = Subject(module, self._call, export.results)
        try:
            trial = self._first_valid(subject, export)
        except _NoProbeError as error:
            _log.warning("%s was not compared with the module: %s", export.description, error)
            return
        if trial.has_effects:
            earlier = self._inputs.make(trial.types, trial.style, Draw(_SEEDS))
            # Integers are the same in every draw, so they are put in another order.
            earlier = {name: np.roll(x, 1, -1) if x.ndim else x for name, x in earlier.items()}
            Effects(subject, trial.probe, earlier, trial.imported.tolerance()).check()
        found = self._beyond_rounding(subject, trial)
        for seed in range(1, _SEEDS):
            if found:
                with contextlib.suppress(_NoProbeError):
                    other = self._trial(subject, export, trial.types, trial.style, Draw(seed))
                    again = self._beyond_rounding(subject, other)
                    found = {key: share for key, share in found.items() if key in again}
        if found:
            raise ProgramError(
                report(export.description, found, subject, trial.probe, trial.imported)
            )

    def _first_valid(self, subject: Subject, export: Export) -> _Trial:
        """The smallest probe that the module takes, and if possible answers without NaN."""
        is_large = sum(kind.size for kind in self._weights.types.values()) > _LARGE_MODEL
        rows, length = (2, 8) if is_large else (4, 32)
        failure = _NoProbeError()
        for types in smaller_sizes(export.types, export.accepts, rows, length):
            fallback = None
            for style in Inputs.STYLES:
                try:
                    trial = self._trial(subject, export, types, style, Draw(0))
                except _NoProbeError as error:
                    failure = error
                    continue
                if not any(np.isnan(y).any() for y in trial.expected.outputs.values()):
                    return trial
                fallback = fallback or trial
            if fallback:
                return fallback
        raise failure

    def _arrays(
        self, subject: Subject, types: Mapping[str, TensorType], style: str, draw: Draw
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        inputs = self._inputs.make(types, style, draw)
        weights = self._weights.make(draw, inputs)
        for name, buffer in subject.module.named_buffers():
            kind = held_type(buffer)
            weights[name] = invented(name, kind, 0) if buffer.is_meta else to_array(buffer, name)
        return weights, inputs

    def _trial(
        self,
        subject: Subject,
        export: Export,
        types: Mapping[str, TensorType],
        style: str,
        draw: Draw,
    ) -> _Trial:
        weights, inputs = self._arrays(subject, types, style, draw)
        try:
            imported = Imported(export.function, weights, inputs)
        except DistrtError as error:  # which a call with such inputs will raise too
            raise _NoProbeError(str(error)) from None
        if imported.bytes_made() > _MOST_BYTES + sum(x.nbytes for x in weights.values()) // 32:
            raise _NoProbeError("the smallest inputs that it takes are too large for the driver")
        floats = [name for name, kind in types.items() if kind.is_float]
        wanted = [*self._weights.compared(), *floats]
        probe = Probe(
            weights, inputs, [n for n in wanted if n not in imported.fixed], imported.updated
        )
        with running(subject, probe) as live:
            snapshot = Snapshot(subject.module)
            try:
                expected = live.run()
            except Exception as error:  # whatever the module's own code raises
                raise _NoProbeError(f"it raised {type(error).__name__}: {error!s:.200}") from None
            for hook, line in live.hooks:
                raise hooks.refusal(type(subject.module).__name__, hook, f"from {line}")
            carried = {f"self.{name}" for name in probe.updated}
            has_effects = any(str(change) not in carried for change in snapshot.changes())
            # State that no snapshot reaches shows when the call is repeated.
            has_effects = has_effects or bool(
                differences(live.run(backward=False), expected, imported.tolerance())
            )
        return _Trial(
            types, style, draw, probe, imported, expected, live.pins.drew_freely, has_effects
        )

    def _beyond_rounding(self, subject: Subject, trial: _Trial) -> dict[tuple[str, str], float]:
        """The differences that are far larger than those that a last digit makes in the module."""
        imported, expected, tolerance = trial.imported, trial.expected, trial.imported.tolerance()
        try:
            actual = imported.run(trial.probe.wanted)
        except (DistrtError, np.linalg.LinAlgError) as error:
            return {("the program, which raises", str(error)): math.inf}
        unsaved = _unsaved(subject.module) - imported.updated  # caches, which `Effects` has tried
        ignored = unsaved | (imported.random_results() if trial.drew_freely else set())
        if not ignored.isdisjoint(actual.outputs):
            actual.gradients = None
        found = differences(actual, expected, tolerance)
        found = {key: share for key, share in found.items() if key[1] not in ignored}
        if not found:
            return found
        draw = replace(trial.draw, jitter=_JITTER * tolerance**2)
        weights, inputs = self._arrays(subject, trial.types, trial.style, draw)
        with (
            contextlib.suppress(Exception),  # whatever the module's own code raises
            running(subject, replace(trial.probe, weights=weights, inputs=inputs)) as live,
        ):
            rounding = differences(live.run(), expected, tolerance / _MARGIN)
            return {k: share for k, share in found.items() if share > _MARGIN * rounding.get(k, 0)}
        return found


def _unsaved(module: Any) -> set[str]:
    return {
        f"{path}.{name}".lstrip(".")
        for path, part in module.named_modules()
        for name in part._non_persistent_buffers_set
    }
