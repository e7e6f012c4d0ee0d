"""Draws from Python's and NumPy's generators, which a program would repeat at every call."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrt.errors import ProgramError
from distrt.importers.paddle.live.lines import current_line
from distrt.importers.paddle.live.patches import on_this_thread, patched

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_UNIFORM = ("random", "rand", "random_sample", "uniform")
_NO_DRAWS = ("getstate", "get_state")


class Draws:
    """Takes the place of the generators. One uniform number is `share` of its range.

    Code often draws such a number for a chance that is zero, and then any share gives the same
    program. All other draws are refused at once.
    """

    def __init__(self, label: str, share: float) -> None:
        self._label, self._share = label, share
        self.refusal: ProgramError | None = None  # for the first draw, should it matter

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        patches = [
            (module, name, functools.partial(self._draw, f"{module.__name__}.{name}"))
            for module in (random, np.random)
            for name in module.__all__
            if _is_draw(getattr(module, name))
        ]
        with patched(*patches):
            yield

    def stand_in(self, value: Any) -> Any:
        """For a generator, or a method of one, that the layer's code holds itself."""
        if _is_draw(value):
            name = f"{type(value.__self__).__name__}.{value.__name__}"
            return on_this_thread(functools.partial(self._draw, name), value)
        return _Generator(value, self) if isinstance(value, _GENERATORS) else value

    def _draw(self, name: str, original: Any, *args: Any, **kwargs: Any) -> float:
        refusal = ProgramError(
            f"{self._label} draws from {name} at {current_line()}, and a program would repeat one "
            "draw at every call. Draw with Paddle, as in paddle.where(paddle.rand([]) < p, ...), "
            "or pass the draw as an input"
        )
        method = name.rpartition(".")[2]
        bounds = args if method == "uniform" and len(args) == 2 else None
        if method not in _UNIFORM or kwargs or (args and not bounds):
            raise refusal
        self.refusal = self.refusal or refusal
        low, high = bounds or (0.0, 1.0)
        return float(low + self._share * (high - low))


class _Generator:
    def __init__(self, generator: Any, draws: Draws) -> None:
        self._generator, self._draws = generator, draws

    def __getattr__(self, name: str) -> Any:
        return self._draws.stand_in(getattr(self._generator, name))


def _is_draw(value: Any) -> bool:
    is_method = type(value).__name__ in ("method", "builtin_function_or_method")
    return is_method and isinstance(value.__self__, _GENERATORS) and value.__name__ not in _NO_DRAWS
