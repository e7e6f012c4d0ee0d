import copy
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.buffers import Role
from distrt.config import Config
from distrt.driver.checkpoints import files
from distrt.driver.checkpoints.folder import Folder
from distrt.driver.cluster.inprocess import InProcessCluster
from distrt.driver.counters import Counters
from distrt.driver.session import Session
from distrt.driver.state import transfer, updates
from distrt.driver.state.entry import Kind
from distrt.driver.state.gradients import total_norm
from distrt.driver.state.store import Assign, Store
from distrt.ir.division import Division, divide
from distrt.opset.updates import SgdRule
from support.models import assert_same, gradients, mlp, normal

ROWS, COLUMNS, SECTIONS = Division(0, 5), Division(2, 3), Division(1, 3, (2, 1), outer=2)


def session_with(source, division):
    slices = [division.portion(source.shape, span) for span in divide(division.units, 2)]
    store, config = Store(), Config(stages=3)
    store.add("w", source, Kind.TRAINED)
    session = Session(store, config, lambda: InProcessCluster(config, "cpu"), Counters(0))
    assert session.rpc is store.rpc
    store.place("w", dict(enumerate([*slices, slices[0]])), None)  # the third is a replica
    return session


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(("first", "second"), [(ROWS, SECTIONS), (SECTIONS, COLUMNS)])
def test_a_tensor_in_slices_is_trained_saved_and_loaded_in_others(tmp_path, first, second):
    weight, gradient = normal(0, weight=(5, 18, 3), gradient=(5, 18, 3)).values()

    def take_step(session):
        session.apply(Assign({("w", Role.GRADIENT): gradient}))
        session.apply(updates.Update(["w"], 0, SgdRule(0, 0), 1.0, 1.0))
        assert_same(total_norm(session.store, ["w"]) ** 2, (gradient**2).sum())

    take_step(session := session_with(weight, first))
    held = session.rpc.cluster._workers[1]._scope.array("w", Role.VALUE)
    positions = [n for run in first.runs(divide(first.units, 2)[1]) for n in run]
    assert_same(held, (weight - gradient).take(positions, first.axis))
    tensors, state = session.store.blocks({"w": ("w", Role.VALUE)}), {"counters": {"step": 1}}
    files.write(folder := Folder.at(str(tmp_path)), tensors, state, session.rpc)
    take_step(later := session_with(files.read_newest(folder, session.rpc).arrays["w"], second))
    assert_same(later.store.read("w", Role.VALUE), weight - 2 * gradient)
    for one, steps in ((session, 1), (later, 2)):
        store = one.store
        one.close()
        assert_same(store.read("w", Role.VALUE), weight - steps * gradient)


def test_frozen_weights_are_never_copied_into_a_snapshot(monkeypatch):
    def blocks(store, buffers, workers=None, real=Store.blocks):
        copied.update(name for name, _ in buffers.values())
        return real(store, buffers, workers)

    case, copied = mlp(), set()
    layer = case.layer()
    trained = {"fc3.w", "fc3.b"}
    for name, tensor in layer.parameters().items():
        tensor.stop_gradient = name not in trained
    monkeypatch.setattr(Store, "blocks", blocks)
    with case.pipeline(layer, optimizer=distrt.optim.Adam(layer.parameters()), stages=2) as run:
        run.train_step(case.inputs, case.targets)
        run._session.recovery.renew()
        run.train_step(case.inputs, case.targets)
    assert copied == trained
    assert_same(layer.state_dict()["fc0.w"], case.weights["fc0.w"], 0)


def wide(depth=8):
    """Eight layers have 16 MiB of weights."""
    return mlp(depth=depth, width=512)


def test_state_dict_is_a_plain_dict_of_copies_that_are_read_when_touched():
    case = wide()
    layer = case.layer()
    with case.pipeline(layer, optimizer=distrt.optim.SGD(layer.parameters(), 1), stages=2) as run:
        run.train_step(case.inputs, case.targets)
        expected = {name: tensor.numpy() for name, tensor in layer.parameters().items()}
        tracemalloc.start()
        first, second = layer.state_dict(), layer.state_dict()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        first["fc0.w"] *= 0
        assert_same(layer.state_dict(), expected, 0)
        run.train_step(case.inputs, case.targets)
    del layer, run
    assert held < 1 << 20
    assert (type(second), type(second["fc0.w"])) == (dict, np.ndarray)
    assert_same(pickle.loads(pickle.dumps(second)), expected, 0)


