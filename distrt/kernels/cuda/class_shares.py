"""A shard's steps of a cross-entropy."""

from distrt.ir.op import Op
from distrt.ir.types import FLOAT32, HALVES, INT64
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.binding import arrays_of, dense, for_floats, launch
from distrt.kernels.cuda.device import Grid, Module, real
from distrt.kernels.cuda.rows import pitched
from distrt.opset.class_shares import JoinTotals, PlacesInShare, ShareGrad, ShareTotals
from distrt.opset.softmax import bad_label


def _places(op: PlacesInShare, site: Site) -> bool:
    (places,), xp = site.results, arrays_of(site)
    if not places.size:
        return False
    arrays = places, *(dense(site, operand, INT64) for operand in site.operands)
    division = op.classes, *divmod(op.units, op.shards), op.classes // op.units
    check = xp.failure, xp.number(bad_label(op.classes, op.ignore_index))
    numbers = places.size, int(op.ignore_index), *division, *check
    module, grid = Module("softmax", FLOAT32), Grid.of_threads(places.size)
    launch(site, module, "places_in_share", grid, *arrays, *numbers)
    return True


def _totals(op: ShareTotals, site: Site) -> bool:
    (logits, places), width = site.operands, site.operands[0].shape[-1]
    arrays = site.results[0], *pitched(site, logits), dense(site, places, INT64)
    module, grid = Module("softmax", logits.dtype), Grid.of_rows(places.size, width)
    launch(site, module, "share_totals", grid, *arrays, width)
    return True


def _join(op: JoinTotals, site: Site) -> bool:
    own, everyones, places = site.operands
    if own.dtype in HALVES:
        return False
    arrays = *site.results, dense(site, own), dense(site, everyones), dense(site, places, INT64)
    module, grid = Module("softmax", own.dtype), Grid.of_threads(places.size)
    launch(site, module, "join_totals", grid, *arrays, places.size, everyones.shape[0])
    return True


def _grad(op: ShareGrad, site: Site) -> bool:
    (logits, dy, places, shifts, offsets), (dx,) = site.operands, site.results
    dy, shifts, offsets = (dense(site, one, real(dx.dtype)) for one in (dy, shifts, offsets))
    arrays = dx, *pitched(site, logits), dy, dense(site, places, INT64), shifts, offsets
    width = logits.shape[-1]
    module, grid = Module("softmax", dx.dtype), Grid.of_rows(places.size, width)
    launch(site, module, "share_grad", grid, *arrays, width, dx.shape[-1])
    return True


KERNELS: dict[type[Op], Kernel] = {
    PlacesInShare: _places,
    ShareTotals: for_floats(_totals),
    JoinTotals: for_floats(_join),
    ShareGrad: for_floats(_grad),
}
