"""What a module writes to. A buffer keeps its new value for the next call, and an input cannot."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

from distrt.errors import ArgumentError, ProgramError
from distrt.importers.torch.lines import current_line
from distrt.importers.torch.substitution import Intercepting, storage_of, substituting

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE = frozenset(["__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())])
_CHANGE_NO_ELEMENT = ("requires_grad_", "detach_", "share_memory_")


def refusing_writes(kept: Mapping[str, Any], error: Callable[[str], Exception]) -> Intercepting:
    """Within this, a write to the memory of one of these tensors raises the error for its name."""
    storages = {name: storage_of(tensor) for name, tensor in kept.items()}
    names = {id(storage): name for name, storage in storages.items()}

    def intercept(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for tensor in written(function, args, kwargs):
            if name := names.get(id(storage_of(tensor))):
                raise error(name)
        return function(*args, **kwargs)

    return Intercepting(intercept)


def written(function: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that a call of a torch function changes."""
    name = getattr(function, "__name__", "").partition(".")[0]
    is_named_so = name.endswith("_") and not name.endswith("__") and name not in _CHANGE_NO_ELEMENT
    in_place = is_named_so or name in _IN_PLACE or kwargs.get("inplace") or _sets_data(function)
    targets = torch.utils._pytree.tree_leaves(args[:1] if in_place else kwargs.get("out"))
    return list(filter(torch.is_tensor, targets))


def _sets_data(function: Any) -> bool:
    return bool(function == torch.Tensor.data.__set__)


def input_written(name: str, place: object) -> ArgumentError:
    return ArgumentError(
        f"the model writes to its input {name!r} at {place}, and a layer cannot change the "
        "caller's array. Write to a clone, and return that if the caller needs it"
    )


def keeping_inputs(inputs: Mapping[str, Any]) -> Intercepting:
    return refusing_writes(inputs, lambda name: input_written(name, current_line()))


class Assignments:
    """`self.b = new` and `self.b.data = new`, as one write to the buffer when the call ends.

    Until then the old tensor keeps its value, for whatever still holds it or a view of it.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._label = module, type(module).__name__
        self._before = self._slots()
        self._slots_of: dict[int, list[tuple[Any, str]]] = {}
        for slot, tensor in self._before.items():
            self._slots_of.setdefault(id(tensor), []).append(slot)
        self._lines: dict[tuple[Any, str], str] = {}  # of the last assignment to each slot
        self._data: dict[int, tuple[Any, Any]] = {}  # each tensor whose data was set, and to what

    def _slots(self) -> dict[tuple[Any, str], Any]:
        return {
            (part, name): tensor
            for part in self._module.modules()
            for name, tensor in [*part._parameters.items(), *part._buffers.items()]
        }

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        def note(part: Any, name: str, tensor: Any) -> None:
            self._lines[part, name] = current_line()

        everywhere = torch.nn.modules.module
        with (
            # The exporter's own hook knows the buffers of the outermost module only.
            mock.patch.dict(everywhere._global_buffer_registration_hooks, clear=True),
            everywhere.register_module_buffer_registration_hook(note),
            everywhere.register_module_parameter_registration_hook(note),
            substituting(self._latest),
            Intercepting(self._set_data),
        ):
            yield

    def _latest(self, tensor: Any) -> Any:
        return self._data[id(tensor)][1] if id(tensor) in self._data else tensor

    def _set_data(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _sets_data(function):
            return function(*args, **kwargs)
        tensor, new = args
        self._require_alike("the data of a tensor", tensor, new, current_line())
        with torch.enable_grad():
            changed = tensor.clone()  # gradients go on as they did
            changed.detach().copy_(new.detach())
        self._data[id(tensor)] = tensor, changed
        return None

    def commit(self, outputs: list[Any]) -> list[Any]:
        """Write the new values, and give `outputs` as they were before that."""
        paths = {part: path for path, part in self._module.named_modules()}
        writes: dict[int, tuple[Any, Any]] = {}
        for (part, name), tensor in (now := self._slots()).items():
            old, line = self._before.get((part, name)), self._lines.get((part, name), "some line")
            if (new := self._latest(tensor)) is old:
                continue
            is_cache = old is None or name in part._non_persistent_buffers_set
            if is_cache and _kind(old) != _kind(new):
                continue  # like other Python state, which the guard refuses where it matters
            what = f"{paths[part]}.{name}".lstrip(".")
            self._require_alike(what, old, new, line)
            if any(now.get(slot) is not tensor for slot in self._slots_of[id(old)]):
                raise ProgramError(
                    f"{self._label} assigns to {what} at {line}, which unties it from another "
                    "name. Write to it in place, with copy_"
                )
            writes[id(old)] = old, new.detach().clone()
        if writes:
            outputs = [one.clone() if torch.is_tensor(one) else one for one in outputs]
        for old, new in writes.values():
            old.detach().copy_(new)
        return outputs

    def _require_alike(self, what: str, old: Any, new: Any, line: str) -> None:
        kinds = _kind(old), _kind(new)
        if kinds[0] != kinds[1]:
            was, becomes = (f"{kind[0]}{kind[1]}" if kind else "None" for kind in kinds)
            raise ProgramError(
                f"{self._label} changes {what} from {was} to {becomes} at {line}, but a layer's "
                "tensors keep their shapes and dtypes. Register a cache with persistent=False"
            )


def _kind(tensor: Any) -> tuple[Any, list[Any]] | None:
    return None if tensor is None else (tensor.dtype, list(tensor.shape))
