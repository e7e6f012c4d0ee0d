"""Writing a model's files so that a failure leaves the old ones whole."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from distrt.errors import ModelFileError


@contextmanager
def drafted(model: Path, targets: Sequence[Path]) -> Iterator[Sequence[Path]]:
    """A temporary name to write each target under. All are renamed at the end.

    Arrays that are mapped from the old files thus stay valid. Errors name `model`.
    """
    drafts = [target.with_name(f".{secrets.token_hex(8)}.partial") for target in targets]
    try:
        with ExitStack() as cleanup:
            for target, draft in zip(targets, drafts, strict=True):
                if target.is_dir():
                    raise ModelFileError(f"{target}: cannot save the model: a folder has this name")
                target.parent.mkdir(parents=True, exist_ok=True)
                cleanup.callback(draft.unlink, missing_ok=True)
            yield drafts
            for draft in drafts:
                with draft.open("ab") as file:
                    os.fsync(file.fileno())
            for target, draft in zip(targets, drafts, strict=True):
                draft.replace(target)
    except OSError as error:
        raise ModelFileError(f"{model}: cannot save the model: {error.strerror}") from error


@contextmanager
def replacing(model: Path, targets: Sequence[Path]) -> Iterator[Sequence[BinaryIO]]:
    """As `drafted`, with every file open at once."""
    with drafted(model, targets) as drafts, ExitStack() as stack:
        yield [stack.enter_context(draft.open("xb")) for draft in drafts]
