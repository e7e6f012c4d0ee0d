"""Any block of a deferred tensor is what NumPy makes of the whole, and costs about its own size."""

import numpy as np
import pytest

from distrt import deferred
from distrt.deferred import FileSource, Held
from distrt.ir.slices import TensorSlice
from distrt.ir.types import BFLOAT16, FLOAT32, TensorType
from distrt.opset.quantise import scheme


class CountingFile:
    is_remote = False

    def __init__(self, array):
        self.data, self.count, self.calls = b"abc" + array.tobytes(), 0, 0

    def exactly(self, start, count):
        self.count, self.calls = self.count + count, self.calls + 1
        assert start + count <= len(self.data)
        return self.data[start : start + count]


def stored(array):
    return FileSource.at(CountingFile(array), 3, TensorType.of(array))


def some_block(random, shape):
    starts = tuple(int(random.integers(size)) for size in shape)
    ends = (int(random.integers(at, size)) + 1 for at, size in zip(starts, shape, strict=True))
    return TensorSlice(starts, tuple(end - at for at, end in zip(starts, ends, strict=True)))


def running_sums(rows):
    return (np.cumsum(rows.astype(FLOAT32), -1)[..., ::2].astype(rows.dtype),)


def changed(random, lazy, array):
    axis = int(random.integers(array.ndim))
    match random.integers(6):
        case 0:
            axes = random.permutation(array.ndim).tolist()
            return deferred.permuted(lazy, axes), array.transpose(axes)
        case 1:
            block = some_block(random, array.shape)
            return deferred.sliced(lazy, block), array[block.index_in(lazy.whole)]
        case 2:
            first = int(random.choice([n for n in range(1, 9) if array.size % n == 0]))
            shape = (first, array.size // first, 1)[: random.integers(2, 4)]
            return deferred.reshaped(lazy, shape), array.reshape(shape)
        case 3:
            parts = [lazy, stored(-array), Held.of(array + array)]
            return deferred.joined(parts, axis), np.concatenate([array, -array, 2 * array], axis)
        case 4:
            dtype = BFLOAT16 if array.dtype == FLOAT32 else FLOAT32
            return deferred.cast(lazy, dtype), array.astype(dtype)
    (made,) = running_sums(array)
    return deferred.by_rows(running_sums, [lazy], [TensorType.of(made)])[0], made


@pytest.mark.parametrize("seed", range(40))
def test_blocks_of_random_recipes(monkeypatch, seed):
    monkeypatch.setattr(deferred, "_FEW_BYTES", 8)
    monkeypatch.setattr(deferred, "PIECE_BYTES", 64)
    random = np.random.default_rng(seed)
    array = random.standard_normal((4, 6, 8), FLOAT32)
    lazy = stored(array)
    for _ in range(5):
        lazy, array = changed(random, lazy, array)
        for block in (lazy.whole, some_block(random, array.shape)):
            values = lazy.read(block)
            assert values.dtype == array.dtype
            np.testing.assert_array_equal(values, array[block.index_in(lazy.whole)])


def test_pieces_of_stacked_and_transposed_matrices_read_each_byte_once():
    matrices = [np.full((64, 2048), number, FLOAT32) for number in range(4)]
    parts = [deferred.reshaped(stored(one), (1, 64, 2048)) for one in matrices]
    lazy = deferred.permuted(deferred.joined(parts, 0), (0, 2, 1))
    for piece in lazy.whole.pieces(64 * 2048):
        assert (lazy.read(piece) == piece.starts[0]).all()
    assert sum(file.count for file in lazy.files()) == lazy.nbytes


def test_a_few_columns_are_read_without_the_others():
    lazy = stored(np.zeros((64, 2048), FLOAT32))
    lazy.read(TensorSlice((0, 100), (64, 10)))
    assert next(lazy.files()).count == 64 * 10 * 4


@pytest.mark.parametrize(("width", "is_remote"), [(64, False), (4096, True)])
def test_narrow_gaps_and_remote_ones_are_read_along(monkeypatch, width, is_remote):
    monkeypatch.setattr(CountingFile, "is_remote", is_remote)
    array = np.arange(2**21, dtype=FLOAT32).reshape(-1, width)
    lazy = stored(array)
    read = lazy.read(TensorSlice((0, 8), (len(array), 8)))
    np.testing.assert_array_equal(read, array[:, 8:16])
    assert next(lazy.files()).calls == 2  # of 4 MiB each


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_columns_are_quantised_without_the_others(name):
    array = np.random.default_rng(0).standard_normal((3, 4096 + 21), FLOAT32)
    source, rule = stored(array), scheme(name, array.shape)
    results = deferred.by_rows(rule.quantise_blocks, [source], rule.types, rule.widths)
    with deferred.sharing_results():
        for lazy, whole, width in zip(results, rule.quantise(array), rule.widths[1:], strict=True):
            expected = whole[:, 126 * width :]
            read = lazy.read(TensorSlice((0, 126 * width), expected.shape))
            assert read.tobytes() == expected.tobytes()
    assert next(source.files()).count == array[:, 126 * 32 :].nbytes


def test_results_that_are_loaded_together_are_made_once():
    array = np.arange(2**21, dtype=FLOAT32).reshape(2048, 1024)
    source, kinds = stored(array), [TensorType.of(array), TensorType((2048, 1), FLOAT32)]
    results = deferred.by_rows(lambda rows: (-rows, rows[:, 5:6]), [source], kinds)
    with deferred.sharing_results():
        read = [np.concatenate([*map(one.read, one.pieces(one.whole))]) for one in results]
    np.testing.assert_array_equal(read[0], -array)
    np.testing.assert_array_equal(read[1], array[:, 5:6])
    assert next(source.files()).count == array.nbytes
