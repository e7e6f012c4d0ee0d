"""Bind the ops that a group of workers runs together, inside a pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from distrt.executable import Exchange, Means, Peers
from distrt.ir.strides import View
from distrt.ir.types import INT64, Array, DType, is_float
from distrt.kernels.backend import Site, bind
from distrt.opset.collectives import (
    Across,
    AllGather,
    AllReduce,
    GradientBorder,
    GroupOp,
    Member,
    ReduceScatter,
)
from distrt.opset.elementwise import Cast, Identity
from distrt.workers.collectives import Collectives


class GroupOps:
    """For the groups of one plan."""

    def __init__(self, collectives: Collectives, groups: Mapping[Across, Peers]) -> None:
        self._collectives, self._groups = collectives, groups

    def bind(self, op: GroupOp, site: Site) -> None:
        """An operand that the op overwrites must be the very array that is its result."""
        x, (y,) = site.operands[0], site.results
        if not y.size:
            return
        if isinstance(op, GradientBorder):  # a view, unless it is a term of a gradient
            return _store(site, y, x)
        peers = self._groups[op.across]
        assert len(peers.members) == op.size
        binder = _Binder(self._collectives, peers, site)
        match op:
            case Member():
                binder.member(y)
            case AllReduce():
                binder.all_reduce(x, y)
            case AllGather():
                binder.all_gather(x, y)
            case ReduceScatter():
                binder.reduce_scatter(x, y)
            case _:
                raise NotImplementedError(op.name)


class _Binder:
    """A group works in place, on flat arrays of at most a bucket."""

    def __init__(self, collectives: Collectives, peers: Peers, site: Site) -> None:
        self._collectives, self._peers, self._site = collectives, peers, site
        self._rank, self._size = peers.members.index(collectives.index), len(peers.members)

    def member(self, y: Array) -> None:
        backend = self._site.backend
        rank = backend.window(backend.allocate(y.nbytes), 0, INT64, View.dense(()))
        backend.upload(rank, np.array(self._rank, INT64))
        _store(self._site, y, rank)

    def all_reduce(self, x: Array, y: Array) -> None:
        site, dtype = self._site, self._summed_as(y.dtype)
        total = site.scratch(y.shape, dtype) if site.accumulate or dtype != y.dtype else y
        _copy(site, total, x)
        flat = total.reshape(-1)
        for piece in self._pieces(flat.size, dtype.itemsize):
            self._exchange(Exchange.ALL_REDUCE, [flat[piece]])
        _store(site, y, total)

    def all_gather(self, x: Array, y: Array) -> None:
        site = self._site
        stacked = site.scratch(y.shape, y.dtype) if site.accumulate else y
        rows = stacked.reshape(self._size, x.size)
        _copy(site, rows[self._rank].reshape(x.shape), x)
        for piece in self._pieces(x.size, self._size * x.itemsize):
            is_whole = piece.stop - piece.start == x.size  # which spares NCCL a copy
            shares = [rows[member, piece] for member in range(self._size)]
            self._exchange(Exchange.ALL_GATHER, [rows.reshape(-1)] if is_whole else shares)
        _store(site, y, stacked)

    def reduce_scatter(self, x: Array, y: Array) -> None:
        site, dtype = self._site, self._summed_as(y.dtype)
        rows, flat = site.dense(x).reshape(self._size, y.size), y.reshape(-1)
        pieces = list(self._pieces(y.size, self._size * dtype.itemsize))
        room = site.scratch((self._size * pieces[0].stop,), dtype)
        for piece in pieces:
            terms = room[: self._size * (piece.stop - piece.start)].reshape(self._size, -1)
            _copy(site, terms, rows[:, piece])
            self._exchange(Exchange.REDUCE_SCATTER, [terms.reshape(-1)])
            _store(site, flat[piece], terms[self._rank])

    def _summed_as(self, dtype: DType) -> DType:
        """Booleans and narrow integers are widened for NCCL, which lacks some of their types."""
        is_narrow = dtype.itemsize < 4 and not is_float(dtype)
        return np.dtype(np.int32) if is_narrow and self._peers.means is Means.NCCL else dtype

    def _pieces(self, count: int, bytes_each: int) -> Iterator[slice]:
        step = self._peers.means.bucket_bytes // bytes_each
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    def _exchange(self, exchange: Exchange, arrays: Sequence[Array]) -> None:
        self._site.calls.append(self._collectives.in_pass(exchange, self._peers, arrays))


def _copy(site: Site, target: Array, source: Array) -> None:
    if target is not source:
        inner = Site(site.backend, site.workspace, [source], [target], used=site.used)
        site.calls += bind(Cast(target.dtype), inner)


def _store(site: Site, target: Array, source: Array) -> None:
    """Into the site's result, or a part of it."""
    if not site.accumulate:
        return _copy(site, target, source)
    inner = Site(site.backend, site.workspace, [source], [target], True, used=site.used)
    site.calls += bind(Identity(), inner)
