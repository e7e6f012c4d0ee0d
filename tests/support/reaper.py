"""Workers die in process: one that is killed fails every order from then on."""

import threading

from distrt.errors import WorkerLostError
from distrt.workers.watch import Watch
from distrt.workers.worker import Worker


class Reaper:
    """Counts instructions and commands, and kills whichever worker reaches a chosen one."""

    def __init__(self, monkeypatch):
        self.count, self.deaths, self._dead, self._lock = 0, set(), set(), threading.Lock()
        advance, obey = Watch.advance, Worker._obey
        monkeypatch.setattr(Watch, "advance", lambda w, *a: self._tick(w) or advance(w, *a))
        monkeypatch.setattr(Worker, "_obey", lambda w, c: self._tick(w._watch) or obey(w, c))
        monkeypatch.setattr("distrt.workers.transport.inprocess.POLL_SECONDS", 0.002)

    def kill_in(self, *ticks):
        self.deaths = {self.count + tick for tick in ticks}

    def _tick(self, watch):
        with self._lock:
            self.count += 1
            if self.count in self.deaths:
                self._dead.add(watch)
        if watch in self._dead:
            raise WorkerLostError("a worker died")
