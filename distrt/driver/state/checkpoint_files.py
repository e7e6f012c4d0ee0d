"""The checkpoint format: safetensors files, and a manifest that is written last and names them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrt.driver.chunks import chunks
from distrt.errors import CheckpointError, DamagedCheckpointError
from distrt.ir.types import Array

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_SHARD = re.compile(r"arrays-[0-9a-f]{8}-\d+\.safetensors")
_STEP = re.compile(r"step-(\d+)")
_SHARD_BYTES, _MOST_MANIFEST_BYTES = 1 << 28, 1 << 26
_KEPT = 3


@dataclass(frozen=True)
class Checkpoint:
    arrays: Mapping[str, Array]
    state: Mapping[str, Any]  # as JSON holds it


def write(location: str, checkpoint: Checkpoint) -> None:
    """Whatever was at `location` stays whole until the new manifest replaces its own."""
    from safetensors.numpy import save

    arrays, token = checkpoint.arrays, secrets.token_hex(4)
    with _opened(location, "write") as (files, folder):
        files.makedirs(folder, exist_ok=True)
        digests: dict[str, str] = {}
        draft = f"{folder}/{_MANIFEST}.{token}"
        try:
            for number, keys in enumerate(chunks(arrays, lambda k: arrays[k].nbytes, _SHARD_BYTES)):
                data = save({key: np.asarray(arrays[key], order="C") for key in keys})
                digests[name := f"arrays-{token}-{number}.safetensors"] = _digest(data)
                _put(files, f"{folder}/{name}", data)
            types = {key: [array.dtype.name, array.shape] for key, array in arrays.items()}
            content = {"files": digests, "arrays": types, "state": checkpoint.state}
            manifest = {"version": FORMAT_VERSION, "sha256": _content_digest(content), **content}
            _put(files, draft, json.dumps(manifest).encode())
        except BaseException:
            for path in (draft, *(f"{folder}/{name}" for name in digests)):
                with contextlib.suppress(OSError):
                    files.rm_file(path)
            raise
        files.mv(draft, f"{folder}/{_MANIFEST}")
        for name in _names(files, folder):
            if _SHARD.fullmatch(name) and name not in digests:
                files.rm_file(f"{folder}/{name}")


def read(location: str) -> Checkpoint:
    """One checkpoint, or the newest whole one of a run."""
    if (checkpoint := read_saved(location) or read_newest(location)) is None:
        raise CheckpointError(f"there is no checkpoint at {location}")
    return checkpoint


def read_saved(location: str) -> Checkpoint | None:
    """What `write` put at `location` itself, if anything."""
    with _opened(location, "read") as (files, folder):
        return _read_one(files, folder) if files.exists(f"{folder}/{_MANIFEST}") else None


def read_newest(location: str) -> Checkpoint | None:
    """None if the run has not saved any yet."""
    damaged = None
    with _opened(location, "read") as (files, folder):
        for _, path in reversed(_steps(files, folder)):
            try:
                if files.exists(f"{path}/{_MANIFEST}"):
                    return _read_one(files, path)
            except DamagedCheckpointError as error:
                logger.warning("Passing over a checkpoint: %s", error)
                damaged = error
    if damaged:
        raise DamagedCheckpointError(f"no checkpoint in {location} is whole: {damaged}")
    return None


def write_step(location: str, step: int, checkpoint: Checkpoint) -> None:
    """Add to a run's checkpoints, and only then remove its oldest."""
    write(f"{location.rstrip('/')}/step-{step:08d}", checkpoint)
    with _opened(location, "prune") as (files, folder):
        earlier = [path for number, path in _steps(files, folder) if number <= step]
        finished = [path for path in earlier if files.exists(f"{path}/{_MANIFEST}")]
        for path in earlier:
            if path not in finished[-_KEPT:]:
                if path in finished:  # first, so that a half-removed one does not look damaged
                    files.rm_file(f"{path}/{_MANIFEST}")
                for name in _names(files, path):
                    if _SHARD.fullmatch(name) or name.startswith(_MANIFEST):
                        files.rm_file(f"{path}/{name}")
                with contextlib.suppress(OSError):  # the user may keep other files there
                    files.rmdir(path)


def check_writable(location: str) -> None:
    with _opened(location, "write") as (files, folder):
        files.makedirs(folder, exist_ok=True)
        _put(files, path := f"{folder}/.probe-{secrets.token_hex(4)}", b"")
        files.rm_file(path)


@contextlib.contextmanager
def _opened(location: str, verb: str) -> Iterator[tuple[Any, str]]:
    from fsspec.core import url_to_fs

    try:
        files, folder = url_to_fs(location)
        files.invalidate_cache()
        yield files, folder.rstrip("/")
    except (OSError, ImportError, ValueError) as error:
        raise CheckpointError(f"cannot {verb} {location}: {error}") from error


def _put(files: Any, path: str, data: bytes) -> None:
    with files.open(path, "wb") as file:
        file.write(data)
        if "file" in files.protocol:
            file.flush()
            os.fsync(file.fileno())


def _names(files: Any, folder: str) -> list[str]:
    paths = files.ls(folder, detail=False) if files.isdir(folder) else []
    return [path.rstrip("/").rpartition("/")[2] for path in paths]


def _steps(files: Any, folder: str) -> list[tuple[int, str]]:
    matches = filter(None, map(_STEP.fullmatch, _names(files, folder)))
    return sorted((int(match[1]), f"{folder}/{match[0]}") for match in matches)


def _read_one(files: Any, folder: str) -> Checkpoint:
    from safetensors import SafetensorError, deserialize

    path = f"{folder}/{_MANIFEST}"
    try:
        manifest = json.loads(files.cat_file(path, 0, _MOST_MANIFEST_BYTES))
        if (version := manifest.pop("version")) > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, which needs a newer distrt"
            )
        if manifest.pop("sha256") != _content_digest(manifest):
            raise ValueError("its checksum is wrong")
        arrays = {}
        for name, digest in manifest["files"].items():
            if not _SHARD.fullmatch(name):
                raise ValueError(f"it names the file {name!r}")
            if _digest(data := files.cat_file(path := f"{folder}/{name}")) != digest:
                raise ValueError("its checksum is wrong")
            for key, tensor in deserialize(data):  # type: ignore[no-untyped-call]
                dtype, shape = manifest["arrays"][key]
                arrays[key] = np.frombuffer(tensor["data"], dtype).reshape(shape)
        return Checkpoint(arrays, manifest["state"])
    except (FileNotFoundError, SafetensorError, *_MALFORMED) as error:
        raise DamagedCheckpointError(f"{path} is damaged: {error}") from None


_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _content_digest(content: Mapping[str, Any]) -> str:
    return _digest(json.dumps(content, sort_keys=True).encode())
