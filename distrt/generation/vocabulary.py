"""What generation must know of a language model that its program does not show."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class Tokenizer(Protocol):
    def encode(self, prompt: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """The tokens of a text, or those of a chat up to where the answer begins."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Their text, without the special tokens."""


@dataclass(frozen=True)
class Vocabulary:
    size: int | None = None  # the rows of the input embedding
    context: int | None = None  # the longest sequence, if there is a limit
    stop: tuple[int, ...] = ()
    tokenizer: Callable[[], Tokenizer | None] = lambda: None  # which may be slow the first time
