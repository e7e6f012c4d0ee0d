"""Run a Paddle script with and without the added line, and compare."""

import contextlib
import dataclasses

import numpy as np
import paddle
from numpy.testing import assert_allclose
from paddle import nn
from paddle.static import InputSpec

import distrt

SPEC = [InputSpec([None, 6], "float32")]


def data(*shape, seed=0, dtype="float32"):
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


X, Z = data(8, 6), data(5, 6, seed=1)


def prepared(layer, **settings):
    return distrt.paddle.prepare(layer, SPEC, stages=2, cluster="inprocess", **settings)


def gradients(model):
    found = model.named_parameters()
    return {name: None if one.grad is None else one.grad.numpy() for name, one in found}


def stepper(model):
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters(), weight_decay=0.1)

    def step(loss=None):
        loss = model(X).square().mean() if loss is None else loss
        loss.backward()
        seen = float(loss), gradients(model)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        return seen

    return step


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8, bias_attr=False), nn.BatchNorm1D(8), nn.Tanh())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x))


class Applying(nn.Layer):
    """`function(self, hidden)` between two linear layers."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(6, 6), nn.Linear(6, 3), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)))


@dataclasses.dataclass
class Output:
    scores: paddle.Tensor
    others: dict
    rows: int


class Heads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.main, self.side = nn.Linear(6, 6), nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x, extra=None, scale=1.0):
        hidden = self.body(x if extra is None else x + extra["a"][0]) * scale
        scores = self.main(hidden)
        others = {"side": self.side(hidden), "best": scores.argmax(1), "fixed": hidden.detach()}
        return Output(scores, others, x.shape[0])

    def loss(self, x):
        return self(x).scores.square().mean()


class Points(paddle.io.Dataset):
    def __init__(self, count, shape=(6,), dtype="float32"):
        random = np.random.default_rng(count)
        self.x = random.standard_normal((count, *shape)).astype(dtype)
        self.y = self.x.reshape(count, -1)[:, :3].argmax(1)[:, None]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def state_of(layer):
    return {key: tensor.numpy().copy() for key, tensor in layer.state_dict().items()}


def assert_same(actual, expected, tolerance=1e-4, what=""):
    if isinstance(expected, dict):
        assert list(actual) == list(expected), what
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{what} {key}")
    elif isinstance(expected, list | tuple):
        for place, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, tolerance, f"{what} {place}")
    elif expected is None or actual is None:
        assert actual is expected, what
    else:
        assert_allclose(actual.numpy() if hasattr(actual, "numpy") else actual,
                        expected.numpy() if hasattr(expected, "numpy") else expected,
                        rtol=tolerance, atol=tolerance / 10, err_msg=what)  # fmt: skip


def assert_runs_unchanged(script, build=Net, spec=SPEC, tolerance=1e-4, **settings):
    """`script(layer, line)` returns what it saw. Weights are read from its own layer."""
    settings = {"stages": 2, "cluster": "inprocess", **settings}
    seen = []
    with contextlib.ExitStack() as stack:

        def line(layer):
            return stack.enter_context(distrt.paddle.prepare(layer, spec, **settings))

        for added in (lambda layer: layer, line):
            paddle.seed(0)
            np.random.seed(0)
            with paddle.utils.unique_name.guard():
                layer = build()
                seen.append({"seen": script(layer, added), "weights": state_of(layer)})
    assert_same(seen[1], seen[0], tolerance)
    return seen[1]["seen"]


def assert_like_paddle(layer, source, x=X):
    """Outputs, gradients and statistics, of two calls."""
    for _ in range(2):
        expected, actual = source(x), layer(x)
        assert_same(actual, expected)
        expected.square().sum().backward()
        (actual * actual).sum().backward()
    for name, one in source.named_parameters():
        ours = layer.parameters()[name].grad
        if one.grad is not None or ours is not None:
            assert_same(ours, one.grad, 1e-3, name)
    assert_same(dict(sorted(layer.state_dict().items())), dict(sorted(state_of(source).items())))


def classify(layer, line, dataset, rate=0.1, epochs=2, each_step=None, **loading):
    """A usual dygraph recipe. Its last batch is smaller."""
    loader = paddle.io.DataLoader(dataset, batch_size=8, shuffle=True, **loading)
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(rate, T_max=epochs * len(loader))
    optimizer = paddle.optimizer.Momentum(
        schedule,
        parameters=layer.parameters(),
        use_nesterov=True,
        weight_decay=paddle.regularizer.L2Decay(1e-2),
        grad_clip=nn.ClipGradByGlobalNorm(1.0),
    )
    model = line(layer)
    accuracy, seen = paddle.metric.Accuracy(), []
    for _ in range(epochs):
        model.train()
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            if each_step:
                each_step(model)
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
            seen.append(float(loss))
        model.eval()
        accuracy.reset()
        with paddle.no_grad():
            for x, y in loader:
                accuracy.update(accuracy.compute(model(x), y))
        seen.append(accuracy.accumulate())
    return seen
