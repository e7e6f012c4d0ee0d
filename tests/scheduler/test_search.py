"""What the search may and may not decide, and what a refusal costs."""

import cProfile
import itertools
import pstats

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.buffers import padded_size
from distrt.errors import DistrtError
from distrt.scheduler.choice import Target
from distrt.scheduler.compile import compile_call
from distrt.scheduler.cost import Costs, Device
from distrt.scheduler.passes import PassManager
from distrt.scheduler.schedules import SCHEDULES
from distrt.scheduler.search import estimate
from distrt.scheduler.search.op_costs import OpCosts
from distrt.scheduler.search.partition import Band
from support.models import assert_same, mlp, normalised, tied_gpt, training_spec

COUPLED = {"batch_coupling": "per_microbatch"}


@pytest.mark.parametrize(("earlier", "rows"), [(4, 7), (7, 4)])
@pytest.mark.parametrize(
    "settings",
    [
        {"stages": 1, "microbatches": 6},
        {"stages": 2, "microbatches": 6, "recompute": [True, False], "schedule": "zero_bubble"},
        {"stages": 2, "microbatches": 3, "replicas": 2, "recompute": True, "schedule": "gpipe"},
        {"stages": 2, "schedule": "1f1b", **COUPLED},
        {"schedule": SCHEDULES["interleaved"](2, 6), "recompute": [True, False, False, True]},
    ],
)
def test_an_earlier_batch_changes_nothing_that_the_settings_decide(settings, earlier, rows):
    def plan_after(*cases):
        with cases[0].pipeline(**settings) as pipeline:
            plan = [pipeline.plan(case.inputs, case.targets) for case in cases][-1]
        return plan.microbatches, plan.schedule, plan.config.recompute

    assert plan_after(mlp(earlier), mlp(rows)) == plan_after(mlp(rows))


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({"stages": 2, "microbatches": 6}, 6),
        ({"stages": 2}, 7),
        ({"schedule": SCHEDULES["1f1b"](2, 5)}, 5),
    ],
)
def test_the_loss_of_coupled_rows_equals_a_loop_whatever_came_before(settings, parts):
    def fn(p, x):
        return ops.softmax(x @ p["fc0.w"], axis=0) @ p["fc1.w"]

    earlier, case = mlp(4), mlp(7)
    case.fn = fn
    outputs = [fn(case.tensors(), distrt.Tensor(x)) for x in np.array_split(*case.inputs, parts)]
    with case.pipeline(**settings, **COUPLED) as pipeline:
        pipeline.forward_backward(earlier.inputs, earlier.targets)
        loss = pipeline.forward_backward(case.inputs, case.targets).loss
    assert_same(loss, ops.mse_loss(ops.concat(outputs), *case.targets).item())


@pytest.mark.parametrize(
    ("settings", "division"),
    [
        ({}, (1, 16)),
        ({"replicas": 2}, (2, 8)),
        ({"replicas": "auto"}, (1, 16)),
        ({"replicas": "auto", "workers": 2}, (2, 8)),
        ({"replicas": "auto", "microbatches": 3}, (1, 3)),
    ],
)
def test_costs_never_decide_how_coupled_rows_are_divided(settings, division):
    class SlowOps(Costs):
        def of(self, device, probes):
            return [c._replace(seconds=1e5 * c.seconds) for c in super().of(device, probes)]

    spec, config = training_spec(normalised(64)), distrt.Config(**settings, **COUPLED)
    for costs in (Costs(), SlowOps()):
        plan = compile_call(spec, config, Target([Device()] * 4, costs)).summary
        assert (plan.replicas, plan.microbatches) == division


def test_recomputation_that_a_larger_batch_needed_is_not_inherited():
    large, small = (mlp(rows, depth=24, width=16) for rows in (1000, 512))
    settings = {"cuts": ["fc12"], "microbatches": 8, "schedule": "gpipe"}
    with small.pipeline(**settings) as pipeline:
        limits = pipeline.plan(small.inputs, small.targets).peak_bytes
    with small.pipeline(memory_limit=limits, **settings) as pipeline:
        plans = [pipeline.plan(case.inputs, case.targets) for case in (large, small)]
    assert [any(plan.config.recompute) for plan in plans] == [True, False]


@pytest.mark.parametrize(
    "settings",
    [
        lambda n: {"stages": n},
        lambda n: {"stages": n, "schedule": "zero_bubble_v"},
        lambda n: {"workers": n, "schedule": "interleaved"},
        lambda n: {"stages": 1, "replicas": n // 2, "microbatches": 2},
        lambda n: {"cuts": range(1, n)},
        lambda n: {"cuts": ["w2"] * n},
        lambda n: {"stages": 2, "microbatches": n},
        lambda n: {"schedule": distrt.Schedule([("forward", i, i)] for i in range(n))},
    ],
)
def test_a_refusal_takes_work_in_proportion_to_the_number_asked_for(settings):
    def calls(number):
        case = normalised(rows=number)
        with (
            cProfile.Profile() as profile,
            pytest.raises(DistrtError, match=r"cannot cut|cannot split|expected cuts|leaves out"),
            case.pipeline(**settings(number)) as pipeline,
        ):
            pipeline.plan(case.inputs, case.targets)
        return pstats.Stats(profile).total_calls

    calls(20)  # which imports what is needed
    assert calls(160) < 8 * 1.2 * calls(20)


@pytest.mark.parametrize(("accumulates", "copies", "width"), [(False, 4, 6), (True, 5, 3)])
def test_a_stage_holds_each_parameter_that_it_reads_once(accumulates, copies, width):
    case = tied_gpt()
    spec = training_spec(case, moments=2, accumulates=accumulates)
    passes = PassManager(spec, distrt.Config(), ())
    op_costs = OpCosts(passes, 1, Costs())
    starts = [*op_costs.origins, np.inf]
    places = np.array([0, 1, 5, 5, 12, len(starts) - 2, len(starts) - 1])
    band = Band(len(places), width)
    total, gradients = op_costs.held(places, band)
    pairs = itertools.combinations(range(len(places)), 2)
    for begin, end in (pair for pair in pairs if pair[1] - pair[0] <= width):
        read = {
            value.name
            for operation in passes.program.operations
            if starts[places[begin]] <= operation.origin.index < starts[places[end]]
            for value in operation.operands
        }
        nbytes = sum(
            8 * padded_size(weight.size) for name, weight in case.weights.items() if name in read
        )
        at = band.at(begin, end)
        assert (total[at], gradients[at]) == (copies * nbytes, nbytes)


@pytest.mark.parametrize("memory", [np.inf, 150_000])
def test_short_tables_give_the_cut_that_whole_ones_do(memory, monkeypatch):
    case = tied_gpt(rows=8, depth=6)
    devices = [Device(threads=threads, memory=memory) for threads in (1, 8, 1, 1, 2, 1)]

    def plan(reach):
        monkeypatch.setattr(estimate, "_FIRST_REACH", reach)
        config = distrt.Config(stages=6, microbatches=8)
        return compile_call(training_spec(case), config, Target(devices)).summary.config

    assert plan(1) == plan(6)
