"""A full disk loses nothing, also where the driver's memory cannot take its place."""

import errno
import os
import resource
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import distrt
from distrt import host, room, tensor_files
from distrt.driver import recovery
from distrt.driver.state import journal, transfer
from distrt.driver.state.journal import Journal
from distrt.driver.state.sources import ScratchFile
from distrt.errors import CheckpointError, NoRoomError, ParameterLostError, WorkerLostError
from support.models import assert_same
from support.runs import open_run, train, undisturbed


class Machine:
    """Its scratch disk and its memory can be filled. Other folders keep their room."""

    def __init__(self, monkeypatch, folder):
        self.free_bytes, self.has_memory, self.snapshots = np.inf, True, 0
        self.folder, writing, to_scratch = str(folder), ScratchFile.writing, transfer.to_scratch

        def write(file, offset):
            self._require_room(file.folder, 0)
            return writing(file, offset)

        def snapshot(rpc, tensors, folder):
            self.snapshots += 1
            self._require_room(folder, sum(one.type.nbytes for one in tensors.values()))
            return to_scratch(rpc, tensors, folder)

        folder.mkdir()
        monkeypatch.setenv("TMPDIR", self.folder)
        monkeypatch.setattr("tempfile.tempdir", self.folder)
        monkeypatch.setattr("distrt.driver.state.sources.SMALL_BYTES", 8)
        monkeypatch.setattr(ScratchFile, "writing", write)
        monkeypatch.setattr(transfer, "to_scratch", snapshot)
        monkeypatch.setattr(host, "is_in_memory", lambda folder: False)
        monkeypatch.setattr(host, "available_memory", lambda: self.has_memory << 40)

    def fill(self, free_bytes=0):
        self.free_bytes, self.has_memory = free_bytes, False

    def empty(self):
        self.free_bytes = np.inf

    def _require_room(self, folder, nbytes):
        if folder == self.folder and nbytes >= self.free_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path / "scratch")


@pytest.fixture
def _short_journal(monkeypatch):
    monkeypatch.setattr(Journal, "is_full", property(lambda journal: len(journal.changes) > 4))


@pytest.fixture(scope="module")
def expected():
    return undisturbed(6, stages=2)


@pytest.mark.usefixtures("_short_journal")
def test_a_state_that_fits_in_memory_goes_there(machine, reaper, caplog, expected):
    machine.free_bytes = 0
    layer, pipeline = open_run(stages=2)
    with pipeline:
        losses = train(pipeline, 4)
        reaper.kill_in(3)
        losses += train(pipeline, 6)
    assert "Keeping a snapshot in memory" in caplog.text
    assert_same((losses, layer.state_dict()), expected, 0)


@pytest.mark.usefixtures("_short_journal")
def test_with_no_room_for_a_snapshot_the_run_goes_on_and_still_recovers(
    machine, reaper, caplog, expected
):
    layer, pipeline = open_run(stages=2)
    with pipeline:
        machine.fill(free_bytes=200)  # enough for batches
        losses = train(pipeline, 5)
        reaper.kill_in(3)
        losses += train(pipeline, 6)
        assert machine.snapshots == caplog.text.count("Going on without a new snapshot") == 1
        assert "recovered" in caplog.text
        machine.empty()
    assert_same((losses, layer.state_dict()), expected, 0)


