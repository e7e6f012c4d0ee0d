"""A completion depends on the weights, its prompt and the seed, and on nothing else."""

import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distrt
from distrt.errors import (
    ClosedError,
    ClusterError,
    DoesNotFitError,
    GenerationError,
    WorkerLostError,
)
from distrt.generation.batching import Batcher
from support import language
from support.hooks import hook
from support.language import PROMPTS, assert_follow_the_model, pipeline, train

OPTIONS = {"max_new_tokens": 20, "temperature": 1.0, "seed": 3}


@functools.cache
def alone():
    layer = language.layer()
    return [layer.generate([prompt], **OPTIONS)[0] for prompt in PROMPTS]


@pytest.fixture
def steps(monkeypatch):
    """The positions in each step, without its padding, and how many steps were then in flight."""
    seen, next_batch = [], Batcher.next_batch

    def noting(batcher):
        if batch := next_batch(batcher):
            positions = batch.inputs["@positions"]
            seen.append((positions[positions >= 0].tolist(), len(batcher.in_flight), batcher))
        return batch

    monkeypatch.setattr(Batcher, "next_batch", noting)
    return seen


def test_the_numbers_are_those_of_one_uncached_pass():
    assert_follow_the_model(language.layer(), alone())
    assert {(len(one.tokens), one.finish_reason, one.text) for one in alone()} == {
        (20, "length", None)
    }
    assert [one.prompt_tokens for one in alone()] == PROMPTS


def test_greedy_takes_the_likeliest_token_up_to_the_end_of_the_context():
    layer = language.layer(np.float64)
    (one,) = layer.generate([PROMPTS[1]], max_new_tokens=language.CONTEXT - 5)
    assert layer.training
    expected = language.logprobs(layer, PROMPTS[1] + one.tokens)[4:-1]
    assert one.tokens == expected.argmax(1).tolist()
    np.testing.assert_allclose(one.logprobs, expected.max(1), rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    "settings",
    [
        {"stages": 1, "threads": 2},
        {"stages": 2, "optimizer": None},
        {"stages": 3, "cache_tokens": 64},
        {"stages": 4, "schedule": "interleaved"},
        {"cuts": ["b1.q"], "replicas": 2},
    ],
    ids=str,
)
def test_neither_the_batch_nor_the_cut_changes_a_bit(settings):
    with pipeline(language.layer(), **settings) as running:
        assert running.generate(PROMPTS * 4, **OPTIONS) == alone() * 4


@pytest.mark.parametrize("shards", [2, 3])
def test_shards_divide_the_cache_and_the_batch_changes_no_bit(shards):
    layer = language.layer()
    with pipeline(layer, tensor_parallel=shards, stages=1) as running:
        train(running)
        together = running.generate(PROMPTS, **OPTIONS)
        assert running.generate(PROMPTS[2:3], **OPTIONS) == together[2:3]
        caches = [sizes["cache"] for sizes in running._session.recent_plan.buffers]
        assert sum(caches) == 4096 * 2 * 2 * language.KEY_HEADS * language.DIM * 4
    assert_follow_the_model(layer, together)


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"), [(np.float32, "bfloat16", 0.5), (np.float64, None, 1e-10)]
)
def test_other_types_keep_their_bits_too(dtype, precision, tolerance):
    layer = language.layer(dtype)
    with pipeline(layer, stages=2, precision=precision) as running:
        together = running.generate(PROMPTS, **OPTIONS)
    with pipeline(layer, stages=1, precision=precision) as running:
        assert running.generate(PROMPTS[2:3], **OPTIONS) == together[2:3]
    assert_follow_the_model(layer, together, tolerance)


def test_a_long_prompt_goes_in_pieces_while_others_go_on(steps, monkeypatch):
    expected = alone()
    monkeypatch.setattr("distrt.generation.batching.SIZES", (1, 8))
    steps.clear()
    assert language.layer().generate(PROMPTS[1:3], **OPTIONS) == expected[1:3]
    assert [positions for positions, *_ in steps[:2]] == [
        [0, 1, 2, 3, 4, 0, 1, 2],
        [5, 3, 4, 5, 6, 7, 8, 9],
    ]


def test_the_pieces_of_one_prompt_are_in_flight_together(steps, monkeypatch):
    monkeypatch.setattr("distrt.generation.batching._LEAST_PIECE", 4)
    layer = language.layer()
    with pipeline(layer, stages=2) as running:
        completions = running.generate([[1, 2] * 32], max_new_tokens=1)
    assert [(len(positions), count) for positions, count, _ in steps] == [(32, 1), (32, 2)]
    assert_follow_the_model(layer, completions)


