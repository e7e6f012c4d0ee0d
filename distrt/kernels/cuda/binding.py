"""What the kernels have in common while they are bound."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from distrt.ir.types import Array, DType
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.arrays import CudaArrays
from distrt.kernels.cuda.device import FLOATS, Grid, Module
from distrt.kernels.cuda.walks import copier


def arrays_of(site: Site) -> CudaArrays:
    assert isinstance(site.backend.xp, CudaArrays)
    return site.backend.xp


def for_floats(kernel: Kernel) -> Kernel:
    """Leave other results, and empty arrays, to the plain form."""

    @functools.wraps(kernel)
    def guarded(op: Any, site: Site) -> bool:
        filled = all(array.size for array in (*site.operands, *site.results))
        return filled and site.results[0].dtype in FLOATS and kernel(op, site)

    return guarded


def launch(site: Site, module: Module, name: str, grid: Grid, *arguments: object) -> None:
    site.calls.append(arrays_of(site).gpu.launcher(module, name, grid, *arguments))


def copy(site: Site, target: Array, source: Array) -> None:
    site.calls.append(copier(arrays_of(site).gpu, target, source))


def dense(site: Site, array: Array, dtype: DType | None = None) -> Array:
    """`Site.dense`, with a copy that is prepared now rather than on every run."""
    dtype = array.dtype if dtype is None else dtype
    if array.flags.c_contiguous and array.dtype == dtype:
        return array
    scratch = site.scratch(array.shape, dtype)
    copy(site, scratch, array)
    return scratch


def by_rows(
    site: Site,
    axes: Sequence[int],
    operands: Sequence[Array],
    bind: Callable[[Grid, int, Array, list[Array]], None],
) -> bool:
    """Call `bind(grid, width, result, operands)` on dense arrays whose rows run along `axes`."""
    (result,) = site.results
    along = [axis % result.ndim for axis in axes]
    order = (*(axis for axis in range(result.ndim) if axis not in along), *along)
    width = math.prod(result.shape[axis] for axis in along)
    moved = result.transpose(order)
    rows = moved if moved.flags.c_contiguous else site.scratch(moved.shape, moved.dtype)
    sources = [dense(site, operand.transpose(order)) for operand in operands]
    bind(Grid.of_rows(result.size // width, width), width, rows, sources)
    if rows is not moved:
        copy(site, moved, rows)
    return True
