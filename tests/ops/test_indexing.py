"""Seeded random keys and views, against NumPy."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

from distrt import errors, ops
from distrt.ir.strides import View
from distrt.tracing.tensor import Tensor
from support.differences import assert_gradients
from support.splitting import in_microbatches

X = np.random.default_rng(0).normal(size=(3, 4, 3))


def random_item(random):
    def bound():
        return None if random.random() < 0.4 else int(random.integers(-5, 6))

    makers = [
        lambda: None,
        lambda: ...,
        lambda: slice(None),
        lambda: slice(bound(), bound(), int(random.choice([-2, -1, 1, 1, 3]))),
        lambda: int(random.integers(-3, 4)),
        lambda: random.integers(-2, 2, [(), (2,), (1,), (3, 1), (0,)][random.integers(5)]),
        lambda: random.integers(-2, 2, 3).tolist(),
        lambda: np.arange(3).reshape([(3,), (3, 1)][random.integers(2)]),
        lambda: random.random(random.integers(2, 4, random.integers(1, 3))) < 0.6,
    ]
    return makers[random.integers(len(makers))]()


@pytest.mark.parametrize("seed", range(4))
def test_reading_and_writing_by_any_key_match_numpy(seed):
    random, valid = np.random.default_rng(seed), 0
    for _ in range(500):
        x = random.normal(size=random.integers(2, 4, random.integers(0, 5)))
        key = tuple(random_item(random) for _ in range(random.integers(0, 5)))
        try:
            expected = np.asarray(x[key])
        except IndexError:
            with pytest.raises(errors.DistrtError):
                Tensor(x)[key]
            continue
        if expected.size == 0 and any(np.size(item) == 0 for item in key):
            continue  # NumPy then skips the range check of the other indices
        valid += 1
        assert_array_equal(Tensor(x)[key].numpy(), expected, err_msg=str(key), strict=True)
        value = random.normal(size=expected.shape[random.integers(expected.ndim + 1) :])
        actual = ops.set_item(x, key, value).numpy()
        x[key] = value
        assert_array_equal(actual, x, err_msg=str(key), strict=True)
    assert valid > 150


ROWWISE = [
    np.s_[:, 1],
    np.s_[..., None, ::-2],
    np.s_[:, [3, 0, 3], 1:],
    np.s_[:, [[0], [2]], [1, 1, 2]],
    np.s_[np.arange(3), [1, 1, 0]],
    np.s_[:, X[0] > 0],
]


@pytest.mark.parametrize("key", ROWWISE, ids=str)
def test_keys_that_keep_rows_apart_can_be_split_and_differentiated(key):
    def swap(x):
        return ops.set_item(x, key, 2 * x[key] * x[key])

    expected = X.copy()
    expected[key] = 2 * X[key] * X[key]
    assert_array_equal(in_microbatches(swap, [X])[0], expected)
    assert_gradients(swap, X)


def test_only_the_last_of_repeated_writes_gets_a_gradient():
    value = Tensor([1.0, 2.0, 3.0], stop_gradient=False)
    ops.set_item(np.zeros(2), [1, 0, 1], value).backward([10, 20])
    assert_array_equal(value.grad, [0, 10, 20])


def test_a_traced_mask_can_be_written_through_but_not_read():
    expected = X.copy()
    expected[X[..., 0] > 0] = [7, 8, 9]
    written = in_microbatches(lambda x: ops.set_item(x, x[..., 0] > 0, [7, 8, 9]), [X])
    assert_array_equal(written[0], expected)
    with pytest.raises(errors.ShapeError, match="depends on data"):
        in_microbatches(lambda x: x[x > 0], [X])


def test_a_view_is_reshaped_exactly_where_numpy_needs_no_copy():
    random, buffer, outcomes = np.random.default_rng(0), np.arange(4.0**4), set()
    for _ in range(1000):
        key = tuple(slice(random.integers(3), None, random.choice([1, 1, 2, -1])) for _ in range(4))
        array = buffer.reshape(4, 4, 4, 4)[key[: random.integers(5)]]
        array = array.transpose(random.permutation(4)) if random.random() < 0.3 else array
        array = np.broadcast_to(array, (2, *array.shape)) if random.random() < 0.2 else array
        shape = []
        while (left := array.size // math.prod(shape)) > 1 or random.random() < 0.3:
            shape.append(int(random.choice([n for n in range(1, left + 1) if left % n == 0])))
        strides = tuple(stride // 8 for stride in array.strides)
        view = View(array.shape, strides, int(array.flat[0])).reshaped(tuple(shape))
        expected = array.reshape(shape)
        assert (view is not None) == np.shares_memory(expected, buffer)
        outcomes.add(view is None)
        if view is not None:
            shown = as_strided(buffer[view.offset :], view.shape, [8 * n for n in view.strides])
            assert_array_equal(shown, expected, strict=True)
    assert outcomes == {True, False}