@pytest.mark.parametrize("is_reachable", [True, False])
def test_the_driver_holds_only_pieces(monkeypatch, reaper, tmp_path, is_reachable):
    """What it allocates to make a layer, save it, recover it, restore it and close."""

    def counted(function):
        def call(*arguments):
            result = function(*arguments)
            sizes.extend(one.nbytes for one in result.values())
            return result

        return call

    def call(rpc, commands, real=transfer.RpcClient.call):
        answers = real(rpc, commands)
        sent = (array for one in commands.values() for _, array in getattr(one, "arrays", ()))
        got = (one for some in answers.values() if isinstance(some, list) for one in some)
        sizes.append(sum(getattr(one, "nbytes", 0) for one in (*sent, *got)))
        return answers

    case, sizes = wide(), []
    monkeypatch.setattr("distrt.tensor_files.PIECE_BYTES", 1 << 18)
    monkeypatch.setattr(transfer, "read", counted(transfer.read))
    monkeypatch.setattr(transfer.RpcClient, "call", call)
    if not is_reachable:
        monkeypatch.setattr("distrt.workers.files.reach", lambda witness: None)
    layer = case.layer()
    assert not any(
        isinstance(layer._store[f"fc{i}.w"].sources[Role.VALUE], np.ndarray) for i in (0, 7)
    )
    with case.pipeline(layer, optimizer=distrt.optim.Adam(layer.parameters()), stages=2) as run:
        run.train_step(case.inputs, case.targets)
        run.save(tmp_path)
        reaper.kill_in(3)
        loss = run.train_step(case.inputs, case.targets).loss
        run.restore(tmp_path)
        assert run.train_step(case.inputs, case.targets).loss == loss
    assert max(sizes) <= (2 << 18 if not is_reachable else 1 << 16)


def test_scratch_files_have_no_names_and_go_with_their_layer(tmp_path, monkeypatch):
    def open_files():
        links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
        return sum(os.path.realpath(link).startswith(str(tmp_path)) for link in links)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    case = wide(2)
    layer = case.layer()
    with case.pipeline(layer, optimizer=distrt.optim.Adam(layer.parameters()), stages=2) as run:
        for _ in range(5):
            run.train_step(case.inputs, case.targets)
            run._session.recovery.renew()
    assert (open_files(), list(tmp_path.iterdir())) == (2, [])
    del layer, run
    assert open_files() == 0


def test_a_later_plan_may_give_a_trained_tensor_another_holder():
    """Even while a backward pass that was planned without it is still to come."""
    case = mlp(rows=6)
    layer, tensors = case.layer(), case.tensors()
    optimizers = [distrt.optim.Adam(one, 0.1) for one in (layer.parameters(), tensors)]
    (x,), calls = case.inputs, [layer, lambda x: case.fn(tensors, distrt.Tensor(x))]
    with case.pipeline(layer, stages=2, replicas=2):
        for call, optimizer in zip(calls, optimizers, strict=True):
            for rows in ([1], [1, 6], [1], [6]):  # one row needs only the first replica
                for output in [call(x[:count]) for count in rows]:
                    ops.tanh(output).sum().backward()
                optimizer.step()
        assert_same(gradients(layer.parameters()), gradients(tensors))
    assert_same(layer.state_dict(), {name: one.numpy() for name, one in tensors.items()})


def test_small_layers_and_their_states_take_no_descriptors():
    case = mlp(depth=1, width=256)
    layer, kept, before = case.layer(), [], len(os.listdir("/proc/self/fd"))
    with case.pipeline(layer, optimizer=distrt.optim.SGD(layer.parameters(), 1), stages=1) as run:
        for _ in range(5):
            run.train_step(case.inputs, case.targets)
            kept += layer.state_dict(), copy.deepcopy(layer)
            kept[-1].set_state_dict(kept[0])
    assert len(os.listdir("/proc/self/fd")) <= before


def test_threads_that_set_values_side_by_side_do_not_mix_them():
    def assign(number):
        tensor = tensors[f"fc{number}.w"]
        for value in range(100 * number, 100 * number + 20):
            tensor.set_value(np.full(tensor.shape, value))
            assert (tensor.numpy() == value).all()

    tensors = wide(4).layer().parameters()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assign, range(4)))
