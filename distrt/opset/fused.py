"""Several elementwise ops as one, which a backend may run in a single pass over memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from distrt.ir.arrays import ArrayModule
from distrt.ir.op import Op
from distrt.ir.types import Array, TensorType
from distrt.opset import elementwise as ew
from distrt.opset.activations import ActivationGrad, Relu

_T = TypeVar("_T")

FUSIBLE: frozenset[Op] = frozenset(
    {
        *(ew.Add(), ew.Subtract(), ew.Multiply(), ew.Divide(), ew.Maximum(), ew.Minimum()),
        *(ew.Negative(), ew.Abs(), ew.Sqrt(), ew.Less(), ew.LessEqual(), ew.Equal(), ew.Where()),
        *(Relu(), ActivationGrad(Relu())),
    }
)
"""These round correctly, so their results are the same whether or not they are fused."""

LEAST_FUSED = 2**15  # elements; on fewer, a loop would never repay the time to compile it


class Step(NamedTuple):
    op: Op
    reads: tuple[int, ...]  # positions among the operands, followed by the earlier steps' results


@dataclass(frozen=True)
class Fused(ew.Elementwise):
    """The result of the last of `steps`. Programs are differentiated before they are fused."""

    widens = False  # each step does, and rounds as it would alone

    steps: tuple[Step, ...]

    def walk(self, operands: Sequence[_T], apply: Callable[[Op, list[_T]], _T]) -> _T:
        values = list(operands)
        for op, reads in self.steps:
            values.append(apply(op, [values[position] for position in reads]))
        return values[-1]

    def infer(self, *operands: TensorType) -> TensorType:
        return self.walk(operands, lambda op, types: op.result_types(types)[0])

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return self.walk(operands, lambda op, arrays: op.evaluate(xp, arrays)[0])

    def __str__(self) -> str:
        return f"fused{{{', '.join(f'{op}{list(reads)}' for op, reads in self.steps)}}}"
