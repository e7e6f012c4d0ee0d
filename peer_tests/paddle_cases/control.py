"""Python's branches, loops and lists, as Paddle converts them."""

# ruff: noqa: SIM108  (the statement is what Paddle exports as a branch)

import paddle
from paddle import nn

from paddle_cases.case import floats, ids, model

MATRIX, STEPS = floats("B", 6), floats("B", "T", 6)


class Base(nn.Layer):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)


class EarlyReturn(Base):
    def forward(self, x):
        h = self.a(x)
        if h.abs().mean() > 100:
            return self.b(h)
        if h.abs().mean() > 0.01:
            return self.c(h) * 2
        return h


class OneSided(Base):
    def forward(self, x):
        h = self.a(x)
        if h.abs().max() > 0.1 and x.sum() < 1000:
            scaled = self.b(h)
            h = h + scaled
        return self.c(h)


class OnShape(Base):
    def forward(self, x):
        h = self.a(x)
        if x.shape[1] > 4:
            h = h[:, :4]
        else:
            h = self.b(h)
        return self.c(h)


class Collect(Base):
    def forward(self, x):
        state, states = paddle.zeros([x.shape[0], 6]), []
        for step in range(x.shape[1]):
            state = paddle.tanh(self.a(x[:, step]) + self.b(state))
            states.append(state)
        return self.c(paddle.stack(states, 1))


class FillSlices(Base):
    def forward(self, x):
        filled, state = paddle.zeros_like(x), x[:, 0]
        for step in range(x.shape[1]):
            state = paddle.tanh(self.a(state) + x[:, step])
            filled[:, step] = state
        return self.b(filled)


class Break(Base):
    def forward(self, x):
        h, size = self.a(x), x.abs().mean().detach()
        for _ in range(paddle.to_tensor(10)):
            h = paddle.tanh(self.b(h))
            size = size * 0.5
            if size < 0.1:
                break
        return self.c(h)


class BranchInLoop(Base):
    def forward(self, x):
        h, size = x, x.abs().max().detach()
        while size > 0.3:
            if size > 1:
                h = paddle.tanh(self.a(h))
            else:
                h = h + self.b(h)
            size = size * 0.6
        return self.c(h)


class NestedLoops(Base):
    def forward(self, x, counts):
        h = self.c(x)
        for _ in range(counts[0]):
            for _ in range(counts[1]):
                h = paddle.tanh(self.a(h))
            h = h + self.b(h)
        return h


class ReadByCounter(Base):
    def forward(self, x, count):
        state = self.b(x[:, 0])
        filled = paddle.zeros_like(x)
        for step in range(count):
            state = paddle.tanh(self.a(state) + x[:, step])
            filled[:, step] = state
        return self.c(filled), state


class Growing(Base):
    def forward(self, x):
        made = x[:, :1]
        while made.shape[1] < x.shape[1]:
            made = paddle.concat([made, paddle.tanh(self.a(made.mean(1, keepdim=True)))], 1)
        return self.b(made)


class SetInLoop(Base):
    def forward(self, x):
        size, h = x.abs().max().detach(), self.c(x)
        total = 0.0
        while size > 0.3:
            h = paddle.tanh(self.a(h))
            total = total + h.mean()
            size = size * 0.5
        return self.b(h) * total


class Asserting(Base):
    def forward(self, x):
        assert x.shape[1] > 0, "expected a step"
        return self.b(self.a(x)), {"mean": x.mean(1), "input": x * 1}


CASES = {
    "early_return": model(EarlyReturn, MATRIX, coupled=True),
    "one_sided": model(OneSided, MATRIX, coupled=True),
    "on_shape": model(OnShape, STEPS),
    "collect": model(Collect, STEPS),
    "fill_slices": model(FillSlices, STEPS),
    "break": model(Break, MATRIX, coupled=True),
    "branch_in_loop": model(BranchInLoop, MATRIX, coupled=True),
    "nested_loops": model(NestedLoops, MATRIX, ids(4, 2, low=2)),
    "read_by_counter": model(ReadByCounter, STEPS, ids(6, low=3)),
    "growing": model(Growing, STEPS),
    "set_in_loop": model(SetInLoop, MATRIX, coupled=True),
    "asserting": model(Asserting, STEPS),
}
