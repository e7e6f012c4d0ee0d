"""The two products of attention over pages, for a few rows whose sums stay in registers.

Each result is one chain of multiply-adds in rising order, so the tile's height changes no bit.
Both take one head's view of the cache, and the sequence's `pages` from its position 0.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from numba import types
from numba.core import cgutils

from distrt.kernels.cpu.jit.compiler import intrinsic
from distrt.kernels.cpu.jit.scalars import mark_loop
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import (
    VECTOR,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from distrt.opset.paged import PAGE

HEIGHT = 6
WIDTH = 64 if LANES == 16 else 16  # with HEIGHT, as many sums as there are registers for
LEG = 64  # positions that are read while the next as many are prefetched

_STARTS = range(0, WIDTH, LANES)  # of a row's vectors
_LINE = 16  # elements in a cache line
_INDEX = cgutils.intp_t


class _Rows:
    """An array that is dense in all axes but its first."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, array.data
        self._stride = builder.extract_value(array.strides, 0)
        self.shape = cgutils.unpack_tuple(builder, array.shape)

    def at(self, row: Any, offset: Any = 0) -> Any:
        row, offset = (_INDEX(one) if isinstance(one, int) else one for one in (row, offset))
        start = cgutils.pointer_add(self._builder, self._data, self._builder.mul(row, self._stride))
        return self._builder.gep(start, [offset])


