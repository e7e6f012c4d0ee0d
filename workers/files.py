"""A worker loads and saves its own slices of tensors."""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Sequence

from distrt.deferred import Deferred, sharing_results
from distrt.kernels.backend import Backend
from distrt.protocol import Piece, Save
from distrt.tensor_files import Reader, Witness, filling, pieces_of, reach, writing
from distrt.workers.scope import Scope
from distrt.workers.watch import Watch

_SECONDS_TO_REACH = 5.0  # an object store that this node has no route to may never answer


class Files:
    """Each piece counts as progress, and is a chance to be aborted."""

    def __init__(self, backend: Backend, scope: Scope, watch: Watch) -> None:
        self._backend, self._scope, self._watch = backend, scope, watch

    def load(self, pieces: Sequence[tuple[Piece, Deferred]]) -> list[bool]:
        with contextlib.ExitStack() as closing, sharing_results():

            @functools.cache
            def opened(file: Witness) -> Reader | None:
                reader = _reach(file)
                return reader and closing.enter_context(contextlib.closing(reader))

            return [self._fill(piece, contents.with_files(opened)) for piece, contents in pieces]

    def _fill(self, whole: Piece, contents: Deferred) -> bool:
        if not all(contents.files()):
            return False
        for block in contents.pieces(whole.block):
            self._watch.advance(f"loading {whole.name}")
            target = self._scope.piece(whole._replace(block=block))
            self._backend.upload(target, contents.read(block).astype(target.dtype, copy=False))
            self._watch.moved_bytes += block.size * contents.dtype.itemsize
        return True

    def save(self, command: Save) -> str | None:
        if not (reader := _reach(command.witness)):
            return None
        reader.close()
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
                    self._watch.moved_bytes += piece.size * array.dtype.itemsize
        return writer.sha256

    def checksum(self, file: Witness) -> str | None:
        if not (reader := _reach(file)):
            return None
        digest = hashlib.sha256()
        with contextlib.closing(reader):
            for data in reader.contents():
                self._watch.advance("checking a file")
                digest.update(data)
                self._watch.moved_bytes += len(data)
        return digest.hexdigest()


def _reach(witness: Witness) -> Reader | None:
    if witness.location.filesystem is None:
        return reach(witness)
    answers: list[Reader | None] = []
    asking = threading.Thread(target=lambda: answers.append(reach(witness)), daemon=True)
    asking.start()
    asking.join(_SECONDS_TO_REACH)
    return answers[0] if answers else None
