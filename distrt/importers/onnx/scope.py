"""What the names in a graph stand for, and the order in which its nodes can run."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import AttributeProto, NodeProto, OperatorSetIdProto

from distrt.errors import ModelFileError
from distrt.importers.limits import MAX_NESTING
from distrt.importers.source import Key


@dataclass(frozen=True)
class Scope:
    """A name stands for None where the caller of a function left that input out."""

    opsets: Mapping[str, int]
    names: ChainMap[str, Key | None] = field(default_factory=ChainMap)
    caller: Attributes | None = None  # inside a function, the attributes of its call
    path: str = ""
    depth: int = 0

    def inner(self, names: Mapping[str, Key | None], path: str) -> Scope:
        check_depth(self.depth + 1)
        return replace(self, names=self.names.new_child({**names}), path=path, depth=self.depth + 1)

    def lookup(self, name: str) -> Key | None:
        if name and name not in self.names:
            raise ModelFileError(f"no input, initializer or earlier node gives the value {name!r}")
        return self.names[name] if name else None

    def attributes(self, node: NodeProto) -> Attributes:
        """A reference to an attribute that the caller left out is left out too."""
        found, given = {}, self.caller or {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                found[text(attribute.name)] = (attribute, self)
            elif attribute.ref_attr_name in given:
                found[text(attribute.name)] = given[attribute.ref_attr_name]
        return found


Attributes = Mapping[str, tuple[AttributeProto, Scope]]
"""Each with the scope in which it was written, since a subgraph reads the names around it."""


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelFileError(f"subgraphs and functions are nested past the limit of {MAX_NESTING}")


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not valid UTF-8."""
    return name if isinstance(name, str) else name.decode()


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def in_order(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """The file's own order, except that a node comes before any that reads its results.

    ONNX asks for sorted nodes, but converters that add casts often put them last.
    """
    producers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    begun: set[int] = set()
    pending = [(place, False) for place in reversed(range(len(nodes)))]
    while pending:
        place, is_ready = pending.pop()
        if is_ready:
            yield nodes[place]
        elif place not in begun:
            begun.add(place)
            pending.append((place, True))
            pending += [(producers[n], False) for n in _reads(nodes[place]) if n in producers]


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {name for inner in graph.node for name in inner.output}
        own.update((value.name for value in graph.input), (t.name for t in graph.initializer))
        read = [name for inner in graph.node for name in _reads(inner)]
        yield from (n for n in (*read, *(value.name for value in graph.output)) if n not in own)
