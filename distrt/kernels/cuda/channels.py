"""Kernels for batch norm with the channels last."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from distrt.ir.op import Op
from distrt.ir.types import Array
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.binding import copy, dense, for_floats, launch
from distrt.kernels.cuda.device import BLOCK, CHUNK, WARP, Grid, Module, ceil_div, real
from distrt.opset.channels import (
    ChannelNorm,
    ChannelNormGrad,
    ChannelNormSums,
    MovedMoments,
    PooledChannelNorm,
)
from distrt.opset.moments import Moments, PooledMoments
from distrt.opset.reduce import other_axes

_BUSY_BLOCKS = 1024  # about what it takes to keep a large GPU's memory busy
_LEAST_ROWS = 8  # for a thread; with fewer, it would mostly read its channels' numbers
_TILING = np.dtype([("numbers", "i8", 4)])


class _Tiling(NamedTuple):
    """As in source/channels.cu."""

    rows: int
    width: int
    across: int
    span: int

    @staticmethod
    def of(x: Array) -> _Tiling:
        width = x.shape[-1]
        rows, chunks = x.size // width, ceil_div(width, CHUNK)
        across = min(WARP, 1 << (chunks - 1).bit_length())
        parts = ceil_div(_BUSY_BLOCKS, ceil_div(chunks, across))
        span = max(ceil_div(rows, parts), _LEAST_ROWS * BLOCK // across)
        return _Tiling(rows, width, across, span)

    @property
    def parts(self) -> int:
        return ceil_div(self.rows, self.span)

    @property
    def joining(self) -> _Tiling:
        """A block for each chunk, over all the parts."""
        return _Tiling(self.parts, self.width, 1, self.parts)

    @property
    def packed(self) -> Array:
        return np.array([(list(self),)], _TILING)

    def launch(self, site: Site, name: str, *arguments: object) -> None:
        down = 1 << (min(self.rows, self.span) - 1).bit_length()
        blocks = self.parts * ceil_div(self.width, self.across * CHUNK)
        grid = Grid(blocks, min(BLOCK, max(WARP, down * self.across)))
        launch(
            site, Module("channels", site.operands[0].dtype), name, grid, self.packed, *arguments
        )


def _with_wide(position: int, kernel: Kernel) -> Kernel:
    """The kernels read what each channel has, such as this operand, in the type of their sums."""

    @functools.wraps(kernel)
    def guarded(op: Any, site: Site) -> bool:
        return site.operands[position].dtype == real(site.operands[0].dtype) and kernel(op, site)

    return for_floats(guarded)


def _norm(op: ChannelNorm, site: Site) -> bool:
    x, weight, bias, *residual = (dense(site, operand) for operand in site.operands)
    _find_moments(site, x, site.results[1])
    _normalize(op, site, x, site.results[1], weight, bias, *residual)
    return True


def _pooled_norm(op: PooledChannelNorm, site: Site) -> bool:
    x, weight, bias, moments, _, *residual = (dense(site, operand) for operand in site.operands)
    _normalize(op, site, x, moments, weight, bias, *residual)
    return True


def _moments(op: Moments, site: Site) -> bool:
    (x,), (wide,) = site.operands, site.results
    last = dense(site, x.transpose(*op.axes, *other_axes(x.ndim, op.axes)))
    moments = site.scratch(wide.shape, real(x.dtype))
    _find_moments(site, last.reshape(-1, wide.size // 2), moments)
    copy(site, wide, moments)
    return True


def _pool(op: PooledMoments, site: Site) -> bool:
    stack, (moments,) = dense(site, site.operands[0]), site.results
    module, width = Module("channels", stack.dtype), moments.size // 2
    numbers = width, len(stack), op.rows
    launch(site, module, "pool_moments", Grid.of_threads(width), moments, stack, *numbers)
    return True


def _find_moments(site: Site, x: Array, moments: Array) -> None:
    tiling = _Tiling.of(x)
    partial = site.scratch((tiling.parts, *moments.shape), moments.dtype)
    tiling.launch(site, "part_moments", partial, x)
    tiling.joining.launch(site, "whole_moments", tiling.packed, moments, partial)


def _normalize(op: ChannelNorm | PooledChannelNorm, site: Site, x: Array, *terms: Array) -> None:
    moments, weight, bias, *residual = terms
    arrays = site.results[0], x, moments, weight, bias, *(residual or [None])
    _Tiling.of(x).launch(site, "normalize", *arrays, float(op.eps), op.relu)


def _sums(op: ChannelNormSums, site: Site) -> bool:
    dy, x, moments = (dense(site, operand) for operand in site.operands)
    tiling = _Tiling.of(x)
    partial = site.scratch((tiling.parts, *moments.shape), moments.dtype)
    tiling.launch(site, "part_sums", partial, dy, x, moments, float(op.eps))
    tiling.joining.launch(site, "whole_sums", *site.results, partial)
    return True


def _grad(op: ChannelNormGrad, site: Site) -> bool:
    (dx,), operands = site.results, [dense(site, operand) for operand in site.operands]
    _Tiling.of(dx).launch(site, "normalize_grad", dx, *operands, float(op.eps))
    return True


def _move(op: MovedMoments, site: Site) -> bool:
    arrays = [*site.results, *(dense(site, operand) for operand in site.operands)]
    module, width = Module("channels", arrays[0].dtype), arrays[0].size
    numbers = width, float(op.momentum), float(op.correction)
    launch(site, module, "move_moments", Grid.of_threads(width), *arrays, *numbers)
    return True


KERNELS: dict[type[Op], Kernel] = {
    ChannelNorm: _with_wide(1, _norm),
    ChannelNormSums: _with_wide(2, _sums),
    ChannelNormGrad: _with_wide(2, _grad),
    Moments: for_floats(_moments),
    MovedMoments: _with_wide(0, _move),
    PooledChannelNorm: _with_wide(1, _pooled_norm),
    PooledMoments: _with_wide(0, _pool),
}
