"""Find all that running a function would refuse, by building its program for likely inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from distrt.errors import (
    DistrtError,
    DTypeError,
    ProgramError,
    UnsupportedOpError,
    VaryingShapeError,
)
from distrt.importers.build import Trial
from distrt.importers.constants import ValueNeededError
from distrt.importers.model import Function, InputSpec, Model
from distrt.importers.specialise import MAX_FIXED_ELEMENTS, roots_of
from distrt.ir.types import FLOAT32, TensorType
from distrt.tracing.expr import Expr

# For the free sizes: that of a first axis, and that of any other.
_GUESSES = ((2, 32), (1, 224), (3, 3), (8, 8), (32, 32), (1, 1))
_CERTAIN = (UnsupportedOpError, VaryingShapeError, ProgramError, DTypeError)  # at any sizes


@dataclass(frozen=True)
class Survey:
    """`refused` adds to the function's own list of operators that have no translation."""

    inputs: Mapping[str, TensorType]
    refused: Sequence[str]
    undecided: Sequence[str]  # errors that a guess may have caused
    translated: int  # steps
    untried: int  # steps that need the result of one that failed
    fixed: Set[str]  # inputs whose values decide sizes or settings


def survey(model: Model, function: Function, given: Mapping[str, TensorType]) -> Survey:
    """Of the guesses at the inputs that are not `given`, the one that gets furthest."""
    free = [spec for spec in function.inputs if spec.shape is None or None in spec.shape]
    guessed = {spec.label for spec in free if not spec.optional and spec.name not in given}
    surveys = []
    for inputs in _candidates(function, given):
        surveys.append(_attempt(model, function, inputs, guessed))
        if not surveys[-1].undecided:
            return surveys[-1]
    return max(surveys, key=lambda one: one.translated)


def _candidates(
    function: Function, given: Mapping[str, TensorType]
) -> Iterator[dict[str, TensorType]]:
    def guess(spec: InputSpec, first: int, other: int) -> TensorType:
        sizes = enumerate((None, None) if spec.shape is None else spec.shape)
        shape = tuple((other if axis else first) if n is None else n for axis, n in sizes)
        return TensorType(shape, spec.dtype or FLOAT32)

    specs = [spec for spec in function.inputs if not spec.optional or spec.name in given]
    options = (tuple(given.get(s.name) or guess(s, *sizes) for s in specs) for sizes in _GUESSES)
    for types in dict.fromkeys(options):
        yield {spec.label: kind for spec, kind in zip(specs, types, strict=True)}


def _attempt(
    model: Model, function: Function, inputs: Mapping[str, TensorType], guessed: Set[str]
) -> Survey:
    """As in a call, a small input that decides a size becomes a constant, here of ones."""
    # A vector of a free length is taken for a list of sizes.
    small = {
        name
        for name, kind in inputs.items()
        if (kind.ndim == 1 if name in guessed else kind.size <= MAX_FIXED_ELEMENTS)
    }
    fixed: set[str] = set()
    while True:
        trial = _build(model, function, inputs, fixed)
        roots = [
            roots_of(e, trial) if isinstance(e, ValueNeededError) else set() for e in trial.errors
        ]
        if not (needed := {name for some in roots if some <= small for name in some}):
            break
        fixed |= needed
    refused: list[str] = []
    undecided: list[str] = []
    for error, deciding in zip(trial.errors, roots, strict=True):
        line = " ".join(str(error).split())
        if deciding and deciding <= small | guessed:
            names = " and ".join(sorted(deciding & guessed))
            line += f", unless {names} has at most {MAX_FIXED_ELEMENTS:,} elements"
        is_certain = isinstance(error, _CERTAIN) or not (guessed or fixed)
        (refused if is_certain else undecided).append(line)
    return Survey(inputs, refused, undecided, trial.translated, trial.untried, fixed)


def _build(
    model: Model, function: Function, inputs: Mapping[str, TensorType], fixed: set[str]
) -> Trial:
    with Trial(model.modes.for_inference()) as trial:
        parameters = {n: trial.parameter(n, TensorType.of(x)) for n, x in model.parameters.items()}
        arguments: dict[str, Expr] = {name: trial.input(name, x) for name, x in inputs.items()}
        arguments |= {n: trial.constant(np.ones(inputs[n].shape, inputs[n].dtype)) for n in fixed}
        try:
            function.body(trial, parameters, arguments)
        except DistrtError as error:
            if not trial.is_incomplete:  # or else this only says that outputs are missing
                trial.errors.append(error)
    return trial
