"""Choose each sequence's next token."""

from __future__ import annotations

from dataclasses import dataclass

from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.types import FLOAT64, INT64, Array, TensorType

HOTTEST = 1e30  # a temperature that levels all logits, and unlike infinity leaves -inf impossible


@dataclass(frozen=True)
class Sample(Op):
    """`(logits, settings)` gives each row's token, and its log-probability at temperature 1.

    A row of `settings` is `(temperature, top_k, top_p, draw)`. Temperature 0 takes the first of the
    largest logits. Otherwise the `top_k` largest are kept, with any that tie with the last. Of
    those, one stays if the strictly larger ones have under `top_p` of their probability. The token
    is the first at which the probabilities that remain, summed by rising id, pass `draw`, which is
    from 0 to below 1.

    A row's results have the same bits whatever the other rows are. If its logits give no
    distribution, its log-probability is NaN and its token is any.
    """

    def infer(self, logits: TensorType, settings: TensorType) -> tuple[TensorType, TensorType]:
        rows, _ = logits.require_float().require_rank(2).shape
        settings.require_float().require_shape((rows, 4))
        return TensorType((rows,), INT64), logits.with_shape((rows,))

    def compute(self, xp: ArrayModule, logits: Array, settings: Array) -> tuple[Array, Array]:
        shifted = xp.ascontiguousarray(logits, FLOAT64)
        shifted = shifted - shifted.max(1, keepdims=True)
        chosen = [_chosen(xp, *pair) for pair in zip(shifted, settings.tolist(), strict=True)]
        tokens = xp.asarray(chosen, INT64)
        logprobs = shifted[xp.arange(len(chosen)), tokens] - xp.log(xp.exp(shifted).sum(1))
        return tokens, logprobs.astype(logits.dtype)

    def split(self, logits: TensorType, settings: TensorType) -> Axes:
        return Axes([[0, None]] * 2, [[0]] * 2)

    def flops(self, logits: TensorType, settings: TensorType) -> int:
        return 20 * logits.size


def _chosen(xp: ArrayModule, shifted: Array, settings: list[float]) -> int:
    temperature, top_k, top_p, draw = settings
    if not temperature:
        return int(shifted.argmax())
    temperature = min(temperature, HOTTEST)
    weights, falling = xp.exp(shifted / temperature), xp.sort(shifted)[::-1]
    least = falling[max(1, int(min(top_k, len(falling)))) - 1]
    if top_p < 1:
        masses = xp.cumsum(xp.exp(falling / temperature) * (falling >= least))
        least = falling[(masses < top_p * masses[-1]).sum()]
    masses = xp.cumsum(weights * (shifted >= least))
    # A narrow type may have rounded the draw up to 1.
    return int(((masses > draw * masses[-1]) | (masses == masses[-1])).argmax())
