"""Grouped products with a stack of stored matrices. Each group's rows are copied side by side."""

from functools import partial
from typing import Annotated, TypeAlias

from numba import types

from distrt.ir.types import FLOAT32, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.gemm.grouped import sorted_by_group
from distrt.kernels.cpu.jit.compiler import Dense2, Integers, address_of, call_loop, loop
from distrt.kernels.cpu.jit.threads import call_in_turns
from distrt.kernels.cpu.stored.choice import BLOCK_ROWS, SWEPT_ROWS, Product, Rooms, choose

_MOST_ROWS = 1024  # in one product, which bounds the scratch

_Stacks: TypeAlias = Annotated[
    tuple[Array, Array, Array, int], types.Tuple([*[types.uint8[:, :, :]] * 3, types.int64])
]


@loop
def _multiply_groups(
    x: Dense2,
    stacks: _Stacks,
    y: Dense2,
    order: Integers,
    starts: Integers,
    first: int,
    last: int,
    left: int,
    right: int,
    x_room: Dense2,
    y_room: Dense2,
    few: int,
    for_few: int,
    few_rooms: Rooms,
    for_many: int,
    many_rooms: Rooms,
) -> None:
    """Groups `first` to `last`, in columns `left` to `right`. The rows of no group get zeros."""
    codes, scales, zeros, height = stacks
    for group in range(first, last):
        for top in range(starts[group], starts[group + 1], len(x_room)):
            members = order[top : min(top + len(x_room), starts[group + 1])]
            if group == len(codes):
                for row in members:
                    y[row, left:right] = 0
                continue
            some, found = x_room[: members.size], y_room[: members.size]
            for i in range(members.size):
                source, target = x[members[i]], some[i]
                for j in range(source.size):
                    target[j] = source[j]
            run, rooms = (for_few, few_rooms) if members.size <= few else (for_many, many_rooms)
            stored = codes[group], scales[group], zeros[group], height
            call_loop(run, (some, stored, found, left, right) + rooms)  # noqa: RUF005
            for i in range(members.size):
                source, target = found[i, left:right], y[members[i], left:right]
                for j in range(source.size):
                    target[j] = source[j]


def bind_groups(
    site: Site, product: Product, x: Array, stacks: _Stacks, y: Array, columns: list[range]
) -> None:
    """There is a thread for each of `columns`. With many rows they take whole groups instead."""
    count, (rows, width) = len(stacks[0]), y[:_MOST_ROWS].shape
    order, starts = sorted_by_group(site, site.operands[-1], count)
    multiply = partial(_multiply_groups(), x, stacks, y, order, starts)
    pieces = [(0, count + 1, one.start, one.stop) for one in columns]
    if len(x) > BLOCK_ROWS and count > len(columns) > 1:
        pieces = [(group, group + 1, 0, width) for group in range(count + 1)]
    menus = []
    for _ in columns:
        rest = [site.scratch((rows, one.shape[1]), FLOAT32) for one in (x, y)]
        loops = []
        for most in (min(rows, SWEPT_ROWS), rows):
            run, rooms = choose(site, product, most, pieces[0][3])
            loops += [address_of(run), rooms]
        menus.append([[partial(multiply, *one, *rest, SWEPT_ROWS, *loops)] for one in pieces])
    call_in_turns(site, menus)
