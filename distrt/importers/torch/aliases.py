"""Some operators copy their operand, take a view of it or return it, as its layout allows."""

from typing import Any

import torch

from distrt.importers.torch.converters.pairs import PREFIX
from distrt.importers.torch.tensors import as_exported, named_arguments

_COPIES_UNLESS_ALIKE = ("to", "contiguous")
_COPIES_UNLESS_VIEWABLE = ("reshape", "reshape_as", "flatten", "ravel")
_KEEPS_UNLESS_CHANGED = """
    type_as flatten atleast_1d atleast_2d atleast_3d positive real conj resolve_conj resolve_neg
"""
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def shares_memory(node: Any, kind: str) -> bool:
    """Whether an operator that may return a view did."""
    kind = kind.removeprefix(PREFIX)
    if kind not in (*_COPIES_UNLESS_ALIKE, *_COPIES_UNLESS_VIEWABLE):
        return True
    source, result = _blank(node.args[0]), _blank(node)
    if kind in _COPIES_UNLESS_ALIKE:
        forced = named_arguments(node).get("copy")
        return not forced and (source.dtype, source.stride()) == (result.dtype, result.stride())
    try:
        source.view(result.shape)
    except RuntimeError:
        return False
    return True


def returns_operand(node: Any) -> bool:
    """Whether the result is the first operand itself. The graph goes on with the result alone."""
    name = node.target.overloadpacket.__name__
    if name in _DROPOUTS:
        return not all(node.args[1:])
    if name in _COPIES_UNLESS_ALIKE:
        return shares_memory(node, name)
    if name not in _KEEPS_UNLESS_CHANGED.split() or not isinstance(node.args[0], torch.fx.Node):
        return False
    source, result = node.args[0].meta["val"], node.meta["val"]
    return (source.dtype, source.ndim) == (result.dtype, result.ndim) and not source.is_complex()


def _blank(node: Any) -> Any:
    value = node.meta["val"]
    shape, strides = (list(map(as_exported, sizes)) for sizes in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
