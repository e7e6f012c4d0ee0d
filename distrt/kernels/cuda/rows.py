"""Kernels in which a block of threads handles one row: softmax, cross-entropy and the norms."""

from collections.abc import Sequence

from distrt.ir.op import Op
from distrt.ir.types import INT64, Array
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.binding import arrays_of, by_rows, copy, dense, for_floats, launch
from distrt.kernels.cuda.blas import Matrices
from distrt.kernels.cuda.device import Grid, Module, real
from distrt.opset import norms, softmax


def _softmax(site: Site, name: str, axis: int, *more: object) -> bool:
    def bind(grid: Grid, width: int, y: Array, operands: list[Array]) -> None:
        launch(site, Module("softmax", y.dtype), name, grid, y, *operands, width, *more)

    return by_rows(site, [axis], site.operands, bind)


def _norm(
    site: Site,
    name: str,
    axes: Sequence[int],
    rows: Sequence[Array],
    weights: Sequence[Array | None],
    eps: float,
    center: bool = True,
) -> bool:
    def bind(grid: Grid, width: int, y: Array, operands: list[Array]) -> None:
        terms = [None if weight is None else dense(site, weight) for weight in weights]
        numbers = width, float(eps), center
        launch(site, Module("norms", y.dtype), name, grid, y, *operands, *terms, *numbers)

    return by_rows(site, axes, rows, bind)


def _layer_norm(op: norms.LayerNorm, site: Site) -> bool:
    x, *weights = site.operands
    return _norm(site, "layer_norm", [-1], [x], weights, op.eps, op.center)


def _layer_norm_grad(op: norms.LayerNormGrad, site: Site) -> bool:
    *rows, weight = site.operands
    return _norm(site, "layer_norm_grad", [-1], rows, [weight], op.eps, op.center)


def _standardize(op: norms.Standardize, site: Site) -> bool:
    return _norm(site, "layer_norm", op.axes, site.operands, [None, None], op.eps)


def _standardize_grad(op: norms.StandardizeGrad, site: Site) -> bool:
    return _norm(site, "layer_norm_grad", op.axes, site.operands, [None], op.eps)


def pitched(site: Site, logits: Array) -> tuple[Array, int]:
    """An array of evenly spaced rows, such as a padded product gives, and their distance."""
    rows = Matrices.tall(logits)
    if rows and not rows.transposed:
        return logits, rows.leading
    return dense(site, logits), logits.shape[-1]


def _cross_entropy(op: softmax.CrossEntropy, site: Site) -> bool:
    (logits, labels), (y,), xp = site.operands, site.results, arrays_of(site)
    classes, dtype = logits.shape[-1], real(logits.dtype)
    losses = y if y.dtype == dtype else site.scratch(y.shape, dtype)
    arrays = losses, *pitched(site, logits), dense(site, labels, INT64)
    check = xp.failure, xp.number(softmax.bad_label(classes, op.ignore_index))
    module, grid = Module("softmax", logits.dtype), Grid.of_rows(y.size, classes)
    launch(site, module, "cross_entropy", grid, *arrays, classes, int(op.ignore_index), *check)
    if losses is not y:
        copy(site, y, losses)
    return True


def _cross_entropy_grad(op: softmax.CrossEntropyGrad, site: Site) -> bool:
    (dy, logits, labels), (dx,) = site.operands, site.results
    classes, slopes = logits.shape[-1], dense(site, dy, real(dx.dtype))
    arrays = dx, slopes, *pitched(site, logits), dense(site, labels, INT64)
    sizes = classes, int(op.ignore_index), dx.shape[-1]
    module, grid = Module("softmax", dx.dtype), Grid.of_rows(labels.size, classes)
    launch(site, module, "cross_entropy_grad", grid, *arrays, *sizes)
    return True


_BINDERS: dict[type[Op], Kernel] = {
    softmax.Softmax: lambda op, site: _softmax(site, "softmax", op.axis, False),
    softmax.LogSoftmax: lambda op, site: _softmax(site, "softmax", op.axis, True),
    softmax.SoftmaxGrad: lambda op, site: _softmax(site, "softmax_grad", op.axis),
    softmax.CrossEntropy: _cross_entropy,
    softmax.CrossEntropyGrad: _cross_entropy_grad,
    softmax.PaddedCrossEntropyGrad: _cross_entropy_grad,
    norms.LayerNorm: _layer_norm,
    norms.LayerNormGrad: _layer_norm_grad,
    norms.Standardize: _standardize,
    norms.BatchNorm: _standardize,
    norms.StandardizeGrad: _standardize_grad,
}
KERNELS = {op: for_floats(kernel) for op, kernel in _BINDERS.items()}
