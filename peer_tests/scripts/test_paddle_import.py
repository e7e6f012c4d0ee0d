"""`from_paddle` gives what the dygraph layer gives, under its names and in its modes."""

import copy
import pickle

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import distrt
from distrt import errors
from peer_tests.scripts.paddle_recipes import (
    SPEC,
    Applying,
    Net,
    X,
    assert_like_paddle,
    assert_same,
    data,
)


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.first.bias.stop_gradient, self.second.bias.trainable = True, False
        self.register_buffer("scale", paddle.full([6], 2.0))
        self.register_buffer("shift", paddle.ones([6]), persistable=False)

    def forward(self, x):
        return self.second(self.first(x) * self.scale + self.shift)


def test_keys_ties_buffers_and_frozen_weights_are_kept(tmp_path):
    source = Tied()
    layer = distrt.from_paddle(source, SPEC)
    trained = {name for name, one in layer.parameters().items() if not one.stop_gradient}
    assert trained == {"first.weight", "unused.weight", "unused.bias"}
    assert_like_paddle(layer, source)

    other = Tied()
    paddle.save(other.state_dict(), str(tmp_path / "other.pdparams"))
    layer.set_state_dict(tmp_path / "other.pdparams")
    assert_same(layer(X), other(X))
    assert source.set_state_dict(layer.state_dict()) == ([], [])
    assert_same(source(X), other(X))


def test_a_frozen_weight_can_be_trained_later():
    source = Tied()
    layer = distrt.from_paddle(source, SPEC)
    source.first.bias.stop_gradient = layer.parameters()["first.bias"].stop_gradient = False
    assert_like_paddle(layer, source)


def test_cuts_name_sublayers():
    source = Net().eval()
    layer = distrt.from_paddle(source, SPEC)
    with distrt.Pipeline(layer, cuts=["body.1", "head"], cluster="inprocess") as pipeline:
        assert_like_paddle(layer, source)
        store = pipeline._session.store
        places = [[*store[f"{path}.weight"].placement] for path in ("body.0", "body.1", "head")]
    assert places == [[0], [1], [2]]


class Moody(Net):
    def forward(self, x):
        return super().forward(x) * (2 if self.training else 3) + (1 if self.head.training else 0)


def test_each_sublayer_keeps_its_mode_and_can_change_it():
    source = Moody()
    source.body[1].eval()
    layer = distrt.from_paddle(source, SPEC)
    assert layer.training
    assert_like_paddle(layer, source)
    for path, method in [("head", "eval"), ("", "train"), ("", "eval"), ("body", "train")]:
        getattr(layer, method)(path)
        getattr(source.get_sublayer(path) if path else source, method)()
        assert_like_paddle(layer, source)


def test_the_layers_own_train_method_decides():
    class Careful(Net):
        def train(self):
            super().train()
            self.body[1].eval()
            self.head.weight.stop_gradient = True

    source = Careful().eval()
    layer = distrt.from_paddle(source, SPEC).train()
    layer(X)
    assert not source.training
    assert not source.head.weight.stop_gradient
    source.train()
    assert_like_paddle(layer, source)


def test_dropout_that_ignores_the_mode_stays_on():
    source = Applying(lambda _, hidden: nn.functional.dropout(hidden, training=True)).eval()
    layer = distrt.from_paddle(source, SPEC)
    assert not np.array_equal(layer(X).numpy(), layer(X).numpy())


def test_the_source_is_left_alone_and_its_later_changes_do_not_count():
    source = nn.Sequential(Net(), nn.Dropout(0.5), nn.Linear(3, 3), nn.LeakyReLU(0.1))
    source(X).sum().backward()

    def look():
        tensors = source.state_dict().values()
        return (
            [(id(x), x.stop_gradient, x.numpy().tobytes(), repr(x.grad)) for x in tensors],
            [{k: id(v) for k, v in vars(one).items()} for one in source.sublayers(True)],
            pickle.dumps(paddle.get_rng_state()),
            (paddle.in_dynamic_mode(), paddle.base.framework._dygraph_tracer()._train_mode),
        )

    expected = copy.deepcopy(source).eval()
    source.train()
    before = look()
    layer = distrt.from_paddle(source, SPEC)
    layer.eval()(X)
    assert look() == before
    source[3]._negative_slope = 0.9
    source[2].weight.set_value(source[2].weight * 0)
    for one in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(one(X[:5]), expected(X[:5]))
    assert source[3]._negative_slope == 0.9


def test_inputs_and_outputs_keep_their_nesting():
    class Nested(Net):
        def forward(self, batch, scale, mask=None):
            y = self.head(batch["pair"][0] @ batch["pair"][1]) * scale
            y = y if mask is None else y * mask
            return {"scores": y, "more": [y.sum(), (y.argmax(1), None)]} if self.training else y

    source, pair = Nested(), [X, data(6, 8)]
    spec = [{"pair": [SPEC[0], pair[1]]}, 2.0, InputSpec([None, 3], "float32", "keep")]
    layer = distrt.from_paddle(source, spec)
    assert layer.function_info().input_names() == ["batch.pair.0", "batch.pair.1", "keep"]
    assert_same(layer({"pair": pair}), source({"pair": pair}, 2.0))
    mask = data(8, 3)
    assert_same(layer.eval()({"pair": pair}, mask=mask), source.eval()({"pair": pair}, 2.0, mask))
    with pytest.raises(errors.ArgumentError, match="scale"):
        layer({"pair": pair}, 3.0)
    with pytest.raises(errors.ShapeError):
        layer({"pair": [data(8, 5), pair[1]]})
