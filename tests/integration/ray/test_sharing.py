"""Pipelines beside other users of a cluster. Its head has four CPUs."""

import contextlib
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import distrt
from distrt import ops
from distrt.driver.cluster.ray_loan import Loan
from distrt.driver.cluster.ray_reservation import Reservation
from distrt.driver.cluster.ray_session import ray_session
from distrt.driver.cluster.resources import fewer_workers, fewest_workers
from distrt.errors import ClusterError
from support import stand_in
from support.models import Case, assert_same, gradients, mlp, normal
from support.nodes import await_free, await_nothing_held, example, groups, users_cluster
from support.processes import eventually, is_running
from support.runs import open_run, train, undisturbed

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        path = stand_in.search_path(tmp_path_factory.mktemp("stand-in"))
        patch.setenv("PYTHONPATH", path, prepend=":")
        patch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
        with users_cluster(4) as started:
            yield started


@pytest.fixture(autouse=True)
def _leaves_nothing(cluster):
    yield
    await_nothing_held()


def start_actor(group=None, **options):
    """It runs any function. In a `group` it holds the first bundle, as a trial does."""

    class Host:
        def run(self, function):
            return function(self)

    if group:
        options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0, True)
        options["num_cpus"] = group.bundle_specs[0]["CPU"]
    return ray.remote(Host).options(**options).remote()


def test_a_trial_shares_out_its_one_large_bundle_and_refuses_what_cannot_fit():
    def trial(_):
        with pytest.raises(ClusterError, match=r"never fit.*have: 4 CPU\..*\[{'CPU': 1}\] more"):
            open_run(cluster=None, stages=5, timeout=1e6)
        layer, pipeline = open_run(cluster=None, stages=2)
        with pipeline:
            assert [worker.threads for worker in pipeline.workers] == [2, 2]
            with pytest.raises(ClusterError, match=r"never fit.*have: 2 CPU\..*Other pipelines"):
                open_run(cluster=None, stages=3, timeout=1e6)
            losses = train(pipeline, 2)
            os.kill(pipeline.workers[0].pid, signal.SIGKILL)
            losses += train(pipeline, 4)
        assert groups("PENDING", "CREATED") == [[{"CPU": 4}]]  # by Ray, so the connection works
        return losses, layer.state_dict()

    actor = start_actor(group := ray.util.placement_group([{"CPU": 4}]))
    assert_same(ray.get(actor.run.remote(trial)), undisturbed(4))
    ray.util.remove_placement_group(group)


def test_a_bundle_that_somebody_takes_first_is_given_up_for_another():
    def trial(_):
        def start_a_rival_first(loan, worker, create=Loan.create_actor):
            if not rivals:
                rivals.append(create(loan, worker))
                ray.get(rivals[0].ping.remote())
            return create(loan, worker)

        rivals = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Loan, "create_actor", start_a_rival_first)
            patch.setattr("distrt.driver.cluster.ray_loan._PATIENCE_SECONDS", 1.5)
            return mlp().run(cluster=None, stages=1)

    actor = start_actor(group := ray.util.placement_group([{"CPU": 1}] * 3))
    assert_same(ray.get(actor.run.remote(trial)), mlp().reference())
    ray.util.remove_placement_group(group)


def test_a_task_that_fills_the_cluster_runs_in_what_it_holds():
    def task():
        return mlp().run(cluster=None, stages=1), groups("PENDING", "CREATED")

    result, reserved = ray.get(ray.remote(num_cpus=4)(task).remote())
    assert_same(result, mlp().reference())
    assert reserved == []


def test_a_killed_actor_frees_what_it_held_and_what_it_waited_for():
    def hold(actor):
        actor.pipeline = mlp().pipeline(cluster=None, stages=1, threads=3)
        return os.getpid(), actor.pipeline.workers[0].pid

    actor = start_actor()
    pid, worker = ray.get(actor.run.remote(hold))
    actor.run.remote(lambda _: mlp().pipeline(cluster=None, stages=2))
    eventually(lambda: groups("PENDING"))
    await_free(CPU=1)
    os.kill(pid, signal.SIGKILL)
    await_nothing_held()
    eventually(lambda: not is_running(worker))


