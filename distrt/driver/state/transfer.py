"""Move parameters to and from workers in small pieces, so that no buffer grows to their size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from distrt.driver.chunks import chunks
from distrt.driver.cluster.rpc import RpcClient
from distrt.ir.strides import View
from distrt.ir.types import Array, TensorType
from distrt.workers.scope import BufferKind

PIECE_BYTES = 1 << 22

Key: TypeAlias = tuple[str, BufferKind]
_Piece: TypeAlias = tuple[tuple[str, BufferKind, View], Array]


def upload(rpc: RpcClient, workers: Sequence[int], arrays: Mapping[Key, Array]) -> None:
    for message in _messages(arrays):
        rpc.call(dict.fromkeys(workers, ("write", message)))


def download(rpc: RpcClient, worker: int, types: Mapping[Key, TensorType]) -> dict[Key, Array]:
    arrays = {key: np.empty(kind.shape, kind.dtype) for key, kind in types.items()}
    for message in _messages(arrays):
        found = rpc.ask(worker, "read", list(message))
        for target, piece in zip(message.values(), found, strict=True):
            target[...] = piece
    return arrays


def _messages(arrays: Mapping[Key, Array]) -> Iterator[dict[tuple[str, BufferKind, View], Array]]:
    return map(dict, chunks(_pieces(arrays), lambda piece: piece[1].nbytes, PIECE_BYTES))


def _pieces(arrays: Mapping[Key, Array]) -> Iterator[_Piece]:
    for (name, layer), array in arrays.items():
        flat, step = np.asarray(array).reshape(-1), PIECE_BYTES // array.itemsize
        for start in range(0, flat.size, step):
            piece = flat[start : start + step]
            yield (name, layer, View.dense(piece.shape, start)), piece
