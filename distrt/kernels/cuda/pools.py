"""Kernels for pooling and its gradients. They take results of any strides."""

import numpy as np

from distrt.ir.op import Op
from distrt.ir.types import Array, Shape
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.binding import for_floats, launch
from distrt.kernels.cuda.device import CHUNK, Grid, Module, ceil_div
from distrt.kernels.cuda.windows import packed_window, scratch_image, with_steps
from distrt.opset.pool import MaxPool, MaxPoolGrad, SumPool, SumPoolGrad
from distrt.opset.window import Window

_TAP = np.dtype(np.uint16)
_MOST_THREADS = 2**31  # kernels number them in 32 bits


def _slide(site: Site, name: str, window: Window, x: Shape, *arrays: Array | None) -> bool:
    """Launch a kernel that writes the first of `arrays`."""
    assert arrays[0] is not None
    packed, threads = packed_window(window, x), arrays[0].size // x[1] * ceil_div(x[1], CHUNK)
    if packed is None or threads > _MOST_THREADS:
        return False
    module = Module("pools", site.results[0].dtype)
    launch(site, module, name, Grid.of_threads(threads), packed, *with_steps(*arrays))
    return True


def _pool(op: MaxPool | SumPool, site: Site) -> bool:
    (x,), (y,) = site.operands, site.results
    return _slide(site, op.name, op.window, x.shape, y, x)


def _max_pool_grad(op: MaxPoolGrad, site: Site) -> bool:
    (dy, y, x), (dx,) = site.operands, site.results
    winners = scratch_image(site, y.shape, _TAP)
    return (
        op.window.volume <= np.iinfo(_TAP).max
        and _slide(site, "find_winners", op.window, x.shape, winners, y, x)
        and _slide(site, "unpool", op.window, x.shape, dx, dy, winners)
    )


def _sum_pool_grad(op: SumPoolGrad, site: Site) -> bool:
    (dy,), (dx,) = site.operands, site.results
    return _slide(site, "unpool", op.window, dx.shape, dx, dy, None)


KERNELS: dict[type[Op], Kernel] = {
    MaxPool: for_floats(_pool),
    SumPool: for_floats(_pool),
    MaxPoolGrad: for_floats(_max_pool_grad),
    SumPoolGrad: for_floats(_sum_pool_grad),
}
