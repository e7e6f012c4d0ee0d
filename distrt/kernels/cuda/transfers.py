"""Copies between the host and a GPU, through pinned memory and on streams of their own.

Each goes through a buffer on the device as well. The slow part then touches nothing that
computing uses, so the two overlap, and only a fast copy within the device waits its turn.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distrt.ir.types import Array, TensorType
from distrt.kernels.cuda.device import Gpu
from distrt.kernels.cuda.walks import copy_now

SMALLEST_PIECE, LARGEST_PIECE = 2**12, 2**24  # bytes
UPLOADS_IN_FLIGHT = 2**27  # bytes; beyond this the host waits for the device to catch up


def host_bytes(array: Array) -> Array:
    """A dense host array as flat bytes, without a copy."""
    return array.reshape(-1).view(np.uint8)


def densely(gpu: Gpu, arrays: Sequence[Array]) -> list[Array]:
    gpu.activate()
    return [array if array.flags.c_contiguous else array.copy() for array in arrays]


def gather(
    gpu: Gpu, arrays: Sequence[Array], buffer: int, piece: range, stream: Any = None
) -> None:
    """Copy the bytes `piece` of dense arrays, laid end to end, to the address `buffer`."""
    for address, offset, size in _overlaps(arrays, piece):
        gpu.copy(buffer + offset, address, size, stream)


def scatter(
    gpu: Gpu, arrays: Sequence[Array], buffer: int, piece: range, stream: Any = None
) -> None:
    """The reverse of `gather`."""
    for address, offset, size in _overlaps(arrays, piece):
        gpu.copy(address, buffer + offset, size, stream)


def _overlaps(arrays: Sequence[Array], piece: range) -> Iterator[tuple[int, int, int]]:
    position = 0
    for array in arrays:
        start, stop = max(position, piece.start), min(position + array.nbytes, piece.stop)
        if start < stop:
            yield array.data.ptr + start - position, start - piece.start, stop - start
        position += array.nbytes


class _Stage:
    """A pinned buffer and one on the device, which are free again once `released` has passed."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        cuda = gpu.cupy.cuda
        self.size = size
        self.pinned = cuda.alloc_pinned_memory(size)
        self.host = np.frombuffer(self.pinned, np.uint8, size)
        self.device = gpu.reserve(size)
        self.halfway = cuda.Event(disable_timing=True)
        self.released = cuda.Event(disable_timing=True)


def _pieces(nbytes: int) -> Iterator[tuple[int, int]]:
    for start in range(0, nbytes, LARGEST_PIECE):
        yield start, min(LARGEST_PIECE, nbytes - start)


def capacity_for(nbytes: int) -> int:
    return max(SMALLEST_PIECE, 1 << (nbytes - 1).bit_length())


class Uploads:
    """The host is free to go on, and to change its array, as soon as a copy is queued."""

    def __init__(self, gpu: Gpu) -> None:
        gpu.activate()
        self._gpu, self._stream = gpu, gpu.cupy.cuda.Stream(non_blocking=True)
        self._stages: list[_Stage] = []  # the one used longest ago comes first

    def copy(self, target: Array, source: Array) -> None:
        gpu, runtime = self._gpu, self._gpu.runtime
        gpu.activate()
        if not target.flags.c_contiguous:
            landed = gpu.empty(target.shape, target.dtype)
            self.copy(landed, source)
            return copy_now(gpu, target, landed)
        data = host_bytes(np.ascontiguousarray(np.broadcast_to(source, target.shape), target.dtype))
        for start, size in _pieces(data.size):
            stage = self._free_stage(capacity_for(size))
            stage.host[:size] = data[start : start + size]
            staged, inward = stage.device.ptr, runtime.memcpyHostToDevice
            runtime.memcpyAsync(staged, stage.pinned.ptr, size, inward, self._stream.ptr)
            gpu.compute.wait_event(self._stream.record(stage.halfway))
            gpu.copy(target.data.ptr + start, staged, size)
            gpu.compute.record(stage.released)

    def _free_stage(self, capacity: int) -> _Stage:
        oldest = next((stage for stage in self._stages if stage.size == capacity), None)
        full = sum(stage.size for stage in self._stages) >= UPLOADS_IN_FLIGHT
        if oldest and not oldest.released.done and full:
            oldest.released.synchronize()
        if oldest and oldest.released.done:
            self._stages.remove(oldest)
        else:
            oldest = _Stage(self._gpu, capacity)
        self._stages.append(oldest)
        return oldest


class Downloads:
    """A copy is queued on one thread, and may be waited for on another."""

    def __init__(self, gpu: Gpu) -> None:
        gpu.activate()
        self._gpu, self._stream = gpu, gpu.cupy.cuda.Stream(non_blocking=True)
        self._free: list[_Stage] = []
        self._lock = threading.Lock()

    def fetch(self, array: Array) -> Array:
        """A new host array, brought a piece at a time so that little memory is pinned."""
        (array,), result = densely(self._gpu, [array]), np.empty(array.shape, array.dtype)
        for start, size in _pieces(array.nbytes):
            self._collect(self._queue(array, start, size), host_bytes(result)[start : start + size])
        return result

    def start(self, array: Array) -> Download:
        """Queue a copy of what `array` holds at this point of the computing."""
        (array,) = densely(self._gpu, [array])
        stages = [self._queue(array, start, size) for start, size in _pieces(array.nbytes)]
        return Download(self, TensorType.of(array), stages)

    def _queue(self, array: Array, start: int, size: int) -> _Stage:
        gpu, runtime, capacity = self._gpu, self._gpu.runtime, capacity_for(size)
        with self._lock:
            stage = next((stage for stage in self._free if stage.size == capacity), None)
            if stage:
                self._free.remove(stage)
        stage = stage or _Stage(gpu, capacity)
        staged = stage.device.ptr
        gpu.copy(staged, array.data.ptr + start, size)
        self._stream.wait_event(gpu.compute.record(stage.halfway))
        outward = runtime.memcpyDeviceToHost
        runtime.memcpyAsync(stage.pinned.ptr, staged, size, outward, self._stream.ptr)
        self._stream.record(stage.released)
        return stage

    def _collect(self, stage: _Stage, target: Array) -> None:
        self._gpu.activate()
        stage.released.synchronize()
        target[:] = stage.host[: target.size]
        with self._lock:
            self._free.append(stage)


class Download:
    def __init__(self, owner: Downloads, kind: TensorType, stages: list[_Stage]) -> None:
        self._owner, self._kind, self._stages = owner, kind, stages

    def result(self) -> Array:
        """Wait for the copy. This can be done once."""
        result = np.empty(self._kind.shape, self._kind.dtype)
        for stage, (start, size) in zip(self._stages, _pieces(result.nbytes), strict=True):
            self._owner._collect(stage, host_bytes(result)[start : start + size])
        return result
