"""A torch tensor that records what is done to it, so that transformers can load without reading.

Casts, views and joins become a `Deferred`, which a worker carries out. Any other operator reads the
values here, one tensor at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from distrt import deferred
from distrt.deferred import Deferred, Held
from distrt.driver.state.sources import as_array
from distrt.importers.torch.stored import tensors_of
from distrt.importers.torch.tensors import DTYPES, TORCH_DTYPES, to_array, to_tensor
from distrt.ir.slices import TensorSlice
from distrt.ir.types import FLOAT32, HALVES
from distrt.tensor_files import pieces_of

aten = torch.ops.aten

_View = Callable[[Any], Any]


@dataclass
class _Memory:
    """What a tensor shares with its views. It is real once something has written to it."""

    recipe: Deferred
    dtype: Any
    real: Any = None

    def values(self) -> Any:
        return to_tensor(as_array(self.recipe)).to(self.dtype) if self.real is None else self.real


class Lazy(torch.Tensor):  # type: ignore[misc]
    """Its `dtype` may be wider than that of its contents, which then stay as they are stored."""

    _recipe: Deferred
    _memory: _Memory
    _views: tuple[_View, ...]

    def __new__(cls, recipe: Deferred, dtype: Any = None) -> Lazy:
        dtype = dtype or TORCH_DTYPES[recipe.dtype]
        self: Lazy = cls._make_wrapper_subclass(cls, recipe.shape, dtype=dtype, device="cpu")
        self._recipe, self._memory, self._views = recipe, _Memory(recipe, dtype), ()
        return self

    def values(self) -> Any:
        return functools.reduce(lambda x, view: view(x), self._views, self._memory.values())

    def viewed(self, recipe: Deferred, view: _View) -> Lazy:
        made = Lazy(recipe, self.dtype)
        made._memory, made._views = self._memory, (*self._views, view)
        return made

    def __repr__(self) -> str:
        return f"Lazy({self._recipe.type})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = Lazy(contents_of(self), self.dtype)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__set__:  # which torch does without an operator
            return _set_data(*args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RULES and (recorded := _RULES[func](*args, **kwargs)) is not None:
            return recorded
        # An unknown view may be written to later, and that must reach the tensor.
        for formal, actual in zip(func._schema.arguments, args, strict=False):
            if formal.alias_info and isinstance(actual, Lazy):
                actual._memory.real = actual._memory.values()
        real_args, real_kwargs = pytree.tree_map_only(Lazy, Lazy.values, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        return args[0] if func._schema.is_mutable and result is real_args[0] else result


def contents_of(tensor: Any) -> Deferred:
    if isinstance(tensor, Lazy) and tensor._memory.real is None:
        return tensor._recipe
    real = tensor.values() if isinstance(tensor, Lazy) else tensor
    return Held.of(np.array(to_array(real, "a weight")))


def _set_data(tensor: Any, new: Any) -> None:
    if not isinstance(tensor, Lazy):
        tensor.data = new.values()
    elif (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
        raise NotImplementedError("a weight that is not loaded cannot change its shape or type")
    elif isinstance(new, Lazy):
        tensor._recipe, tensor._memory, tensor._views = new._recipe, new._memory, new._views
    else:
        tensor._memory, tensor._views = _Memory(tensor._recipe, new.dtype, new.detach()), ()


def _reshape(x: Lazy, shape: Sequence[int]) -> Lazy:
    return x.viewed(deferred.reshaped(x._recipe, shape), lambda real: real.reshape(shape))


def _reshaping(func: Any) -> Callable[..., Lazy]:
    """For an operator that keeps the elements in their order."""
    return lambda x, *args: _reshape(x, func(torch.empty(x.shape, device="meta"), *args).shape)


def _permute(x: Lazy, axes: Sequence[int]) -> Lazy:
    order = [axis % x.ndim for axis in axes]
    return x.viewed(deferred.permuted(x._recipe, order), lambda real: real.permute(order))


def _transpose(x: Lazy, first: int = 0, second: int = -1) -> Lazy:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(x, order)


def _slice(x: Lazy, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if step != 1:
        return None
    span = range(x.shape[axis])[start:end]
    starts, shape = [0] * x.ndim, list(x.shape)
    starts[axis], shape[axis] = span.start, len(span)
    recipe = deferred.sliced(x._recipe, TensorSlice(tuple(starts), tuple(shape)))
    return x.viewed(recipe, lambda real: real.narrow(axis, span.start, len(span)))


def _select(x: Lazy, axis: int, index: int) -> Any:
    index = range(x.shape[axis])[index]
    return _slice(x, axis, index, index + 1).squeeze(axis)


def _split(x: Lazy, sizes: int | Sequence[int], axis: int = 0) -> list[Lazy]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-x.shape[axis] // sizes)
    ends = np.cumsum(sizes).tolist()
    return [_slice(x, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]


def _cat(tensors: Sequence[Any], axis: int = 0) -> Lazy:
    like = torch.cat([torch.empty_like(one, device="meta") for one in tensors], axis)
    parts = [contents_of(one) for one in tensors if one.ndim == like.ndim]
    if len({part.dtype for part in parts}) > 1:
        parts = [deferred.cast(part, DTYPES[like.dtype]) for part in parts]
    return Lazy(deferred.joined(parts, axis % like.ndim), like.dtype)


def _copy(x: Lazy, dtype: Any = None, device: Any = None, **layout: Any) -> Any:
    dtype, recipe = dtype or x.dtype, contents_of(x)
    if dtype not in DTYPES or torch.device(device or "cpu").type != "cpu":
        return None
    is_exact = recipe.dtype in HALVES and DTYPES[dtype] == FLOAT32
    return Lazy(recipe if is_exact else deferred.cast(recipe, DTYPES[dtype]), dtype)


def _blank_like(x: Lazy, dtype: Any = None, device: Any = None, **layout: Any) -> Any:
    return torch.empty(x.shape, dtype=dtype or x.dtype, device=device or "cpu")


def _equal(first: Any, second: Any) -> bool:
    """In pieces, since both may be as large as an embedding."""
    a, b = contents_of(first), contents_of(second)
    pieces = pieces_of(a.whole, FLOAT32)
    return a.shape == b.shape and all(
        torch.equal(to_tensor(a.read(one)).to(first.dtype), to_tensor(b.read(one)).to(second.dtype))
        for one in pieces
    )


_RESHAPES = (
    *(aten.alias.default, aten.detach.default, aten.view.default, aten._unsafe_view.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
)
_RULES: dict[Any, Callable[..., Any]] = {func: _reshaping(func) for func in _RESHAPES} | {
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: _transpose,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: lambda x, axis=0: [_select(x, axis, at) for at in range(x.shape[axis])],
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.cat.default: _cat,
    aten.stack.default: lambda parts, axis=0: _cat([one.unsqueeze(axis) for one in parts], axis),
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.empty_like.default: _blank_like,
    aten.equal.default: _equal,
}


def replace_tensors(module: Any, replacement: Callable[[str, Any], Any]) -> None:
    """Give each parameter and buffer another tensor, asked for by its first name. Ties stay."""
    made: dict[int, Any] = {}
    for name, old in tensors_of(module):
        if id(old) not in made:
            new = replacement(name, old)
            if isinstance(old, torch.nn.Parameter) and new is not old:
                new = torch.nn.Parameter(new, old.requires_grad)
            made[id(old)] = new
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, made[id(old)])
