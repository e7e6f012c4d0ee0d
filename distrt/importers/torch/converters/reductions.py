"""Products, reductions, running totals and sorting."""

from collections.abc import Callable, Mapping

from distrt.importers.constants import Static, integer, ints
from distrt.importers.decompositions import ranks
from distrt.importers.source import Row
from distrt.importers.torch.converters.elementwise import Term, scaled
from distrt.ir.types import DType
from distrt.ops import arithmetic, shapes, sorting, special
from distrt.ops.einsum import einsum
from distrt.opset.grouped import GroupedMatMul, GroupsEndingAt
from distrt.tracing.expr import AxisLike, Expr


def _linear(x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    return x @ weight.T if bias is None else x @ weight.T + bias


def _add_product(term: Expr, x: Expr, y: Expr, beta: Term, alpha: Term) -> Expr:
    """With a `beta` of zero, even a NaN in `term` is ignored."""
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
    return lambda x, dim, dtype: function(x.astype(dtype).reshape(x.shape or (1,)), dim).reshape(
        x.shape
    )


def _weight_norm(v: Expr, g: Expr, dim: int) -> Expr:
    others = None if dim == -1 else [axis for axis in range(v.ndim) if axis != dim]
    return v * (g / ranks.vector_norm(v, 2, others, True))


def _cross(x: Expr, other: Expr, dim: int) -> Expr:
    return shapes.roll(x * shapes.roll(other, -1, dim) - shapes.roll(x, -1, dim) * other, -1, dim)


def _distances(x1: Expr, x2: Expr, p: float, compute_mode: int | None) -> Expr:
    return ranks.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1, False)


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
    "any": _reduction(Expr.any),
    "all": _reduction(Expr.all),
    "logsumexp": _reduction(special.logsumexp),
    "var": _spread(special.var),
    "std": _spread(special.std),
    "var_mean": _spread(special.var, with_mean=True),
    "std_mean": _spread(special.std, with_mean=True),
    "linalg_vector_norm": lambda x, ord, dim, keepdim, dtype: _norm(x, ord, dim, keepdim, dtype),
    "norm": lambda x, p, dtype, dim=None, keepdim=False: _norm(x, p, dim, keepdim, dtype),
    "_weight_norm": _weight_norm,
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
    "median": lambda x: ranks.kthvalue(x.reshape(x.size), (x.size + 1) // 2)[0],
    "median.dim": lambda x, dim, keepdim: list(
        ranks.kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    ),
    "cumsum": _running(arithmetic.cumsum),
    "cumprod": _running(special.cumprod),
    "logcumsumexp": _running(lambda x, dim: ranks.scan(x, dim % x.ndim, special.logaddexp)),
    "cummax": lambda x, dim: list(ranks.running_extreme(x, dim, arithmetic.maximum)),
    "cummin": lambda x, dim: list(ranks.running_extreme(x, dim, arithmetic.minimum)),
}