def _given(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        _Rows(context, builder, kind, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


def _page(builder: Any, pages: _Rows, position: Any) -> Any:
    return builder.sext(builder.load(pages.at(builder.udiv(position, _INDEX(PAGE)))), _INDEX)


@contextmanager
def _each(builder: Any, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """A loop that LLVM may not unroll, since it would then run out of registers."""
    with cgutils.for_range_slice(builder, start, stop, _INDEX(step)) as (index, _):
        yield index
        last = builder.block
    mark_loop(last, "llvm.loop.unroll.disable")


def _by_height(builder: Any, height: Any, emit: Callable[[int], None]) -> None:
    done = builder.append_basic_block()
    switch = builder.switch(height, done)
    for count in range(1, HEIGHT + 1):
        switch.add_case(count, block := builder.append_basic_block())
        builder.position_at_end(block)
        emit(count)
        builder.branch(done)
    builder.position_at_end(done)


def _add_step(
    builder: Any, sums: Sequence[Sequence[Any]], factors: _Rows, column: Any, vectors: Sequence[Any]
) -> None:
    """Add `vectors` to each row's `sums`, times its element of a column of `factors`."""
    for row, totals in enumerate(sums):
        factor = emit_splat(builder, builder.load(factors.at(row, column)))
        for total, vector in zip(totals, vectors, strict=True):
            builder.store(emit_multiply_add(builder, factor, vector, builder.load(total)), total)


def _places(builder: Any, matrix: _Rows, column: Any, height: int) -> list[list[Any]]:
    """Of a tile's vectors."""
    columns = [builder.add(column, _INDEX(at)) for at in _STARTS]
    return [[matrix.at(row, at) for at in columns] for row in range(height)]


def _store_sums(builder: Any, sums: list[list[Any]], places: list[list[Any]]) -> None:
    for total, place in zip(chain(*sums), chain(*places), strict=True):
        emit_store(builder, builder.load(total), place)


def _page_starts(
    builder: Any, cache: _Rows, pages: _Rows, first: Any, last: Any, count: int
) -> list[Any]:
    """For `count` positions from `first`. The page of `last` stands in for later ones."""
    positions = (builder.add(first, _INDEX(start)) for start in range(0, count, PAGE))
    return [cache.at(_page(builder, pages, _smaller(builder, one, last))) for one in positions]


def _prefetcher(
    builder: Any, cache: _Rows, pages: _Rows, first: Any, last: Any
) -> Callable[[Any], None]:
    """For the leg at `first`. Each numbered step asks for as many lines as a tile's step reads.

    It takes the pages in turn, since they arrive far sooner side by side than one after another.
    """
    starts = _page_starts(builder, cache, pages, first, last, LEG)
    table = cgutils.alloca_once(builder, starts[0].type, size=len(starts))
    for index, start in enumerate(starts):
        builder.store(start, builder.gep(table, [_INDEX(index)]))

    def prefetch(step: Any) -> None:
        for extra in range(WIDTH // _LINE):
            turn = builder.add(builder.mul(step, _INDEX(WIDTH // _LINE)), _INDEX(extra))
            start = builder.load(builder.gep(table, [builder.urem(turn, _INDEX(len(starts)))]))
            line = builder.udiv(step, _INDEX(LEG // WIDTH))
            emit_prefetch(builder, builder.gep(start, [builder.mul(line, _INDEX(_LINE))]))

    return prefetch


@intrinsic
def score_leg(
    typing: Any, queries: Any, keys: Any, pages: Any, span: Any, wanted: Any, scores: Any
) -> Any:
    """Set `scores` for a leg, and prefetch another of `wanted`, which is the keys or the values.

    `span` has the first positions of both, which begin pages, and the last position that is in use.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        queries, keys, pages, span, wanted, scores = _given(context, builder, signature, arguments)
        first, first_wanted, last = cgutils.unpack_tuple(builder, span)
        prefetch, depth = _prefetcher(builder, wanted, pages, first_wanted, last), queries.shape[1]

        def emit_tile(column: Any, height: int) -> None:
            starts = _page_starts(builder, keys, pages, builder.add(first, column), last, WIDTH)
            sources = [builder.gep(starts[at // PAGE], [_INDEX(at % PAGE)]) for at in _STARTS]
            done = builder.mul(builder.udiv(column, _INDEX(WIDTH)), depth)
            zero = partial(cgutils.alloca_once_value, builder, VECTOR(None))
            sums = [[zero() for _ in _STARTS] for _ in range(height)]
            with _each(builder, _INDEX(0), depth) as step:
                offset = [builder.mul(step, _INDEX(PAGE))]
                vectors = [emit_load(builder, builder.gep(one, offset)) for one in sources]
                prefetch(builder.add(done, step))
                _add_step(builder, sums, queries, step, vectors)
            _store_sums(builder, sums, _places(builder, scores, column, height))

        count = _smaller(builder, _INDEX(LEG), builder.add(builder.sub(last, first), _INDEX(1)))
        with _each(builder, _INDEX(0), count, WIDTH) as column:
            _by_height(builder, queries.shape[0], partial(emit_tile, column))
        return context.get_dummy_value()

    return types.void(queries, keys, pages, span, wanted, scores), emit


@intrinsic
def add_leg(typing: Any, weights: Any, values: Any, pages: Any, span: Any, results: Any) -> Any:
    """Add a leg's weighted values to `results`, and prefetch the next leg.

    `span` has the position where the leg and the columns of `weights` begin, and the range of
    positions that count.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        weights, values, pages, span, results = _given(context, builder, signature, arguments)
        origin, first, stop = cgutils.unpack_tuple(builder, span)
        following, width = builder.add(origin, _INDEX(LEG)), values.shape[2]
        prefetch = _prefetcher(builder, values, pages, following, builder.sub(stop, _INDEX(1)))
        first, stop = _larger(builder, first, origin), _smaller(builder, stop, following)

        def emit_tile(column: Any, counts: list[Any], height: int) -> None:
            places = _places(builder, results, column, height)
            sums = [
                [cgutils.alloca_once_value(builder, emit_load(builder, place)) for place in row]
                for row in places
            ]
            done = builder.mul(column, _INDEX(LEG // WIDTH))
            with _each(builder, builder.and_(first, _INDEX(-PAGE)), stop, PAGE) as base:
                page = values.at(_page(builder, pages, base), column)
                end = _smaller(builder, builder.add(base, _INDEX(PAGE)), stop)
                with _each(builder, _larger(builder, base, first), end) as position:
                    row = builder.gep(page, [builder.mul(builder.sub(position, base), width)])
                    sources = (builder.gep(row, [_INDEX(at)]) for at in _STARTS)
                    vectors = list(map(partial(emit_load, builder), sources, counts))
                    step = builder.sub(position, origin)
                    prefetch(builder.add(done, step))
                    _add_step(builder, sums, weights, step, vectors)
            _store_sums(builder, sums, places)

        with _each(builder, _INDEX(0), width, WIDTH) as column:
            left = builder.sub(width, column)
            masks = [None] * len(_STARTS), [builder.sub(left, _INDEX(at)) for at in _STARTS]
            with builder.if_else(builder.icmp_signed(">=", left, _INDEX(WIDTH))) as branches:
                for branch, counts in zip(branches, masks, strict=True):
                    with branch:
                        _by_height(builder, weights.shape[0], partial(emit_tile, column, counts))
        return context.get_dummy_value()

    return types.void(weights, values, pages, span, results), emit
