"""Scenes that are played in namespaces of their own, on one cluster. Each prints its name."""

import logging
import os
import signal
import sys
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np

from support.models import assert_same
from support.nodes import await_free, await_nothing_held, example, groups, users_cluster
from support.processes import eventually, is_running
from support.runs import open_run, train, undisturbed


def serving():
    """A replica listens on every interface, whatever it is told, so there is only loopback."""
    from ray import serve

    module, x = example("ray_serve"), np.random.default_rng(1).standard_normal((5, 8))
    a, b = np.random.default_rng(0).standard_normal((2, 8, 8))

    class Watched(module.Model.func_or_class):
        def pids(self):
            return [worker.pid for worker in self.pipeline.workers]

    serve.start(proxy_location="Disabled")
    bundled = module.Model.options(func_or_class=Watched).bind(stages=2)
    plain = serve.deployment(Watched).bind()
    targets = [serve.RunTarget(one, str(n), None) for n, one in enumerate([bundled, plain])]
    models, pids = serve.run_many(targets), []
    await_free(CPU=1)
    assert groups("PENDING", "CREATED") == [[{"CPU": 1}] * 2]
    for model, count in zip(models, (2, 1), strict=True):
        answers = [model.predict.remote(x[:rows]) for rows in (5, 2, 3)]
        for answer, rows in zip(answers, (5, 2, 3), strict=True):
            assert_same(answer.result(), np.tanh(x[:rows] @ a) @ b)
        pids += (theirs := model.pids.remote().result())
        assert len(theirs) == count
    os.kill(pids[0], signal.SIGKILL)  # the one in the free bundle
    assert_same(models[0].predict.remote(x).result(), np.tanh(x @ a) @ b)
    pids += models[0].pids.remote().result()
    serve.shutdown()
    await_nothing_held()
    eventually(lambda: not any(map(is_running, pids)))


def memory_runs_short(meminfo):
    """`meminfo` is mounted over the kernel's, so Ray's monitor acts though no memory is filled."""

    def report_free(kilobytes):
        with open(meminfo, "r+") as file:  # in one write of one length, since Ray keeps reading it
            file.write(before.replace("12000000", f"{kilobytes:8}"))

    before, log = Path(meminfo).read_text(), BufferingHandler(100)
    logging.getLogger("distrt").addHandler(log)
    layer, pipeline = open_run(cluster=None, stages=1)
    with pipeline:
        losses, pid = train(pipeline, 3), pipeline.workers[0].pid
        # With no peer and no channel to miss it first, Ray's own error is the one that counts.
        pipeline._session.rpc.cluster._close_channels(0)
        report_free(1000)
        eventually(lambda: not is_running(pid))
        report_free(12000000)
        losses += train(pipeline, 6)
    assert "its node ran out of memory" in log.buffer[0].getMessage(), log.buffer
    assert_same((losses, layer.state_dict()), undisturbed(6))


if __name__ == "__main__":
    with users_cluster(4, memory_monitor_refresh_ms=100):
        memory_runs_short(sys.argv[1])
        print("memory", flush=True)
        serving()
        print("serve", flush=True)
