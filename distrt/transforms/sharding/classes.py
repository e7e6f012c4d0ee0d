"""Ops that run along a divided axis of classes, and exchange only a few numbers for each row.

To gather the classes first would be as exact, but each member would then store all the logits.
"""

from collections.abc import Sequence

from distrt.ir.division import Division
from distrt.ir.op import Op
from distrt.ir.program import CONTEXT, Value
from distrt.opset.collectives import Across, AllGather
from distrt.opset.elementwise import Add, Less, Remainder, Where
from distrt.opset.index import TakeAlong
from distrt.opset.reduce import ArgExtreme, Extreme
from distrt.opset.shape import Reshape
from distrt.opset.sharded_loss import ShardedCrossEntropy, ShardedLogSoftmax
from distrt.opset.shares import LocalIndices
from distrt.opset.softmax import CrossEntropy, LogSoftmax
from distrt.transforms.sharding.pieces import Converter


def along_classes(
    to: Converter, op: Op, division: Division, operands: Sequence[Value]
) -> tuple[Op, list[Value]]:
    """The last op that a member runs instead of `op`, with its operands. It emits the others."""
    classes = division.length(division.units)
    if isinstance(op, CrossEntropy):
        sizes = {"classes": classes, "units": division.units, "shards": to.shards}
        return ShardedCrossEntropy(op.ignore_index, op.wide, **sizes), [*operands, CONTEXT]
    if isinstance(op, LogSoftmax):
        return ShardedLogSoftmax(op.axis, classes, to.shards), [*operands, CONTEXT]
    start = to.start(division, division.widths[0])
    if isinstance(op, ArgExtreme):
        return _best_of_all(to, op, operands[0], start)
    (x, indices), count = operands, division.length(to.count(division))
    local = to.emit(LocalIndices(classes, True, count), indices, start)
    is_own = to.emit(Less(), local, to.constant(count))
    taken = to.emit(op, x, to.emit(Remainder(), local, to.constant(count)))
    return Where(), [is_own, taken, to.constant(0, x.type.dtype)]


def _best_of_all(to: Converter, op: ArgExtreme, x: Value, start: Value) -> tuple[Op, list[Value]]:
    """The members' classes are in order, so the first of several equal ones still wins."""
    own_best = to.emit(Extreme("max" if op.kind == "argmax" else "min", (op.axis,)), x)
    own_place = to.emit(Add(), to.emit(op, x), start)
    gather, shape = AllGather(Across.SHARDS, to.shards), own_best.type.shape
    winner = to.emit(ArgExtreme(op.kind, 0), to.emit(gather, own_best, CONTEXT))
    places = to.emit(gather, own_place, CONTEXT)
    return Reshape(shape), [to.emit(TakeAlong(0), places, to.emit(Reshape((1, *shape)), winner))]
