"""Build a function's program for one input signature."""

import functools
from collections.abc import Collection, Mapping, Set

from distrt.errors import UnsupportedOpError
from distrt.importers.constants import ValueNeededError
from distrt.importers.model import Function
from distrt.ir.modes import Modes
from distrt.ir.program import Program
from distrt.tracing.captures import retrace
from distrt.tracing.expr import Expr
from distrt.tracing.tensor import Tensor
from distrt.tracing.trace import Symbol, Trace

MAX_FIXED_ELEMENTS = 1024


def specialise(
    function: Function,
    parameters: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    modes: Modes,
    fixed: Collection[str] = (),
    stale: Program | None = None,
) -> tuple[Program, frozenset[str]]:
    """The program, and the inputs whose values it was built for, which include `fixed`.

    An input is fixed when it decides a size, an axis or a setting. `stale` is the program that
    this one replaces.
    """
    names = set(fixed)
    build = functools.partial(_traced, function, parameters, inputs, modes, names)
    return retrace(stale, build), frozenset(names)


def _traced(
    function: Function,
    parameters: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    modes: Modes,
    fixed: set[str],
    varying: Set[Tensor],
) -> Program:
    """Adds to `fixed` until the function has every value that it needs."""
    while True:
        values = {name: inputs[name].numpy() for name in fixed}  # read here, so not captured
        with Trace(modes=modes, varying=varying) as trace:
            symbols = {name: trace.parameter(name, p.type, p) for name, p in parameters.items()}
            arguments: dict[str, Expr] = {n: trace.input(n, x.type) for n, x in inputs.items()}
            arguments.update((name, trace.constant(value)) for name, value in values.items())
            try:
                return trace.finish(function.body(trace, symbols, arguments))
            except ValueNeededError as error:
                roots = roots_of(error, trace)
                if not roots or not all(can_fix(inputs.get(name)) for name in roots):
                    raise UnsupportedOpError(str(error)) from None
                fixed |= roots


def roots_of(error: ValueNeededError, trace: Trace) -> set[str]:
    """The inputs and parameters that decide the value. None are known inside a branch or a loop."""
    is_ours = isinstance(error.value, Symbol) and error.value.trace is trace
    return trace.roots(error.value) if is_ours else set()


def can_fix(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.stop_gradient and tensor.size <= MAX_FIXED_ELEMENTS