def train_eagerly(layer, lr, batches):
    optimizer, losses = distrt.optim.Adam(layer.parameters(), lr=lr), []
    for x, y in batches:
        optimizer.zero_grad()
        (loss := ops.mse_loss(layer(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_four_tune_trials_run_at_once_and_one_is_killed(tmp_path):
    pytest.importorskip("tensorboardX", reason="needs ray[tune]")
    module, met = example("ray_tune"), tmp_path / "met"
    batch = module.batch
    met.mkdir()

    def meet(step):
        """All four pipelines are open at this point, in a cluster that the trials fill."""
        from ray import tune

        if step == 1:
            (met / str(sys._getframe(1).f_locals["pipeline"].workers[0].pid)).touch()
            eventually(lambda: len(list(met.iterdir())) == 4)
            if tune.get_context().get_trial_id().endswith("3"):
                os.kill(os.getpid(), signal.SIGKILL)
        return batch(step)

    module.batch = meet
    *finished, killed = sorted(module.search(str(tmp_path)), key=lambda one: one.config["lr"])
    assert killed.error
    for result in finished:
        batches = map(batch, range(module.STEPS))
        losses = train_eagerly(module.make_layer(), result.config["lr"], batches)
        assert_same(result.metrics["loss"], losses[-1])
    eventually(lambda: not any(is_running(path.name) for path in met.iterdir()))


def test_ray_data_feeds_a_pipeline_with_default_settings():
    pytest.importorskip("pandas", reason="needs ray[data]")
    module = example("ray_data")
    dataset = ray.data.range(150, override_num_blocks=1).map_batches(module.prepare)
    results = module.train_and_predict(dataset)
    (x, y), layer = module.prepare({"id": np.arange(150)}).values(), module.make_layer()
    losses = train_eagerly(layer, 0.01, [(x[i : i + 64], y[i : i + 64]) for i in (0, 64, 128)])
    assert_same(results, (losses, layer(x).numpy()))


def test_workers_that_would_take_every_cpu_leave_one_to_ray_data():
    pytest.importorskip("pandas", reason="needs ray[data]")
    dataset, case = ray.data.range(5, override_num_blocks=1), mlp()
    with case.pipeline(cluster=None, stages=4) as pipeline:
        await_free(CPU=1)
        assert [row["id"] for row in dataset.iter_rows()] == [0, 1, 2, 3, 4]
        assert_same(pipeline.forward_backward(case.inputs, case.targets).loss, case.reference()[0])


def test_idle_workers_are_given_back_and_later_calls_stay_right(tmp_path):
    def centred(p, x):  # so that the number of micro-batches, four for each CPU, shows
        return (hidden := x @ p["w"]) - hidden.mean(0)

    def open_centred(**settings):
        layer = distrt.trace(centred, normal(0, w=(3, 3)))
        settings |= {"loss": ops.mse_loss, "batch_coupling": "per_microbatch"}
        return distrt.Pipeline(layer, optimizer=distrt.optim.Adam(layer.parameters()), **settings)

    def losses_on(pipeline, *lengths):
        batches = (normal(rows, x=(rows, 3), y=(rows, 3)).values() for rows in lengths)
        return [pipeline.train_step(*batch).loss for batch in batches]

    with open_centred(checkpoint_dir=tmp_path, checkpoint_every=2) as pipeline:
        pids = [worker.pid for worker in pipeline.workers]
        assert len(pids) == 3  # which leaves others a CPU
        losses = losses_on(pipeline, 24, 24, 36)
        assert [worker.pid for worker in pipeline.workers] == pids[:1]
        pipeline.timeline(tmp_path / "step.html")
        await_free(CPU=3)
        eventually(lambda: not any(map(is_running, pids[1:])))
        os.kill(pids[0], signal.SIGKILL)
        losses += losses_on(pipeline, 48)
        assert (len(pipeline.workers), groups("CREATED")) == (1, [[{"CPU": 1}]])
    alone = {"cluster": "inprocess", "microbatches": 16}
    with open_centred(checkpoint_dir=tmp_path, **alone) as resumed, open_centred(**alone) as whole:
        assert_same(losses + losses_on(resumed, 24), losses_on(whole, 24, 24, 36, 48, 24))


@contextlib.contextmanager
def reserved(**settings):
    """The places that such a pipeline takes, without its processes."""
    with ray_session(None, 60) as connection:
        site = Reservation(connection, config := distrt.Config(**settings))
        try:
            site.take(site.wanted, fewest_workers(config), 60)
            yield site
        finally:
            site.keep(0)


def test_the_number_of_workers_follows_what_is_free():
    with reserved(stages=1), reserved() as beside:
        assert len(beside.places) == 2
    with reserved(replicas=2) as pairs:  # a second pair would take the last CPU
        assert len(pairs.places) == 2
    with reserved(resources={"CPU": 0.5}, stages=2, replicas="auto") as replicated:
        assert len(replicated.places) == 4
        replicated.keep(2)
        await_free(CPU=3)


def test_pipelines_that_start_at_once_all_get_room():
    def plan_for_one_worker(_):
        barrier.wait()
        with reserved() as site:
            site.keep(1)
            barrier.wait(60)
            return site.is_whole()

    barrier = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(plan_for_one_worker, range(4)))


def product():
    """Few kernels, since the stand-in compiles each."""
    x, y = normal(1, x=(4, 3), y=(4, 3)).values()
    return Case(lambda p, x: x @ p["a"] @ p["b"], normal(0, a=(3, 3), b=(3, 3)), (x,), (y,))


def demand():
    """The bundles that an autoscaler is asked to find nodes for."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    waiting = status.resource_demands.placement_group_demand
    return [
        some.bundle for one in waiting for some in one.bundles_by_count for _ in range(some.count)
    ]


@pytest.fixture
def add_gpus(cluster):
    """Adds a node with so many logical GPUs, on which the workers find the stand-in."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the stand-in needs Linux and g++")
    yield lambda count: cluster.add_node(num_cpus=count, num_gpus=count)
    remove_gpus(cluster)


def remove_gpus(cluster):
    for node in list(cluster.worker_nodes):
        cluster.remove_node(node, allow_graceful=False)
    eventually(lambda: "GPU" not in ray.cluster_resources())


@pytest.mark.long
def test_gpu_nodes_come_once_whole_cards_are_asked_for_and_again_after_a_loss(cluster, add_gpus):
    def grow_during(action):
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(action)
            eventually(lambda: result.done() or demand() == [{"CPU": 1, "GPU": 1}] * 2)
            assert not result.done(), result.result()
            node = add_gpus(1)
            return result.result(), node

    add_gpus(1)
    layer = (case := product()).layer()
    pipeline, node = grow_during(lambda: case.pipeline(layer, cluster=None, stages=2))
    try:
        pipeline.forward_backward(case.inputs, case.targets)
        cluster.remove_node(node, allow_graceful=False)
        eventually(lambda: groups("RESCHEDULING"))
        grow_during(lambda: pipeline.forward_backward(case.inputs, case.targets))
        assert [worker.device for worker in pipeline.workers] == ["gpu:2"] * 2
        assert len({worker.node_id for worker in pipeline.workers}) == 2
        twice = {name: 2 * gradient for name, gradient in case.reference()[1].items()}
        assert_same(gradients(layer.parameters()), twice)
        remove_gpus(cluster)
        with pytest.raises(ClusterError, match=r"ask for: 1 CPU, 1 GPU\."):  # and not for a CPU
            pipeline._session.rpc.cluster.restart(fewer_workers(pipeline.config, ["gpu"], 1), 1, 0)
    finally:
        pipeline.close(discard=True)


def test_busy_gpus_are_waited_for_and_their_holder_lends_them(add_gpus):
    def use_both(_):
        case = product()
        with case.pipeline(layer := case.layer(), cluster=None) as pipeline:
            before = [worker.device for worker in pipeline.workers]
            pipeline.forward_backward(case.inputs, case.targets)
            after = [worker.device for worker in pipeline.workers]
        return before, after, gradients(layer.parameters())

    add_gpus(2)
    before, after, found = ray.get((holder := start_actor(num_gpus=2)).run.remote(use_both))
    assert (before, after) == (["gpu:2", "gpu:3"], ["gpu:2"])
    assert_same(found, product().reference()[1])
    with pytest.raises(ClusterError, match=r"ask for: 1 CPU, 1 GPU\. .*Free in all: .* 0 GPU"):
        product().pipeline(cluster=None, timeout=1)
    ray.kill(holder)
