"""Replace a function for one thread. A DataLoader's threads run the user's code meanwhile."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

Function = Callable[..., Any]

# Patches and Paddle's default program belong to the whole process.
ONE_AT_A_TIME = threading.RLock()


def is_converting() -> bool:
    """Whether this thread is tracing or probing a layer."""
    return bool(ONE_AT_A_TIME._is_owned())  # type: ignore[attr-defined]


def on_this_thread(replacement: Function, original: Any) -> Function:
    """A function that calls `replacement(original, ...)` here, and `original` elsewhere."""
    thread = threading.get_ident()

    def chosen(*args: Any, **kwargs: Any) -> Any:
        is_here = threading.get_ident() == thread
        return (functools.partial(replacement, original) if is_here else original)(*args, **kwargs)

    return chosen


@contextlib.contextmanager
def patched(*patches: tuple[Any, str, Function]) -> Iterator[None]:
    """Each has an owner, a name, and a replacement that gets the original first."""
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            chosen = on_this_thread(replacement, getattr(owner, name, None))
            stack.enter_context(mock.patch.object(owner, name, chosen, create=True))
        yield
