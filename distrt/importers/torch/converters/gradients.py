"""The operators by which an export says how gradients flow, from `markers.py`."""

from collections.abc import Mapping, Sequence

from distrt.importers.source import Row
from distrt.opset.elementwise import GradientGate
from distrt.tracing.custom_gradient import Seed, seeds_for, with_gradients, without_gradients
from distrt.tracing.expr import Expr


def _with_gradients(
    values: Sequence[Expr], seeds: Sequence[Seed], sources: list[Expr], gradients: list[Expr]
) -> list[Expr]:
    return with_gradients(seeds, sources, gradients)


def _gate_gradients(values: Sequence[Expr], conditions: Sequence[Expr]) -> list[Expr]:
    return [GradientGate()(value, *conditions) for value in values]


INTERNAL: Mapping[str, Row] = {
    "distrt.seeds_for": seeds_for,
    "distrt.with_gradients": _with_gradients,
    "distrt.without_gradients": without_gradients,
    "distrt.gate_gradients": _gate_gradients,
}
