"""Places in the user's code, for errors."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from distrt.importers.paddle.live.state import is_library


def current_line() -> str:
    """The innermost line of the model that is running."""
    return _first_of_model(traceback.walk_stack(sys._getframe()))


def line_of(error: BaseException) -> str:
    return _first_of_model(reversed(list(traceback.walk_tb(error.__traceback__))))


def _first_of_model(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        if not is_library(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"
