"""Find all that running a function would refuse, by building its program for likely inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from distrt.errors import DistrtError, ImporterError, UnsupportedOpError
from distrt.importers.build import Trial
from distrt.importers.constants import ValueNeededError
from distrt.importers.flow import MismatchError
from distrt.importers.model import Function, InputSpec, Model
from distrt.importers.specialise import MAX_FIXED_ELEMENTS, roots_of
from distrt.ir.types import FLOAT32, TensorType
from distrt.tracing.expr import Expr

# For the free sizes: that of a first axis, and that of any other.
_GUESSES = ((2, 32), (1, 224), (3, 3), (32, 32), (1, 1))
_CERTAIN = (UnsupportedOpError, MismatchError, ImporterError)  # whatever the sizes are


@dataclass
class Survey:
    """`refused` adds to the function's own list of operators that have no translation."""

    inputs: Mapping[str, TensorType]
    refused: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # errors that a guess may have caused
    untried: int = 0  # steps that need the result of one that failed
    fixed: set[str] = field(default_factory=set)  # inputs whose values decide sizes or settings


def survey(model: Model, function: Function, given: Mapping[str, TensorType]) -> Survey:
    """Of the guesses at the inputs that are not `given`, the one that gets furthest."""
    surveys = []
    for inputs in _candidates(function, given):
        surveys.append(_attempt(model, function, inputs, given))
        if not surveys[-1].undecided:
            return surveys[-1]
    return min(surveys, key=lambda one: one.untried)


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
    model: Model,
    function: Function,
    inputs: Mapping[str, TensorType],
    given: Mapping[str, TensorType],
) -> Survey:
    """As in a call, an input that decides a size becomes a constant, here of ones."""
    result = Survey(inputs)
    guessed = {
        spec.label
        for spec in function.inputs
        if spec.name not in given and (spec.shape is None or None in spec.shape)
    }
    while True:
        trial, known = _build(model, function, inputs, result.fixed), len(result.fixed)
        errors = []
        for error in trial.errors:
            roots = roots_of(error, trial) if isinstance(error, ValueNeededError) else set()
            if not roots or not roots <= inputs.keys():
                errors.append((error, ""))
            elif all(inputs[name].size <= MAX_FIXED_ELEMENTS for name in roots - guessed):
                if all(inputs[name].ndim <= 1 for name in roots & guessed):  # a list of sizes
                    result.fixed |= roots
                else:
                    limit = f"at most {MAX_FIXED_ELEMENTS:,} elements"
                    errors.append((error, f", unless {' and '.join(sorted(roots))} has {limit}"))
            else:
                errors.append((error, ""))
        if len(result.fixed) == known:
            break
    is_exact = not result.fixed and guessed.isdisjoint(inputs)
    for error, exception in errors:
        lines = result.refused if is_exact or isinstance(error, _CERTAIN) else result.undecided
        lines.append(" ".join(str(error).split()) + exception)
    result.untried = trial.untried
    return result


def _build(
    model: Model, function: Function, inputs: Mapping[str, TensorType], fixed: set[str]
) -> Trial:
    with Trial(model.modes) as trial:
        parameters = {n: trial.parameter(n, TensorType.of(x)) for n, x in model.parameters.items()}
        arguments: dict[str, Expr] = {name: trial.input(name, x) for name, x in inputs.items()}
        arguments |= {n: trial.constant(np.ones(inputs[n].shape, inputs[n].dtype)) for n in fixed}
        try:
            function.body(trial, parameters, arguments)
        except DistrtError as error:
            if not trial.is_incomplete:  # or else this only says that outputs are missing
                trial.errors.append(error)
    return trial
