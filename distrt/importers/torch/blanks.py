"""Pickle a module without its weights' values. Tensors that shared memory do so again."""

from collections.abc import Callable
from typing import Any, BinaryIO

import torch

from distrt.importers.torch.substitution import storage_of
from distrt.importers.torch.tensors import untouched
from distrt.pickling import Pickler


class Memory:
    """In a pickle it stands for so many blank bytes, as a tensor."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return untouched, ((self._nbytes,), torch.uint8)


class BlankingPickler(Pickler):
    """It notes the modules that it meets, and the storage of the tensors that it leaves blank."""

    def __init__(self, file: BinaryIO, is_blank: Callable[[Any], bool]) -> None:
        super().__init__(file)
        self._is_blank = is_blank
        self.modules: list[Any] = []
        self.memories: dict[Any, Memory] = {}  # by storage

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), torch.nn.Module):
            self.modules.append(obj)
        if issubclass(type(obj), torch.Tensor) and self._is_blank(obj):
            return self._blank(obj)
        reduced = super().reducer_override(obj)
        is_class = issubclass(type(obj), type) and issubclass(obj, torch.nn.Module)
        if is_class and reduced is not NotImplemented:
            # Its methods may hold weights, so each copy needs a class of its own.
            return type(obj), (obj.__name__, obj.__bases__, {}), *reduced[2:]
        return reduced

    def _blank(self, obj: Any) -> tuple[Any, ...]:
        storage = storage_of(obj)
        memory = self.memories.setdefault(storage, Memory(storage.nbytes()))
        place = obj.storage_offset(), tuple(obj.shape), obj.stride()
        is_parameter = isinstance(obj, torch.nn.Parameter)
        return _view, (memory, obj.dtype, place, is_parameter, obj.requires_grad)


def _view(memory: Any, dtype: Any, place: Any, is_parameter: bool, requires_grad: bool) -> Any:
    view = torch.empty(0, dtype=dtype, device="cpu").set_(memory.untyped_storage(), *place)
    if is_parameter:
        return torch.nn.Parameter(view, requires_grad)
    return view.requires_grad_(requires_grad)
