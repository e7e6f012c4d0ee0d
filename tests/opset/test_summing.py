import pytest

from distrt.ir.arrays import HOST
from support.long_sums import assert_accurate, cases


@pytest.mark.parametrize("name", cases())
def test_a_plain_form_keeps_a_long_sum_accurate(name):
    op, make = cases()[name]
    arrays = make()
    assert_accurate(op, arrays, op.evaluate(HOST, arrays))
