import logging
import re
import threading

import pytest

from distrt import Config, progress
from distrt.errors import ConfigError
from support.progress import Screen, watch


class Cell(Screen):
    __module__ = "ipykernel.iostream"


def test_a_log_gets_plain_lines_at_the_start_now_and_then_and_at_the_end(monkeypatch):
    screen = watch(monkeypatch, Screen())
    with progress.task("Saving", total=8_000_000, unit="B") as task:
        screen.wait_for("distrt: Saving: 0.00B of 8.00MB, 00:0")
        task.advance(1_000_000)
        screen.wait_for("1.00MB of 8.00MB", times=2)
    assert re.fullmatch(r"distrt: Saving: done, 8.00MB of 8.00MB, 00:\d\d", screen.lines()[-2])
    assert not re.search("[\r\x1b]", screen.getvalue())


@pytest.mark.parametrize(
    ("screen", "setting"), [(Screen(is_terminal=True), "auto"), (Cell(), "auto"), (Screen(), True)]
)
def test_a_bar_is_redrawn_in_place_and_leaves_one_line(monkeypatch, screen, setting):
    watch(monkeypatch, screen)
    with progress.Choice(setting), progress.task("Timing {ops}", total=8, unit="ops") as task:
        task.advance(2)
        task.note = "{x}"
        screen.wait_for("Timing {ops}:  25%|", times=2)
    last, rest = screen.lines()
    assert re.fullmatch(r"Timing \{ops}: done, 8 of 8 ops, 00:\d\d, \{x}", last)
    assert not rest


def test_the_time_of_work_of_unknown_length_moves(monkeypatch):
    screen = watch(monkeypatch, Screen(is_terminal=True))
    with progress.task("Planning") as task:
        screen.wait_for("Planning: 00:0")
        task.began -= 120
        screen.wait_for("Planning: 02:0")


def test_the_outer_task_is_shown_again_after_the_inner(monkeypatch):
    screen = watch(monkeypatch, Screen(is_terminal=True))
    with progress.task("Planning") as outer:
        with progress.task("Measuring"):
            screen.wait_for("Measuring")
        outer.note = "again"
        screen.wait_for("again")
    assert [line.split(",")[0] for line in screen.lines()] == [
        "Measuring: done",
        "Planning: done",
        "",
    ]


def test_short_work_shows_nothing(monkeypatch):
    screen = watch(monkeypatch, Screen(is_terminal=True), quiet_seconds=1000)
    with progress.task("Saving", total=1) as task:
        task.advance()
    assert not screen.getvalue()


def test_false_starts_no_thread_and_auto_does_not_override_it(monkeypatch):
    screen, threads = watch(monkeypatch, Screen()), set(threading.enumerate())
    with progress.Choice(False), progress.Choice("auto"), progress.task("Saving"):
        assert set(threading.enumerate()) <= threads
    with progress.task("Loading"):
        screen.wait_for("Loading")
    assert "Saving" not in screen.getvalue()


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_closes_the_bar(monkeypatch, error):
    screen = watch(monkeypatch, Screen(is_terminal=True))

    def fail():
        with progress.task("Saving", total=4) as task:
            task.advance()
            screen.wait_for("25%")
            raise error

    with pytest.raises(error):
        fail()
    assert [line[:23] for line in screen.lines()] == ["Saving: stopped, 1 of 4", ""]
    assert not logging.lastResort.filters


def test_a_warning_gets_a_line_of_its_own(monkeypatch):
    screen = watch(monkeypatch, Screen(is_terminal=True))
    monkeypatch.setattr(logging.getLogger("distrt"), "propagate", False)  # as with no set-up
    monkeypatch.setattr(logging.getLogger("distrt"), "handlers", [])
    with progress.task("Saving a checkpoint", total=4):
        screen.wait_for("0%")
        monkeypatch.setattr(progress, "_QUIET_SECONDS", 1000)
        logging.getLogger("distrt.driver").warning("Lost.")
    assert screen.lines()[0] == "Lost."


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_closed_stderr_does_not_stop_the_work(monkeypatch, is_terminal):
    screen = watch(monkeypatch, Screen(is_terminal))
    with progress.task("Saving") as task:
        screen.wait_for("Saving")
        screen.close()
        task.advance(3)
    assert task.done == 3


def test_the_bars_of_a_library_add_their_bytes_once():
    with progress.task("Downloading", unit="B") as task:
        bar = task.tqdm_class()
        with bar(total=100, initial=10, unit="B") as first, bar(total=50, unit="B") as second:
            first.update(20)
            second.update(5)
            bar(total=150, unit="B", bar_format="{n_fmt}").update(25)
            bar(total=2, desc="files").update()
    assert (task.done, task.total) == (35, 150)


def test_the_setting_goes_through_a_file(tmp_path):
    for value in (True, False, "auto"):
        Config(progress=value).to_yaml(tmp_path / "settings.yaml")
        assert Config.from_yaml(tmp_path / "settings.yaml").progress == value
    with pytest.raises(ConfigError, match="progress: expected true or false, or 'auto'"):
        Config(progress="bars")
