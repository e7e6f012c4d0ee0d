"""Generation on GPUs, against passes over the whole text that keep no cache."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import distrt
from distrt import ops
from distrt.driver.cluster.ray_session import ray_session
from distrt.ir.types import BFLOAT16, FLOAT32
from distrt.kernels.cuda import graphs
from distrt.kernels.cuda.blas import Blas
from distrt.kernels.cuda.device import Gpu
from support.gpu_models import training

WORDS, WIDTH, HEADS, LAYERS = 23, 16, 2, 2
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7], [2, 7]]  # the first will cross a page's end
SAMPLING = {"max_new_tokens": 4, "temperature": 0.9, "top_k": 12, "top_p": 0.95}


def forward(params, ids):
    x = ops.embedding(ids, params["words"]) + params["positions"][: ids.shape[1]]
    for layer in range(LAYERS):
        qkv = ops.rms_norm(x) @ params[f"{layer}.qkv"].T
        q, k, v = ops.split(qkv.reshape(*ids.shape, 3 * HEADS, -1).swapaxes(1, 2), 3, 1)
        mixed = ops.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape)
        x = x + ops.gelu(mixed @ params[f"{layer}.mix"])
    return ops.rms_norm(x) @ params["words"].T


def model():
    shapes = {"words": (WORDS, WIDTH), "positions": (32, WIDTH)}
    for layer in range(LAYERS):
        shapes |= {f"{layer}.qkv": (3 * WIDTH, WIDTH), f"{layer}.mix": (WIDTH, WIDTH)}
    random = np.random.default_rng(0)
    weights = {n: random.normal(0, 0.3, shape).astype(np.float32) for n, shape in shapes.items()}
    return distrt.trace(forward, weights)


def generated(pipeline, prompts, seeds):
    with mock.patch.object(Blas, "product", side_effect=AssertionError("a step uses cuBLAS")):
        return pipeline.generate(prompts, seed=seeds, **SAMPLING)


def assert_uncached_pass_agrees(layer, completions, tolerance):
    for prompt, one in zip(PROMPTS, completions, strict=True):
        logits = layer(np.array([[*prompt, *one.tokens]])).numpy()[0, len(prompt) - 1 : -1]
        expected = log_softmax(logits, 1)[range(len(one.tokens)), one.tokens]
        assert_allclose(one.logprobs, expected, atol=tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("bfloat16", 0.05)])
def test_two_stages_generate_between_steps_of_training(cuda, precision, tolerance):
    layer, text = model(), np.array(PROMPTS[:1])
    with training(layer, device="gpu", stages=2, precision=precision) as pipeline:
        before = generated(pipeline, PROMPTS, [1, 2])
        assert_uncached_pass_agrees(layer, before, tolerance)
        pipeline.train_step(text[:, :-1], text[:, 1:])
        after = generated(pipeline, PROMPTS, [1, 2])
        assert_uncached_pass_agrees(layer, after, tolerance)
        assert after != before
    with training(layer, device="gpu", stages=1, precision=precision) as pipeline:
        assert generated(pipeline, PROMPTS[1:], [2]) == after[1:]


def test_a_step_is_a_graph_that_reads_float32_weights_and_keeps_a_half_cache(cuda):
    def spy(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        training(model(), device="gpu", stages=1, precision="bfloat16") as pipeline,
        spy(graphs.Replay, "_capture") as capture,
        spy(Gpu, "launcher") as launcher,
    ):
        generated(pipeline, PROMPTS[1:], [2])
    assert capture.called
    modules = {call.args[1] for call in launcher.call_args_list}
    assert {one.target for one in modules if one.file == "packed"} == {FLOAT32}
    assert {one.dtype for one in modules if one.file in ("packed", "paged")} == {BFLOAT16}


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.rehearsal
def test_two_actors_generate_what_one_worker_does(cuda_environment, monkeypatch):
    for name, value in cuda_environment.items():
        monkeypatch.setenv(name, value)
    completions = []
    with ray_session("local", timeout=60):
        for stages in 1, 2:
            with training(model(), cluster=None, device="gpu", stages=stages) as pipeline:
                completions.append(pipeline.generate(PROMPTS, **SAMPLING))
    assert completions[0] == completions[1]
