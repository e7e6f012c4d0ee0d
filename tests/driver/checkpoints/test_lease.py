import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from fsspec.core import url_to_fs

from distrt.driver.checkpoints import lease as module
from distrt.driver.checkpoints.lease import Lease
from distrt.errors import CheckpointError
from support.processes import eventually, output_of, started
from support.s3 import s3_server, s3_url  # noqa: F401

HOLD = """
import os, sys
from fsspec.core import url_to_fs
from distrt.driver.checkpoints.lease import Lease
lease = Lease(*url_to_fs(sys.argv[1]))
"""
everywhere = pytest.mark.parametrize("url", ["disk", "memory", "s3"], indirect=True)
shared = pytest.mark.parametrize("url", ["disk", "s3"], indirect=True)


@pytest.fixture
def url(request, tmp_path):
    if (kind := getattr(request, "param", "disk")) == "s3":
        return request.getfixturevalue("s3_url")
    return f"memory://user:sesame@{tmp_path.name}" if kind == "memory" else str(tmp_path / "run")


@pytest.fixture
def place(url):
    return url_to_fs(url)


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(module, "_SILENCE_SECONDS", 1e9)


def names(files, folder):
    files.invalidate_cache()
    return [path.rpartition("/")[2] for path in files.find(folder)]


def from_another_host(monkeypatch, silence):
    monkeypatch.setattr(module, "_pid_space", lambda: "elsewhere")
    monkeypatch.setattr(module, "_SILENCE_SECONDS", silence)


@everywhere
def test_a_second_driver_is_refused_until_the_first_releases(place, no_waiting):
    first = Lease(*place)
    with pytest.raises(CheckpointError, match=f"{os.getpid()} on {socket.gethostname()}") as error:
        Lease(*place)
    assert place[1] not in str(error.value)
    first.check()
    first.release()
    first.release()
    assert names(*place) == []
    with pytest.raises(CheckpointError, match="does not hold"):
        first.check()
    Lease(*place).check()


@shared
def test_a_killed_driver_is_succeeded_even_as_a_zombie(url, place, no_waiting):
    command = [sys.executable, "-c", f"{HOLD}print(flush=True); input()", url]
    with started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        with pytest.raises(CheckpointError, match=f"pid {driver.pid} "):
            Lease(*place)
        driver.kill()
        eventually(lambda: psutil.Process(driver.pid).status() == psutil.STATUS_ZOMBIE)
        lease = Lease(*place)
    assert names(*place) == [".lease-1"]
    lease.check()


@shared
def test_an_exit_releases_but_a_forks_exit_does_not(url, place):
    script = f"""{HOLD}
if not os.fork():
    try:
        lease.check()
    except Exception as error:
        print(error)
    sys.exit()
os.wait()
lease.check()
"""
    assert "does not hold" in output_of([sys.executable, "-c", script, url])
    assert names(*place) == []


def test_a_process_that_only_has_the_holders_id_does_not_hold(place, no_waiting):
    files, folder = place
    earlier = Lease(*place)
    content = json.loads(files.cat_file(f"{folder}/.lease-0")) | {
        "pid": os.getppid(),
        "started": -1,
    }
    earlier.release()
    files.pipe_file(f"{folder}/.lease-9", json.dumps(content).encode())
    lease = Lease(*place)
    assert names(*place) == [".lease-10"]
    lease.check()


@everywhere
def test_a_forgotten_lease_is_released_even_in_a_cycle(place, no_waiting):
    gc.disable()
    try:
        cycle = [Lease(*place)]
        cycle.append(cycle)
        del cycle
        Lease(*place)
    finally:
        gc.enable()
    assert names(*place) == []
    assert "distrt lease" not in [thread.name for thread in threading.enumerate()]


@everywhere
def test_a_holder_on_another_host_is_known_by_its_renewals(place, monkeypatch):
    monkeypatch.setattr(module, "_RENEWAL_SECONDS", 0.05)
    first = Lease(*place)
    from_another_host(monkeypatch, silence=1e9)
    with pytest.raises(CheckpointError, match=f"in use .*pid {os.getpid()} "):
        Lease(*place)
    first.check()


@everywhere
def test_a_silent_holder_is_succeeded_and_never_comes_back(place, monkeypatch):
    first = Lease(*place)
    from_another_host(monkeypatch, silence=0)
    second = Lease(*place)
    first._claim._renew()
    assert names(*place) == [".lease-1"]
    with pytest.raises(CheckpointError, match=r"pid .* has taken"):
        first.check()
    second.release()
    first._claim._renew()
    with pytest.raises(CheckpointError, match="no longer holds"):
        first.check()
    third = Lease(*place)  # under the number that the first had
    first._claim._renew()
    first.release()
    third.check()


@everywhere
def test_a_takeover_in_the_middle_of_a_renewal_stands(place, monkeypatch):
    first, later = Lease(*place), []
    from_another_host(monkeypatch, silence=0)
    owner = first._claim.owner
    monkeypatch.setattr(first._claim, "owner", lambda: (owner(), later.append(Lease(*place)))[0])
    with contextlib.suppress(FileNotFoundError):
        first._claim._renew()
    assert names(*place) == [".lease-1"]


@shared
def test_of_drivers_that_start_together_one_wins(place, no_waiting):
    barrier = threading.Barrier(4)

    def start():
        barrier.wait()
        return Lease(*place)

    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(start) for _ in range(4)]
    (winner,) = (one.result() for one in tries if not one.exception())
    assert all("in use" in str(one.exception()) for one in tries if one.exception())
    winner.check()
    winner.release()


def test_a_copied_or_empty_lease_does_not_block_a_folder(place, monkeypatch):
    files, folder = place
    lease = Lease(*place)
    files.copy(folder, f"{folder}-copy", recursive=True)
    monkeypatch.setattr(module, "_SILENCE_SECONDS", 0)
    Lease(files, f"{folder}-copy").check()
    files.pipe_file(f"{folder}-copy/.lease-0", b"")
    Lease(files, f"{folder}-copy").check()
    lease.check()


def test_a_failing_store_is_outlasted_and_its_message_is_not_repeated(place, monkeypatch):
    monkeypatch.setattr(module, "_RENEWAL_SECONDS", 0.01)
    (files, folder), lease, failures = place, Lease(*place), []

    def fail(*_, **__):
        failures.append(None)
        raise RuntimeError("cannot reach user:sesame@host")

    with monkeypatch.context() as patch:
        patch.setattr(files, "ls", fail)
        eventually(lambda: len(failures) > 2)
        with pytest.raises(CheckpointError, match=r"folder: RuntimeError$"):
            lease.check()
    before = files.cat_file(f"{folder}/.lease-0")
    eventually(lambda: files.cat_file(f"{folder}/.lease-0") != before)
    lease.check()
