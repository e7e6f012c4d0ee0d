"""NCCL's own collectives, which run beside the computing."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from distrt.chunks import even_shares
from distrt.ir.types import Array
from distrt.kernels.cuda.transfers import gather, scatter
from distrt.workers.transport import nccl_team
from distrt.workers.transport.link import Link, Tag
from distrt.workers.transport.nccl import Transfer, load_nccl
from distrt.workers.transport.nccl_link import NcclLink
from distrt.workers.transport.nccl_team import Team


class NcclGroup:
    """`links` must hold an NCCL link to each other member.

    A call takes at most 16 MiB, unless it can work in place: on one array, with equal shares.
    """

    def __init__(self, index: int, members: Sequence[int], links: Mapping[int, Link]) -> None:
        notes = {}
        for peer in set(members) - {index}:
            link = links[peer]
            assert isinstance(link, NcclLink)
            self._traffic, notes[peer] = link.traffic, link.notes
        self._gpu, self._nccl, self._size = self._traffic.gpu, load_nccl(), len(members)
        title = f"group of workers {', '.join(map(str, members))}"
        self._team = Team(title, self._traffic, members, notes, self._rehearsal)
        self._gpu.activate()
        self._done = self._traffic.new_event()

    def all_reduce(self, tag: Tag, arrays: Sequence[Array]) -> None:
        if size := _size_of(arrays):
            with self._end_to_end(tag, arrays, size) as start:
                self._team.queue("allReduce", start, start, size, *self._sum_of(arrays))

    def reduce_scatter(self, tag: Tag, arrays: Sequence[Array]) -> None:
        if share := self._share_of(arrays):
            with self._end_to_end(tag, arrays, share * self._size) as start:
                own = start + self._team.rank * share * arrays[0].itemsize
                self._team.queue("reduceScatter", start, own, share, *self._sum_of(arrays))

    def all_gather(self, tag: Tag, arrays: Sequence[Array]) -> None:
        if share := self._share_of(arrays):
            with self._end_to_end(tag, arrays, share * self._size) as start:
                nbytes = share * arrays[0].itemsize
                own = start + self._team.rank * nbytes
                self._team.queue("allGather", own, start, nbytes, self._nccl.NCCL_UINT8)

    def broadcast(self, tag: Tag, arrays: Sequence[Array], root: int = 0) -> None:
        if size := _size_of(arrays):
            with self._end_to_end(tag, arrays, size) as start:
                nbytes = size * arrays[0].itemsize
                self._team.queue("broadcast", start, start, nbytes, self._nccl.NCCL_UINT8, root)

    def wait(self) -> None:
        self._gpu.activate()
        self._gpu.compute.wait_event(self._done)
        self._traffic.require_working()

    def _share_of(self, arrays: Sequence[Array]) -> int:
        return len(even_shares(_size_of(arrays), self._size)[0])

    def _sum_of(self, arrays: Sequence[Array]) -> tuple[int, int]:
        return getattr(self._nccl, f"NCCL_{arrays[0].dtype.name.upper()}"), self._nccl.NCCL_SUM

    @contextlib.contextmanager
    def _end_to_end(self, tag: Tag, arrays: Sequence[Array], room: int) -> Iterator[int]:
        """The address of the arrays as one, with `room` for that many elements."""
        traffic, whole = self._traffic, range(sum(array.nbytes for array in arrays))
        self._team.enter(tag.attempt)
        traffic.follow_computing()
        if arrays[0].size == room:
            yield arrays[0].data.ptr
        else:
            assert room * arrays[0].itemsize <= traffic.bucket.size
            gather(self._gpu, arrays, traffic.bucket.ptr, whole, traffic.stream)
            yield traffic.bucket.ptr
            scatter(self._gpu, arrays, traffic.bucket.ptr, whole, traffic.stream)
        traffic.stream.record(self._done)

    def _rehearsal(self) -> list[Transfer]:
        """NCCL picks an algorithm by the collective and its size, and connects each by itself."""
        start, floats = self._traffic.bucket.ptr, self._nccl.NCCL_FLOAT32
        sums = floats, self._nccl.NCCL_SUM
        return [
            ("broadcast", start, start, 1, floats, 0),
            ("allGather", start + 4 * self._team.rank, start, 1, floats),
            ("allReduce", start, start, 1, *sums),
            ("allReduce", start, start, nccl_team.PIECE_BYTES // 4, *sums),
        ]


def _size_of(arrays: Sequence[Array]) -> int:
    return sum(array.size for array in arrays)
