"""Ops that NumPy can write straight into their results, for every element type."""

import numpy as np

from distrt.kernels.backend import Site
from distrt.opset.elementwise import Cast, Elementwise, Where
from distrt.opset.shape import Concat, Reshape, Spread


def is_ufunc(kind: type) -> bool:
    """Whether ops of this class are defined as nothing but one of NumPy's ufuncs."""
    return (
        issubclass(kind, Elementwise)
        and kind.compute is Elementwise.compute
        and isinstance(getattr(np, kind.ufunc, None), np.ufunc)
    )


def ufunc(op: Elementwise, site: Site) -> bool:
    site.call(getattr(np, op.ufunc), *site.operands, out=site.results[0])
    return True


def where(op: Where, site: Site) -> bool:
    (condition, chosen, otherwise), (y,) = site.operands, site.results
    site.call(np.copyto, y, otherwise)
    site.call(np.copyto, y, chosen, where=condition)
    return True


def cast(op: Cast, site: Site) -> bool:
    site.call(np.copyto, site.results[0], site.operands[0], "unsafe")
    return True


def reshape(op: Reshape, site: Site) -> bool:
    (x,), (y,) = site.operands, site.results
    site.call(np.copyto, y.reshape(x.shape), x)
    return True


def concat(op: Concat, site: Site) -> bool:
    site.call(np.concatenate, tuple(site.operands), op.axis, site.results[0])
    return True


def spread(op: Spread, site: Site) -> bool:
    (x,), (y,) = site.operands, site.results
    part = y[op.index]
    if site.accumulate:
        site.call(np.add, part, x, part)
    else:
        site.call(y.fill, 0)
        site.call(np.copyto, part, x)
    return True
