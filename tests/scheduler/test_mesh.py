"""Plans on a mesh of stages, replicas and shards."""

import json
import re
from collections import deque
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.errors import ConfigError, DoesNotFitError, PlanError
from distrt.executable import Collective, Receive, Run, Send
from distrt.opset.collectives import Across, CollectiveOp
from distrt.schedule import Phase
from distrt.scheduler import memory
from distrt.scheduler.choice import Target
from distrt.scheduler.compile import compile_call
from distrt.scheduler.cost import Costs, Device
from distrt.scheduler.lowering.collectives import holders_in, with_collectives
from distrt.scheduler.mesh import Mesh
from distrt.scheduler.network import Network, Route
from distrt.scheduler.passes import PassManager
from distrt.scheduler.report import pictures
from distrt.scheduler.schedules import SCHEDULES
from support.models import Case, assert_same, mlp, normal, normalised, tied_gpt, training_spec
from support.networks import NCCL, TCP

KIB = 2**10


def cards(count):
    return Target([Device("gpu")] * count, network=Network.uniform(NCCL))


def planned(case, target, **settings):
    return compile_call(training_spec(case, moments=2), distrt.Config(**settings), target)


def meetings_of(worker, plan):
    """What it waits for others in, each as who takes part and what they do."""
    for one in (one for part in plan.parts for one in part):
        if isinstance(one, Send | Receive) and one.peer != worker:
            yield frozenset([worker, one.peer]), one.message
        elif isinstance(one, Collective):
            yield frozenset(one.group), one.message
        elif isinstance(one, Run):
            phase, stage, microbatch = one.action
            operations = plan.code[stage, len(plan.spans[microbatch])].operations[phase]
            for inner in operations[one.start : one.stop]:
                if isinstance(inner.op, CollectiveOp):
                    assert phase is not Phase.WEIGHT
                    members = plan.groups[inner.op.across].members
                    yield frozenset(members), (one.action, inner.op, inner.operands[0].type)


def play(executable, target):
    """With transfers and collectives that block until all have come. Returns how many ran."""
    plans = with_collectives(executable, holders_in(executable), target).executable.workers
    queues, count = {w: deque(meetings_of(w, plan)) for w, plan in plans.items()}, 0
    while any(queues.values()):
        heads = {worker: queue[0] for worker, queue in queues.items() if queue}
        met = {one for one in heads.values() if all(heads.get(w) == one for w in one[0])}
        assert met, f"deadlock at {heads}"
        for worker in (worker for members, _ in met for worker in members):
            queues[worker].popleft()
        count += len(met)
    return count


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_schedule_deadlocks_with_collectives(schedule):
    """The shards' shares, the replicas' rows and the micro-batches are all uneven."""
    mesh = {"workers": 3, "replicas": 2, "tensor_parallel": 3, "microbatches": 3}
    recompute = schedule.startswith("zero")
    found = planned(tied_gpt(7, depth=3), cards(18), schedule=schedule, recompute=recompute, **mesh)
    assert play(found.executable, cards(18)) > 100


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble_v"])
def test_only_replicas_with_rows_exchange_them_and_none_deadlocks(schedule):
    case = normalised(rows=3)
    spec = replace(training_spec(case), wanted=frozenset(["w1", "w2", "gain"]))
    mesh = {"workers": 2, "replicas": 4, "tensor_parallel": 2, "schedule": schedule}
    executable = compile_call(spec, distrt.Config(**mesh), cards(16)).executable
    groups = {plan.groups.get(Across.REPLICAS) for plan in executable.workers.values()}
    assert {len(one.members) for one in groups - {None}} == {3}
    assert play(executable, cards(16)) > 10


def test_shards_that_would_not_meet_are_refused(monkeypatch):
    def stages(passes, count, starts, recomputed, rows, prepares, member, real=PassManager.stages):
        return real(passes, count, starts, [member > 0], rows, prepares, member)

    monkeypatch.setattr(PassManager, "stages", stages)
    settings = {"stages": 1, "microbatches": 1, "recompute": False, "tensor_parallel": 2}
    with pytest.raises(PlanError, match="would not run the same collectives"):
        planned(mlp(width=7), cards(2), **settings)


