"""`LSTM`, `GRU` and `RNN`. The usual forms are one op, and the others are unrolled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from distrt.importers.constants import choice
from distrt.importers.decompositions.activations import hard_sigmoid, softsign
from distrt.importers.limits import MAX_UNROLLED_TURNS, check_shape
from distrt.importers.source import Row
from distrt.ops import layers, shapes, special
from distrt.ops.arithmetic import clip, where
from distrt.ops.recurrent import recurrence
from distrt.opset.recurrent import Kind
from distrt.tracing.expr import Expr

_ACTIVATIONS: Mapping[str, Callable[[Expr], Expr]] = {
    "sigmoid": layers.sigmoid,
    "tanh": layers.tanh,
    "relu": layers.relu,
    "hardsigmoid": hard_sigmoid,
    "softsign": softsign,
    "softplus": special.softplus,
}
_USUAL = {"lstm": ["sigmoid", "tanh", "tanh"], "gru": ["sigmoid", "tanh"], "tanh": ["tanh"]}
_GATE_ORDER = {"lstm": [0, 2, 3, 1], "gru": [1, 0, 2], "tanh": [0]}  # from iofc and zrh to ours


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer, with its gates in the order of `ops.recurrence`."""

    kind: Kind
    w_ih: Expr
    w_hh: Expr
    b_ih: Expr
    b_hh: Expr
    peepholes: Expr | None
    activations: Sequence[str]
    bound: float | None
    resets_first: bool
    before_product: Callable[[Expr], Expr] | None  # applied to inputs and states

    def run(
        self, x: Expr, states: Sequence[Expr], lengths: Expr | None, reverse: bool
    ) -> Sequence[Expr]:
        """The outputs, then the last states."""
        is_usual = self.activations == _USUAL[self.kind] and self.peepholes is None
        if is_usual and self.bound is None and not self.resets_first and not self.before_product:
            weights, (h, c) = (self.w_ih, self.w_hh, self.b_ih, self.b_hh), [*states, None][:2]
            results = recurrence(self.kind, x, *weights, h, c, lengths, reverse)
            return [result for result in results if result is not None]
        check_shape([len(x)], MAX_UNROLLED_TURNS)
        projected, outputs = self._product(x, self.w_ih) + self.b_ih, {}
        for time in reversed(range(len(x))) if reverse else range(len(x)):
            new = self._step(projected[time], *states)
            outputs[time] = new[0]
            if lengths is not None:
                alive = (lengths > time)[:, None]
                outputs[time] = where(alive, new[0], 0)
                new = [where(alive, *pair) for pair in zip(new, states, strict=True)]
            states = new
        return [shapes.stack(outputs[time] for time in range(len(x))), *states]

    def _step(self, x: Expr, h: Expr, *cell: Expr) -> list[Expr]:
        mixed = self._product(h, self.w_hh) + self.b_hh
        if self.kind == "lstm":
            i, f, g, o = shapes.split(x + mixed, 4, 1)
            p_i, p_o, p_f = (0, 0, 0) if self.peepholes is None else shapes.split(self.peepholes, 3)
            (c,) = cell
            c = self._gate(0, f + p_f * c) * c + self._gate(0, i + p_i * c) * self._gate(1, g)
            return [self._gate(0, o + p_o * c) * _ACTIVATIONS[self.activations[2]](c), c]
        if self.kind == "gru":
            cut = 2 * h.shape[1]
            r, z = shapes.split(self._gate(0, (x + mixed)[:, :cut]), 2, 1)
            if self.resets_first:
                memory = (r * h) @ self.w_hh[cut:].T + self.b_hh[cut:]
            else:
                memory = r * mixed[:, cut:]
            return [(1 - z) * self._gate(1, x[:, cut:] + memory) + z * h]
        return [self._gate(0, x + mixed)]

    def _product(self, x: Expr, weight: Expr) -> Expr:
        return (self.before_product(x) if self.before_product else x) @ weight.T

    def _gate(self, which: int, x: Expr) -> Expr:
        bounded = x if self.bound is None else clip(x, -self.bound, self.bound)
        return _ACTIVATIONS[self.activations[which]](bounded)


def layer(kind: Kind, before_product: Callable[[Expr], Expr] | None = None) -> Row:
    def reordered(x: Expr) -> Expr:
        gates = shapes.split(x, len(_GATE_ORDER[kind]))
        return shapes.concat([gates[place] for place in _GATE_ORDER[kind]])

    def row(
        x: Expr,
        w: Expr,
        r: Expr,
        bias: Expr | None = None,
        lengths: Expr | None = None,
        h: Expr | None = None,
        c: Expr | None = None,
        peepholes: Expr | None = None,
        *,
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int = 0,  # the weights tell it
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Expr, ...]:
        choice("input_forget", input_forget, 0)
        both = (
            choice("direction", direction, "forward", "reverse", "bidirectional") == "bidirectional"
        )
        names = [choice("an activation", name.lower(), *_ACTIVATIONS) for name in activations]
        names, count = names or _USUAL[kind] * 2, len(_USUAL[kind])
        x, zero = x.swapaxes(0, layout), x.scalar(0)
        bias = zero.broadcast_to((1 + both, 2 * r.shape[1])) if bias is None else bias
        states = [
            zero.broadcast_to((2, x.shape[1], r.shape[2])) if s is None else s.swapaxes(0, layout)
            for s in ([h, c] if kind == "lstm" else [h])
        ]
        runs = []
        for way in range(1 + both):
            w_ih, w_hh, b_ih, b_hh = map(reordered, (w[way], r[way], *shapes.split(bias[way], 2)))
            cell = _Cell(
                *(kind, w_ih, w_hh, b_ih, b_hh),
                peepholes=None if peepholes is None else peepholes[way],
                activations=names[way * count : (way + 1) * count],
                bound=clip,
                resets_first=kind == "gru" and not linear_before_reset,
                before_product=before_product,
            )
            reverse = way == 1 or direction == "reverse"
            runs.append(cell.run(x, [state[way] for state in states], lengths, reverse))
        ys, *last = zip(*runs, strict=True)
        y = shapes.stack(ys, 1)
        return y.transpose(2, 0, 1, 3) if layout else y, *(shapes.stack(s, layout) for s in last)

    return row


ROWS: Mapping[str, Row] = {"LSTM": layer("lstm"), "GRU": layer("gru"), "RNN": layer("tanh")}
