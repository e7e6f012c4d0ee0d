import os
import stat

import numpy as np
import pytest

import distrt
from distrt.files import drafted, replacing


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old").write_bytes(b"old")
    before = os.umask(0o022)
    yield path
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_bytes(path):
    with replacing(path) as file:
        file.write(b"new")


def save_settings(path):
    distrt.Config(stages=2).to_yaml(path)


def save_weights(path):
    distrt.trace(lambda p, x: x @ p["a"], {"a": np.eye(2)}).save(path)


@pytest.mark.parametrize("write", [write_bytes, save_settings, save_weights])
@pytest.mark.parametrize("wanted", [0o600, 0o664])
def test_a_file_keeps_its_mode_and_its_links_and_a_new_one_follows_the_umask(old, write, wanted):
    old.chmod(wanted)
    (link := old.with_name("link.safetensors")).symlink_to(old.name)
    write(link)
    write(new := old.with_name("new.safetensors"))
    assert old.read_bytes() == new.read_bytes()
    assert (link.is_symlink(), mode(old), mode(new)) == (True, wanted, 0o644)


def test_the_draft_of_a_private_file_is_private_too(old):
    old.chmod(0o600)
    with drafted(old) as (draft,):
        assert mode(draft) == 0o600


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_files_and_nothing_else(old, error):
    def write():
        with drafted(old, old.with_name("new")) as drafts:
            drafts[0].write_bytes(b"half")
            raise error

    with pytest.raises(error):
        write()
    assert (list(old.parent.iterdir()), old.read_bytes()) == ([old], b"old")


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_bytes(pipe)
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)


@pytest.mark.parametrize("name", ["", "missing/file"])
def test_an_error_names_the_target(tmp_path, name):
    with pytest.raises(OSError, match=f"{tmp_path / name}'"):
        write_bytes(tmp_path / name)
