"""The weights of a pytorch_model.bin, as ranges of that file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distrt.deferred import Deferred, FileSource, Held, permuted
from distrt.driver.state.sources import ModelFile
from distrt.errors import ModelFileError
from distrt.importers.torch.tensors import dtype_of, to_array
from distrt.ir.types import TensorType
from distrt.mapped import WatchedFile


def open_pickled(path: Path) -> dict[str, Deferred]:
    """A file from before torch 1.6 is no archive, and has to be read whole."""

    def load(**options: Any) -> dict[str, Any]:
        try:
            return dict(torch.load(path, weights_only=True, **options))
        except Exception as error:  # whatever a damaged pickle causes
            raise ModelFileError(f"cannot read the weights in {path}: {error}") from None

    is_archive, found = zipfile.is_zipfile(path), {}
    if is_archive:
        file = ModelFile(WatchedFile(path))
        found = {key: _in_file(file, key, x) for key, x in load(map_location="meta").items()}
    if is_archive and all(found.values()):
        return {key: one for key, one in found.items() if one}
    tensors = load(map_location="cpu", mmap=is_archive)
    return {key: found.get(key) or Held.of(to_array(x, key).copy()) for key, x in tensors.items()}


def _in_file(file: ModelFile, key: str, tensor: Any) -> Deferred | None:
    """None unless its elements lie together, in some order of its axes."""
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    if not (dense := tensor.permute(order)).is_contiguous():
        return None
    kind = TensorType(tuple(dense.shape), dtype_of(tensor, key))
    offset = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.itemsize
    return permuted(FileSource.at(file, offset, kind), np.argsort(order).tolist())
