import pytest

from support.models import assert_same
from support.runs import batch, open_run


@pytest.mark.parametrize("is_dropped", [True, False])
def test_a_bad_batch_fails_only_its_own_stream(is_dropped):
    good = batch(0)[0]
    with open_run(stages=2)[1] as pipeline:
        first = pipeline.map([good, good + 50, good])
        expected = next(first).numpy()  # which leaves the bad one in flight
        if is_dropped:
            first.close()
        assert_same([one.numpy() for one in pipeline.map([good] * 4)], [expected] * 4, 0)
        if not is_dropped:
            with pytest.raises(IndexError):
                next(first)
