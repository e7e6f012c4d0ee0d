"""One step of reverse-mode differentiation, for the eager tape and for programs alike."""

from collections.abc import Sequence

from distrt.errors import GradientError
from distrt.ir.op import Op
from distrt.ops.expr import Expr


def missing_rule(where: str) -> GradientError:
    return GradientError(
        f"cannot differentiate through {where}: it has no gradient rule. "
        "Pass its operands through ops.stop_gradient, or freeze the parameters before it."
    )


def pull_back(
    op: Op,
    gradients: Sequence[Expr | None],
    results: Sequence[Expr],
    operands: Sequence[Expr],
    wanted: Sequence[bool],
) -> list[Expr | None]:
    """The gradients of the `wanted` operands, each in its operand's shape, from the results'."""
    if op.vjp is None:
        raise missing_rule(op.name)
    filled = tuple(
        y.scalar(0).broadcast_to(y.shape) if dy is None else dy
        for dy, y in zip(gradients, results, strict=True)
    )
    dy, y = (filled[0], results[0]) if len(results) == 1 else (filled, tuple(results))
    return [
        dx.sum_to(x.shape) if want and dx is not None else None
        for dx, x, want in zip(op.vjp(dy, y, *operands), operands, wanted, strict=True)
    ]
