"""Elementwise operations become one loop, and threads share a kernel safely."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distrt
from distrt import ops
from distrt.ir.verify import verify
from distrt.kernels.backend import Site, Workspace
from distrt.kernels.cpu.backend import CpuBackend
from distrt.kernels.cpu.jit.threads import call_together
from distrt.opset.fused import LEAST_FUSED, Fused
from distrt.transforms.fusion.elementwise import fuse_elementwise

X = np.random.default_rng(0).normal(0, 3, (3, 5, LEAST_FUSED // 4 + 1)).astype("float32")
SCALE = np.linspace(-1, 2, 5, dtype="float32")[:, None]


def hard_swish(params, x):
    x = x * params["scale"]
    return x * ops.clip(x + 3, 0, 6) / 6


def fused_steps(function, x=X):
    """The names of what each computing operation does, after fusion."""
    program = distrt.trace(function, {"scale": SCALE}).program(x)
    found = (one.op for one in verify(fuse_elementwise(program)).operations)
    names = ([s.op.name for s in op.steps] if isinstance(op, Fused) else [op.name] for op in found)
    return [" ".join(one) for one in names if one not in (["constant"], ["identity"])]


def test_a_value_with_several_readers_in_one_chain_is_never_stored():
    assert fused_steps(hard_swish) == ["multiply add less where less where multiply divide"]


def test_a_value_that_is_read_elsewhere_ends_its_chain():
    def function(params, x):
        returned = -x * 2
        summed = returned + 1
        return returned, ops.relu(summed - summed.sum())

    assert fused_steps(function) == ["negative multiply", "add", "sum", "subtract relu"]


def test_what_is_broadcast_is_not_computed_again_for_each_element():
    assert fused_steps(lambda params, x: (x[0] * 2 + 1) * x - 1)[-2:] == [
        "multiply add",
        "multiply subtract",
    ]


@pytest.mark.parametrize("x", [X[:, :, :9], X.astype("int32")], ids=["small", "integers"])
def test_other_arrays_are_left_alone(x):
    assert fused_steps(lambda params, x: x * x + x, x) == ["multiply", "add"]


def test_long_chains_are_cut():
    def function(params, x):
        for _ in range(50):
            x = -x
        return x

    assert [len(one.split()) for one in fused_steps(function)] == [2, 24, 24]


@pytest.mark.parametrize("recompute", [False, True])
def test_fusing_changes_no_bit_of_a_result_and_keeps_gradients(recompute):
    layer = distrt.trace(hard_swish, {"scale": SCALE})
    settings = {"stages": 1, "microbatches": 2, "recompute": recompute, "cluster": "inprocess"}
    with distrt.Pipeline(layer, threads=2, **settings):
        y = layer(X)
        y.sum().backward()
    z = X * SCALE
    assert_array_equal(y.numpy(), z * np.clip(z + 3, 0, 6) / 6)
    slope = np.where(abs(z) <= 3, z / 3 + 0.5, z > 0).astype(float)
    assert_allclose(layer.parameters()["scale"].grad.numpy()[:, 0], (slope * X).sum((0, 2)), 1e-4)


def test_upsampling_repeats_every_element():
    layer = distrt.trace(lambda params, x: ops.repeat(x, 3, axis=2), {})
    assert_array_equal(layer(X).numpy(), X.repeat(3, 2))


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_one_thread_is_raised_after_the_other_has_finished(failing):
    backend, begun, raised, finished = CpuBackend(), threading.Event(), threading.Event(), []

    def fail():
        assert begun.wait(30)
        raised.set()
        raise KeyError

    def work():
        begun.set()
        finished.append(raised.wait(30))

    site = Site(backend, Workspace(backend), [], [])
    call_together(site, [work, fail] if failing else [fail, work])
    with pytest.raises(KeyError):
        site.calls[0]()
    assert finished == [True]