def test_a_shard_keeps_its_weight_pass_where_the_first_has_none(monkeypatch):
    def split(operations, urgent, real=memory.split_backward):
        is_first = any(4 in value.type.shape for one in operations for value in one.results)
        return (list(operations), []) if is_first else real(operations, urgent)

    monkeypatch.setattr(memory, "split_backward", split)
    mlp(6, width=7).check(stages=1, microbatches=3, schedule="zero_bubble", tensor_parallel=2)


def test_each_worker_has_one_seat():
    mesh = Mesh(depth=3, replicas=2, shards=4)
    assert [mesh.worker(mesh.seat(worker)) for worker in range(24)] == list(range(24))
    assert mesh.group(17, Across.SHARDS) == (16, 17, 18, 19)
    assert mesh.group(17, Across.REPLICAS) == (5, 17)
    assert list(mesh.line(replica=1, shard=1)) == [13, 17, 21]


def test_later_plans_leave_the_weights_as_the_first_divided_them():
    def fn(p, x):
        return ops.tanh(x @ p["a"]) @ p["b"] if x.shape[0] > 2 else x @ p["b"]

    layer = distrt.trace(fn, weights := normal(0, a=(6, 6), b=(6, 6)))
    x = np.ones((4, 6))
    with distrt.Pipeline(layer, tensor_parallel=2, cluster="inprocess") as pipeline:
        assert pipeline.plan(x).weight_axes == {"a": 1, "b": 0}
        assert pipeline.plan(x[:2]).weight_axes == {"b": 0}  # alone, it would go by columns
        assert_same(layer(x[:2]).numpy(), x[:2] @ weights["b"])


def test_collectives_are_priced_by_their_own_links():
    class SlowNetwork(Costs):
        def link(self, device, route):
            return 1e6 if route.crosses_nodes else 1e12

    def plan_on(nodes):
        def between(*pair):
            ends = frozenset(nodes[worker] for worker in pair)
            return (TCP if len(ends) > 1 else Route())._replace(nodes=ends)

        target = Target([Device()] * 4, SlowNetwork(), network=Network(between))
        settings = {"stages": 1, "replicas": 2, "microbatches": 1, "tensor_parallel": 2}
        return planned(mlp(4096, depth=2), target, **settings).summary

    near, far = plan_on("aabb"), plan_on("aabc")
    slow = {one.workers: one for one in far.collectives if one.in_passes}
    assert slow[2, 3].nbytes == 2 * 2048 * 6 * 8  # one all-reduce each way
    assert slow[2, 3].seconds > slow[2, 3].nbytes / 1e6 > 100 * slow[0, 1].seconds
    more = far.predicted_seconds - near.predicted_seconds
    assert more == pytest.approx(slow[2, 3].seconds, rel=0.01)


def test_the_cut_gives_less_work_to_shards_with_a_slow_link():
    class Slow(Costs):
        def link(self, device, route):
            return 1e8 if route.name == "slow" else 1e12

    network = Network(lambda *pair: Route("slow" if pair == (2, 3) else ""))
    target = Target([Device()] * 4, Slow(), network=network)
    plan = planned(mlp(512, depth=16, width=64), target, stages=2, tensor_parallel=2).summary
    first, second = (len(stage.parameters) for stage in plan.stage_summaries)
    assert first > 3 * second


def wide(limit, count=8, **settings):
    target = Target([Device(memory=limit * KIB)] * count)
    return planned(mlp(depth=2, width=120), target, **{"stages": 1} | settings).summary


def test_auto_takes_the_fewest_shards_that_fit():
    """Two weights of 112.5 KiB, each with a gradient and two moments."""
    for limit, shards in ((1000, 1), (600, 2), (400, 3), (260, 4)):
        plan = wide(limit, tensor_parallel="auto")
        assert (plan.tensor_parallel, len(plan.peak_bytes)) == (shards, shards)
    with pytest.raises(DoesNotFitError, match=r"(?s)1 stage of 3 shards.*tensor_parallel=4 on 4"):
        wide(260, count=3, tensor_parallel="auto")