def test_each_stage_of_each_replica_has_a_step_in_flight(steps):
    with pipeline(language.layer(), stages=2, replicas=2) as running:
        running.generate([[n] for n in range(8)], max_new_tokens=5)
    assert [len(positions) for positions, *_ in steps] == [2] * 20
    assert [in_flight for _, in_flight, _ in steps[4:]] == [2] * 16
    assert len({batcher for *_, batcher in steps}) == 2


def test_requests_wait_for_room_and_a_stream_that_is_left_frees_its_pages(steps):
    with pipeline(language.layer(), stages=1, cache_tokens=32) as running:
        indices = [index for index, _ in running.stream([[1], [2], [3]], max_new_tokens=3)]
        assert indices == [0, 1, 0, 1, 0, 1, 2, 2, 2]
        for _ in running.stream([[1]], max_new_tokens=30):
            break
        steps.clear()
        running.generate([[2]], max_new_tokens=30)
    assert len(steps) == 30


def test_streams_and_threads_share_steps(steps):
    layer, expected = language.layer(), alone()
    first, second = (layer.stream([prompt], **OPTIONS) for prompt in PROMPTS[:2])
    steps.clear()
    pairs = [(a, b) for (_, a), (_, b) in zip(first, second, strict=True)]
    assert pairs == list(zip(expected[0].tokens, expected[1].tokens, strict=True))
    assert len(steps) == 21
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(lambda one: layer.generate([one], **OPTIONS)[0], PROMPTS)) == expected


@pytest.mark.parametrize(
    "settings", [{"stages": 2}, {"stages": 1, "replicas": 2, "shard_optimizer": True}], ids=str
)
def test_generation_sees_each_update_and_leaves_training_as_it_was(settings):
    layer, losses = language.layer(), []
    with pipeline(layer, **settings) as running:
        for _ in range(2):
            running.generate(PROMPTS[:1], max_new_tokens=2)
            losses.append(train(running))
            completions = running.generate(PROMPTS[:2], **OPTIONS)
            assert_follow_the_model(distrt.trace(language.model(), layer.state_dict()), completions)
    with pipeline(language.layer(), **settings) as running:
        np.testing.assert_allclose(losses, [train(running), train(running)], 1e-6)


@pytest.mark.parametrize(
    "change", ["step", "assignment", "restore", "other call", "eager call", "growth"]
)
def test_an_open_stream_goes_on_with_the_latest_weights(change, tmp_path):
    layer, prompt = language.layer(), PROMPTS[1]
    with pipeline(layer, stages=2) as running:
        running.save(tmp_path / "start")
        train(running)
        stream = running.stream([prompt, [4]], max_new_tokens=16)
        before = [token for index, token in itertools.islice(stream, 8) if index == 0]
        {
            "step": lambda: train(running),
            "assignment": lambda: layer.set_state_dict(language.weights()),
            "restore": lambda: running.restore(tmp_path / "start"),
            "other call": lambda: running.eval_step(*np.ones((2, 64, 90), int)),
            "eager call": lambda: layer(np.ones((2, 9), int)).sum().backward(),
            "growth": lambda: running.stream([[1]] * 60, max_new_tokens=90),
        }[change]()
        after = [token for index, token in stream if index == 0]
    expected = language.logprobs(layer, prompt + before + after)[len(prompt + before) - 1 : -1]
    assert after == expected.argmax(1).tolist()


@pytest.mark.parametrize("error", [WorkerLostError("gone"), KeyboardInterrupt()], ids=repr)
def test_a_fault_in_the_middle_changes_no_completion(error, monkeypatch):
    expected, calls = alone(), itertools.count()
    with pipeline(language.layer(), stages=2) as running:
        cluster = running._session.rpc.cluster
        running.generate(PROMPTS, **OPTIONS)
        wait = cluster.wait

        def failing(handles, seconds):
            if next(calls) == 9:
                raise error
            return wait(handles, seconds)

        monkeypatch.setattr(cluster, "wait", failing)
        if isinstance(error, KeyboardInterrupt):
            with pytest.raises(KeyboardInterrupt):
                running.generate(PROMPTS, **OPTIONS)
        assert running.generate(PROMPTS, **OPTIONS) == expected
        assert running._session.recovery.failures == isinstance(error, WorkerLostError)


def test_fewer_workers_go_on_with_a_cache_that_fits_them():
    settings = {"stages": 2, "optimizer": None, "memory_limit": "800KiB"}
    with pipeline(language.layer(), **settings) as running:
        stream = running.stream(PROMPTS[:1], **OPTIONS)
        tokens = [next(stream)[1] for _ in range(5)]
        before = sum(sizes["cache"] for sizes in running._session.recent_plan.buffers)
        cluster = running._session.rpc.cluster
        restart = cluster.restart

        def lost(handles, seconds):
            del cluster.wait
            raise WorkerLostError("gone")

        def only_one(config, count, seconds):
            if count > 1:
                raise ClusterError("no room")
            restart(config, count, seconds)

        cluster.wait, cluster.restart = lost, only_one
        tokens += [token for _, token in stream]
        (sizes,) = running._session.recent_plan.buffers
    assert sizes["cache"] < before
    assert tokens == alone()[0].tokens


