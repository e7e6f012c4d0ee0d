"""Products, reductions, running totals and sorting."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from distrt.importers.constants import Static, integer, ints, positions
from distrt.importers.decompositions import ranks
from distrt.importers.source import Row
from distrt.importers.torch.converters.elementwise import Term, scaled
from distrt.importers.torch.converters.scalars import for_scalars_too
from distrt.ir.types import DType, normalize_axis
from distrt.ops import arithmetic, shapes, sorting, special
from distrt.ops.arithmetic import where
from distrt.ops.einsum import einsum
from distrt.opset.grouped import GroupedMatMul, GroupsEndingAt
from distrt.tracing.custom_gradient import with_slope
from distrt.tracing.expr import AxisLike, Expr
from distrt.tracing.indexing import take, take_along_axis


def _linear(x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    return x @ weight.T if bias is None else x @ weight.T + bias


def _add_product(term: Expr, x: Expr, y: Expr, beta: Term, alpha: Term) -> Expr:
    """With a `beta` of zero, even a NaN in `term` is ignored."""
    if not x.type.is_float:
        beta, alpha = int(beta), int(alpha)
    product: Expr = scaled(x @ y, alpha)
    return product if beta == 0 else product + scaled(term, beta)


def _grouped_product(x: Expr, mat2: Expr, offs: Expr) -> Expr:
    """The rows up to each offset meet one matrix. Those after the last give zeros."""
    offs.type.require_shape(mat2.type.require_rank(3).shape[:1])
    return GroupedMatMul()(x, mat2, GroupsEndingAt(x.type.require_rank(2).shape[0])(offs))


def _axes(x: Expr, dim: Static) -> AxisLike:
    """No axes at all means every axis."""
    return ints(dim) or None if x.ndim else None


def _reduction(function: Callable[[Expr, AxisLike, bool], Expr]) -> Row:
    return lambda x, dtype, dim=None, keepdim=False: function(
        x.astype(dtype), _axes(x, dim), keepdim
    )


def _truth(function: Callable[[Expr, AxisLike, bool], Expr]) -> Row:
    """Unlike the other reductions, these take no axes to mean none."""
    return lambda x, dim=None, keepdim=False: function(x, dim if x.ndim else None, keepdim)


def _spread(function: Callable[..., Expr], with_mean: bool = False) -> Row:
    def row(
        x: Expr,
        dim: Static = None,
        unbiased: bool = True,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> Expr | list[Expr]:
        ddof = int(unbiased) if correction is None else correction
        spread = function(x, _axes(x, dim), keepdim, ddof=ddof)
        return [spread, x.mean(_axes(x, dim), keepdim)] if with_mean else spread

    return row


def _norm(x: Expr, order: float | None, dim: Static, keepdim: bool, dtype: DType) -> Expr:
    return ranks.vector_norm(x.astype(dtype), 2 if order is None else order, _axes(x, dim), keepdim)


def _with_index(function: Callable[[Expr, int, bool], Expr]) -> Row:
    return lambda x, dim, keepdim: list(ranks.picked(x, function(x, dim, True), dim, keepdim))


def _running(function: Callable[[Expr, int], Expr]) -> Row:
    return lambda x, dim, dtype: function(x.astype(dtype), dim)


def _middle(x: Expr, dim: int, skips_nan: bool) -> Expr:
    """The position of the lower median. Unless they are skipped, that of the first NaN."""
    count = (~special.isnan(x)).sum(dim, True)
    rank = arithmetic.maximum(count - 1, 0) // 2
    rank = rank if skips_nan else where(count < x.shape[dim], count, rank)
    return take_along_axis(sorting.argsort(x, dim), rank, dim)


def _median(x: Expr, skips_nan: bool) -> Expr:
    """Its gradient is shared by all elements of that value."""
    if not x.size:
        return x.scalar(math.nan if x.type.is_float else np.iinfo(x.dtype).min)
    flat = x.reshape(x.size)
    middle = take(flat, _middle(flat, 0, skips_nan)).reshape(())
    if not x.type.is_float:
        return middle
    ties = (x == middle) | (special.isnan(x) & special.isnan(middle))
    return with_slope(middle, x, lambda dy: where(ties, dy / ties.sum(), 0))


def _weight_norm(v: Expr, g: Expr, dim: int) -> Expr:
    """A `dim` of -1, and no other, stands for the whole tensor."""
    kept = None if dim == -1 else normalize_axis(dim, v.ndim)
    others = [axis for axis in range(v.ndim) if axis != kept]
    return v * (g / ranks.vector_norm(v, 2, others, True))


def _cross(x: Expr, other: Expr, dim: int) -> Expr:
    return shapes.roll(x * shapes.roll(other, -1, dim) - shapes.roll(x, -1, dim) * other, -1, dim)


def _distances(x1: Expr, x2: Expr, p: float, compute_mode: int | None) -> Expr:
    return ranks.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1, False)


def _pair_distances(x: Expr, p: float) -> Expr:
    first, second = np.nonzero(positions(len(x))[:, None] < positions(len(x)))
    return ranks.vector_norm(take(x, first) - take(x, second), p, -1, False)


_ALONG_AN_AXIS: Mapping[str, Row] = {
    "argmax": lambda x, dim, keepdim: x.argmax(dim, keepdim),
    "argmin": lambda x, dim, keepdim: x.argmin(dim, keepdim),
    "max.dim": _with_index(Expr.argmax),
    "min.dim": _with_index(Expr.argmin),
    "argsort": lambda x, dim, descending, stable=True: sorting.argsort(x, dim, descending),
    "sort": lambda x, dim, descending, stable=True: list(
        ranks.picked(x, sorting.argsort(x, dim, descending), dim, keepdim=True)
    ),
    "topk": lambda x, k, dim, largest, sorted: list(sorting.topk(x, integer(k), dim, largest)),
    "kthvalue": lambda x, k, dim, keepdim: list(ranks.kthvalue(x, k, dim, keepdim)),
    "median.dim": _with_index(lambda x, dim, _: _middle(x, dim, skips_nan=False)),
    "nanmedian.dim": _with_index(lambda x, dim, _: _middle(x, dim, skips_nan=True)),
    "cumsum": _running(arithmetic.cumsum),
    "cumprod": _running(special.cumprod),
    "logcumsumexp": _running(lambda x, dim: ranks.scan(x, dim % x.ndim, special.logaddexp)),
    "cummax": lambda x, dim: list(ranks.running_extreme(x, dim, arithmetic.maximum)),
    "cummin": lambda x, dim: list(ranks.running_extreme(x, dim, arithmetic.minimum)),
}

ROWS: Mapping[str, Row] = {
    "linear": _linear,
    "matmul": lambda x, other: x @ other,
    **dict.fromkeys(["mm", "bmm"], lambda x, mat2: x @ mat2),
    "mv": lambda x, vec: x @ vec,
    "dot": lambda x, tensor: x @ tensor,
    "outer": lambda x, vec2: x[:, None] * vec2,
    "addmm": lambda x, mat1, mat2, beta, alpha: _add_product(x, mat1, mat2, beta, alpha),
    "baddbmm": lambda x, batch1, batch2, beta, alpha: _add_product(x, batch1, batch2, beta, alpha),
    "addbmm": lambda x, batch1, batch2, beta, alpha: _add_product(
        x, batch1.swapaxes(0, 1).reshape(batch1.shape[1], -1), batch2.as_matrix(), beta, alpha
    ),
    "bilinear": lambda x, input2, weight, bias: (
        einsum("...i,oij,...j->...o", x, weight, input2) + (0 if bias is None else bias)
    ),
    "einsum": lambda equation, tensors, path: einsum(equation, *tensors),
    **dict.fromkeys(["_grouped_mm", "distrt.grouped_mm"], _grouped_product),
    "transformers.grouped_mm_fallback": lambda x, weight, offs: _grouped_product(x, weight, offs),
    "linalg_cross": _cross,
    "pdist": _pair_distances,
    "cdist": _distances,
    "sum": _reduction(Expr.sum),
    "mean": _reduction(Expr.mean),
    "prod": _reduction(special.prod),
    **dict.fromkeys(["max", "amax"], _reduction(Expr.max)),
    **dict.fromkeys(["min", "amin"], _reduction(Expr.min)),
    "aminmax": lambda x, dim, keepdim: [
        x.min(_axes(x, dim), keepdim),
        x.max(_axes(x, dim), keepdim),
    ],
    "any": _truth(Expr.any),
    "all": _truth(Expr.all),
    "logsumexp": _reduction(special.logsumexp),
    "var": _spread(special.var),
    "std": _spread(special.std),
    "var_mean": _spread(special.var, with_mean=True),
    "std_mean": _spread(special.std, with_mean=True),
    "linalg_vector_norm": lambda x, ord, dim, keepdim, dtype: _norm(x, ord, dim, keepdim, dtype),
    "norm": lambda x, p, dtype, dim=None, keepdim=False: _norm(x, p, dim, keepdim, dtype),
    "_weight_norm": _weight_norm,
    "median": lambda x: _median(x, skips_nan=False),
    "nanmedian": lambda x: _median(x, skips_nan=True),
    **for_scalars_too(_ALONG_AN_AXIS),
}
