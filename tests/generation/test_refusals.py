"""Bad requests, and models that a cache would get wrong."""

import math

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.errors import ArgumentError, GenerationError
from support import language
from support.language import CONTEXT, WORDS, causal, windowed


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "prompt 1 is empty"),
        ([""], {}, "prompt 0 is empty"),
        ([[1, WORDS]], {}, f"prompt 0 to be from 0 to {WORDS - 1}, got {WORDS}"),
        ([[-1]], {}, "got -1"),
        ([[1 << 70]], {}, "token ids of prompt 0"),
        ([[1.0]], {}, "prompt 0 to be a list of token ids"),
        ([None], {}, "prompt 0 to be a list of token ids"),
        ("Hello", {}, "Put a single one in a list"),
        ([1, 2], {}, "Put a single one in a list"),
        ([{"role": "user", "content": "Hello"}], {}, "Put a single one in a list"),
        ({"input_ids": [[1]]}, {}, "Give a tokenizer's input_ids"),
        (["Hello"], {}, "no tokenizer"),
        ([[1, 2]], {"max_new_tokens": CONTEXT}, f"does not take {CONTEXT + 2} tokens"),
        ([[1]], {"max_new_tokens": 10**9}, "at most"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"temperature": math.nan}, "temperature"),
        ([[1]], {"top_k": 0}, "top_k"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"seed": [1, 2]}, "one for each of the 1 prompts"),
        ([[1]], {"stop": ["."]}, "stop to be a list of token ids"),
        ([[1]], {"stop": 2}, "stop to be a list of token ids"),
    ],
)
def test_a_bad_request_is_refused_before_a_worker_starts(prompts, options, message):
    layer = language.layer()
    for call in (layer.generate, layer.stream):
        with pytest.raises(ArgumentError, match=message):
            call(prompts, **{"max_new_tokens": 3} | options)
    assert layer._session._rpc is None


def test_a_request_must_fit_the_cache():
    with language.pipeline(language.layer(), stages=1, cache_tokens=16) as pipeline:
        assert pipeline.generate([], max_new_tokens=50) == []
        with pytest.raises(ArgumentError, match="come to 51, which is more than cache_tokens=16"):
            pipeline.generate([[1]], max_new_tokens=50)


def test_arrays_are_prompts_too():
    layer, ids = language.layer(), [[1, 2], [3, 4]]
    expected = layer.generate(ids, max_new_tokens=2)
    for prompts in (np.array(ids, np.int32), distrt.Tensor(ids), map(tuple, ids)):
        assert layer.generate(prompts, max_new_tokens=2) == expected


def masked(mask):
    def attention(p, q, k, v):
        i = np.arange(q.shape[2])
        return ops.attention(q, k, v, mask(i[:, None], i).astype(np.float32))

    return {"attentions": (causal, attention)}


def hiding(seen):
    return masked(lambda i, j: np.where(seen(i, j), 0, -np.inf))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (hiding(lambda i, j: j <= i + 1), "attention at b1.* lets a token see later ones"),
        (hiding(lambda i, j: (j <= i) | (j == 20)), "lets a token see later ones"),
        (hiding(lambda i, j: (j <= i) & (i - j != 19)), "neither causal nor a window"),
        (masked(lambda i, j: np.where(j <= i, 0.1 * (j - i), -np.inf)), "as ALiBi does"),
        ({"between": lambda x: ops.cumsum(x, 1)}, "cumsum at b0.* mixes tokens"),
        ({"between": lambda x: x - x.mean(1, keepdims=True)}, "sum at b0.* mixes tokens"),
        ({"between": lambda x: x / x.shape[1]}, "computes something else in a sequence of"),
        ({"between": lambda x: x if x.shape[1] < 20 else -x}, "computes something else"),
        (
            {"between": lambda x: x * np.linspace(0, 1, x.shape[1], dtype=x.dtype)[:, None]},
            "computes something else",
        ),
        ({"between": lambda x: ops.dropout(x, 0.5, training=True)}, "random even in eval mode"),
        ({"attentions": ()}, "no causal attention"),
    ],
)
def test_a_model_that_cannot_be_shown_right_is_refused_by_name(parts, message):
    with pytest.raises(GenerationError, match=message):
        language.layer(**parts).generate([[1, 2]], max_new_tokens=30)


def test_a_model_that_changes_at_some_length_works_below_it():
    layer = language.layer(between=lambda x: x if x.shape[1] <= 20 else -x)
    language.assert_follow_the_model(language.layer(), layer.generate([[1, 2]], max_new_tokens=19))
    with pytest.raises(GenerationError, match="sequence of 21 tokens"):
        layer.generate([[1, 2]], max_new_tokens=20)


def test_attention_in_chunks_is_a_window_too():
    layer = language.layer(**hiding(lambda i, j: (j <= i) & (i // 9 == j // 9)))
    language.assert_follow_the_model(layer, layer.generate([[1, 2]], max_new_tokens=30))


def test_a_window_is_found_in_a_mask_that_is_too_large_to_fold(monkeypatch):
    monkeypatch.setattr("distrt.tracing.trace._FOLD_LIMIT", 200)
    monkeypatch.setattr("distrt.generation.masks._BAND", 200)

    def attention(p, q, k, v):
        i = ops.cumsum(np.ones(q.shape[2], int), 0)
        return ops.attention(q, k, v, (i <= i[:, None]) & (i > i[:, None] - 13))

    layer = language.layer(attentions=(attention, windowed))
    language.assert_follow_the_model(layer, layer.generate([[1, 2]], max_new_tokens=30))


def test_a_table_of_positions_bounds_the_length():
    weights, fn = language.weights(), language.model()

    def looking_up(p, ids):
        return fn({**p, "positions": ops.embedding(np.arange(ids.shape[1]), p["positions"])}, ids)

    with pytest.raises(ArgumentError, match="does not take 200 tokens"):
        distrt.trace(looking_up, weights).generate([[1]], max_new_tokens=199)


def test_an_export_gets_the_mask_and_the_positions_that_it_needs():
    def exported(p, input_ids, attention_mask, position_ids):
        def attention(p, q, k, v):
            return ops.attention(q, k, v, attention_mask[:, None, None] > 0, causal=True)

        table = ops.embedding(position_ids[0], p["positions"])
        return language.model((attention, windowed))({**p, "positions": table}, input_ids)

    completions = distrt.trace(exported, language.weights()).generate([[1]], max_new_tokens=20)
    language.assert_follow_the_model(language.layer(), completions)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda p, ids, pixels: ids, "needs the input 'pixels'"),
        (lambda p, ids: ops.embedding(ids, p["table"]).mean(1), "no logits for each"),
    ],
)
def test_another_kind_of_model_is_refused(fn, message):
    with pytest.raises(GenerationError, match=message):
        distrt.trace(fn, language.weights()).generate([[1]], max_new_tokens=2)
