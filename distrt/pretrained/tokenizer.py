"""A model's tokenizer, from the files that the layer keeps. It thus needs no folder and no hub."""

from __future__ import annotations

import fnmatch
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from distrt.errors import ModelFileError
from distrt.pretrained.repository import TOKENIZER_SETTINGS, VOCABULARIES, write_companions


def own_first(base: Mapping[str, bytes], adapter: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files of a model with an adapter. Those of two tokenizers must not be mixed."""
    replaced = (*VOCABULARIES, *TOKENIZER_SETTINGS) if _has_tokenizer(adapter) else ()
    kept = {name: contents for name, contents in base.items() if not _matches(name, replaced)}
    return kept | dict(adapter)


def load_tokenizer(files: Mapping[str, bytes], config: Any, trusts: bool) -> Any:
    """None if there are no files for one: transformers would make up a tokenizer with no words."""
    if not _has_tokenizer(files):
        return None
    folder = Path(tempfile.mkdtemp(prefix="distrt-tokenizer-"))
    try:
        write_companions(files, folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trusts
        )
    except Exception as error:  # whatever its files, or its own code, cause
        shutil.rmtree(folder)
        raise ModelFileError(
            f"transformers cannot load the tokenizer of {config.name_or_path}: "
            f"{type(error).__name__}: {error!s:.1000}"
        ) from error
    tokenizer.name_or_path = config.name_or_path
    if getattr(tokenizer, "is_fast", False):
        shutil.rmtree(folder)
    else:  # it may read its files again, to be copied or saved
        weakref.finalize(tokenizer, shutil.rmtree, folder, True)
    return tokenizer


def _has_tokenizer(files: Mapping[str, bytes]) -> bool:
    return any(_matches(name, VOCABULARIES) for name in files)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
