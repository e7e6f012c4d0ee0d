"""Replay runs of launches as CUDA graphs, which cost the host one call each."""

import itertools
from collections.abc import Sequence
from typing import Any

from distrt.kernels.backend import Call
from distrt.kernels.cuda.device import Launch

_FEWEST = 3  # launches in a graph; fewer are as quick one by one


class Replay:
    """Launches one by one the first time, so that what runs only once is never captured."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._gpu, self._launches = launches[0].gpu, launches
        self._has_run = False
        self._graph: Any = None

    def __call__(self) -> None:
        self._gpu.activate()
        if self._has_run:
            self._graph = self._graph or self._capture()
            self._graph.launch(self._gpu.compute)
        else:
            self._queue(self._gpu.compute)
            self._has_run = True

    def _queue(self, stream: Any) -> None:
        for launch in self._launches:
            launch.queue(stream)

    def _capture(self) -> Any:
        stream = self._gpu.cupy.cuda.Stream(non_blocking=True)  # the default one cannot capture
        stream.begin_capture()
        try:
            self._queue(stream)
        finally:
            graph = stream.end_capture()
        return graph


def joined(calls: Sequence[Call]) -> list[Call]:
    result: list[Call] = []
    for _, group in itertools.groupby(calls, lambda call: isinstance(call, Launch)):
        run = list(group)
        launches = [call for call in run if isinstance(call, Launch)]
        result += [Replay(launches)] if len(launches) >= _FEWEST else run
    return result
