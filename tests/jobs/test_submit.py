"""What is sent, and what is refused before it is. tests/integration/ray has a real head."""

import http.server
import importlib.util
import os
import shlex
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from ray import job_submission
from ray.job_submission import JobStatus

import distrt
from distrt.cli import main
from distrt.driver.cluster import bootstrap, ray_internals
from distrt.errors import ArgumentError, ClusterError
from distrt.jobs import job as job_module
from support.processes import free_port


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("")


def listed(folder):
    return {str(one.relative_to(folder)) for one in Path(folder).rglob("*") if one.is_file()}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job_module, "_LOOK_SECONDS", 0)
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://127.0.0.1:{free_port()}")
    write(tmp_path, "train.py")


@pytest.fixture
def head(monkeypatch):
    """Stands in for Ray's client. Each question about a job gets the next of `statuses`."""

    class Client:
        statuses, code, log, stops = ("SUCCEEDED",), 0, "", 0

        def __init__(self, address):
            Client.address = os.environ["RAY_API_SERVER_ADDRESS"]  # as Ray's own has it

        def get_address(self):
            return self.address

        def submit_job(self, entrypoint, submission_id, runtime_env):
            Client.words, Client.environment = shlex.split(entrypoint), runtime_env
            Client.files = listed(runtime_env["working_dir"])
            Client.modules = list(map(listed, runtime_env["py_modules"]))

        def get_job_info(self, job):
            status, Client.statuses = self.statuses[0], self.statuses[1:] or self.statuses
            return SimpleNamespace(
                status=JobStatus(status), driver_exit_code=self.code, message="no such package"
            )

        def get_job_logs(self, job):
            return self.log

        async def tail_job_logs(self, job):
            yield self.log[:3]
            raise RuntimeError("WebSocket connection closed unexpectedly")

        def stop_job(self, job):
            Client.stops += 1

    monkeypatch.setattr(job_submission, "JobSubmissionClient", Client)
    return Client


def test_only_the_projects_own_files_travel(head, tmp_path):
    write(tmp_path, "sub/run.py", "sub/distrt/__init__.py", "distrt/__init__.py", "notes.txt")
    write(tmp_path, "py311/pyvenv.cfg", "sub/conda/conda-meta/history", ".git/HEAD", "a.log")
    write(tmp_path, "data/big", "sub/__pycache__/run.pyc", "state/x")
    (tmp_path / ".gitignore").write_text("*.log\nrun.py\n")
    (tmp_path / ".rayignore").write_text("data\n")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    (tmp_path / "dangling").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    distrt.submit("sub/run.py", working_dir=".", runtime_env={"excludes": ["state"]})
    assert head.files == {"train.py", "notes.txt", "sub/run.py"}
    assert head.words == ["exec", "python", "./sub/run.py"]
    assert {f"distrt/{name}" for name in head.modules[0]} == set(bootstrap.package_files())


def test_a_runtime_env_adds_to_ours_and_is_left_as_it_was(head, tmp_path):
    write(tmp_path, "code/main.py", "library/a.py", "library/a.bin")
    given = {"working_dir": "code", "py_modules": ["library"], "excludes": ["*.bin"], "pip": ["x"]}
    before = dict(given := given | {"env_vars": {"A": "1"}})
    distrt.submit("main.py", "--lr", 1e-3, Path("a b"), "007", runtime_env=given)
    assert given == before
    assert head.words[2:] == ["./main.py", "--lr", "0.001", "a b", "007"]
    assert (head.files, head.modules[1:]) == ({"main.py"}, [{"a.py"}])
    assert head.environment["pip"] == ["x"]
    assert head.environment["env_vars"] == {"A": "1", "RAY_JOB_STOP_WAIT_TIME_S": "300"}


def test_a_given_address_beats_rays_variables(head):
    assert "http://127.0.0.1:1>" in repr(distrt.submit("train.py", address="127.0.0.1:1"))


@pytest.mark.parametrize(
    ("words", "settings", "message"),
    [
        (["other.py"], {}, "there is no script other.py"),
        (["."], {}, "there is no script"),
        (["train.py", ["--steps", "3"]], {}, "arguments to be text"),
        (["train.py"], {"working_dir": "sub"}, "to lie within the working_dir"),
        (["train.py"], {"working_dir": "s3://bucket/code.zip"}, "a folder on this machine"),
        (["train.py"], {"working_dir": ".", "runtime_env": {"working_dir": "."}}, "one working"),
        (["train.py"], {"runtime_env": {"excludes": "data"}}, "a list of patterns"),
    ],
)
def test_a_mistake_is_named(words, settings, message, tmp_path):
    write(tmp_path, "sub/a.py")
    with pytest.raises(ArgumentError, match=message):
        distrt.submit(*words, **settings)


def test_a_folder_that_is_too_large_is_refused_unread(tmp_path):
    write(tmp_path, "data/corpus")
    os.truncate(tmp_path / "data/corpus", 1 << 36)
    with pytest.raises(ArgumentError, match=r"takes 100.0 MiB.* data \(64.0 GiB\).*\.rayignore"):
        distrt.submit("train.py")


@pytest.fixture
def token(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "sesame")
    ray_internals.forget_token()
    yield
    ray_internals.forget_token()


@pytest.mark.usefixtures("token")
def test_no_cluster_ray_client_and_no_extras_say_what_to_do(monkeypatch):
    with pytest.raises(ClusterError, match=r"(?s)cannot reach a Jobs server at .*HEAD:8265"):
        distrt.submit("train.py")
    with pytest.raises(ClusterError, match=r"Ray Client \(ray://\).*HEAD:8265"):
        distrt.submit("train.py", address="ray://127.0.0.1:1")
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS")
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{free_port()}")
    with pytest.raises(ClusterError, match=r"cannot reach a Jobs server at 127.0.0.1:.*refused"):
        distrt.submit("train.py")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "aiohttp" else find(n))
    with pytest.raises(ClusterError, match=r"pip install 'ray\[default\]'"):
        distrt.submit("train.py")


@pytest.mark.usefixtures("token")
@pytest.mark.parametrize("has_one", [True, False])
def test_a_wrong_or_missing_token_says_where_to_get_it(has_one, monkeypatch):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

    if not has_one:
        monkeypatch.delenv("RAY_AUTH_TOKEN")
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(ClusterError, match="ray get-auth-token"):
                distrt.submit("train.py", address=f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


def test_stopping_is_asked_for_until_it_is_done(head):
    head.statuses = ("PENDING", "PENDING", "PENDING", "RUNNING", "STOPPED")
    job = distrt.submit("train.py")
    with pytest.raises(TimeoutError, match="still PENDING"):
        job.wait(0)
    assert (job.stop(), head.stops) == ("STOPPED", 3)


@pytest.mark.parametrize(
    ("status", "code", "exit_code", "more"),
    [
        ("SUCCEEDED", 0, 0, ""),
        ("FAILED", 3, 3, ""),
        ("FAILED", -9, 137, ""),
        ("FAILED", None, 1, "no such package\n"),
        ("STOPPED", None, 143, ""),
    ],
)
def test_the_command_prints_the_log_once_and_exits_as_the_job(head, status, code, exit_code, more):
    head.statuses, head.code, head.log = ("RUNNING", "RUNNING", status), code, "one\ntwo\n"
    words = ["submit", "--runtime-env", "{env_vars: {A: b}}", "train.py", "--no-wait", "1e3"]
    result = CliRunner().invoke(main, words)
    assert (result.exit_code, result.stdout) == (exit_code, head.log + more)
    assert (head.words[3:], head.environment["env_vars"]["A"]) == (["--no-wait", "1e3"], "b")
