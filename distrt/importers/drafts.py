"""Writing a model's files so that a failure leaves the old ones whole."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from distrt.errors import ModelFileError


@contextmanager
def replacing(model: Path, targets: Sequence[Path]) -> Iterator[Sequence[BinaryIO]]:
    """A file to write for each target, under a temporary name. All are renamed at the end.

    Arrays that are mapped from the old files thus stay valid. Errors name `model`.
    """
    drafts = [target.with_name(f".{secrets.token_hex(8)}.partial") for target in targets]
    try:
        with ExitStack() as cleanup:
            files = []
            for target, draft in zip(targets, drafts, strict=True):
                if target.is_dir():
                    raise ModelFileError(f"{target}: cannot save the model: a folder has this name")
                target.parent.mkdir(parents=True, exist_ok=True)
                cleanup.callback(draft.unlink, missing_ok=True)
                files.append(cleanup.enter_context(draft.open("xb")))
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
                file.close()
            for target, draft in zip(targets, drafts, strict=True):
                draft.replace(target)
    except OSError as error:
        raise ModelFileError(f"{model}: cannot save the model: {error.strerror}") from error
