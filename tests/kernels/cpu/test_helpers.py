"""The threads that share an operation run every part once, and report what any of them raises."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from distrt.kernels.cpu.jit.helpers import run_together


def test_parts_run_at_the_same_time_with_the_callers_error_state():
    barrier, states = threading.Barrier(4), []

    def part():
        barrier.wait(30)
        states.append(np.geterr()["over"])

    with np.errstate(over="raise"):
        run_together(*[part] * 4)
    assert states == ["raise"] * 4


def test_every_part_runs_once_when_several_workers_share_the_helpers():
    def worker(count):
        ran = []
        for turn in range(300):
            run_together(*(partial(ran.append, turn * count + part) for part in range(count)))
            assert len(ran) == (turn + 1) * count
        return sorted(ran)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(worker, (2, 3, 5))) == [list(range(300 * n)) for n in (2, 3, 5)]


@pytest.mark.parametrize("failing", range(3))
def test_an_error_is_raised_only_once_all_parts_have_ended(failing):
    barrier, failed, ended = threading.Barrier(3), threading.Event(), []

    def part(index):
        barrier.wait(30)
        if index == failing:
            failed.set()
            raise ZeroDivisionError
        failed.wait(30)
        ended.append(index)

    with pytest.raises(ZeroDivisionError):
        run_together(*(partial(part, index) for index in range(3)))
    assert len(ended) == 2
    run_together(ended.clear, ended.clear, ended.clear)
    assert not ended


def test_an_idle_helper_keeps_no_array_alive():
    barrier, freed, array = threading.Barrier(2), threading.Event(), np.zeros(3)
    weakref.finalize(array, freed.set)
    run_together(barrier.wait, partial(lambda _: barrier.wait(30), array))
    del array
    assert freed.wait(30)
