"""A stderr to watch progress on."""

import io
import sys
import threading

from distrt import progress


class Screen(io.StringIO):
    def __init__(self, is_terminal=False):
        super().__init__()
        self.is_terminal, self._changed = is_terminal, threading.Condition()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        with self._changed:
            self._changed.notify_all()
            return super().write(text)

    def wait_for(self, text, times=1):
        with self._changed:
            found = self._changed.wait_for(lambda: self.getvalue().count(text) >= times, 30)
        assert found, self.getvalue()

    def lines(self):
        """As a terminal would leave them."""
        shown = []
        for line in self.getvalue().split("\n"):
            cells = ""
            for piece in line.split("\r"):
                cells = piece + cells[len(piece) :]
            shown.append(cells.rstrip())
        return shown


def watch(monkeypatch, screen, quiet_seconds=0.0):
    """Call this in the test's body, since pytest sets stderr anew after the fixtures."""
    monkeypatch.delenv("DISTRT_PROGRESS", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.002)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", screen)
    return screen
