"""The two products of attention over pages, for a few rows whose sums stay in registers.

Each result is one chain of multiply-adds in rising order, so the tile's height changes no bit.
Both take one head's view of the cache, and the sequence's `pages` from its position 0.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils

from distrt.kernels.cpu.jit.compiler import intrinsic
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


def _page(builder: Any, pages: _Rows, position: Any) -> Any:
    return builder.sext(builder.load(pages.at(builder.udiv(position, _INDEX(PAGE)))), _INDEX)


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


@intrinsic
def score_tile(
    typing: Any, queries: Any, keys: Any, values: Any, pages: Any, span: Any, scores: Any
) -> Any:
    """Set the first `WIDTH` columns of `scores`, and prefetch the same positions' `values`.

    `span` is the first position, which begins a page, and the last whose page may be read.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        queries, keys, values, pages, span, scores = _given(context, builder, signature, arguments)
        first, last = cgutils.unpack_tuple(builder, span)
        sources, later = [], []
        for start in _STARTS:
            page = _page(builder, pages, _smaller(builder, builder.add(first, _INDEX(start)), last))
            sources.append(keys.at(page, start % PAGE))
            later += [] if start % _LINE else [values.at(page, start % PAGE)]

        def emit_rows(height: int) -> None:
            zero = partial(cgutils.alloca_once_value, builder, VECTOR(None))
            sums = [[zero() for _ in _STARTS] for _ in range(height)]
            with cgutils.for_range(builder, queries.shape[1]) as step:
                offset = [builder.mul(step.index, _INDEX(PAGE))]
                vectors = [emit_load(builder, builder.gep(one, offset)) for one in sources]
                for one in later:
                    emit_prefetch(builder, builder.gep(one, offset))
                _add_step(builder, sums, queries, step.index, vectors)
            for row, totals in enumerate(sums):
                for start, total in zip(_STARTS, totals, strict=True):
                    emit_store(builder, builder.load(total), scores.at(row, start))

        _by_height(builder, queries.shape[0], emit_rows)
        return context.get_dummy_value()

    return types.void(queries, keys, values, pages, span, scores), emit


@intrinsic
def value_tile(
    typing: Any, weights: Any, values: Any, pages: Any, span: Any, column: Any, results: Any
) -> Any:
    """Add the weighted values from `span[0]` to before `span[1]`, in `WIDTH` columns from `column`.

    The columns of `weights` count from position `span[2]`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = _given(context, builder, signature, arguments)
        weights, values, pages, span, column, results = given
        first, stop, origin = cgutils.unpack_tuple(builder, span)
        columns = [builder.add(column, _INDEX(start)) for start in _STARTS]
        width = values.shape[2]

        def emit_page(sums: list[list[Any]], counts: list[Any], base: Any) -> None:
            page = _page(builder, pages, base)
            begin = builder.select(builder.icmp_signed("<", base, first), first, base)
            end = _smaller(builder, builder.add(base, _INDEX(PAGE)), stop)
            with cgutils.for_range_slice(builder, begin, end, _INDEX(1)) as (position, _):
                row = values.at(page, builder.mul(builder.sub(position, base), width))
                pairs = zip(columns, counts, strict=True)
                vectors = [emit_load(builder, builder.gep(row, [at]), count) for at, count in pairs]
                _add_step(builder, sums, weights, builder.sub(position, origin), vectors)

        def emit_rows(counts: list[Any], height: int) -> None:
            places = [[results.at(row, at) for at in columns] for row in range(height)]
            sums = [
                [cgutils.alloca_once_value(builder, emit_load(builder, place)) for place in row]
                for row in places
            ]
            start = builder.and_(first, _INDEX(-PAGE))
            with cgutils.for_range_slice(builder, start, stop, _INDEX(PAGE)) as (base, _):
                emit_page(sums, counts, base)
            for row, totals in zip(places, sums, strict=True):
                for place, total in zip(row, totals, strict=True):
                    emit_store(builder, builder.load(total), place)

        masked = [builder.sub(width, at) for at in columns]
        if LANES == 16:  # where masks cost nothing
            _by_height(builder, weights.shape[0], partial(emit_rows, masked))
            return context.get_dummy_value()
        with builder.if_else(builder.icmp_signed(">=", masked[0], _INDEX(WIDTH))) as branches:
            for branch, counts in zip(branches, ([None] * len(masked), masked), strict=True):
                with branch:
                    _by_height(builder, weights.shape[0], partial(emit_rows, counts))
        return context.get_dummy_value()

    return types.void(weights, values, pages, span, types.int64, results), emit
