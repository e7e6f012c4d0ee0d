"""The driver's long waits, as a user sees them."""

import numpy as np
import pytest

import distrt
from distrt import progress
from distrt.kernels.compiling import COMPILATIONS
from distrt.tensor_files import Writer
from support.hooks import hook
from support.progress import Screen, watch
from support.runs import open_run, train


@pytest.fixture
def ended(monkeypatch):
    """Every task that has ended well, as its description, what it had done, and its total."""

    def remove(task, has_failed, real=progress._DISPLAY.remove):
        tasks.extend([] if has_failed else [(task.description, task.done, task.total)])
        real(task, has_failed)

    tasks = []
    monkeypatch.setattr(progress._DISPLAY, "remove", remove)
    return tasks


@pytest.fixture
def _quick_looks(monkeypatch):
    monkeypatch.setattr("distrt.driver.cluster.rpc._LONGEST_LOOK", 0.002)
    monkeypatch.setattr(progress, "_FEW_BYTES", 0)


@pytest.mark.usefixtures("route", "_quick_looks")
def test_every_wait_of_a_run_is_a_task_that_counts_up_to_its_total(ended, reaper, tmp_path):
    with open_run(stages=2)[1] as pipeline:
        train(pipeline, 2)
        reaper.kill_in(3)
        train(pipeline, 3)
        pipeline.save(tmp_path)
        pipeline.restore(tmp_path)
        train(pipeline, 4)
    assert {description for description, _, _ in ended} >= {
        "Starting the workers",
        "Building the program",
        "Planning",
        "Loading weights",
        "Running the first step",
        "Replacing the workers",
        "Replaying",
        "Saving a checkpoint",
        "Checking a checkpoint",
        "Loading the optimizer's state",
        "Taking a snapshot",
        "Ending the workers",
    }
    assert [one for one in ended if one[2] is not None and one[1] != one[2]] == []
    stored = sum(path.stat().st_size for path in tmp_path.glob("arrays*"))
    assert ("Checking a checkpoint", stored, stored) in ended


def test_a_steady_step_begins_no_task(ended):
    with open_run(stages=2)[1] as pipeline:
        train(pipeline, 2)
        ended.clear()
        train(pipeline, 5)
        assert ended == []


@pytest.mark.usefixtures("_quick_looks")
def test_bytes_show_while_a_worker_still_writes(monkeypatch, tmp_path):
    def write(writer, data, real=Writer.write):
        if isinstance(data, np.ndarray) and data[0] == 2:
            screen.wait_for("Saving a checkpoint: 400B of 800B")
        real(writer, data)

    screen = watch(monkeypatch, Screen())
    weights = {"a": np.ones(100, np.float32), "b": np.full(100, 2, np.float32)}
    layer = distrt.trace(lambda p, x: x * p["a"] * p["b"], weights)
    with distrt.Pipeline(layer, cluster="inprocess", stages=1) as pipeline:
        layer(np.ones((1, 100), np.float32))
        monkeypatch.setattr(Writer, "write", write)
        pipeline.save(tmp_path)
    assert "Saving a checkpoint: done, 800B of 800B" in screen.getvalue()


@pytest.mark.usefixtures("_quick_looks")
def test_compiling_shows_in_the_first_call_and_in_a_later_one(monkeypatch):
    def compile_slowly(x):
        with COMPILATIONS.one():
            screen.wait_for(f", compiling kernel {COMPILATIONS.begun}\n")

    screen, slow = watch(monkeypatch, Screen()), hook(compile_slowly)
    layer = distrt.trace(lambda p, x: slow(x * p["w"]), {"w": np.ones(2)})
    with distrt.no_grad():
        layer(np.ones((1, 2)))
        layer(np.ones((1, 2)))
    titles = {line.split(": ")[1] for line in screen.lines() if "compiling" in line}
    assert titles == {"Running the first forward pass", "Preparing the workers"}


def test_a_pipeline_with_progress_off_is_silent_until_it_closes(monkeypatch):
    _, pipeline = open_run(stages=2, progress=False)
    screen = watch(monkeypatch, Screen(is_terminal=True))
    with pipeline:
        train(pipeline, 2)
    assert not screen.getvalue()
    with progress.task("Afterwards"):
        screen.wait_for("Afterwards")
