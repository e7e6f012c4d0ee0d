"""The kernels that only generation needs: attention over a cache in pages, and sampling."""

import numpy as np

from distrt.errors import IndexRangeError
from distrt.ir.op import Op
from distrt.ir.types import FLOAT64, INT64, Array, TensorType
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.binding import arrays_of, dense, for_floats, launch
from distrt.kernels.cuda.device import BLOCK, WARP, Grid, Module, ceil_div
from distrt.kernels.cuda.rows import pitched
from distrt.kernels.cuda.walks import steps
from distrt.opset.paged import PAGE, PagedAttention
from distrt.opset.sampling import Sample

_SLICE = 128  # as in source/paged.cu


def _layout(sizes: tuple[int, ...], *arrays: Array) -> Array:
    """The `Layout` of source/paged.cu, which is nothing but whole numbers."""
    numbers = [*sizes, *(step for array in arrays for step in steps(array, array.shape))]
    return np.array([(numbers,)], [("numbers", "i8", len(numbers))])


@for_floats
def _paged_attention(op: PagedAttention, site: Site) -> bool:
    (q, k, v, *others), (y,), xp = site.operands, site.results, arrays_of(site)
    rows = [one if one.dtype == INT64 else dense(site, one, INT64) for one in others[:3]]
    (positions, _, starts), pages = rows, dense(site, others[3], np.dtype(np.int32))
    sinks, cache = op.extras(others[4:])
    # A cache of the op's own is not scratch, or a plan would count it as the step's.
    kinds = op.cache_types(TensorType.of(k), TensorType.of(v))
    keys, values = cache or [xp.gpu.empty(kind.shape, kind.dtype) for kind in kinds]

    tokens, heads, group, dim = q.shape
    sizes = heads, group, dim, v.shape[2], op.capacity, pages.size
    unread = q[0, :, :, 0]  # has the shape of sinks
    layout = _layout(sizes, q, k, v, *(sinks or [unread]), keys.swapaxes(2, 3), values, *rows)
    module = Module("paged", y.dtype, dim=PAGE)
    arguments = keys, values, k, v, positions, starts, pages, layout
    launch(site, module, "store_in_pages", Grid(tokens * heads, 2 * WARP), *arguments)

    grid = Grid(tokens * heads * group * ceil_div(v.shape[2], _SLICE), BLOCK)
    arrays = y, q, *(sinks or [None]), keys, values, *rows, pages
    numbers = float(op.scale), float(op.cap or 0)
    check = xp.failure, xp.number(IndexRangeError("a position lies outside the cache's pages"))
    launch(site, module, "attend_in_pages", grid, *arrays, layout, *numbers, *check)
    return True


def _sample(op: Sample, site: Site) -> bool:
    logits, settings = site.operands
    if not logits.size:
        return False
    rows, width = logits.shape
    arguments = *site.results, *pitched(site, logits), width, dense(site, settings, FLOAT64)
    launch(site, Module("sampling", logits.dtype), "sample", Grid.of_rows(rows, width), *arguments)
    return True


KERNELS: dict[type[Op], Kernel] = {PagedAttention: _paged_attention, Sample: _sample}
