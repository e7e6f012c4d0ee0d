"""One kind of call, and its program at any micro-batch size."""

from dataclasses import dataclass

from distrt.config import Config
from distrt.ir.program import Program
from distrt.ir.types import BFLOAT16, FLOAT16
from distrt.transforms.fusion.epilogues import fuse
from distrt.transforms.microbatch import Batching, Microbatched, divide, microbatch
from distrt.transforms.patterns.layers import match_patterns
from distrt.transforms.precision import lower_precision
from distrt.transforms.simplify import simplify


@dataclass(frozen=True)
class CallSpec:
    """One kind of call."""

    program: Program
    wanted: frozenset[str] = frozenset()  # parameters and inputs that get gradients
    seeded: frozenset[str] = frozenset()  # outputs whose gradients the driver supplies
    pauses: bool = False  # between the forward and the backward passes, as eager calls do
    unbatched: frozenset[str] = frozenset()  # inputs that are known to have no batch axis
    moments: int = 0  # arrays of optimizer state for each weight

    @property
    def is_scheduled(self) -> bool:
        """Whether forward and backward passes may mix. Other calls fill and drain."""
        return bool(self.seeded) and not self.pauses

    @property
    def rows(self) -> dict[str, int]:
        """The inputs whose first axis is as long as the first one's, which is the batch."""
        inputs = [v for v in self.program.inputs if v.type.ndim and v.name not in self.unbatched]
        return {
            v.name: v.type.shape[0] for v in inputs if v.type.shape[0] == inputs[0].type.shape[0]
        }

    @property
    def batch(self) -> int:
        return max([1, *self.rows.values()])


class Pieces:
    """`barriers` are the cuts that the user gave, each of which must stay a place to cut."""

    def __init__(self, spec: CallSpec, config: Config, barriers: tuple[int, ...]) -> None:
        self.spec = spec
        simple = simplify(spec.program)
        self.program = fuse(match_patterns(simple, ()), ())
        # A fused op has the index of its last part, and a plan's own cuts must keep it whole.
        indices = {operation.origin.index for operation in self.program.operations}
        if barriers := tuple(cut for cut in barriers if cut not in indices):
            self.program = fuse(match_patterns(simple, barriers), barriers)
        if config.precision:
            half = FLOAT16 if config.precision == "float16" else BFLOAT16
            self.program = lower_precision(self.program, half)
        self._accept_coupling = config.batch_coupling == "per_microbatch"
        self._made: dict[tuple[int, int], Microbatched] = {}

    def spans(self, count: int) -> tuple[range, ...]:
        return divide(self.spec.batch, min(count, self.spec.batch))

    def piece(self, count: int, rows: int | None = None) -> Microbatched:
        """The program for `rows`, by default the most that one of `count` micro-batches has."""
        spec, spans = self.spec, self.spans(count)
        key = len(spans), rows or len(spans[0])
        if key not in self._made:
            batching = Batching(spans, frozenset(spec.rows), self._accept_coupling)
            self._made[key] = microbatch(self.program, batching, key[1], spec.wanted)
        return self._made[key]

    def outputs(self, count: int) -> dict[str, str]:
        """From the names of the program's outputs to those of their pieces."""
        pairs = zip(self.program.outputs, self.piece(count).program.outputs, strict=True)
        return {whole.name: piece.name for whole, piece in pairs}

    def seeded(self, count: int) -> set[str]:
        return set(map(self.outputs(count).__getitem__, self.spec.seeded))
