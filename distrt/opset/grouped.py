"""Products in which each row meets one matrix of a stack, as in a mixture of experts.

Rows come in any order, so they stay independent, and the kernels sort them. With `count` matrices,
the groups are numbered from 0 to `count - 1`. A row that has the number `count` is in no group.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from distrt.errors import ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import INT64, Array, TensorType, common_dtype
from distrt.opset.index import checked
from distrt.opset.summing import product


def members(xp: ArrayModule, groups: Array, count: int) -> list[tuple[int, Array]]:
    """Each group that has rows, with their positions."""
    groups = checked(xp, groups.ravel(), count + 1, from_end=False)
    order = xp.argsort(groups, kind="stable")
    starts = xp.searchsorted(groups[order], xp.arange(count + 1)).tolist()
    spans = enumerate(itertools.pairwise(starts))
    return [(group, order[start:end]) for group, (start, end) in spans if start < end]


def _row_width(x: TensorType, groups: TensorType) -> int:
    if x.shape[:-1] != groups.require_integer().shape or not x.ndim:
        raise ShapeError(f"expected one group for each row of {x}, got {groups}")
    return x.shape[-1]


@dataclass(frozen=True)
class GroupedMatMul(Op):
    """`(x, matrices, groups)` gives `x[i] @ matrices[groups[i]]`, or zeros for a row in no group.

    With `transposed`, the last two axes of `matrices` are swapped first.
    """

    name = "grouped_matmul"

    transposed: bool = False

    def infer(self, x: TensorType, matrices: TensorType, groups: TensorType) -> TensorType:
        sizes = matrices.require_rank(3).shape[1:]
        depth, columns = reversed(sizes) if self.transposed else sizes
        if depth != _row_width(x, groups):
            raise ShapeError(f"expected rows of {depth} for {matrices}, got {x}")
        return TensorType((*groups.shape, columns), common_dtype(x, matrices))

    def compute(self, xp: ArrayModule, x: Array, matrices: Array, groups: Array) -> Array:
        matrices = matrices.swapaxes(1, 2) if self.transposed else matrices
        count, depth, columns = matrices.shape
        x, y = x.reshape(groups.size, depth), xp.zeros((groups.size, columns), x.dtype)
        for group, rows in members(xp, groups, count):
            y[rows] = product(xp, x[rows], matrices[group])
        return y.reshape(*groups.shape, columns)

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, matrices: TensorLike, groups: TensorLike
    ) -> tuple[TensorLike, TensorLike, None]:
        outer = GroupedOuter(matrices.shape[0])
        dmatrices = outer(dy, x, groups) if self.transposed else outer(x, dy, groups)
        return GroupedMatMul(not self.transposed)(dy, matrices, groups), dmatrices, None

    def split(self, x: TensorType, matrices: TensorType, groups: TensorType) -> Axes:
        rows, stack = range(groups.ndim), [None, *("jk" if self.transposed else "kj")]
        return Axes([[*rows, "k"], stack, rows], [[*rows, "j"]])

    def flops(self, x: TensorType, matrices: TensorType, groups: TensorType) -> int:
        return 2 * groups.size * matrices.shape[1] * matrices.shape[2]

    def is_linear(self, positions: frozenset[int]) -> bool:
        return positions in ({0}, {1})


@dataclass(frozen=True)
class GroupedOuter(Op):
    """`(a, b, groups)` sums the outer products of `a[i]` and `b[i]` over each of `count` groups."""

    count: int

    def infer(self, a: TensorType, b: TensorType, groups: TensorType) -> TensorType:
        shape = self.count, _row_width(a, groups), _row_width(b, groups)
        return TensorType(shape, common_dtype(a, b))

    def compute(self, xp: ArrayModule, a: Array, b: Array, groups: Array) -> Array:
        a, b = (x.reshape(groups.size, x.shape[-1]) for x in (a, b))
        sums = xp.zeros((self.count, a.shape[1], b.shape[1]), a.dtype)
        for group, rows in members(xp, groups, self.count):
            sums[group] = product(xp, a[rows].T, b[rows])
        return sums

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike, groups: TensorLike
    ) -> tuple[TensorLike, TensorLike, None]:
        return GroupedMatMul(True)(b, dy, groups), GroupedMatMul()(a, dy, groups), None

    def split(self, a: TensorType, b: TensorType, groups: TensorType) -> Axes:
        rows = range(groups.ndim)
        return Axes([[*rows, "i"], [*rows, "j"], rows], [[None, "i", "j"]])

    def flops(self, a: TensorType, b: TensorType, groups: TensorType) -> int:
        return 2 * a.size * b.shape[-1]


@dataclass(frozen=True)
class GroupsEndingAt(Op):
    """`(ends)` gives the group of each of `rows` that lie group by group, given where each ends."""

    rows: int

    def infer(self, ends: TensorType) -> TensorType:
        ends.require_integer().require_rank(1)
        return TensorType((self.rows,), INT64)

    def compute(self, xp: ArrayModule, ends: Array) -> Array:
        return xp.searchsorted(ends.astype(INT64), xp.arange(self.rows), side="right").astype(INT64)

    def why_whole(self) -> str:
        return "groups rows by their place in the whole batch"
