"""Matrix products, and attention of any type and size as two of them around a fused softmax."""

from collections.abc import Iterator
from dataclasses import replace

from distrt.ir.op import Op
from distrt.ir.types import Array, Shape
from distrt.kernels.backend import Kernel, Site, bind
from distrt.kernels.cuda import flash
from distrt.kernels.cuda.binding import arrays_of, copy, dense, for_floats, launch
from distrt.kernels.cuda.blas import LARGEST_SIZE, Matrices
from distrt.kernels.cuda.device import Grid, Module, ceil_div, real
from distrt.kernels.cuda.walks import pack, steps
from distrt.opset.linalg import MatMul
from distrt.opset.softmax import (
    Attention,
    AttentionGrad,
    AttentionGradGivenOutput,
    AttentionScoresGrad,
)

SCORES_AT_ONCE = 2**26  # elements; more heads than fit in this are taken in turns


def multiply(site: Site, c: Array, a: Array, b: Array, scale: float = 1, add: bool = False) -> None:
    """`c = scale * a @ b`, where `c` has dense rows. An operand is copied only if it must be."""
    if b.size == b.shape[-2] * b.shape[-1]:  # one weight for all rows: one tall product
        left = Matrices.tall(a) or Matrices.tall(dense(site, a))
        right = _readable(site, b[(0,) * (b.ndim - 2)], ())
        result = Matrices.tall(c)
    else:
        left, right, result = (_readable(site, x, c.shape[:-2]) for x in (a, b, c))
    assert left
    assert result
    site.calls.append(arrays_of(site).blas.product(result, left, right, scale, add))


def _readable(site: Site, array: Array, batch: Shape) -> Matrices:
    matrices = Matrices.of(array, batch)
    if matrices is None:
        scratch = site.scratch((*batch, *array.shape[-2:]), array.dtype)
        copy(site, scratch, array)
        return _readable(site, scratch, batch)
    return matrices


def _flipped(x: Array) -> Array:
    return x.swapaxes(-1, -2)


@for_floats
def _matmul(op: MatMul, site: Site) -> bool:
    (a, b), (c,) = site.operands, site.results
    if max(c.size // c.shape[-1], *a.shape, *b.shape) > LARGEST_SIZE:
        return False
    a, b = _flipped(a) if op.transpose_a else a, _flipped(b) if op.transpose_b else b
    multiply(site, c, a, b, add=site.accumulate)
    return True


def _heads(site: Site, x: Array) -> Array:
    """`[batch, heads, ...]` as one stack of matrices."""
    found = _readable(site, x, x.shape[:2])
    inner = (1, found.leading) if found.transposed else (found.leading, 1)
    strides = tuple(step * x.itemsize for step in (found.stride, *inner))
    return arrays_of(site).gpu.view(found.array, 0, x.dtype, (found.count, *x.shape[2:]), strides)


def _turns(site: Site, q: Array, k: Array, least: int = 1) -> Iterator[slice]:
    """Groups of heads, which use the same scratch arrays one after another."""
    group, used = max(1, SCORES_AT_ONCE // (q.shape[1] * k.shape[1])), site.used
    group = min(group, ceil_div(q.shape[0], least))
    for first in range(0, q.shape[0], group):
        site.used = used
        yield slice(first, first + group)


def _weights(
    op: Attention, site: Site, turn: slice, q: Array, k: Array, dweights: Array | None = None
) -> tuple[Array, Array]:
    """Some heads' weights after dropout, and their scores' gradient if `dweights` is given.

    Scores stay float32 between the product and the softmax, where rounding hurts most.
    """
    queries, keys = q.shape[1], k.shape[1]
    shape = (q[turn].shape[0], queries, keys)
    scores, weights = site.scratch(shape, real(q.dtype)), site.scratch(shape, q.dtype)
    dscores = None if dweights is None else site.scratch(shape, q.dtype)
    multiply(site, scores, q[turn], _flipped(k[turn]), op.scale)

    operands = site.operands if dweights is None else site.operands[1:]
    mask, *dropout = flash.extras(op, site, operands[3:])
    whole = (*operands[0].shape[:3], keys)
    walk = pack(whole, [] if mask is None else [steps(mask, whole)])
    arrays = weights, dscores, scores, dweights, walk, mask
    sizes = turn.start * queries, queries, keys, op.causal
    grid = Grid.of_rows(shape[0] * queries, keys)
    launch(site, Module("softmax", q.dtype), "attention_weights", grid, *arrays, *sizes, *dropout)
    return weights, dscores


def _dweights(site: Site, turn: slice, dy: Array, v: Array) -> Array:
    dweights = site.scratch((*dy[turn].shape[:2], v.shape[1]), real(v.dtype))
    multiply(site, dweights, dy[turn], _flipped(v[turn]))
    return dweights


@for_floats
def _attention(op: Attention, site: Site) -> bool:
    if flash.attention(op, site):
        return True
    q, k, v, y = (_heads(site, x) for x in (*site.operands[:3], *site.results))
    for turn in _turns(site, q, k):
        weights, _ = _weights(op, site, turn, q, k)
        multiply(site, y[turn], weights, v[turn])
    return True


@for_floats
def _attention_grad(op: AttentionGrad, site: Site) -> bool:
    dy, q, k, v, dq, dk, dv = (_heads(site, x) for x in (*site.operands[:4], *site.results))
    # All at once, four arrays of scores would outweigh what a separate dropout op keeps.
    for turn in _turns(site, q, k, least=2 if op.attention.dropout else 1):
        weights, dscores = _weights(op.attention, site, turn, q, k, _dweights(site, turn, dy, v))
        multiply(site, dq[turn], dscores, k[turn], op.attention.scale)
        multiply(site, dk[turn], _flipped(dscores), q[turn], op.attention.scale)
        multiply(site, dv[turn], _flipped(weights), dy[turn])
    return True


@for_floats
def _attention_scores_grad(op: AttentionScoresGrad, site: Site) -> bool:
    dy, q, k, v, result = (_heads(site, x) for x in (*site.operands[:4], *site.results))
    for turn in _turns(site, q, k, least=2):
        _, dscores = _weights(op.attention, site, turn, q, k, _dweights(site, turn, dy, v))
        copy(site, result[turn], dscores)
    return True


@for_floats
def _attention_grad_given_output(op: AttentionGradGivenOutput, site: Site) -> bool:
    if flash.attention_grad(op, site):
        return True
    inner = replace(site, operands=site.operands[1:])
    bind(AttentionGrad(op.attention), inner)
    site.used = inner.used
    return True


KERNELS: dict[type[Op], Kernel] = {
    MatMul: _matmul,
    Attention: _attention,
    AttentionGrad: _attention_grad,
    AttentionGradGivenOutput: _attention_grad_given_output,
    AttentionScoresGrad: _attention_scores_grad,
}
