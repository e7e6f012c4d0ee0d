"""Trade time for memory: keep only a stage's inputs, and repeat its forward pass later."""

from dataclasses import replace

from distrt.ir.builder import needed_for
from distrt.ir.program import Value
from distrt.transforms.autodiff import Differentiated
from distrt.transforms.cut import enclose


def recompute(stage: Differentiated) -> Differentiated:
    """The repeat updates no state, and its dropout reads the same context."""
    forward, backward = stage.forward, stage.backward
    if backward is None:
        return stage
    repeated = needed_for(forward.operations, stage.saved)
    again = {v: Value(f"{v.name}@again", v.type) for one in repeated for v in one.results}

    def renamed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(again.get(value, value) for value in values)

    operations = [
        replace(one, operands=renamed(one.operands), results=renamed(one.results))
        for one in (*repeated, *backward.operations)
    ]
    saved = set(stage.saved)
    return replace(
        stage,
        forward=replace(forward, outputs=tuple(v for v in forward.outputs if v not in saved)),
        backward=enclose(operations, renamed(backward.outputs), forward.parameters, {}),
        terms=tuple((again.get(value, value), name) for value, name in stage.terms),
        saved=(),
    )
