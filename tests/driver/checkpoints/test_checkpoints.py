import errno
import json
import os
import shutil
import traceback
from pathlib import Path

import fsspec
import numpy as np
import pytest
from safetensors.numpy import load_file

import distrt
from distrt.driver.checkpoints import files
from distrt.driver.state import transfer
from distrt.errors import CheckpointError, DamagedCheckpointError
from distrt.tensor_files import Writer
from support.models import assert_same, mlp
from support.runs import batch, open_run, train, undisturbed
from support.s3 import s3_server, s3_url  # noqa: F401

FIXTURES = Path(__file__).parents[2] / "fixtures"


def run_to(step, **settings):
    layer, pipeline = open_run(**settings)
    with pipeline:
        return train(pipeline, step), layer.state_dict()


@pytest.mark.parametrize(
    "settings",
    [{"stages": 1}, {"stages": 2, "replicas": 2}, {"stages": 4, "schedule": "interleaved"}],
)
@pytest.mark.usefixtures("route")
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


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("version", range(1, files.FORMAT_VERSION + 1))
def test_a_checkpoint_of_every_format_still_opens(version):
    """It was saved after ten steps of this run."""
    layer, pipeline = open_run(stages=2)
    with pipeline:
        pipeline.restore(FIXTURES / f"checkpoint_v{version}")
        losses, (expected, weights) = train(pipeline, 14), undisturbed(14)
        assert pipeline.user_state == {"epoch": 3}
    assert_same((losses, layer.state_dict()), (expected[10:], weights))


def test_a_folder_resumes_says_so_and_keeps_the_newest_three(tmp_path, caplog):
    settings = {"stages": 2, "checkpoint_dir": tmp_path, "checkpoint_every": 2}
    run_to(9, **settings)
    assert sorted(int(path.name[5:]) for path in tmp_path.iterdir()) == [6, 8, 9]  # 9 by closing
    losses, weights = undisturbed(12, stages=2)
    assert_same(run_to(12, **settings), (losses[9:], weights), 0)
    assert "Resuming from step 9" in caplog.text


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


@pytest.mark.parametrize("failing", [b'"__metadata__"', b'"sha256"'], ids=["arrays", "manifest"])
def test_a_full_disk_harms_nothing_and_the_run_does_not_end_well(
    tmp_path, monkeypatch, caplog, failing
):
    def write(writer, data, real=Writer.write):
        real(writer, data)
        if isinstance(data, bytes) and failing in data:
            raise OSError(errno.ENOSPC, "No space left on device")

    settings = {"checkpoint_dir": tmp_path, "checkpoint_every": 1}
    run_to(1, **settings)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    layer, pipeline = open_run(**settings)
    with pytest.raises(CheckpointError, match=r"step-00000006.*No space"), pipeline:  # noqa: PT012
        monkeypatch.setattr(Writer, "write", write)
        assert_same(train(pipeline, 6), undisturbed(6)[0][1:])
        with pytest.raises(CheckpointError, match="No space"):
            pipeline.save(tmp_path / "step-00000001")
    assert "step 6: no checkpoint was written" in caplog.text
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    assert_same(layer.state_dict(), undisturbed(6)[1])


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
        manifest.write_text(
            json.dumps(json.loads(manifest.read_text()) | {"version": files.FORMAT_VERSION + 1})
        )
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


def steps_in(folder):
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in folder.glob("step-*"))


