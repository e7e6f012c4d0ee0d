"""One layer and direction of a recurrent network. Arrays are `[time, batch, features]`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from distrt.errors import IndexRangeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import Array, TensorType, common_dtype
from distrt.opset.activations import Relu, Sigmoid, Tanh
from distrt.opset.linalg import MatMul

Kind: TypeAlias = Literal["lstm", "gru", "tanh", "relu"]
GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}

State: TypeAlias = Sequence[Array]  # the hidden state, and an LSTM's cell
Reverse: TypeAlias = Callable[[State], tuple[Array, Array, State]]
"""From the next state's gradient to those of a step's `x`, its `mixed`, and its state.

The last leaves out what reaches the hidden state through `mixed`.
"""


def _lstm(xp: ArrayModule, x: Array, mixed: Array, state: State) -> tuple[State, Reverse]:
    i, f, g, o = xp.split(x + mixed, 4, -1)
    i, f, o = (Sigmoid().function(xp, gate) for gate in (i, f, o))
    g = xp.tanh(g)
    cell = f * state[1] + i * g
    squashed = xp.tanh(cell)

    def reverse(after: State) -> tuple[Array, Array, State]:
        dc = after[1] + after[0] * o * (1 - squashed * squashed)
        di, df = dc * g * i * (1 - i), dc * state[1] * f * (1 - f)
        dg, do = dc * i * (1 - g * g), after[0] * squashed * o * (1 - o)
        gates = xp.concatenate([di, df, dg, do], -1)
        return gates, gates, (0, dc * f)

    return (o * squashed, cell), reverse


def _gru(xp: ArrayModule, x: Array, mixed: Array, state: State) -> tuple[State, Reverse]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = xp.split(x, 3, -1), xp.split(mixed, 3, -1)
    r, z = Sigmoid().function(xp, x_r + h_r), Sigmoid().function(xp, x_z + h_z)
    n = xp.tanh(x_n + r * h_n)

    def reverse(after: State) -> tuple[Array, Array, State]:
        dn = after[0] * (1 - z) * (1 - n * n)
        dr, dz = dn * h_n * r * (1 - r), after[0] * (state[0] - n) * z * (1 - z)
        dx, dmixed = xp.concatenate([dr, dz, dn], -1), xp.concatenate([dr, dz, dn * r], -1)
        return dx, dmixed, (after[0] * z,)

    return (z * state[0] + (1 - z) * n,), reverse


def _simple(xp: ArrayModule, kind: Kind, total: Array) -> tuple[State, Reverse]:
    activation = Tanh() if kind == "tanh" else Relu()

    def reverse(after: State) -> tuple[Array, Array, State]:
        gradient = after[0] * activation.slope(xp, total)
        return gradient, gradient, (0,)

    return (activation.function(xp, total),), reverse


@dataclass(frozen=True)
class Recurrence(Op):
    """`(x, weight, bias, lengths, h[, c])` gives `(outputs, h[, c])`.

    `x` is already projected to the gates, and each step mixes in `h @ weight.T + bias`. An LSTM's
    gates are i, f, g, o, and a GRU's r, z, n. Past its length a row gives zeros and its state
    stays.
    """

    kind: Kind
    reverse: bool

    def infer(
        self,
        x: TensorType,
        weight: TensorType,
        bias: TensorType,
        lengths: TensorType,
        *state: TensorType,
    ) -> tuple[TensorType, ...]:
        common_dtype(x.require_float(), weight, bias, *state)
        batch, hidden = x.require_rank(3).shape[1], weight.require_rank(2).shape[1]
        width = GATES[self.kind] * hidden
        weight.require_shape((width, hidden))
        x.require_shape((*x.shape[:2], width))
        bias.require_shape((width,))
        lengths.require_integer().require_shape((batch,))
        return x.with_axis(2, hidden), *(part.require_shape((batch, hidden)) for part in state)

    def steps(
        self, xp: ArrayModule, x: Array, weight: Array, bias: Array, lengths: Array, *state: Array
    ) -> Iterator[tuple[int, Array, State, State, Reverse]]:
        """For each step: its time, the rows that take it, the states around it, and its reverse."""
        error = IndexRangeError(f"expected sequence lengths from 0 to {len(x)}")
        xp.require((lengths >= 0) & (lengths <= len(x)), error)
        before: State = state
        for time in range(len(x))[:: -1 if self.reverse else 1]:
            mixed = xp.matmul(before[0], weight.T) + bias
            if self.kind in ("lstm", "gru"):
                after, reverse = (_lstm if self.kind == "lstm" else _gru)(
                    xp, x[time], mixed, before
                )
            else:
                after, reverse = _simple(xp, self.kind, x[time] + mixed)
            active = (lengths > time)[:, None]
            after = [xp.where(active, new, old) for new, old in zip(after, before, strict=True)]
            yield time, active, before, after, reverse
            before = after

    def compute(self, xp: ArrayModule, x: Array, *operands: Array) -> tuple[Array, ...]:
        state: State = operands[3:]
        outputs = xp.empty((len(x), *state[0].shape), x.dtype)
        for time, active, _, state, _ in self.steps(xp, x, *operands):
            outputs[time] = xp.where(active, state[0], 0)
        return outputs, *state

    def vjp(
        self, dy: tuple[TensorLike, ...], y: object, x: TensorLike, *operands: TensorLike
    ) -> list[TensorLike | None]:
        dx, dmixed, hidden, *dstate = x.apply(RecurrenceGrad(self), *dy, x, *operands)
        dweight = MatMul(transpose_a=True)(dmixed.as_matrix(), hidden.as_matrix())
        return [dx, dweight, dmixed.sum((0, 1)), None, *dstate]

    def split(self, x: TensorType, *operands: TensorType) -> Axes:
        sequence, states = [None, 0, None], [[0, None]] * (len(operands) - 3)
        weights = [None, None], [None]
        return Axes([sequence, *weights, [0], *states], [sequence, *states], within_rows=True)

    def flops(self, x: TensorType, weight: TensorType, *operands: TensorType) -> int:
        return x.size * (2 * weight.shape[1] + 20)


@dataclass(frozen=True)
class RecurrenceGrad(Op):
    """`(*dy, *operands)` of a `Recurrence` gives `(dx, dmixed, hidden, *dstate)`.

    `hidden` holds the state before each step, so the weight's gradient is one product elsewhere.
    """

    recurrence: Recurrence

    @property
    def results(self) -> int:
        """How many results the forward op has."""
        return 3 if self.recurrence.kind == "lstm" else 2

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        x = operands[self.results]
        return x, x, *operands[: self.results]

    def compute(self, xp: ArrayModule, *operands: Array) -> tuple[Array, ...]:
        (dy, *dstate), forward = operands[: self.results], operands[self.results :]
        x, weight = forward[:2]
        dx, dmixed, hidden = (xp.empty(like.shape, x.dtype) for like in (x, x, dy))
        for time, active, before, _, reverse in list(self.recurrence.steps(xp, *forward))[::-1]:
            step_dx, step_dmixed, (dh, *dc) = reverse([dstate[0] + dy[time], *dstate[1:]])
            dx[time], dmixed[time] = xp.where(active, step_dx, 0), xp.where(active, step_dmixed, 0)
            hidden[time] = before[0]
            earlier = [dh + xp.matmul(dmixed[time], weight), *dc]
            dstate = [xp.where(active, new, old) for new, old in zip(earlier, dstate, strict=True)]
        return dx, dmixed, hidden, *dstate

    def flops(self, *operands: TensorType) -> int:
        return 2 * self.recurrence.flops(*operands[self.results :])
