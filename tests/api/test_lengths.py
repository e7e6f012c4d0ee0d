"""Inputs of changing length. Every result is held against the eager tape at the true length."""

import functools

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.api.lengths import bucket_top
from distrt.errors import IndexRangeError
from distrt.tracing.custom_gradient import with_slope
from support.models import Case, assert_same, gradients, normal

ROWS, WIDTH = 4, 24  # as wide as the first bucket is long, so that sizes alone tell nothing
WARM_UP, LENGTHS = (41, 42), (19, 24, 17, 22)


def heads(x):
    return x.reshape(ROWS, -1, 2, WIDTH // 2).transpose(0, 2, 1, 3)


def attend(h, **options):
    return ops.attention(heads(h), heads(h * 0.5), heads(h + 1), **options)


def window(size):
    distance = np.arange(size)[:, None] - np.arange(size)
    return np.where((distance >= 0) & (distance < 3), 0, -np.inf)


def by_hand(h):
    weights = ops.softmax(h @ h.transpose(0, 2, 1) / 8 + window(h.shape[1]))
    return weights @ h + weights.sum(1)[..., None]


PADDED = {
    "each position alone": lambda h: ops.layer_norm(ops.gelu(h)),
    "causal attention": lambda h: attend(h, causal=True),
    "attention both ways": attend,
    "a sliding window": lambda h: attend(h, mask=window(h.shape[1])),
    "attention by hand": by_hand,
    "a mean": lambda h: h.mean(1),
    "a mean of flattened rows": lambda h: h.reshape(-1, WIDTH).mean(0),
    "a variance": lambda h: ops.var(h, 1),
    "flattened rows": lambda h: h.reshape(-1, WIDTH),
    "flattened rows and a constant": lambda h: (flat := h.reshape(-1, WIDTH)) + np.ones(flat.shape),
    "a scale by the length": lambda h: h / np.sqrt(h.shape[1]),
    "a ramp over the length": lambda h: h * np.linspace(0, 1, h.shape[1])[:, None],
    "a product over positions": lambda h: h.transpose(0, 2, 1) @ h,
    "extremes": lambda h: h.max(1) - h.min(1) + ops.argmax(h, 1),
    "a softmax over positions": lambda h: ops.softmax(h, 1) * ops.log_softmax(h, 1),
    "a running sum from the end": lambda h: ops.cumsum(h[:, ::-1], 1)[:, ::-1],
    "the first and the last": lambda h: h[:, 0] * h[:, -1] + h[:, -3:].sum(1),
    "indices from the end": lambda h: ops.take(h, np.array([-1, 2, -5]), 1),
    "a logarithm of differences": lambda h: ops.log((h[:, 1:] - h[:, :-1]) ** 2),
    "a quotient by differences": lambda h: h[:, 1:] / (1e-300 + abs(h[:, 1:] - h[:, :-1])) ** 0.1,
    "a roll": lambda h: ops.roll(h, 2, 1) * h,
    "both ends": lambda h: ops.concat([h[:, :2], h, h * 2, h[:, :1]], 1),
    "zeros at both ends": lambda h: ops.pad(h, [(0, 0), (1, 2), (0, 0)]),
    "a convolution": lambda h: ops.conv1d(h.transpose(0, 2, 1), np.ones((2, WIDTH, 3)), padding=1),
}
AS_THEY_ARE = {
    "a reshape that deals positions out": lambda h: (
        h.reshape(ROWS, WIDTH, -1) * np.arange(WIDTH)[:, None]
    ),
    "numbered flat rows": lambda h: (flat := h[..., 0].reshape(-1)) * np.arange(flat.size),
    "a sort": lambda h: ops.sort(h, 1),
    "a norm over positions": lambda h: ops.layer_norm(h.transpose(0, 2, 1)),
    "pooling": lambda h: ops.avg_pool1d(h.transpose(0, 2, 1), 2),
    "a branch on parity": lambda h: h * 2 if h.shape[1] % 2 else h + 2,
    "a longest length": lambda h: h if h.shape[1] != 23 else 1 / 0,
}
SOME = {
    "a branch on one length": lambda h: h * 2 if h.shape[1] == 19 else h,
    "a constant for one length": lambda h: h * (2 if h.shape[1] == 19 else 3),
    "a slice for one length": lambda h: h[:, 3 if h.shape[1] == 19 else 4],
    "every other position": lambda h: h[:, ::2],
    "the middle": lambda h: h[:, h.shape[1] // 2],
}


def plans_made(pipeline):
    return len(pipeline._session.plans._plans)


def warm_up(pipeline, batch_of, lengths=WARM_UP):
    for length in lengths:
        pipeline.plan(*batch_of(length))
    return plans_made(pipeline)


def differentiated(call, parameters, x):
    x = distrt.Tensor(x, stop_gradient=False)
    y = call(x)
    y.backward(np.random.default_rng(0).normal(size=y.shape))
    found = y.numpy(), gradients(parameters | {"x": x})
    for one in parameters.values():
        one.clear_grad()
    return found


@pytest.mark.parametrize("name", PADDED | AS_THEY_ARE | SOME)
def test_padding_changes_no_output_or_gradient(name):
    tail = (PADDED | AS_THEY_ARE | SOME)[name]
    case = Case(lambda p, x: tail(x @ p["w"]), normal(0, w=(3, WIDTH)), (), (), None)
    layer, tensors = case.layer(), case.tensors()
    with case.pipeline(layer, stages=1) as pipeline:
        before = warm_up(pipeline, lambda length: [np.ones((ROWS, length, 3))])
        for length in LENGTHS:
            (x,) = normal(length, x=(ROWS, length, 3)).values()
            expected = differentiated(lambda x: case.fn(tensors, x), tensors, x)
            assert_same(differentiated(layer, layer.parameters(), x), expected)
        made = plans_made(pipeline) - before
    assert made == 1 if name in PADDED else made == 4 if name in AS_THEY_ARE else 1 < made <= 4


STEPS = [
    lambda h, axis: ops.softmax(h, axis),
    lambda h, axis: ops.cumsum(h, axis) / 4,
    lambda h, axis: ops.flip(h, axis) * ops.tanh(h),
    lambda h, axis: h - h.mean(axis, keepdims=True) * h.max(axis, keepdims=True),
    lambda h, axis: ops.roll(h, -1, axis) / (1 + ops.exp(h)),
    lambda h, axis: ops.concat([h, ops.sin(h)], axis),
    lambda h, axis: ops.take(h, np.arange(1, h.shape[axis]), axis),
    lambda h, axis: h.swapaxes(axis, 0),
    lambda h, axis: ops.tanh(h.reshape(-1, h.shape[-1]) / h.size).reshape(h.shape) + h,
    lambda h, axis: h.reshape(h.shape[::-1]),
    lambda h, axis: ops.tanh(h @ h.swapaxes(1, 2) / 8),
    lambda h, axis: ops.pad(h, [(1, 1) if one == axis else (0, 0) for one in range(3)], value=2),
    lambda h, axis: h * np.cos(np.arange(h.size)).reshape(h.shape),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_keep_their_results_whether_or_not_they_are_padded(seed):
    random = np.random.default_rng(seed)
    steps = [(STEPS[random.integers(len(STEPS))], int(random.integers(1, 3))) for _ in range(4)]

    def fn(p, x):
        return functools.reduce(lambda h, step: step[0](h, step[1]), steps, x @ p["w"])

    case = Case(fn, normal(0, w=(3, WIDTH)), (), (), None)
    layer, tensors = case.layer(), case.tensors()
    for length in (25, 26, 19, 24):
        (x,) = normal(length, x=(2, length, 3)).values()
        expected = differentiated(lambda x: fn(tensors, x), tensors, x)
        assert_same(differentiated(layer, layer.parameters(), x), expected)


def language_model(dropout=0.0, positions=48):
    def fn(p, ids):
        x = ops.embedding(ids, p["table"]) + ops.embedding(np.arange(ids.shape[1]), p["places"])
        x = x + attend(x, causal=True).transpose(0, 2, 1, 3).reshape(x.shape)
        return ops.dropout(ops.tanh(x @ p["w"]), dropout) @ p["table"].T

    def loss(logits, labels):
        right = (ops.argmax(logits, -1) == labels).astype("float64").mean()
        return {"loss": ops.cross_entropy(logits[:, :-1], labels[:, 1:]), "accuracy": right}

    weights = normal(0, table=(11, WIDTH), places=(positions, WIDTH), w=(WIDTH, WIDTH))
    return Case(fn, weights, (), (), loss)


def text(length):
    ids, labels = np.random.default_rng(length).integers(11, size=(2, ROWS, length))
    labels[0, 5:] = -100
    return ids, labels


@pytest.mark.parametrize("split", [{"stages": 1}, {"stages": 2, "microbatches": 2, "replicas": 2}])
def test_steps_give_the_loss_metrics_and_gradients_of_the_true_length(split):
    case = language_model(positions=43)  # fewer than the top of the bucket of 43
    layer = case.layer()
    with case.pipeline(layer, **split) as pipeline:
        before = warm_up(pipeline, text)
        for length in (*LENGTHS, 43):
            (ids, labels), tensors = text(length), case.tensors()
            expected = case.loss(case.fn(tensors, distrt.Tensor(ids)), distrt.Tensor(labels))
            expected["loss"].backward()
            result = pipeline.forward_backward(ids, labels)
            assert_same(
                result.metrics | {"loss": result.loss}, {k: v.item() for k, v in expected.items()}
            )
            assert_same(gradients(layer.parameters()), gradients(tensors))
            for one in layer.parameters().values():
                one.clear_grad()
        assert plans_made(pipeline) == before + 2
        with pytest.raises(IndexRangeError):
            pipeline.forward_backward(*text(44))


def test_a_stream_gives_each_batch_its_own_length():
    case = language_model()
    batches = [text(length)[0] for length in (*WARM_UP, *LENGTHS)]
    with case.pipeline(stages=2, loss=None) as pipeline:
        for ids, logits in zip(batches, pipeline.map(batches), strict=True):
            assert_same(logits.numpy(), case.fn(case.tensors(), distrt.Tensor(ids)).numpy())
        assert plans_made(pipeline) == 3


def test_two_lengths_vary_apart_and_an_input_gets_its_gradient():
    def fn(p, x, memory):
        return ops.attention(heads(x @ p["w"]), heads(memory @ p["w"]), heads(memory @ p["v"]))

    def batch(pair):
        x, memory = normal(0, x=(ROWS, pair[0], 3), memory=(ROWS, pair[1], 3)).values()
        return [(distrt.Tensor(x), distrt.Tensor(memory, stop_gradient=False))]

    case = Case(fn, normal(0, w=(3, WIDTH), v=(3, WIDTH)), (), (), lambda y: (y * y).mean())
    with case.pipeline(stages=2, microbatches=2) as pipeline:
        before = warm_up(pipeline, batch, [(41, 50), (42, 60)])
        for pair in ((19, 30), (24, 25), (17, 32)):
            (ours,), (theirs,) = batch(pair), batch(pair)
            (loss := case.loss(fn(case.tensors(), *theirs))).backward()
            assert_same(pipeline.forward_backward(ours).loss, loss.item())
            assert_same(ours[1].grad.numpy(), theirs[1].grad.numpy())
        assert plans_made(pipeline) == before + 2  # with and without earlier gradients


def test_a_backward_pass_of_the_models_own_never_sees_the_padding():
    def fn(p, x):
        h = x * p["w"]
        return with_slope(h * 2, h, lambda dy: dy + 1 + (dy + h).sum())

    layer = distrt.trace(fn, {"w": np.ones(())})
    with distrt.Pipeline(layer, stages=1, cluster="inprocess") as pipeline:
        warm_up(pipeline, lambda length: [np.ones(length)])
        for length in LENGTHS:
            layer(np.ones(length)).sum().backward()
            assert layer.parameters()["w"].grad.item() == length * (2 + 2 * length)
            layer.parameters()["w"].clear_grad()
        assert plans_made(pipeline) == 3


def test_an_index_past_the_real_end_is_still_an_error():
    layer = distrt.trace(lambda p, x, at: ops.take(x * p["w"], at, 0), {"w": np.ones(())})
    for length in (*WARM_UP, 19):
        assert layer(np.arange(float(length)), [-1]).item() == length - 1
    for at in (19, -20):
        with pytest.raises(IndexRangeError):
            layer(np.arange(19.0), [at])


def test_a_tensor_from_around_the_function_is_followed():
    gain = distrt.Tensor(1.0)
    layer = distrt.trace(lambda p, x: (x * p["w"] * gain).mean(), {"w": np.ones((), "float32")})
    for number, length in enumerate((*WARM_UP, *LENGTHS, *LENGTHS)):
        gain.set_value(float(number))
        assert layer(np.ones(length, "float32")).item() == pytest.approx(number)


def test_dropout_keeps_its_rate_and_its_mean():
    layer = distrt.trace(lambda p, x: ops.dropout(x * p["w"], 0.25), {"w": np.ones(())})
    for length in (*WARM_UP, 17):
        y = layer(np.ones((16, length, 16, 16))).numpy()
    assert set(np.unique(y)) == {0, 4 / 3}
    np.testing.assert_allclose(y.mean((0, 2, 3)), 1, atol=0.05)  # over five standard deviations


def test_neither_the_cut_nor_a_resumed_run_changes_the_masks(tmp_path):
    def losses(lengths, **settings):
        layer = (case := language_model(dropout=0.5)).layer()
        optimizer = distrt.optim.SGD(layer.parameters(), lr=0.1)
        with case.pipeline(layer, optimizer=optimizer, **settings) as pipeline:
            return [pipeline.train_step(*text(length)).loss for length in lengths]

    first = losses(WARM_UP, stages=1, checkpoint_dir=tmp_path)
    rest = losses(LENGTHS, stages=2, microbatches=3, checkpoint_dir=tmp_path)
    assert_same(first + rest, losses((*WARM_UP, *LENGTHS), stages=1))


def test_a_length_that_only_just_fits_runs_unpadded():
    def batch(length):
        return [np.ones((4, length, 16, 16))]

    case = Case(lambda p, x: ops.tanh(x @ p["w"]) @ p["w"], normal(0, w=(16, 16)), (), (), ops.mean)
    settings = {"stages": 1, "microbatches": 1, "recompute": False}
    with case.pipeline(**settings) as pipeline:
        pipeline.forward_backward(*batch(17))
        (needed,) = pipeline.plan(*batch(19)).peak_bytes
    with case.pipeline(memory_limit=int(needed * 1.05), **settings) as pipeline:
        for length in (17, 18, 19):
            loss = case.loss(case.fn(case.tensors(), distrt.Tensor(*batch(length))))
            assert_same(pipeline.forward_backward(*batch(length)).loss, loss.item())


def test_buckets_waste_at_most_an_eighth_and_are_few():
    sizes = np.arange(64, 4097)
    tops = np.array([bucket_top(int(size)) for size in sizes])
    assert ((sizes <= tops) & (tops <= sizes * 1.125)).all()
    assert len(set(tops)) == 49
    assert {512, 1024, 2048} <= set(tops)