def test_a_run_of_format_1_goes_on_in_its_folder_and_is_left_there(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint_v1", tmp_path / "step-00000010")
    losses, weights = undisturbed(16)
    assert_same(run_to(16, checkpoint_dir=tmp_path, checkpoint_every=1), (losses[10:], weights))
    assert steps_in(tmp_path) == ["10", "14", "15", "16"]


def test_closing_saves_what_is_new_and_nothing_else(tmp_path):
    run_to(0, checkpoint_dir=tmp_path)
    assert not list(tmp_path.iterdir())
    run_to(3, checkpoint_dir=tmp_path)
    written = set(tmp_path.rglob("*"))
    layer, pipeline = open_run(checkpoint_dir=tmp_path)
    with pipeline:
        assert_same((pipeline.step, layer.state_dict()), (3, undisturbed(3)[1]))
    assert set(tmp_path.rglob("*")) == written
    with open_run(checkpoint_dir=tmp_path)[1] as pipeline:
        pipeline._layer.set_state_dict({"a": np.eye(4)}, strict=False)
    assert_same(run_to(3, checkpoint_dir=tmp_path)[1]["a"], np.eye(4), 0)


def test_a_run_that_ends_in_an_error_saves_its_last_whole_step(tmp_path):
    with pytest.raises(IndexError), open_run(checkpoint_dir=tmp_path)[1] as pipeline:  # noqa: PT012
        for step in range(5):
            pipeline.user_state["next"] = step + 1
            ids, labels = batch(step)
            if step == 3:
                pipeline.forward_backward(ids, labels)  # which moves statistics and the masks
                ids += 99
            pipeline.train_step(ids, labels)
    layer, pipeline = open_run(checkpoint_dir=tmp_path)
    with pipeline:
        assert (pipeline.step, pipeline.user_state) == (3, {"next": 3})
        train(pipeline, 5)
    assert_same(layer.state_dict(), undisturbed(5)[1], 0)


def test_the_newest_whole_checkpoint_is_the_one_saved_last(tmp_path):
    settings = {"checkpoint_dir": tmp_path, "checkpoint_every": 2}
    with open_run(**settings)[1] as pipeline:
        train(pipeline, 1)
        pipeline.save(tmp_path)
        train(pipeline, 8)
    with open_run()[1] as pipeline:
        pipeline.restore(tmp_path)
        assert pipeline.step == 8
    flip(next(tmp_path.glob("arrays*")))
    with open_run(**settings)[1] as pipeline:
        pipeline.restore(tmp_path / "step-00000004")
        train(pipeline, 5)
    with open_run(**settings)[1] as pipeline:
        assert pipeline.step == 5


def test_only_periodic_checkpoints_are_pruned_or_replaced(tmp_path):
    (theirs := tmp_path / "step-1" / "manifest.json").parent.mkdir()
    theirs.write_text('{"samples": []}')
    (unfinished := tmp_path / "step-00000099").mkdir()
    for name in ("manifest.json.0123abcd", "arrays-0123abcd-0.safetensors"):
        (unfinished / name).touch()
    with open_run(checkpoint_dir=tmp_path, checkpoint_every=2)[1] as pipeline:
        train(pipeline, 1)
        pipeline.save(tmp_path / "step-00000002")
        train(pipeline, 10)
        pipeline.restore(tmp_path / "step-00000002")
        assert pipeline.step == 1
        assert steps_in(tmp_path) == ["1", "10", "2", "6", "8"]
    assert theirs.exists()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_run_outlives_the_checkpoint_that_it_came_from(reaper, tmp_path, scheme):
    settings = {"checkpoint_dir": f"{scheme}{tmp_path}/run", "checkpoint_every": 1, "stages": 2}
    run_to(2, **settings)
    layer, pipeline = open_run(**settings)
    with pipeline:
        train(pipeline, 7)
        reaper.kill_in(3)
        train(pipeline, 8)
        assert pipeline._session.recovery.failures == 1
    store, path = fsspec.core.url_to_fs(settings["checkpoint_dir"])
    store.rm(path, recursive=True)
    assert_same(layer.state_dict(), undisturbed(8, stages=2)[1], 0)


def test_a_checkpoint_that_is_written_over_in_use_is_noticed(tmp_path):
    run_to(1, checkpoint_dir=tmp_path)
    layer, pipeline = open_run()
    with pipeline:
        pipeline.restore(tmp_path)
        for path in tmp_path.glob("*/arrays*"):
            os.truncate(path, 100)
        for use in (layer.state_dict, lambda: train(pipeline, 2)):
            with pytest.raises(DamagedCheckpointError, match="written over"):
                use()


def test_what_the_workers_have_loaded_outlasts_a_file_that_is_written_over(tmp_path):
    run_to(1, checkpoint_dir=tmp_path)
    layer, pipeline = open_run()
    with pipeline:
        pipeline.restore(tmp_path)
        train(pipeline, 2)
        for path in tmp_path.glob("*/arrays*"):
            os.truncate(path, 100)
        assert_same(layer.parameters()["variance"].numpy(), np.ones(4), 0)  # which never changes
    assert_same(layer.state_dict(), undisturbed(2)[1], 0)


def test_each_worker_writes_its_own_file_in_plain_safetensors(tmp_path, monkeypatch):
    layer, pipeline = open_run(stages=3)
    with pipeline:
        train(pipeline, 2)
        with monkeypatch.context() as patch:
            patch.setattr(transfer, "Read", None)  # nothing may come to the driver
            pipeline.save(tmp_path)
    found = list(map(load_file, tmp_path.glob("arrays*")))
    weights = {k[10:]: one for some in found for k, one in some.items() if k[:10] == "parameter/"}
    assert len(found) == 3
    assert_same(weights, layer.state_dict(), 0)


def test_a_run_in_s3_is_kept_to_one_driver_and_resumes_from_its_newest_whole_step(s3_url):  # noqa: F811
    settings = {"checkpoint_dir": s3_url, "checkpoint_every": 2, "stages": 2}
    with open_run(**settings)[1] as pipeline:
        train(pipeline, 9)
        with pytest.raises(CheckpointError, match="another driver"):
            open_run(**settings)
    store = fsspec.filesystem("s3")
    store.invalidate_cache()
    assert [name[-1] for name in sorted(store.ls(s3_url))] == ["6", "8", "9"]
    store.pipe_file(store.glob(f"{s3_url}/step-00000009/arrays*")[0], b"short")
    losses, weights = undisturbed(12, stages=2)
    assert_same(run_to(12, **settings), (losses[8:], weights), 0)


def test_credentials_in_a_url_are_never_shown(tmp_path, caplog):
    url = f"memory://me:sesame@{tmp_path.name}/run"
    caplog.set_level("INFO")
    run_to(2, checkpoint_dir=url, checkpoint_every=1)
    store, path = fsspec.core.url_to_fs(url)
    store.rm(store.glob(f"{path}/step-00000002/arrays*"))
    with open_run(checkpoint_dir=url)[1] as pipeline:
        shown = [repr(pipeline.config)]
        for wrong in (f"{url}/step-00000002", f"{url}/nothing", "nowhere://me:sesame@host"):
            with pytest.raises(CheckpointError) as error:
                pipeline.restore(wrong)
            shown += traceback.format_exception(error.value, limit=0)
    assert "me:***@" in caplog.text
    assert "sesame" not in caplog.text + "".join(shown)


def test_a_folder_stays_where_it_was_when_the_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_run(checkpoint_dir="run")[1] as pipeline:
        train(pipeline, 1)
        monkeypatch.chdir(tmp_path / "run")
    assert steps_in(tmp_path / "run") == ["1"]
