import itertools

import numpy as np
import pytest

import distrt
from distrt import Phase, Schedule
from distrt.errors import ConfigError, PlanError
from distrt.scheduler.report.pictures import idle_share
from distrt.scheduler.schedules import SCHEDULES
from distrt.scheduler.search.partition import Band, balance
from distrt.scheduler.simulate import chain_of, simulate, validate
from support.models import mlp, tied_gpt


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("gpipe", 3 / 11),
        ("1f1b", 3 / 11),
        ("interleaved", 3 / 19),
        ("zero_bubble", 3 / 27),
        ("zero_bubble_v", 3 / 51),
    ],
)
def test_idle_shares_are_the_published_ones(name, share):
    schedule = SCHEDULES[name](4, 8)
    needs, whole = chain_of(schedule), 1 if schedule.splits_backward else 2
    seconds = {one: whole if one[0] is Phase.BACKWARD else 1 for one in needs}
    assert idle_share(simulate(schedule, needs, seconds)) == pytest.approx(share)


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_size_of_every_schedule_is_complete_and_finishes(name):
    for workers, microbatches in itertools.product(range(1, 9), range(1, 17)):
        schedule = SCHEDULES[name](workers, microbatches)
        validate(schedule)
        assert (len(schedule.orders), schedule.microbatches) == (workers, microbatches)


def reversed_backward(microbatches):
    forward = [("forward", m) for m in range(microbatches)]
    backward = [(phase, m) for phase in ("backward", "weight") for m in range(microbatches)[::-1]]
    return Schedule([(phase, stage, m) for phase, m in forward + backward] for stage in range(3))


@pytest.mark.parametrize("rows", [2, 7])
def test_a_users_schedule_runs(rows, tmp_path):
    distrt.Config(schedule=reversed_backward(4)).to_yaml(tmp_path / "own.yaml")
    tied_gpt(rows).check(config=tmp_path / "own.yaml")


F0, B0, F1, B1 = (("forward", 0, 0), ("backward", 0, 0), ("forward", 1, 0), ("backward", 1, 0))


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ([[B0, F0], [F1, B1]], "never finish:\n  worker 0 is at the backward pass of stage 0"),
        ([[F0, B0], [F1]], "leaves out the backward pass of stage 1"),
        ([[F0, B0, B0], [F1, B1]], "repeats"),
        ([[F0, B1], [F1, B0]], "to two workers"),
        ([[("sideways", 0, 0)]], "expected a list of"),
    ],
)
def test_a_faulty_schedule_is_refused_before_anything_starts(orders, message):
    with pytest.raises(PlanError, match=message):
        mlp().pipeline(schedule=Schedule(orders))


def test_a_cycle_through_two_workers_is_printed():
    first = [F0, B0, ("forward", 0, 1), ("backward", 0, 1)]
    second = [F1, ("forward", 1, 1), B1, ("backward", 1, 1)]
    with pytest.raises(PlanError, match=r"(?s)worker 0 is at.*worker 1 is at.*micro-batch 1"):
        validate(Schedule([first, second]))


def test_stages_must_suit_the_schedule():
    with pytest.raises(ConfigError, match="each worker 2 stages"):
        distrt.Config(stages=3, schedule="interleaved")


def table_of(work, transfer):
    done = np.concatenate([[0], np.cumsum(work)])
    return done - done[:, None] + transfer + transfer[:, None]


def balanced(tables):
    size = len(tables[0])
    band = Band(size, size - 1)
    return balance(band, [table[band.begins, np.arange(size)[:, None]] for table in tables])


def slowest(tables, starts):
    bounds = itertools.pairwise([*starts, len(tables[0]) - 1])
    return max(table[one] for table, one in zip(tables, bounds, strict=True))


@pytest.mark.parametrize("seed", range(30))
def test_the_partitioner_equals_brute_force_on_unequal_devices(seed):
    random = np.random.default_rng(seed)
    count, stages = random.integers(5, 10), random.integers(1, 6)
    table = table_of(random.random(count), random.random(count + 1) / 3)
    tables = [table * speed for speed in random.uniform(0.5, 2, stages)]
    every = itertools.combinations(range(1, count), stages - 1)
    assert slowest(tables, balanced(tables)) == min(slowest(tables, (0, *one)) for one in every)


@pytest.mark.parametrize(("layers", "stages"), [(5, 4), (7, 2), (40, 16)])
def test_equal_layers_leave_no_stage_empty(layers, stages):
    tables = [table_of(np.ones(layers), np.zeros(layers + 1))] * stages
    sizes = np.diff([*balanced(tables), layers])
    assert (sizes.min(), sizes.max()) == (layers // stages, -(-layers // stages))
