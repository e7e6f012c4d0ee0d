"""Write out each sharded loss as a member's own steps, around one small collective.

This follows differentiation, so a loss and its gradient share those steps if one pass has both.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from distrt.ir.program import CONTEXT, Operation, Program, Value
from distrt.ir.types import HALVES
from distrt.opset.class_shares import (
    JoinTotals,
    PlacesInShare,
    ShareExponentials,
    ShareGrad,
    ShareGradOfExponentials,
    ShareTotals,
)
from distrt.opset.collectives import Across, AllGather, Member
from distrt.opset.elementwise import Cast
from distrt.opset.sharded_loss import ShardedCrossEntropy, ShardedCrossEntropyGrad
from distrt.transforms.rewriting import Replacement


def write_out_losses(program: Program, on_gpu: bool) -> Program:
    uses: dict[tuple[ShardedCrossEntropy, Value, Value], list[Operation]] = defaultdict(list)
    for one in program.operations:
        if isinstance(op := one.op, ShardedCrossEntropy):
            uses[op, one.operands[0], one.operands[1]].append(one)
        elif isinstance(op, ShardedCrossEntropyGrad):
            uses[op.loss, one.operands[1], one.operands[2]].append(one)
    changed: dict[Operation, Sequence[Operation]] = {}
    for (loss, logits, labels), operations in uses.items():
        changed |= _written_out(loss, logits, labels, operations, on_gpu)
    written = (new for one in program.operations for new in changed.get(one, [one]))
    return replace(program, operations=tuple(written))


def _written_out(
    loss: ShardedCrossEntropy, logits: Value, labels: Value, uses: Sequence[Operation], on_gpu: bool
) -> dict[Operation, list[Operation]]:
    """The first of the `uses` takes the shared steps, and gives the losses too."""
    gradients = [one for one in uses if isinstance(one.op, ShardedCrossEntropyGrad)]
    shared = Replacement(uses[0], "share")
    (member,) = shared.emit(Member(Across.SHARDS, loss.shards), CONTEXT)
    placing = PlacesInShare(loss.ignore_index, loss.classes, loss.units, loss.shards)
    (places,) = shared.emit(placing, labels, member)
    # A CPU's exponentials cost more than storing them does, but a half type would lose small ones.
    stores = bool(gradients) and not on_gpu and logits.type.dtype not in HALVES
    *numerators, own = shared.emit(ShareExponentials() if stores else ShareTotals(), logits, places)
    (everyones,) = shared.emit(AllGather(Across.SHARDS, loss.shards), own, CONTEXT)
    terms, shifts, offsets = shared.emit(JoinTotals(), own, everyones, places)
    for result in (one.results[0] for one in uses if one not in gradients):
        shared.give(Cast(result.type.dtype), terms, result)

    written: dict[Operation, list[Operation]] = {one: [] for one in uses}
    written[uses[0]] = shared.operations
    for one in gradients:
        if stores:
            operands = *numerators, one.operands[0], places, offsets
            written[one].append(replace(one, op=ShareGradOfExponentials(), operands=operands))
        else:
            operands = logits, one.operands[0], places, shifts, offsets
            written[one].append(replace(one, op=ShareGrad(), operands=operands))
    return written
