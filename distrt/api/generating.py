"""`generate` and `stream`, which a layer and a pipeline both have."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from distrt.generation.generator import FirstPlan, Generator
from distrt.generation.requests import Completion, Options


class Generating:
    def generate(
        self,
        prompts: Any,
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] = 0,
        stop: Iterable[int] | None = None,
    ) -> list[Completion]:
        """A completion for each prompt, which is a string, a chat or a list of token ids.

        Temperature 0 is greedy. `seed` may be a list, with one for each prompt. `stop` lists token
        ids, by default the model's own. The model runs in eval mode, on its latest weights.
        """
        options = Options(max_new_tokens, temperature, top_k, top_p, seed, stop)
        generator, first_plan = self._generation()
        return generator.generate(prompts, options, first_plan)

    def stream(
        self,
        prompts: Any,
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] = 0,
        stop: Iterable[int] | None = None,
    ) -> Iterator[tuple[int, int]]:
        """As `generate`, but yields a prompt's index and a token as each comes."""
        options = Options(max_new_tokens, temperature, top_k, top_p, seed, stop)
        generator, first_plan = self._generation()
        return generator.stream(prompts, options, first_plan)

    def _generation(self) -> tuple[Generator, FirstPlan]:
        raise NotImplementedError
