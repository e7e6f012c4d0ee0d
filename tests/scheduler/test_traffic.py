"""The planner prices each link by its pair of nodes, and orders and prices the collectives."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.executable import Collective, Exchange, Means, Receive, Run, Send
from distrt.scheduler.choice import Target
from distrt.scheduler.compile import compile_call
from distrt.scheduler.cost import Costs, Device
from distrt.scheduler.groups import NCCL_GROUP_BYTES, NCCL_LINK_BYTES, GroupCosts, group_costs
from distrt.scheduler.lowering.collectives import holders_in, with_collectives
from distrt.scheduler.network import Network, Route
from distrt.scheduler.schedules import SCHEDULES
from distrt.scheduler.simulate import Due, simulate_collectives
from support.models import Case, mlp, tied_gpt, training_spec
from support.networks import NCCL, TCP


def nodes_of(size, near, far):
    def between(first, second):
        nodes = frozenset(str(worker // size) for worker in (first, second))
        return (far if len(nodes) > 1 else near)._replace(nodes=nodes)

    return Network(between, near.rendezvous or far.rendezvous)


class SlowNetwork(Costs):
    def link(self, device, route):
        return 1e6 if route.crosses_nodes else 1e12


def cards(count, route=NCCL):
    return Target([Device("gpu")] * count, network=Network.uniform(route))


def planned(case, target, **settings):
    return compile_call(training_spec(case), distrt.Config(**settings), target)


def plans_of(case, target, **settings):
    executable = planned(case, target, **settings).executable
    return with_collectives(executable, holders_in(executable), target).executable.workers


def test_a_worker_is_in_one_collective_at_a_time():
    dues = [Due((0, 1), 2.0, 1.0), Due((1, 2), 0.0, 3.0), Due((3, 4), 1.0, 1.0)]
    assert simulate_collectives(dues) == [(1, 0.0, 3.0), (2, 1.0, 2.0), (0, 3.0, 4.0)]


@pytest.mark.parametrize("size", [2, 8, 64])
def test_collectives_cost_what_a_ring_moves(size):
    costs, share = GroupCosts(size, Means.RING, seconds_per_byte=1.0), (size - 1) / size * 1e6
    assert costs.seconds(Exchange.ALL_REDUCE, 1e6) == pytest.approx(2 * share)
    assert costs.seconds(Exchange.REDUCE_SCATTER, 1e6) == pytest.approx(share)
    assert costs.seconds(Exchange.ALL_GATHER, 1e6) == pytest.approx(share)


def test_the_cut_between_two_nodes_falls_where_little_crosses():
    widths = [256] * 11 + [2] + [256] * 6

    def fn(p, x):
        for index in range(len(widths) - 1):
            x = ops.tanh(x @ p[f"w{index}"])
        return x

    weights = {f"w{i}": np.zeros(shape) for i, shape in enumerate(itertools.pairwise(widths))}
    case = Case(fn, weights, (np.zeros((256, 256)),), (np.zeros((256, 256)),))

    def firsts(size):
        target = Target([Device()] * 4, SlowNetwork(), network=nodes_of(size, Route(), TCP))
        plan = planned(case, target, stages=4, schedule="1f1b", microbatches=4).summary
        return [stage.parameters[0] for stage in plan.stage_summaries]

    assert firsts(2)[2] == "w11"
    assert "w11" not in firsts(4)


def test_replicas_are_not_chosen_across_a_slow_network():
    def replicas(size):
        target = Target([Device()] * 4, SlowNetwork(), network=nodes_of(size, Route(), TCP))
        return planned(mlp(4096, depth=8, width=256), target, replicas="auto").summary.replicas

    assert (replicas(4), replicas(2)) == (4, 1)


def test_sums_that_overlap_the_backward_pass_shorten_the_prediction(monkeypatch):
    def seconds(route):
        target = Target([Device()] * 2, network=Network.uniform(route))
        plan = planned(case, target, stages=1, replicas=2, microbatches=1).summary
        return plan.predicted_seconds

    case = mlp(2048, depth=16, width=256)
    monkeypatch.setattr("distrt.executable._BUCKET_BYTES", 1 << 20)
    nbytes = sum(weight.nbytes for weight in case.weights.values())
    whole = group_costs((0, 1), Target([Device()] * 2)).seconds(Exchange.ALL_REDUCE, nbytes)
    assert seconds(Route()) - seconds(TCP) == pytest.approx(whole, rel=0.2)  # but for a bucket


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_all_workers_take_collectives_in_one_order_after_their_transfers(monkeypatch, schedule):
    monkeypatch.setattr("distrt.executable._NCCL_BUCKET_BYTES", 400)
    settings = {"workers": 3, "replicas": 3, "microbatches": 3, "schedule": schedule}
    plans = plans_of(tied_gpt(rows=8, depth=4), cards(9), **settings)
    queues = {}
    for worker, plan in plans.items():
        (instructions,) = plan.parts
        queues[worker] = [one for one in instructions if isinstance(one, Collective)]
        tail = instructions[instructions.index(queues[worker][0]) :]
        assert not [one for one in tail if isinstance(one, Send | Receive) and one.peer != worker]
        assert {one.means for one in queues[worker]} == {Means.NCCL}
        assert worker > 0 or any(isinstance(one, Run) for one in tail)  # the last to finish
    while any(queues.values()):
        heads = {worker: queue[0] for worker, queue in queues.items() if queue}
        met = [one for one in heads.values() if all(heads.get(w) is one for w in one.group)]
        assert met
        for worker in met[0].group:
            del queues[worker][0]


def test_a_group_with_a_link_that_is_not_nccl_uses_a_ring():
    target = replace(cards(4), network=nodes_of(2, Route("CUDA IPC"), NCCL))
    plan = planned(mlp(), target, stages=1, replicas=4).summary
    assert "workers 0, 1, 2 and 3 all-reduce 1.3 KiB by a ring" in repr(plan)
    assert "workers 1 and 2 are linked by NCCL" in repr(plan)


def test_the_plan_counts_the_memory_of_each_communicator():
    plan = planned(tied_gpt(depth=3), cards(6), stages=3, workers=3, replicas=2).summary
    end, middle = NCCL_LINK_BYTES + 2 * NCCL_GROUP_BYTES, 2 * NCCL_LINK_BYTES + NCCL_GROUP_BYTES
    assert [sizes["NCCL"] for sizes in plan.buffers] == [end, middle, end] * 2
    assert "NCCL" not in planned(mlp(), cards(2, Route()), stages=2).summary.buffers[0]


def test_a_slow_stage_is_not_sent_its_inputs_long_before_they_are_due():
    def slots(route):
        settings = {"cuts": ["fc1", "fc2", "fc3"], "microbatches": 16, "schedule": "1f1b"}
        plans = plans_of(mlp(16, depth=20), cards(4, route), **settings)
        return [len(set(plans[worker].slots.values())) for worker in range(4)]

    assert slots(Route()) == [4, 3, 2, 1]
    assert all(some <= most for some, most in zip(slots(NCCL), [4, 4, 3, 2], strict=True))


def test_a_value_that_every_stage_reads_goes_from_neighbour_to_neighbour():
    def fn(p, x):
        x = ops.tanh(x @ p["fc0.w"])
        gate = x > 0
        for index in range(1, 5):
            x = ops.where(gate, x @ p[f"fc{index}.w"], x)
        return x

    case, cuts = replace(mlp(depth=5), fn=fn), ["fc1", "fc2", "fc3", "fc4"]
    case.weights = {name: one for name, one in case.weights.items() if name.endswith(".w")}
    for worker, plan in plans_of(case, cards(5), cuts=cuts).items():
        assert plan.backlog.keys() <= {worker - 1, worker + 1}
    case.check(cuts=cuts, microbatches=4)
