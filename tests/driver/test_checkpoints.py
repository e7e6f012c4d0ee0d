import errno
import json
from pathlib import Path

import numpy as np
import pytest

import distrt
from distrt.driver.state import checkpoint_files
from distrt.errors import CheckpointError, DamagedCheckpointError
from support.models import assert_same, mlp
from support.runs import open_run, train, undisturbed

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1"


def run_to(step, **settings):
    layer, pipeline = open_run(**settings)
    with pipeline:
        return train(pipeline, step), layer.state_dict()


@pytest.mark.parametrize(
    "settings",
    [{"stages": 1}, {"stages": 2, "replicas": 2}, {"stages": 4, "schedule": "interleaved"}],
)
@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_run_continues_on_any_cut(tmp_path, scheme, settings):
    location = f"{scheme}{tmp_path}/saved"
    with open_run(stages=4)[1] as pipeline:
        first = train(pipeline, 10)
        pipeline.user_state["epoch"] = 3
        pipeline.save(location)
    layer, pipeline = open_run(seed=5, **settings)
    with pipeline:
        train(pipeline, 2)  # all of which the checkpoint replaces
        pipeline.restore(location)
        assert (pipeline.step, pipeline.user_state) == (10, {"epoch": 3})
        second = train(pipeline, 20)
    assert_same((first + second, layer.state_dict()), undisturbed(20))


def test_a_checkpoint_of_format_version_1_still_opens():
    """It was saved after ten steps of this run."""
    layer, pipeline = open_run(stages=2)
    with pipeline:
        pipeline.restore(VERSION_1)
        losses, (expected, weights) = train(pipeline, 14), undisturbed(14)
        assert pipeline.user_state == {"epoch": 3}
    assert_same((losses, layer.state_dict()), (expected[10:], weights))


def test_a_folder_resumes_says_so_and_keeps_the_newest_three(tmp_path, caplog):
    settings = {"stages": 2, "checkpoint_dir": tmp_path, "checkpoint_every": 2}
    run_to(9, **settings)
    assert sorted(int(path.name[5:]) for path in tmp_path.iterdir()) == [4, 6, 8]
    losses, weights = undisturbed(12, stages=2)
    assert_same(run_to(12, **settings), (losses[8:], weights), 0)
    assert "Resuming from step 8" in caplog.text


def test_eager_steps_are_counted_and_saved_too(tmp_path):
    case = mlp()
    layer = case.layer()
    optimizer = distrt.optim.Adam(layer.parameters())
    with case.pipeline(layer, optimizer=optimizer, checkpoint_dir=tmp_path, checkpoint_every=2):
        for _ in range(2):
            layer(*case.inputs).sum().backward()
            optimizer.step()
    with case.pipeline(fresh := case.layer(), checkpoint_dir=tmp_path) as pipeline:
        assert pipeline.step == 2
    assert_same(fresh.state_dict(), layer.state_dict(), 0)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "short arrays": ("arrays*", lambda path: path.write_bytes(path.read_bytes()[:-8])),
    "altered arrays": ("arrays*", flip),
    "missing arrays": ("arrays*", Path.unlink),
    "short manifest": ("manifest*", lambda path: path.write_bytes(path.read_bytes()[:50])),
    "altered manifest": (
        "manifest*",
        lambda p: p.write_text(p.read_text().replace('p": 4', 'p": 5')),
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_resuming_passes_over_a_damaged_checkpoint(tmp_path, caplog, kind):
    settings, (pattern, damage) = {"checkpoint_dir": tmp_path, "checkpoint_every": 2}, DAMAGE[kind]
    run_to(4, **settings)
    damage(next((tmp_path / "step-00000004").glob(pattern)))
    with open_run(**settings)[1] as pipeline:
        assert pipeline.step == 2
        assert "step-00000004" in caplog.text
        with pytest.raises(DamagedCheckpointError):
            pipeline.restore(tmp_path / "step-00000004")
    flip(next((tmp_path / "step-00000002").glob("arrays*")))
    with pytest.raises(DamagedCheckpointError, match=r"no checkpoint .* is whole"):
        open_run(**settings)


@pytest.mark.parametrize("failing", ["arrays", "manifest"])
def test_a_full_disk_harms_neither_the_run_nor_earlier_checkpoints(
    tmp_path, monkeypatch, caplog, failing
):
    def put(files, path, data, real=checkpoint_files._put):
        real(files, path, data[:10] if failing in path.rpartition("/")[2] else data)
        if failing in path.rpartition("/")[2]:
            raise OSError(errno.ENOSPC, "No space left on device")

    settings = {"checkpoint_dir": tmp_path, "checkpoint_every": 1}
    run_to(1, **settings)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with open_run(**settings)[1] as pipeline:
        monkeypatch.setattr(checkpoint_files, "_put", put)
        assert_same(train(pipeline, 6), undisturbed(6)[0][1:])
        with pytest.raises(CheckpointError, match="No space"):
            pipeline.save(tmp_path / "step-00000001")
    assert "step 6: no checkpoint was written" in caplog.text
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_what_does_not_belong_is_refused_and_changes_nothing(tmp_path):
    run_to(1, checkpoint_dir=tmp_path, checkpoint_every=1)
    layer = mlp().layer()
    with pytest.raises(CheckpointError, match=r"another model's.*'fc0.w' is absent there"):
        mlp().pipeline(layer, checkpoint_dir=tmp_path)
    assert_same(layer.state_dict(), mlp().weights, 0)
    with mlp().pipeline(layer, optimizer=distrt.optim.SGD(layer.parameters(), 1)) as pipeline:
        pipeline.save(tmp_path / "sgd")
        with pytest.raises(CheckpointError, match="no checkpoint at"):
            pipeline.restore(tmp_path / "nothing")
        pipeline.user_state["array"] = np.ones(2)
        with pytest.raises(CheckpointError, match="JSON"):
            pipeline.save(tmp_path / "sgd")
    with mlp().pipeline(layer, optimizer=distrt.optim.Adam(layer.parameters())) as pipeline:
        with pytest.raises(CheckpointError, match="state of sgd, not of adam"):
            pipeline.restore(tmp_path / "sgd")
        manifest = tmp_path / "sgd" / "manifest.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
        with pytest.raises(CheckpointError, match="newer distrt"):
            pipeline.restore(tmp_path / "sgd")


@pytest.mark.parametrize(("saved", "last"), [(1, 2), (3, 3)])
def test_resuming_takes_the_newer_of_a_save_and_the_periodic_checkpoints(tmp_path, saved, last):
    with open_run(checkpoint_dir=tmp_path, checkpoint_every=2)[1] as pipeline:
        train(pipeline, saved)
        pipeline.save(tmp_path)
        train(pipeline, last)
    with open_run(checkpoint_dir=tmp_path)[1] as pipeline:
        assert pipeline.step == last


def test_optimizer_state_is_never_dropped_in_silence(tmp_path, caplog):
    case = mlp()
    layer = case.layer()
    optimizer = distrt.optim.Adam(layer.parameters())
    with case.pipeline(layer) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        optimizer.step()
        pipeline.save(tmp_path)
        assert "other optimizers" in caplog.text
        pipeline.restore(tmp_path)
        assert "lose their moments" in caplog.text
    with case.pipeline(layer, optimizer=optimizer) as pipeline:
        pipeline.restore(tmp_path)
        assert "starts afresh" in caplog.text
