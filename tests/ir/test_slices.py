import numpy as np
import pytest

from distrt.ir.division import Division
from distrt.ir.slices import Portion, TensorSlice


@pytest.mark.parametrize("axis", range(3))
def test_the_blocks_of_a_flat_stretch_have_its_elements(axis):
    division, span, whole = Division(axis, 2, (2, 1)), range(1, 2), TensorSlice.whole((6, 6, 6))
    tensor, portion = np.arange(whole.size).reshape(6, 6, 6), division.portion(whole.shape, span)
    flat = tensor.take([n for run in division.runs(span) for n in run], axis).ravel()
    for start, stop in np.sort(np.random.default_rng(0).integers(128, size=(40, 2))).tolist():
        found = []
        for block in portion.blocks_in(range(start, stop)):
            view, elements = portion.view_of(block), tensor[block.index_in(whole)]
            steps = np.tensordot(view.strides, np.indices(view.shape), 1)
            np.testing.assert_array_equal(flat[view.offset + steps], elements)
            found += elements.ravel().tolist()
        assert sorted(found) == sorted(flat[start:stop])


def test_a_number_has_one_block_and_its_padding_none():
    assert Portion.whole(()).blocks_in(range(8)) == [TensorSlice((), ())]
    assert Portion.whole(()).blocks_in(range(8, 16)) == []