def test_the_advised_shards_are_enough_and_fewer_are_not():
    with pytest.raises(DoesNotFitError) as caught:
        wide(300, count=1)
    shards = int(re.search(r"tensor_parallel=(\d+) on \1 workers", str(caught.value))[1])
    assert max(wide(300, tensor_parallel=shards).peak_bytes) <= 300 * KIB
    with pytest.raises(DoesNotFitError):
        wide(300, tensor_parallel=shards - 1)
    assert "replicas" not in str(caught.value)  # each would still have 450 KiB


def test_the_advised_replicas_are_enough_and_fewer_are_not():
    with pytest.raises(DoesNotFitError) as caught:
        wide(850, count=1, shard_optimizer=False)
    count = int(re.search(r"replicas=(\d+) and shard_optimizer=True", str(caught.value))[1])
    assert max(wide(850, replicas=count, shard_optimizer=True).peak_bytes) <= 850 * KIB
    with pytest.raises(DoesNotFitError):
        wide(850 / 1.02, replicas=count - 1, shard_optimizer=True)  # advice leaves 2% spare


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        (["cpu"] * 3, "take 4 workers, and the cluster has 3"),
        (["cpu", "cpu", "cpu", "gpu"], "worker 2 is a CPU and worker 3 is a GPU"),
    ],
)
def test_workers_that_cannot_be_the_shards_are_refused(kinds, message):
    with pytest.raises(PlanError, match=message):
        planned(mlp(), Target(list(map(Device, kinds))), stages=2, tensor_parallel=2)


def test_a_model_with_nothing_to_divide_is_refused_before_any_weight_moves():
    x = np.ones((4, 6))
    case = Case(lambda p, x: x * p["gain"], normal(0, gain=(6,)), (x,), (x,))
    with case.pipeline(tensor_parallel=2) as pipeline:
        with pytest.raises(PlanError, match="no product or embedding"):
            pipeline.forward_backward(x, x)
        assert [worker.peak_bytes for worker in pipeline.workers] == [0, 0]


def test_shards_are_not_left_open_for_workers_that_differ():
    with pytest.raises(ConfigError, match="since threads differs"):
        distrt.Config(tensor_parallel="auto", threads=[1, 2])


def test_the_plan_shows_the_mesh_and_its_settings_repeat_it(tmp_path):
    case = mlp(depth=4)
    with case.pipeline(stages=2, replicas=2, tensor_parallel=2) as pipeline:
        plan = pipeline.plan(case.inputs, case.targets)
        pipeline.forward_backward(case.inputs, case.targets)
        pipeline.timeline(tmp_path / "step.json")
        pipeline.timeline(tmp_path / "step.html")
        assert [worker.stages for worker in pipeline.workers] == [(0,), (0,), (1,), (1,)] * 2
    assert "2 replicas, 2 shards" in str(plan)
    assert "2 weights replicated: fc*.b" in str(plan)
    assert re.search(r"inside passes, workers 0 and 1 all-reduce .* as do", str(plan))
    assert [plan.weight_axes[f"fc{n}.w"] for n in range(4)] == [1, 0, 1, 0]
    with case.pipeline(**vars(plan.config)) as pipeline:
        assert str(pipeline.plan(case.inputs, case.targets)) == str(plan)
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    for timeline in (0, 1):
        passes = [one for one in events if one["ph"] == "X" and one["pid"] == timeline]
        meeting = {one["tid"] for one in passes if "collectives_us" in one["args"]}
        assert meeting == set(range(8))
    assert "worker 7, shard 1" in (tmp_path / "step.html").read_text()


def test_a_picture_of_64_workers_has_a_row_for_each_group_of_shards():
    settings = {"stages": 4, "replicas": 2, "tensor_parallel": 8, "microbatches": 4}
    plan = planned(mlp(depth=8, width=16), cards(64), **settings).summary
    picture = ElementTree.fromstring(pictures.as_svg({"predicted": plan._spans}, plan._mesh))
    labels = [one.text for one in picture.findall("{*}text") if one.text.startswith("worker")]
    assert labels == [f"workers {first}-{first + 7}" for first in range(0, 64, 8)]
    assert len(str(plan).splitlines()) < 40
