"""A worker loads and saves its own slices of tensors."""

import contextlib
import hashlib
import threading
from collections.abc import Sequence

from distrt.kernels.backend import Backend
from distrt.protocol import Piece, Save, Stored
from distrt.tensor_files import Reader, Witness, filling, is_reachable, pieces_of, writing
from distrt.workers.scope import Scope
from distrt.workers.watch import Watch

_SECONDS_TO_REACH = 5.0  # an object store that this node has no route to may never answer


class Files:
    """Each piece counts as progress, and is a chance to be aborted."""

    def __init__(self, backend: Backend, scope: Scope, watch: Watch) -> None:
        self._backend, self._scope, self._watch = backend, scope, watch

    def load(self, file: Witness, stored: Sequence[Stored]) -> bool:
        if not _reaches(file):
            return False
        with contextlib.closing(Reader(file.location)) as reader:
            for (name, kind, block), dtype, offset in stored:
                for piece in pieces_of(block, dtype):
                    if (wanted := piece.overlap(self._scope.slice_of(name))).size:
                        self._watch.advance(f"loading {name}")
                        array = reader.piece(offset, dtype, block, piece)
                        target = self._scope.piece(Piece(name, kind, wanted))
                        array = array[(*wanted.index_in(piece), ...)]
                        self._backend.upload(target, array.astype(target.dtype, copy=False))
        return True

    def save(self, command: Save) -> str | None:
        if not _reaches(command.witness):
            return None
        arrays = list(map(self._scope.piece, command.pieces))
        nbytes = sum(array.nbytes for array in arrays)
        location = command.location
        with writing(location, nbytes) if location else filling(command.witness) as writer:
            writer.write(command.header)
            for (name, kind, block), array in zip(command.pieces, arrays, strict=True):
                for piece in pieces_of(block, array.dtype):
                    self._watch.advance(f"saving {name}")
                    writer.write(
                        self._backend.download(self._scope.piece(Piece(name, kind, piece)))
                    )
        return writer.sha256

    def checksum(self, file: Witness) -> str | None:
        if not _reaches(file):
            return None
        digest = hashlib.sha256()
        with contextlib.closing(Reader(file.location)) as reader:
            for data in reader.contents():
                self._watch.advance("checking a file")
                digest.update(data)
        return digest.hexdigest()


def _reaches(witness: Witness) -> bool:
    if witness.location.filesystem is None:
        return is_reachable(witness)
    answers: list[bool] = []
    asking = threading.Thread(target=lambda: answers.append(is_reachable(witness)), daemon=True)
    asking.start()
    asking.join(_SECONDS_TO_REACH)
    return any(answers)
