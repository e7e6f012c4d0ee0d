"""What both of Paddle's program formats are read into."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from distrt.errors import ModelFileError
from distrt.importers.limits import check_shape
from distrt.importers.model import InputSpec
from distrt.importers.paddle.schema import to_dtype
from distrt.importers.paddle.tensors import Declared
from distrt.importers.source import Graph, Key


@dataclass(frozen=True)
class SavedProgram:
    graph: Graph
    declared: Mapping[str, Declared]


def text(name: object) -> str:
    if not isinstance(name, str):
        raise ModelFileError(f"expected a name, got {name!r:.40}")
    return name


def input_spec(name: str, dims: Iterable[int], dtype: str | int) -> InputSpec:
    shape = tuple(None if int(size) < 0 else int(size) for size in dims)
    check_shape([size or 1 for size in shape])
    return InputSpec(text(name), shape, to_dtype(dtype))


def name_outputs(fetched: Iterable[tuple[int, str, Key]], taken: Iterable[str]) -> dict[str, Key]:
    """Order `(column, name, variable)` triples. A name in use gets its column as a suffix."""
    outputs: dict[str, Key] = {}
    used = set(taken)
    for column, name, key in sorted(fetched, key=lambda output: output[0]):
        while name in used:
            name = f"{name}.{column}"
        used.add(name)
        outputs[name] = key
    if not outputs:
        raise ModelFileError("expected a program with outputs, but it fetches none")
    return outputs
