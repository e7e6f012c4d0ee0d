"""A user's script whose Ray dies under it. Each argument names a scene, which it plays in turn."""

import contextlib
import ctypes
import os
import signal
import sys
import tempfile
import threading
import time

import psutil
import pytest
import ray

from distrt.errors import ClusterError, ClusterLostError
from support.models import assert_same
from support.runs import batch, open_run, train, undisturbed

LIMIT = float(os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"])  # noqa: SIM112


def surroundings():
    """The variables that distrt or Ray might set, and SIGTERM's handler in Python and in C."""
    action = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action)
    variables = {item for item in os.environ.items() if item[0].startswith(("RAY", "HOME", "PY"))}
    return {signal.getsignal(signal.SIGTERM), action.raw[:8], *variables}


def kill(parent, *names):
    for process in psutil.Process(parent).children():
        if process.name() in names:
            process.kill()


@contextlib.contextmanager
def running(cluster):
    before = surroundings()
    pipeline = open_run(cluster=cluster, stages=2, max_failures=0)[1]
    pipeline.train_step(*batch(0))
    if before & {signal.SIG_DFL}:  # or else distrt has put in its own, which saves the run
        assert callable(signal.getsignal(signal.SIGTERM))
    else:
        assert surroundings() == before, surroundings() ^ before
    yield pipeline
    with contextlib.suppress(ClusterError):  # the weights may be lost
        pipeline.close()
    assert surroundings() == before, surroundings() ^ before


def train_until_it_fails(pipeline):
    cluster = pipeline._session.rpc.cluster
    with pytest.raises(ClusterError):  # noqa: PT012
        while True:
            pipeline.train_step(*batch(0))
    with pytest.raises(ClusterLostError):
        cluster.restart(cluster._config, 2, 1e6)
    assert cluster.statuses() == [None, None]


def gcs_in_a_step():
    with running("local") as pipeline:
        threading.Timer(0.1, kill, (os.getpid(), "gcs_server")).start()
        train_until_it_fails(pipeline)
        time.sleep(LIMIT + 2)


def gcs_in_a_restart():
    with running("local") as pipeline:
        cluster = pipeline._session.rpc.cluster
        kill(os.getpid(), "gcs_server")
        with pytest.raises(ClusterLostError):
            cluster.restart(cluster._config, 2, 1e6)
        time.sleep(LIMIT + 2)


def the_weights_outlive_the_head():
    with tempfile.TemporaryDirectory() as folder:
        layer, pipeline = open_run(cluster="local", stages=2, checkpoint_dir=folder)
        with pytest.raises(ClusterLostError), pipeline:  # noqa: PT012
            train(pipeline, 3)
            kill(os.getpid(), "gcs_server", "raylet")
            train(pipeline, 1 << 60)
        assert_same(layer.state_dict(), undisturbed(pipeline.step)[1])
        with open_run(checkpoint_dir=folder)[1] as resumed:
            assert resumed.step == pipeline.step


def raylet_between_steps():
    signal.signal(signal.SIGTERM, lambda *_: None)
    with running("local") as pipeline:
        kill(os.getpid(), "raylet")
        train_until_it_fails(pipeline)
        sigterm_to_the_group()  # while the bereaved pipeline is still open


def sigterm_to_the_group():
    assert os.getpgrp() == os.getpid()
    with running("local") as pipeline:
        os.killpg(0, signal.SIGTERM)
        time.sleep(1)
        pipeline.train_step(*batch(1))
        assert not pipeline._session.rpc.cluster._connection.loss


def joined_head():
    with running(os.environ["HEAD"]) as pipeline:
        kill(int(os.environ["HEAD_PID"]), *os.environ["VICTIMS"].split())
        time.sleep(LIMIT + 2)
        train_until_it_fails(pipeline)


def users_own_connection():
    ray.init(os.environ["HEAD"])
    signal.signal(signal.SIGTERM, lambda *_: None)
    joined_head()


for scene in sys.argv[1:]:
    globals()[scene]()
    assert not ray.is_initialized()
    print(scene, flush=True)
