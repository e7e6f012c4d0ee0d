"""The cut never changes the answer: random programs, cuts, schedules and batches."""

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.scheduler.schedules import SCHEDULES
from support.models import Case, assert_same, gradients

WIDTH, CLASSES = 4, 7


def attend(x, other, w, b):
    q, k = ((one @ w).reshape(*x.shape[:2], 2, 2).transpose(0, 2, 1, 3) for one in (x, other))
    return ops.attention(q, k, q, causal=True).transpose(0, 2, 1, 3).reshape(x.shape)


STEPS = [
    attend,
    lambda x, other, w, b: ops.gelu(distrt.linear(x, w, b)) + other,
    lambda x, other, w, b: ops.tanh(x.reshape(-1, WIDTH) @ w.T).reshape(x.shape),
    lambda x, other, w, b: (
        (x.transpose(1, 0, 2).reshape(-1, WIDTH) @ w)
        .reshape(x.shape[1], -1, WIDTH)
        .transpose(1, 0, 2)
    ),
    lambda x, other, w, b: ops.layer_norm(x + other, b, w[0]),
    lambda x, other, w, b: x * ops.sigmoid(other) + b,
    lambda x, other, w, b: ops.softmax(x, axis=1) + other.mean(1, keepdims=True),
    lambda x, other, w, b: ops.concat([x[..., :1], other[:, ::-1, 1:]], -1),
    lambda x, other, w, b: ops.where(other > 0, x, ops.stop_gradient(other) * b),
    lambda x, other, w, b: x @ ops.tanh(w @ w),
    lambda x, other, w, b: ops.dropout(x, 0.3) + other,
]


def random_model(random, with_dropout):
    """Steps read any earlier value and any weight, which makes skips and ties."""
    count = random.integers(6, 12)
    choices = random.integers(1 << 30, size=(count, 3))

    def fn(p, ids):
        values = [ops.embedding(ids, p["table"])]
        for step, skip, weight in choices:
            apply = STEPS[step % (len(STEPS) - (not with_dropout))]
            w, b = p[f"w{weight % 4}"], p[f"b{weight % 3}"]
            values.append(apply(values[-1], values[skip % len(values)], w, b))
        return values[-1] @ p["table"].T

    shapes = {"table": (CLASSES, WIDTH)} | {f"w{i}": (WIDTH, WIDTH) for i in range(4)}
    shapes |= {f"b{i}": (WIDTH,) for i in range(3)}
    return fn, {name: random.normal(size=shape) * 0.6 for name, shape in shapes.items()}


def random_batch(random):
    ids, labels = random.integers(CLASSES, size=(2, random.integers(1, 10), random.integers(1, 5)))
    labels[random.random(labels.shape) < 0.3] = -100
    labels[-1, -1] = 0
    return (ids,), (labels,)


def random_settings(random):
    return {
        "workers": int(random.integers(1, 4)),
        "microbatches": int(random.integers(1, 7)),
        "schedule": str(random.choice(list(SCHEDULES))),
        "replicas": int(random.choice([1, 1, 2, 3])),
        "recompute": bool(random.integers(2)),
    }


@pytest.mark.parametrize("seed", range(40))
def test_gradients_equal_those_of_the_eager_tape(seed):
    random = np.random.default_rng(seed)
    case = Case(*random_model(random, False), *random_batch(random), ops.cross_entropy)
    expected = case.reference()
    assert_same(case.run(**random_settings(random)), expected)
    layer = case.layer()
    places = np.arange(1, len(layer.program(*case.inputs).block().get_op_list()))
    cuts = np.sort(random.choice(places, 3, replace=False)).tolist()
    with case.pipeline(layer, cuts=cuts, microbatches=3):
        loss = case.loss(layer(*case.inputs), *case.targets)
        loss.backward()
    assert_same((loss.item(), gradients(layer.parameters())), expected)


@pytest.mark.parametrize("seed", range(40, 70))
def test_training_equals_that_of_one_stage_on_whole_batches(seed):
    random = np.random.default_rng(seed)
    case = Case(*random_model(random, True), (), (), ops.cross_entropy)
    batches = [random_batch(random) for _ in range(3)]

    def train(**settings):
        layer = case.layer()
        optimizer = distrt.optim.SGD(layer.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
        with case.pipeline(layer, optimizer=optimizer, clip_norm=0.5, **settings) as pipeline:
            results = [pipeline.train_step(*batch) for batch in batches]
        return [(one.loss, one.grad_norm) for one in results], layer.state_dict()

    assert_same(train(**random_settings(random)), train(stages=1, microbatches=1))
