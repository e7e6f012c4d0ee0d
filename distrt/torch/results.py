"""A call's results as the module itself would give them."""

import contextlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from distrt.errors import ProgramError
from distrt.importers.torch import trees
from distrt.importers.torch.tensors import TORCH_DTYPES, to_tensor
from distrt.ir.types import BFLOAT16, Array


class _AbsentError(ProgramError, AttributeError):
    """An `AttributeError` too, so that `hasattr` answers."""


class Absent:
    """In the place of something that stays on the workers. Any use of it raises, unlike None."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ProgramError(self._reason)

    def __getattr__(self, name: str) -> NoReturn:
        raise _AbsentError(vars(self).get("_reason", name))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = torch.utils._pytree.tree_leaves([args, kwargs])
        next(leaf for leaf in leaves if isinstance(leaf, Absent)).refuse()

    __bool__ = __len__ = __iter__ = __getitem__ = __call__ = __float__ = __neg__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = refuse

    def __repr__(self) -> str:
        return f"<absent: {self._reason}>"


def as_torch(array: Array) -> Any:
    """Without a copy, where that can be. The array must be the caller's own."""
    if not (array.flags.c_contiguous and array.flags.writeable and array.flags.aligned):
        return to_tensor(array)
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(TORCH_DTYPES[BFLOAT16]).detach()
    return torch.from_numpy(array)


def rebuilt(template: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(template, trees.Slot):
        return tensors[template.name]
    if isinstance(template, trees.Opaque):
        return Absent(
            f"a prepared model cannot return a {template.kind}. It returns tensors and plain "
            "values, in tuples, lists, dicts and dataclasses. For text, call model.generate(), "
            "or pass use_cache=False and all the tokens each time"
        )
    if isinstance(template, tuple | list):
        return trees.sequence_like(template, [rebuilt(one, tensors) for one in template])
    if isinstance(template, trees.Shell):
        return _instance(template, {key: rebuilt(one, tensors) for key, one in template.items()})
    return template


def _instance(shell: trees.Shell, children: dict[Any, Any]) -> Any:
    """Its constructor has run in the export, and is not run on its own results again."""
    kind: Any = shell.kind
    if issubclass(kind, Mapping) and not issubclass(kind, dict):
        return kind(children)
    made = kind.__new__(kind)
    if issubclass(kind, dict):
        for key, child in children.items():
            (OrderedDict if issubclass(kind, OrderedDict) else dict).__setitem__(made, key, child)
    for name, value in (shell.attributes | {key: children[key] for key in shell.fields}).items():
        with contextlib.suppress(AttributeError):  # a property without a setter
            object.__setattr__(made, name, value)
    return made