def test_a_failing_kernel_fails_only_its_call():
    fails = threading.Event()
    op = hook(lambda x: 1 / (not fails.is_set()))
    layer = language.layer(between=lambda x: op(x.reshape(-1, language.WIDTH)).reshape(x.shape))
    with pipeline(layer, stages=2, optimizer=None) as running:
        expected = running.generate(PROMPTS[:2], **OPTIONS)
        fails.set()
        with pytest.raises(Exception, match="division by zero"):
            running.generate(PROMPTS[:2], **OPTIONS)
        fails.clear()
        assert running.generate(PROMPTS[:2], **OPTIONS) == expected


def test_a_stop_token_ends_a_completion_and_is_its_last():
    tokens = alone()[1].tokens
    (one,) = language.layer().generate(PROMPTS[1:2], stop=[tokens[6]], **OPTIONS)
    assert (one.tokens, one.finish_reason) == (tokens[: tokens.index(tokens[6]) + 1], "stop")


def test_seeds_draw_tokens_as_often_as_the_model_expects():
    layer, count = language.layer(), 2048
    completions = layer.generate([[3]] * count, max_new_tokens=1, temperature=2, seed=range(count))
    weights = np.exp(language.logprobs(layer, [3])[0] / 2)
    shares = np.bincount([one.tokens[0] for one in completions], minlength=language.WORDS) / count
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.04)
    greedy = layer.generate([[3]], max_new_tokens=1)
    for limit in ({"top_k": 1}, {"top_p": 1e-6}):
        assert layer.generate([[3]], max_new_tokens=1, temperature=9, **limit) == greedy


def test_logits_that_are_not_finite_are_an_error_and_spoil_no_later_request():
    weights = language.weights()
    weights["positions"][9] = np.nan
    layer = distrt.trace(language.model(), weights)
    with pytest.raises(GenerationError, match="logits for prompt 1 are not finite"):
        layer.generate([[1], PROMPTS[1]], max_new_tokens=7)
    (one,) = layer.generate(PROMPTS[:1], **OPTIONS | {"max_new_tokens": 5})
    assert one.logprobs == alone()[0].logprobs[:5]


def test_the_cache_fits_the_memory_that_training_leaves():
    with pipeline(language.layer(), stages=1, memory_limit="600KiB") as running:
        train(running)
        assert running.generate(PROMPTS[:2], **OPTIONS) == running.generate(PROMPTS[:2], **OPTIONS)
        assert 0 < running._session.recent_plan.buffers[0]["cache"] < 300 * 1024


@pytest.mark.parametrize(
    ("tokens", "message"), [(2400, "2400 tokens .* there is room for"), (4000, "cache of 4000")]
)
def test_a_cache_that_does_not_fit_is_refused(tokens, message):
    tight = {"stages": 1, "memory_limit": "600KiB", "cache_tokens": tokens}
    with pipeline(language.layer(), **tight) as running, pytest.raises(DoesNotFitError) as caught:
        running.generate(PROMPTS, **OPTIONS)
    caught.match(message)


@pytest.mark.parametrize("is_eager", [False, True])
def test_the_cache_and_the_activations_of_training_do_not_add_up(is_eager):
    def peak(generates):
        layer, ids = language.layer(), np.ones((32, 64), int)
        with pipeline(layer, stages=1, microbatches=1, cache_tokens=1 << 14) as running:
            for _ in range(2):
                if generates:
                    running.generate([[1]], max_new_tokens=2)
                if is_eager:
                    layer(ids).sum().backward()
                else:
                    running.train_step(ids, ids)
            return running._session.rpc.cluster.statuses()[0].peak_bytes

    cache = (1 << 14) * 2 * 2 * language.KEY_HEADS * language.DIM * 4
    assert cache < peak(True) < peak(False) + cache / 4


def test_a_closed_pipeline_ends_its_streams_and_leaves_the_layer_able():
    layer = language.layer()
    with pipeline(layer, stages=2) as running:
        stream = layer.stream(PROMPTS, **OPTIONS)
        assert next(stream) == (0, alone()[0].tokens[0])
    with pytest.raises(ClosedError):
        list(stream)
    with pytest.raises(ClosedError):
        running.generate(PROMPTS, **OPTIONS)
    assert layer.generate(PROMPTS[:1], **OPTIONS) == alone()[:1]
