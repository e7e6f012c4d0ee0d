"""Where `no_grad`, `stop_gradient` and `PyLayer` change a gradient."""

# ruff: noqa: SIM108  (the statement is what Paddle exports as a branch)

import paddle

from paddle_cases.case import model
from paddle_cases.control import MATRIX, STEPS, Base


class AfterBranch(Base):
    def forward(self, x):
        if x.sum() > 0:
            h = self.a(x)
        else:
            h = self.b(x)
        with paddle.no_grad():
            scale = paddle.exp(h)
        return self.c(h * scale)


class AfterLoop(Base):
    def forward(self, x):
        h, size = self.a(x), x.abs().max().detach()
        while size > 0.3:
            h = paddle.tanh(self.b(h))
            size = size * 0.5
        with paddle.no_grad():
            scale = paddle.exp(h)
        return self.c(h * scale)


class InBranch(Base):
    def forward(self, x):
        h = self.a(x)
        if x.abs().sum() > 0:
            with paddle.no_grad():
                scale = paddle.exp(h)
            h = h * scale
        else:
            h = self.b(h)
        return self.c(h)


class InLoop(Base):
    def forward(self, x):
        h, size = self.a(x), x.abs().max().detach()
        while size > 0.3:
            with paddle.no_grad():
                scale = paddle.exp(h)
            h = paddle.tanh(self.b(h * scale))
            size = size * 0.5
        return self.c(h)


class WholeBranch(Base):
    def forward(self, x):
        h = self.a(x)
        with paddle.no_grad():
            if x.abs().sum() > 0:
                scale = h
            else:
                scale = self.b(h)
            scale = scale * 2
        return self.c(h * scale)


class WholeLoop(Base):
    def forward(self, x):
        h = self.a(x)
        with paddle.no_grad():
            scale, size = h, x.abs().max()
            while size > 0.3:
                scale = paddle.tanh(self.b(scale))
                size = size * 0.5
        return self.c(h * scale)


class FlagOnBranch(Base):
    def forward(self, x):
        if x.abs().sum() > 0:
            scale = self.a(x)
        else:
            scale = self.b(x)
        scale.stop_gradient = True
        return self.c(x * scale)


class FlagOnLoop(Base):
    def forward(self, x):
        scale, size = self.a(x), x.abs().max().detach()
        while size > 0.3:
            scale = paddle.tanh(self.b(scale))
            size = size * 0.5
        scale.stop_gradient = True
        return self.c(x * scale)


class FromZeros(Base):
    def forward(self, x):
        h, size = paddle.zeros([x.shape[0], 6]), x.abs().max().detach()
        while size > 0.3:
            h = self.a(paddle.tanh(h)) + self.b(x)
            size = size * 0.5
        return self.c(paddle.tanh(h))


class ConstantSides(Base):
    def forward(self, x):
        if x.abs().sum() > 0:
            first, second = self.a(x), paddle.ones_like(x)
        else:
            first, second = paddle.ones_like(x), self.a(x)
        if x.abs().sum() < 0:
            third = paddle.ones([x.shape[0], 6])
        else:
            third = self.b(x)
        return self.c(paddle.tanh(first) * second * paddle.tanh(third))


class StoppedSide(Base):
    def forward(self, x):
        h = self.a(x)
        if x.abs().sum() > 0:
            with paddle.no_grad():
                scale = paddle.exp(h)
        else:
            scale = self.b(h)
        return self.c(h * scale)


class SumInLoop(Base):
    def forward(self, x):
        total = paddle.zeros([x.shape[0], 6])
        for step in range(x.shape[1]):
            total += self.a(x[:, step])
        return paddle.tanh(total), self.b(total)


class FlagOnPieces(Base):
    def forward(self, x):
        first, second, third = paddle.split(self.a(x), 3, 1)
        second.stop_gradient = True
        return self.c(paddle.concat([first * second, second, third], 1))


class Pieces(Base):
    def forward(self, x):
        h = self.a(x)
        with paddle.no_grad():
            first, second = paddle.unbind(h.reshape([-1, 2, 3]), 1)
            third, fourth = paddle.split(h, 2, 1)
            joined = paddle.concat([h, h], 1)
        return self.c(h * paddle.concat([second + first, fourth + third], 1) + joined[:, 3:9])


class AfterList(Base):
    def forward(self, x):
        states = []
        for step in range(x.shape[1]):
            states.append(self.a(x[:, step]))
        h = paddle.stack(states, 1)
        with paddle.no_grad():
            scale = paddle.exp(h)
        return self.c(h * scale)


class FromList(Base):
    def forward(self, x):
        states = []
        for step in range(x.shape[1]):
            states.append(self.a(x[:, step]))
        return self.c(paddle.tanh(states[1]) * paddle.tanh(paddle.concat(states, 1))[:, 6:12])


class InPlace(Base):
    def forward(self, x):
        h = self.a(x)
        filled = paddle.zeros_like(h)
        filled[:, :3] = h[:, 3:]
        with paddle.no_grad():
            scale = paddle.exp(filled)
        return self.c(filled * scale + h)


class Recurrent(Base):
    def __init__(self):
        super().__init__()
        self.rnn = paddle.nn.LSTM(6, 6)

    def forward(self, x):
        with paddle.no_grad():
            y, (h, c) = self.rnn(self.a(x))
        return self.c(self.b(x[:, 0]) * h[0] * c[0] + y[:, 0])


class Reverse(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, weight):
        y = paddle.tanh(x * weight)
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, y = ctx.saved_tensor()
        return -dy * y, (dy * x).sum(0)


class OwnBackward(Base):
    def forward(self, x):
        return self.c(Reverse.apply(self.a(x), self.b.bias))


class Step(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).astype("float32")

    @staticmethod
    def backward(ctx, dy):
        return dy


class StraightThrough(Base):
    def forward(self, x):
        return self.c(Step.apply(self.a(x)))


CASES = {
    "after_branch": model(AfterBranch, MATRIX, coupled=True),
    "after_loop": model(AfterLoop, MATRIX, coupled=True),
    "in_branch": model(InBranch, MATRIX, coupled=True),
    "in_loop": model(InLoop, MATRIX, coupled=True),
    "whole_branch": model(WholeBranch, MATRIX, coupled=True),
    "whole_loop": model(WholeLoop, MATRIX, coupled=True),
    "flag_on_branch": model(FlagOnBranch, MATRIX, coupled=True),
    "flag_on_loop": model(FlagOnLoop, MATRIX, coupled=True),
    "from_zeros": model(FromZeros, MATRIX, coupled=True),
    "constant_sides": model(ConstantSides, MATRIX, coupled=True),
    "stopped_side": model(StoppedSide, MATRIX, coupled=True),
    "sum_in_loop": model(SumInLoop, STEPS),
    "flag_on_pieces": model(FlagOnPieces, MATRIX),
    "pieces": model(Pieces, MATRIX),
    "after_list": model(AfterList, STEPS),
    "from_list": model(FromList, STEPS),
    "in_place": model(InPlace, MATRIX),
    "recurrent": model(Recurrent, STEPS),
    "own_backward": model(OwnBackward, MATRIX),
    "straight_through": model(StraightThrough, MATRIX),
}
