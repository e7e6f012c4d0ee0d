"""When many operations read one activation, its gradient takes linear memory and time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import ops
from distrt.scheduler.memory import lay_out
from distrt.scheduler.passes import make_stages

PARTS = {
    "take": lambda memory, h, t: ops.take(memory, np.int64(t), 1),
    "take along": lambda memory, h, t: ops.take_along_axis(memory, [[[t]]], 1)[:, 0],
    "overlapping slices": lambda memory, h, t: memory[:, t : t + 2].sum(1),
    "two axes": lambda memory, h, t: memory[:1, t] + memory[1:, t // 2],
}
WHOLES = {
    "attention": lambda memory, h, t: (
        ops.softmax(memory @ h[:, :, None], 1).swapaxes(1, 2) @ memory
    )[:, 0],
    "products and maxima": lambda memory, h, t: (
        (h[:, None, :1].broadcast_to((2, 1, memory.shape[1])) @ memory)[:, 0] + memory.max(1)
    ),
}
READS = PARTS | WHOLES


def recurrence(read):
    def function(params, x):
        memory, h = x * params["a"], x[:, 0]
        for t in range(x.shape[1]):
            h = ops.tanh(read(memory, h, t) + h @ params["b"])
        return h

    return function


def problem(length, width, dtype):
    random = np.random.default_rng(0)
    shapes = (width,), (width, width), (2, length, width)
    a, b, x = ((random.normal(size=shape) / 2).astype(dtype) for shape in shapes)
    return {"a": a, "b": b}, x


def stage_of(read, length):
    weights, x = problem(length, 512, np.float32)  # large enough to be fused
    program = distrt.trace(recurrence(READS[read]), weights).program(x)
    return make_stages(program, [0], set(weights), {program.outputs[0].name}, [False])[0], x


@pytest.mark.parametrize("read", READS)
def test_gradients_match_the_eager_ones(read):
    function, (weights, x) = recurrence(READS[read]), problem(20, 3, np.float64)
    layer = distrt.trace(function, weights)
    eager = {name: distrt.Tensor(w, stop_gradient=False) for name, w in weights.items()}
    layer(x).backward(), function(eager, distrt.Tensor(x)).backward()
    for name, weight in layer.parameters().items():
        assert_allclose(weight.grad, eager[name].grad, atol=1e-12)


@pytest.mark.parametrize("splits_backward", [False, True])
@pytest.mark.parametrize("read", READS)
def test_memory_is_a_few_copies_of_the_activation(read, splits_backward):
    stage, x = stage_of(read, 64)
    code = lay_out(stage, splits_backward)
    assert code.slot_bytes + code.scratch_bytes < 20 * x.nbytes


@pytest.mark.parametrize("read", PARTS)
def test_few_operations_write_arrays_as_large_as_the_activation(read):
    stage, x = stage_of(read, 64)
    large = [o for o in stage.backward.operations if o.results[0].type.shape == x.shape]
    assert len(large) < 12
