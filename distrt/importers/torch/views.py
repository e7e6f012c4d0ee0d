"""Writes through views, as assignments to variables.

In torch, `x[:, 0] += 1` changes `x` and every other view of it. Here the write goes back through
each view to the tensor that owns the memory, and other views are taken again when next read.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from distrt.importers.source import Key, Node, Ref, Step
from distrt.importers.torch.converters.pairs import PREFIX
from distrt.ir.program import Origin

_RESHAPES = """
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze alias contiguous to
    lift_fresh view_as_real view_as_complex
"""
_OWN_INVERSES = ("transpose", "swapaxes", "t", "numpy_T", "mT", "complex.conj", "complex._conj")


@dataclass
class _View:
    parent: Key
    steps: Sequence[Node]  # that take it from the parent, of which the last gives the view
    writes: int  # that its owner had seen when it was last taken


class Tape:
    """The steps so far, and which variables share memory."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.origin = Origin()
        self._keys = itertools.count()
        self._views: dict[Key, _View] = {}
        self._writes: Counter[Key] = Counter()

    def key(self) -> Key:
        return next(self._keys)

    def node(self, kind: str, *operands: Ref, **attributes: Any) -> Node:
        return Node(kind, self.origin, operands, (self.key(),), attributes)

    def add(self, node: Node) -> Key:
        self.steps.append(node)
        return _result(node)

    def emit(self, kind: str, *operands: Ref, **attributes: Any) -> Key:
        return self.add(self.node(kind, *operands, **attributes))

    def assign(self, target: Key, value: Key) -> None:
        self.add(replace(self.node("alias", value), results=(target,)))

    def mark_view(self, parent: Key, steps: Sequence[Node]) -> None:
        """`parent` may be a list of views, of which `steps` pick one."""
        if steps[0].kind == "@result":
            if parent not in self._views:
                return
            pieces = self._views[parent]
            parent, steps = pieces.parent, [*pieces.steps, *steps]
        self._views[_result(steps[-1])] = _View(parent, steps, self._writes[self.owner(parent)])

    def owner(self, key: Key) -> Key:
        while key in self._views:
            key = self._views[key].parent
        return key

    def read(self, key: Key) -> Key:
        view = self._views.get(key)
        if view and view.writes != (writes := self._writes[self.owner(key)]):
            self.read(view.parent)
            self.steps += view.steps
            view.writes = writes
        return key

    def write(self, key: Key, value: Key, unseen: bool) -> None:
        """With `unseen`, autograd is off for this write."""
        owner = self.owner(self.read(key))
        self._writes[owner] += 1
        while key != owner:
            view = self._views[key]
            unseen |= view.steps[0].kind == "detach"
            key, value = view.parent, self._written_back(view, value)
        self.assign(owner, self.emit("@overwrite", owner, value) if unseen else value)

    def _written_back(self, view: _View, value: Key) -> Key:
        """The parent, once the view has the given value."""
        taking, parent = view.steps[0], view.parent
        if taking.kind in ("slice", "select"):
            operands = (parent, value)
            undo = replace(taking, kind=f"{taking.kind}_scatter", operands=operands)
            return self.add(replace(undo, results=(self.key(),)))
        if taking.kind.removeprefix(PREFIX) in (*_RESHAPES.split(), "detach"):
            return self.emit("view_as", value, parent)
        if taking.kind in _OWN_INVERSES:
            return self.add(replace(taking, operands=(value,), results=(self.key(),)))
        if taking.kind == "permute":
            return self.emit("@unpermute", value, dims=taking.attributes["dims"])
        # Any other view of an array of positions tells where its elements came from.
        places = self.emit("@places", parent)
        for step in (step for step in view.steps if step.kind not in ("@settle", "@no_gradient")):
            operands_after = (places, *step.operands[1:])
            places = self.add(replace(step, operands=operands_after, results=(self.key(),)))
        return self.emit("@put", parent, places, value)


def _result(node: Node) -> Key:
    (key,) = node.results
    assert isinstance(key, int | str)
    return key
