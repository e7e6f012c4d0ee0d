"""Rewrite a program so that padded positions never reach real ones.

The ops' split rules carry each length through the program, as they carry the batch. An op that
treats positions separately stays as it is. Before one that sums or mixes them, the padding is
replaced by whatever has no effect there. An op for which nothing does is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from distrt.ir.builder import Builder
from distrt.ir.layout import PARTIAL, Shard
from distrt.ir.op import Op
from distrt.ir.program import HIDDEN, Operation, Origin, Program, Value
from distrt.ir.types import BOOL, INT64, Array, DType, TensorType
from distrt.ir.verify import verify
from distrt.opset import elementwise as ew
from distrt.opset.checks import Check
from distrt.opset.conv import Conv
from distrt.opset.index import Take, TakeAlong
from distrt.opset.linalg import MatMul
from distrt.opset.reduce import ArgExtreme, Cumsum, Extreme, Sum
from distrt.opset.shape import Concat, Constant, Slice, Spread
from distrt.opset.softmax import Attention, CrossEntropy, Softmax
from distrt.transforms.padding.domains import stand_ins
from distrt.transforms.padding.extents import (
    Extent,
    Padding,
    Shortfalls,
    UnpaddableError,
    real_positions,
    resized,
)
from distrt.transforms.padding.samples import changed_constants, forms_of

Feed: TypeAlias = Callable[[Shortfalls], Array]


@dataclass(frozen=True)
class Padded:
    """`program` serves every length up to the top of a bucket."""

    program: Program
    feeds: Mapping[str, Feed]  # its inputs that say where the real positions are
    outputs: Mapping[str, Padding]


def pad(samples: Sequence[Program]) -> Padded:
    top, *shorter = samples
    if any(forms_of(one) != forms_of(top) or changed_constants(top, one) for one in shorter):
        raise UnpaddableError("its layers change with the length")
    return _Padder(samples).run()


class _Padder:
    """Its values are the new program's. They all get new names, so passes may run once more."""

    def __init__(self, samples: Sequence[Program]) -> None:
        self.samples, self.builder, self.origin = samples, Builder("%padded"), Origin()
        self.renamed: dict[Value, Value] = {}
        self.paddings: dict[Value, Padding] = {
            values[0]: _with_varying_axes({}, values)
            for values in zip(*(one.inputs for one in samples), strict=True)
        }
        self.feeds: dict[Value, Feed] = {}
        self.known: dict[Hashable, Value] = {}  # so that the layers share their masks

    def run(self) -> Padded:
        top = self.samples[0]
        for operations in zip(*(one.operations for one in self.samples), strict=True):
            self.origin = operations[0].origin
            self._visit(operations)
        updates = tuple((state, self.renamed[new]) for state, new in top.updates)
        if any(self.paddings.get(new) for _, new in updates):
            raise UnpaddableError("it keeps state for each position")
        named = {self.renamed[value]: value for value in top.outputs}

        def final(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(named.get(value, value) for value in values)

        program = Program(
            (*top.inputs, *self.feeds),
            top.parameters,
            tuple(
                replace(one, operands=final(one.operands), results=final(one.results))
                for one in self.builder.operations
            ),
            top.outputs,
            tuple((state, named.get(new, new)) for state, new in updates),
        )
        feeds = {value.name: feed for value, feed in self.feeds.items()}
        outputs = {value.name: self.paddings[own] for own, value in named.items()}
        return Padded(verify(program), feeds, outputs)

    def _visit(self, operations: Sequence[Operation]) -> None:
        """`operations` are one and the same, in each sample."""
        top = operations[0]
        operands = [self.renamed.get(value, value) for value in top.operands]
        followed, summed, mixed = self._follow(top, operands)
        paddings = [
            _with_varying_axes(known, values)
            for known, *values in zip(followed, *(one.results for one in operations), strict=True)
        ]
        if summed and not isinstance(top.op, Sum | MatMul):
            raise _refusal(top, "sums over positions")
        for position, place in summed:
            operands[position] = self._filled(operands[position], 0, [place])
        if any(self.paddings.get(value) for value in operands):
            operands = self._within_domain(top, operands)
        if mixed or isinstance(top.op, Slice | Spread):
            results = self._across_positions(operations, operands, mixed)
        else:
            results = self.builder.emit(top.op, operands, self.origin)
        self.renamed.update(zip(top.results, results, strict=True))
        self.paddings.update(zip(results, paddings, strict=True))

    def _follow(
        self, operation: Operation, operands: Sequence[Value]
    ) -> tuple[list[dict[Shard, Extent]], list[tuple[int, Shard]], list[tuple[int, Shard]]]:
        """The results' places, and those of the operands that the op sums over, and mixes."""
        followed: list[dict[Shard, Extent]] = [{} for _ in operation.results]
        summed, mixed, paddings = [], [], [self.paddings.get(value, {}) for value in operands]
        if not any(paddings):
            return followed, [], []
        if operation.op.split is None:
            raise _refusal(operation, "may mix positions")
        rule = operation.op.split(*(value.type for value in operands))
        for position, padding in enumerate(paddings):
            for place, extent in padding.items():
                if (split := rule.follow(position, place)) is None:
                    if place != Shard(place.axis):
                        raise _refusal(operation, "mixes positions")
                    mixed.append((position, place))
                    continue
                for others, needed in zip(paddings, split.operands, strict=True):
                    if isinstance(needed, Shard) and others.get(needed) != extent:
                        raise _refusal(operation, "lines up positions in another order")
                for places, given in zip(followed, split.results, strict=True):
                    if isinstance(given, Shard):
                        places[given] = extent
                if PARTIAL in split.results:
                    summed.append((position, place))
        return followed, summed, mixed

    def _within_domain(self, operation: Operation, operands: Sequence[Value]) -> list[Value]:
        """Padding must raise no error, and stay finite, since zero times infinity is not zero."""
        match op := operation.op:
            case CrossEntropy():
                fills: Mapping[int, float] | None = {1: op.ignore_index}
            case Check():
                fills = {0: op.expected}
            case _:
                fills = stand_ins(op, [value.type for value in operands])
        if fills is None:
            raise _refusal(operation, "might fail on padding")
        return [self._filled(x, fills[n]) if n in fills else x for n, x in enumerate(operands)]

    def _across_positions(
        self,
        operations: Sequence[Operation],
        operands: Sequence[Value],
        mixed: Sequence[tuple[int, Shard]],
    ) -> Sequence[Value]:
        op, (x, *rest) = operations[0].op, operands
        places = [place for position, place in mixed if position == 0]
        match op:
            case Slice() | Spread():
                start = Extent.of([one.op.positions.start for one in operations])  # type: ignore[attr-defined]
                if isinstance(op, Slice) and start.varies:  # as for `x[:, -1]`
                    feed = partial(_sliced, op.positions, start, x.type.shape[op.axis])
                    picks = self._fed((op, start, x.type), (len(op.positions),), INT64, feed)
                    return [self._emit(Take(op.axis), x, picks)]
                if start.varies:
                    raise _refusal(operations[0], "counts positions from the end")
                x = self._filled(x, 0, places) if isinstance(op, Spread) else x
            case Concat():
                return [self._joined(op, operands)]
            case Take() | TakeAlong():
                rest = [self._from_the_real(op, self.paddings[x][places[0]], rest[0])]
            case Conv() if set(op.window.stride) == {1} and _is_spatial(mixed):
                x = self._filled(x, 0, places)
            case Extreme() | ArgExtreme():
                x = self._filled(x, _limit(x.type.dtype, lowest="max" in op.kind), places)
            case Softmax():
                return [self._softmax(op, x, places[0])]
            case Attention() if all(p.axis == 2 for position, p in mixed if position < 3):
                rest = self._hiding_keys(op, x, rest)
            case Cumsum():
                pass
            case _:
                raise _refusal(operations[0], "mixes positions")
        return self.builder.emit(op, [x, *rest], self.origin)

    def _joined(self, op: Concat, parts: Sequence[Value]) -> Value:
        """What follows a padded part moves up, to follow its real positions."""
        y, place = self._emit(op, *parts), Shard(op.axis)
        extents = tuple(self.paddings.get(part, {}).get(place) for part in parts)
        if not any(extents[:-1]):
            return y
        sizes = tuple(part.type.shape[op.axis] for part in parts)
        picks = self._fed(
            (sizes, extents), (sum(sizes),), INT64, partial(_closed_up, sizes, extents)
        )
        return self._emit(Take(op.axis), y, picks)

    def _from_the_real(self, op: Take | TakeAlong, extent: Extent, indices: Value) -> Value:
        """A negative index counts from the real end, and one beyond that end is out of range."""
        from_end = not isinstance(op, Take) or op.from_end
        shape = (extent.full * (1 + from_end),)
        table = self._fed((extent, from_end), shape, INT64, partial(_reach, extent, from_end))
        return self._emit(Take(0, from_end), table, indices)

    def _softmax(self, op: Softmax, x: Value, place: Shard) -> Value:
        """A padded row may have lost its only scores, and a logarithm has infinite padding."""
        rows = [other for other in self.paddings[x] if other != place]
        y = self._emit(op, self._filled(self._filled(x, -math.inf, [place]), 0, rows))
        self.paddings[y] = self.paddings[x]
        return self._filled(y, 0, [place])

    def _hiding_keys(self, op: Attention, q: Value, rest: Sequence[Value]) -> list[Value]:
        k, v, *extras = rest
        masks, context = op.extras(extras)
        queries, keys = (self.paddings.get(x, {}).get(Shard(2)) for x in (q, k))
        if keys is None or (op.causal and queries == keys):
            return list(rest)
        if (key := ("mask", *masks, keys, q.type.dtype)) not in self.known:
            seen = masks[0] if masks else self._constant(0, q.type.dtype)
            flags, hidden = self._flags(Shard(0), keys, 1), self._constant(-math.inf, q.type.dtype)
            self.known[key] = self._emit(ew.Where(), flags, seen, hidden)
        return [k, v, self.known[key], *context]

    def _filled(self, x: Value, fill: float, places: Sequence[Shard] | None = None) -> Value:
        """`x` with `fill` as its padding, by default in all its places."""
        padding = self.paddings.get(x, {})
        for place in padding if places is None else places:
            if (key := (x, fill, place)) not in self.known:
                flags = self._flags(place, padding[place], x.type.ndim)
                filler = self._constant(fill, x.type.dtype)
                self.known[key] = self._emit(ew.Where(), flags, x, filler)
                self.paddings[self.known[key]] = padding
            x = self.known[key]
        return x

    def _flags(self, place: Shard, extent: Extent, ndim: int) -> Value:
        shape = place.outer * extent.full * place.inner, *[1] * (ndim - 1 - place.axis)
        key = place.outer, place.inner, extent
        return self._fed(key, shape, BOOL, partial(real_positions, place, extent))

    def _fed(self, key: Hashable, shape: tuple[int, ...], dtype: DType, feed: Feed) -> Value:
        if (key := (key, shape, dtype)) not in self.known:
            value = Value(f"{HIDDEN}%padding{len(self.feeds)}", TensorType(shape, dtype))
            self.feeds[value] = lambda shortfalls: feed(shortfalls).astype(dtype).reshape(shape)
            self.known[key] = value
        return self.known[key]

    def _constant(self, number: float, dtype: DType) -> Value:
        return self._emit(Constant(np.array(number).astype(dtype)))

    def _emit(self, op: Op, *operands: Value) -> Value:
        return self.builder.emit(op, operands, self.origin)[0]


def _with_varying_axes(known: Padding, values: Sequence[Value]) -> Padding:
    """Any other axis whose size differs among the samples has its real positions first."""
    taken, padding = {place.axis for place in known}, dict(known)
    for axis, sizes in enumerate(zip(*(value.type.shape for value in values), strict=True)):
        if axis not in taken and (extent := Extent.of(sizes)).varies:
            if min(extent.slopes) < 0:
                raise UnpaddableError("one of its sizes shrinks as the length grows")
            padding[Shard(axis)] = extent
        elif axis in taken and not _explains(known, axis, sizes):
            raise UnpaddableError("a reshape deals the positions out among other axes")
    return padding


def _explains(padding: Padding, axis: int, sizes: Sequence[int]) -> bool:
    """A split rule sees one sample, in which another axis may happen to be as long."""
    extents = [extent for place, extent in padding.items() if place.axis == axis]
    others = sizes[0] // math.prod(one.full for one in extents)
    return all(
        size == others * math.prod(one.full - one.slopes[number] for one in extents)
        for number, size in enumerate(sizes[1:])
    )


def _refusal(operation: Operation, reason: str) -> UnpaddableError:
    return UnpaddableError(f"{operation.describe()} {reason}")


def _is_spatial(mixed: Sequence[tuple[int, Shard]]) -> bool:
    return all(position == 0 and place.axis > 1 for position, place in mixed)


def _limit(dtype: DType, lowest: bool) -> float:
    if dtype == BOOL:
        return not lowest
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if lowest else np.iinfo(dtype).max
    return -math.inf if lowest else math.inf


def _sliced(positions: range, start: Extent, size: int, shortfalls: Shortfalls) -> Array:
    return np.clip(start.at(shortfalls) + positions.step * np.arange(len(positions)), 0, size - 1)


def _closed_up(
    sizes: Sequence[int], extents: Sequence[Extent | None], shortfalls: Shortfalls
) -> Array:
    flags = [
        np.arange(size) < (extent.at(shortfalls) if extent else size)
        for size, extent in zip(sizes, extents, strict=True)
    ]
    return resized(np.flatnonzero(np.concatenate(flags)), [sum(sizes)])


def _reach(extent: Extent, from_end: bool, shortfalls: Shortfalls) -> Array:
    """The position that each index means, or else one that is out of range."""
    real = np.arange(extent.at(shortfalls))
    beyond = np.full(extent.full - len(real), extent.full)
    return np.concatenate([real, beyond, beyond, real] if from_end else [real, beyond])
