"""What a device offers to a worker: memory, and calls that run ops on fixed arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeAlias

from distrt.ir.arrays import ArrayModule
from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.types import Array, DType, Shape, TensorType
from distrt.opset.elementwise import Identity
from distrt.opset.updates import UpdateRule

ALIGNMENT = 64

Call: TypeAlias = Callable[[], object]
Kernel: TypeAlias = Callable[[Any, "Site"], bool]
"""`kernel(op, site)` adds calls to `site`, or returns False to leave the op to the plain form."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Joined(ABC):
    """One call that makes several."""

    @abstractmethod
    def __call__(self) -> None: ...

    @property
    @abstractmethod
    def running(self) -> Call:
        """The one that is under way, or that failed. Any thread may ask."""


class Backend(Protocol):
    """One device. Its work may be queued; `download` and `finish` wait for it."""

    xp: ArrayModule
    kernels: Mapping[type[Op], Kernel]
    accumulating: frozenset[type[Op]]  # ops whose kernels honour `Site.accumulate`

    def allocate(self, nbytes: int) -> Array:
        """An aligned buffer of bytes, with any contents."""

    def window(self, buffer: Array, start: int, dtype: DType, view: View) -> Array:
        """The array that `view` describes, counting from byte `start` of `buffer`."""

    def joined(self, calls: Sequence[Call]) -> list[Call]:
        """As few calls as do the same."""

    def clear(self, array: Array) -> None:
        """Set a dense array to zeros."""

    def upload(self, target: Array, source: Array) -> None:
        """Copy a host array, which may be strided, into `target` of the same shape."""

    def download(self, array: Array) -> Array:
        """A new host array."""

    def update(
        self,
        rule: UpdateRule,
        lr: float,
        step: int,
        scale: float,
        weight: Array,
        grad: Array,
        moments: Sequence[Array],
    ) -> None:
        """`rule.apply` on flat arrays, with `grad * scale` as the gradient."""

    def squared_norm(self, flat: Array) -> float:
        """The sum of squares, which must not overflow where the norm itself would fit."""

    def describe(self) -> tuple[str, int]:
        """A name that equally fast devices share, and the bytes of the device's memory."""

    def forget_peak(self) -> None: ...

    def peak_bytes(self) -> int:
        """The most that its buffers have held at once. Any thread may ask."""

    def finish(self) -> None:
        """Wait for queued work, and raise the error of any check that was put off."""


def empty_like(backend: Backend, array: Array) -> Array:
    return backend.window(backend.allocate(array.nbytes), 0, array.dtype, View.dense(array.shape))


def copy_of(backend: Backend, array: Array) -> Array:
    copy = empty_like(backend, array)
    backend.xp.copyto(copy, array)
    return copy


class Workspace:
    """Temporary arrays for kernels. All operations share it, since only one runs at a time."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._buffer = backend.allocate(0)

    def reserve(self, nbytes: int) -> None:
        if nbytes > self._buffer.size:
            self._buffer = self._backend.allocate(nbytes)

    def array(self, start: int, kind: TensorType) -> Array:
        if start + kind.nbytes > self._buffer.size:
            # Calls that are bound already keep the old buffer; doubling bounds that waste.
            self._buffer = self._backend.allocate(max(start + kind.nbytes, 2 * self._buffer.size))
        return self._backend.window(self._buffer, start, kind.dtype, View.dense(kind.shape))


@dataclass
class Site:
    """One operation while it is being bound.

    The arrays keep their addresses but have no meaningful contents yet. Operands may have any
    strides, zero and negative ones included. Results are dense and overlap no operand, except as
    `Op.overwrites` says. With `accumulate`, the kernel adds to its result instead of setting it.
    """

    backend: Backend
    workspace: Workspace
    operands: Sequence[Array]
    results: Sequence[Array]
    accumulate: bool = False
    calls: list[Call] = field(default_factory=list)
    used: int = 0  # bytes of the workspace

    def call(self, function: Callable[..., object], *arguments: object, **keywords: object) -> None:
        self.calls.append(partial(function, *arguments, **keywords))

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """A dense array whose contents last until this operation's last call."""
        kind = TensorType(shape, dtype)
        array = self.workspace.array(self.used, kind)
        self.used += aligned(kind.nbytes)
        return array

    def dense(self, array: Array, dtype: DType | None = None) -> Array:
        """`array` itself if it is dense and of `dtype`, else a scratch copy made on every run."""
        dtype = array.dtype if dtype is None else dtype
        if array.flags.c_contiguous and array.dtype == dtype:
            return array
        copy = self.scratch(array.shape, dtype)
        self.call(self.backend.xp.copyto, copy, array, casting="unsafe")
        return copy


def bind(op: Op, site: Site) -> list[Call]:
    """The calls that run `op` at `site`: the backend's kernel, or else the plain form."""
    backend = site.backend
    if site.accumulate:
        if type(op) in backend.accumulating and _try_kernel(op, site):
            return site.calls
        (total,) = site.results
        if type(op) is Identity:
            site.call(backend.xp.add, total, site.operands[0], out=total)
            return site.calls
        site.results, site.accumulate = [site.scratch(total.shape, total.dtype)], False
        bind(op, site)
        site.operands, site.results, site.accumulate = site.results, [total], True
        bind(Identity(), site)
    elif not _try_kernel(op, site):
        site.call(_run_plain, op, backend.xp, site.operands, site.results)
    return site.calls


def _try_kernel(op: Op, site: Site) -> bool:
    kernel = site.backend.kernels.get(type(op))
    calls, used = len(site.calls), site.used
    if kernel is not None and kernel(op, site):
        return True
    del site.calls[calls:]
    site.used = used
    return False


def _run_plain(
    op: Op, xp: ArrayModule, operands: Sequence[Array], results: Sequence[Array]
) -> None:
    for result, array in zip(results, op.evaluate(xp, operands), strict=True):
        xp.copyto(result, array)