@pytest.mark.parametrize("cause", ["no room for a batch", "a journal that outgrows its limit"])
@pytest.mark.usefixtures("_short_journal")
def test_recovery_stops_for_lack_of_room_and_starts_again(
    machine, reaper, monkeypatch, caplog, expected, cause
):
    monkeypatch.setattr(recovery, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(recovery, "WORK_PER_SNAPSHOT", 0)
    monkeypatch.setattr(journal, "_MOST_HEAP_BYTES", 0)
    layer, pipeline = open_run(stages=2)
    with pipeline:
        machine.fill(free_bytes=0 if cause == "no room for a batch" else 200)
        losses = train(pipeline, 4)
        assert "A lost worker now ends the run" in caplog.text
        machine.empty()
        losses += train(pipeline, 5)
        assert "lost workers are replaced again" in caplog.text
        reaper.kill_in(3)
        losses += train(pipeline, 6)
        assert "recovered" in caplog.text
    assert_same((losses, layer.state_dict()), expected, 0)


def test_a_loss_while_recovery_has_stopped_shows_no_stale_weights(machine, reaper):
    layer, pipeline = open_run(stages=2)
    machine.fill()
    train(pipeline, 3)
    reaper.kill_in(3)
    with pytest.raises(WorkerLostError, match="no room for the snapshot"):
        train(pipeline, 4)
    machine.empty()
    with pytest.raises(ParameterLostError):
        pipeline.close()
    with pytest.raises(ParameterLostError):
        layer.state_dict()


@pytest.mark.parametrize("cure", ["free space", "TMPDIR", "save", "save to a URL"])
def test_closing_with_no_room_leaves_the_pipeline_as_it_was(
    machine, monkeypatch, tmp_path, expected, cure
):
    layer, pipeline = open_run(stages=2)
    losses = train(pipeline, 3)
    machine.fill()
    with pytest.raises(NoRoomError, match=rf"B of tensors: {machine.folder} .*No space.*TMPDIR"):
        layer.state_dict()
    with pytest.raises(NoRoomError, match=r"KiB of tensors(?s:.*)still open"):
        pipeline.close()
    with pytest.raises(NoRoomError):
        layer.set_state_dict({name: 0 * array for name, array in expected[1].items()})
    losses += train(pipeline, 6)
    if cure == "free space":
        machine.empty()
    elif cure == "TMPDIR":
        monkeypatch.setenv("TMPDIR", str(tmp_path))
    else:
        pipeline.save(f"{'memory://' * ('URL' in cure)}{tmp_path}/saved")
    pipeline.close()
    machine.empty()
    assert "closed" in repr(pipeline)
    assert_same((losses, layer.state_dict()), expected, 0)


def test_a_failed_close_keeps_the_run_folder_and_saves_there_later(machine, tmp_path, expected):
    settings = {"stages": 2, "checkpoint_dir": tmp_path / "run"}
    _, pipeline = open_run(**settings)
    train(pipeline, 4)
    machine.fill()
    with file_size_limit(600), pytest.raises(NoRoomError):
        pipeline.close()
    assert not list((tmp_path / "run").glob("step*"))
    pipeline.close()
    machine.empty()
    with open_run(**settings)[1] as resumed:
        assert_same(train(resumed, 6), expected[0][4:], 0)


def test_discarding_closes_with_no_room_and_shows_no_stale_weights(machine):
    layer, pipeline = open_run(stages=2)
    train(pipeline, 2)
    machine.fill()
    pipeline.close(discard=True)
    assert "closed" in repr(pipeline)
    with pytest.raises(ParameterLostError):
        layer.state_dict()


def test_a_trained_layer_that_has_no_room_to_move_stays_where_it_is(machine):
    layer, x = distrt.trace(lambda p, x: x @ p["w"], {"w": np.eye(8)}), np.ones((1, 8))
    layer(x).sum().backward()
    machine.fill()
    with pytest.raises(NoRoomError):
        distrt.Pipeline(layer, cluster="inprocess")
    machine.empty()
    np.testing.assert_array_equal(layer.parameters()["w"].grad, np.ones((8, 8)))


@pytest.mark.usefixtures("_short_journal", "route")
def test_checkpoints_serve_as_snapshots_though_they_are_pruned(machine, reaper, tmp_path, expected):
    layer, pipeline = open_run(stages=2, checkpoint_dir=tmp_path / "run", checkpoint_every=1)
    with pipeline:
        losses = train(pipeline, 5)
        reaper.kill_in(3)
        losses += train(pipeline, 6)
    assert machine.snapshots == 0
    for path in (tmp_path / "run").glob("*/arrays*"):
        path.unlink()
    assert_same((losses, layer.state_dict()), expected, 0)


def test_a_run_from_an_object_store_saves_there_with_no_room_here(machine, tmp_path, expected):
    settings = {"stages": 2, "checkpoint_dir": f"memory://{tmp_path}", "checkpoint_every": 1}
    with open_run(**settings)[1] as pipeline:
        losses = train(pipeline, 1)
    layer, pipeline = open_run(**settings)
    with pipeline:
        machine.fill(free_bytes=200)
        losses += train(pipeline, 6)
    machine.empty()
    assert_same((losses, layer.state_dict()), expected, 0)


@contextmanager
def file_size_limit(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # or an import would leave half a file
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def scratch_bytes(folder):
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    return sum(os.stat(one).st_size for one in links if os.path.realpath(one).startswith(folder))


def test_a_write_that_fails_halfway_gives_its_space_back(machine, tmp_path):
    layer, pipeline = open_run(width=256, stages=1, max_failures=0)
    with pipeline:
        train(pipeline, 1)
        pipeline.save(tmp_path / "saved")
        before = {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
        train(pipeline, 2)
        machine.has_memory, used = False, scratch_bytes(machine.folder)
        with file_size_limit(1 << 19):
            with pytest.raises(CheckpointError, match=r"cannot write [\d.]+ MiB to .*too large"):
                pipeline.save(tmp_path / "saved")
            with pytest.raises(NoRoomError, match="too large") as caught:
                layer.state_dict()
        assert caught.traceback
        assert scratch_bytes(machine.folder) < used + 4096
        assert {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()} == before


def test_a_worker_that_outlasts_a_failed_checkpoint_leaves_no_file(monkeypatch, tmp_path):
    def writing(location, nbytes):
        if not first.acquire(blocking=False):
            raise OSError(errno.ENOSPC, "No space left on device")
        assert has_failed.wait(30)
        return tensor_files.writing(location, nbytes)

    first, has_failed = threading.Lock(), threading.Event()
    monkeypatch.setattr("distrt.workers.files.writing", writing)
    with open_run(stages=2)[1] as pipeline:
        train(pipeline, 1)
        with pytest.raises(CheckpointError, match="No space"):
            pipeline.save(tmp_path)
        has_failed.set()
        train(pipeline, 2)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_memory_comes_last_and_counts_as_memory(monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.setattr("tempfile.tempdir", "/tmp")
    monkeypatch.setattr(host, "is_in_memory", lambda folder: folder == "/tmp")
    assert room.scratch_folders() == ["/var/tmp", "/tmp"]
    monkeypatch.setenv("TMPDIR", "/tmp")
    monkeypatch.setattr(host, "usable_memory", lambda: 10_000)
    monkeypatch.setattr(host, "available_memory", lambda: 3000)
    assert room.keep(1000, str, list) == "/tmp"
    with pytest.raises(NoRoomError, match="/tmp is held in memory; the driver can spare 1000 B"):
        room.keep(1001, str, list)
