"""Let an op that couples rows see only this micro-batch's, as a loop over them would."""

from collections.abc import Set
from dataclasses import replace

from distrt.errors import ShapeError
from distrt.ir.layout import PARTIAL, REPLICATE, Shard
from distrt.ir.program import Operation, Value
from distrt.transforms.coupling.refuse import Refuse


class PerMicrobatch(Refuse):
    advice = (
        "Use microbatches=1 for the exact result. Without batch_coupling='per_microbatch', "
        "replicas can then divide the batch"
    )

    def claims(self, operation: Operation) -> bool:
        return True

    def resolve(self, operation: Operation, at_hand: Set[Value]) -> None:
        self.is_exact = False
        pieces, shardings = self.pieces, self.pieces.shardings(operation)
        operands = tuple(
            pieces.scaled(p.value, pieces.batch / pieces.rows) if p.sharding is PARTIAL else p.value
            for p in map(pieces.of.__getitem__, operation.operands)
        )
        try:
            types = operation.op.result_types([value.type for value in operands])
        except ShapeError:
            raise self.error(operation, shardings) from None
        rows = [sharding for sharding in shardings if isinstance(sharding, Shard)]
        results = []
        for value, kind in zip(operation.results, types, strict=True):
            options = [replace(r, axis=axis) for r in rows for axis in range(kind.ndim)]
            fits = [
                option
                for option in options
                if option.resize(value.type, pieces.rows) == kind
                and option.resize(value.type, pieces.batch) == value.type
            ]
            if not fits and kind != value.type:
                raise self.error(operation, shardings)
            results.append(pieces.define(value, fits[0] if fits else REPLICATE, local=not fits))
        pieces.builder.operations.append(replace(operation, operands=operands, results=(*results,)))
