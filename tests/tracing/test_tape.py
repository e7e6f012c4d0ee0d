"""Eager tensors and their gradients."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from distrt import errors, ops
from distrt.ir.types import BFLOAT16
from distrt.tracing.tape import no_grad
from distrt.tracing.tensor import Tensor


def leaf(*values):
    return Tensor(np.array(values, float), stop_gradient=False)


def test_gradients_add_up_over_uses_and_calls_until_cleared():
    x = leaf(1, 2)
    for _ in range(2):
        y = x * x
        (y + y * x).sum().backward()
    assert_array_equal(x.grad, [10, 32])
    x.clear_grad()
    assert x.grad is None


def test_a_long_chain_needs_no_recursion():
    x = y = leaf(1)
    for _ in range(1500):
        y = -y
    y.backward()
    assert_array_equal(x.grad, [1])


def test_gradients_stop_where_asked():
    x, frozen = leaf(1, 2), Tensor([3.0, 4.0])
    with no_grad():
        quiet = x * x
    (x * frozen + quiet + ops.stop_gradient(x) + (x * x).detach()).backward()
    assert_array_equal(x.grad, [3, 4])
    assert frozen.grad is None
    with pytest.raises(errors.GradientError, match="no_grad"):
        quiet.backward()


def test_a_second_backward_is_refused_and_changes_nothing():
    x = leaf(1, 2)
    y = x * x
    y.sum().backward()
    with pytest.raises(errors.GradientError, match="second time"):
        (y + x).sum().backward()
    assert_array_equal(x.grad, [2, 4])


def test_backward_uses_the_values_of_the_forward_pass():
    x = leaf(1, 2)
    y = x * x
    x.set_value([5, 5])
    y.backward([1, 10])
    assert_array_equal(x.grad, [2, 40])


def test_arrays_going_in_or_out_are_never_shared():
    given, factor, seed = np.ones(2), np.full(2, 3.0), np.ones(2)
    x = Tensor(given, stop_gradient=False)
    y = x * factor + x
    given[:] = factor[:] = 0
    y.backward(seed)
    seed[:] = 0
    for handed_out in (x.numpy(), np.asarray(x), np.from_dlpack(x), x.grad.numpy()):
        handed_out[:] = -1
    assert_array_equal(np.from_dlpack(x), [1, 1])
    assert_array_equal(x.grad, [4, 4])


def test_dlpack_takes_broadcast_and_reversed_tensors():
    x = Tensor(np.float32([1, 2]))[::-1].broadcast_to((2, 2))
    assert_array_equal(np.from_dlpack(x), np.float32([[2, 1], [2, 1]]), strict=True)


def test_tensors_serve_where_python_and_numpy_want_numbers():
    x = leaf(1, 2)
    assert [np.sum(x), np.mean(x, axis=0), np.all(x > 0)] == [3, 1.5, True]
    assert_array_equal(np.concatenate([x, +x]), [1, 2, 1, 2])
    assert "ab"[Tensor(1)] == "b"
    assert 2 in x[None]
    assert f"{x[0]:.1f}" == "1.0"
    (np.ones(2) @ x + np.float32(2) * x[0]).backward()
    assert_array_equal(x.grad, [3, 1])


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (lambda: Tensor(np.float32([1])) * 2.5 + np.float64(1) + [1], np.float32([4.5])),
        (lambda: Tensor(np.float32([1])) + np.ones(1), np.float64([2])),
        (lambda: Tensor(np.ones(1, BFLOAT16)) * 2.5, np.full(1, 2.5, BFLOAT16)),
        (lambda: Tensor(np.uint8([200])) + 1, np.uint8([201])),
        (lambda: Tensor(np.uint8([200])) / 400, np.float64([0.5])),
        (lambda: Tensor(np.uint8([200, 200])).sum(), np.int64(400)),
        (lambda: Tensor(np.uint8([200])) < 300, np.array([True])),
        (lambda: Tensor(np.uint8([255])) == -1, np.array([False])),
        (lambda: 1 - Tensor([True, False]), np.int64([0, 1])),
        (lambda: ops.floor(np.int32([3])), np.int32([3])),
    ],
)
def test_dtypes_promote_as_documented(result, expected):
    assert_array_equal(result().numpy(), expected, strict=True)
