"""A `.pt2` has only the forward code of a `torch.autograd.Function`, and not its backward pass.

Where the file shows that one was there, a gradient through it is refused.
"""

import re
from pathlib import Path
from typing import Any

import torch

from distrt.importers.torch.pt2.graph import nodes_in

_FRAME = re.compile(r'File "([^"\n]*)", line (\d+), in forward\n(.*)')
_CALLS_FORWARD = re.compile(r"(?<!def )forward\w{0,40}\(")
_LIBRARY = re.compile(r"(site|dist)-packages|torch.nn.modules")
_CHECKPOINT = "checkpointing with use_reentrant=True"
_MOST_SOURCES = 64
_ADVICE = (
    "Use from_torch on the module itself, freeze the weights that come before it, "
    "or call the layer under distrt.no_grad()."
)


def mark_lost_gradients(module: Any, path: Path) -> None:
    """Give each call that lost its backward pass a `no_gradient`: why, and for which nodes."""
    is_past_checkpoint = False
    for node in nodes_in(module):
        if lost := _lost_function(node):
            _mark(node, path, lost)
        is_past_checkpoint |= lost == _CHECKPOINT
        if _is_without_gradients(node):
            # A strict export turns gradients off inside a function. After reentrant
            # checkpointing, any export takes them to be off for good.
            inside = list(nodes_in(node.args[1].meta["module"]))
            functions = (_lost_function(one) for one in inside if one.meta["strict_functions"])
            if lost := _CHECKPOINT if is_past_checkpoint else next(filter(None, functions), None):
                node.update_arg(0, True)  # or no gradient would come as far as the refusal
                for one in inside:
                    _mark(one, path, lost)


def _mark(node: Any, path: Path, lost: str) -> None:
    sources: dict[Any, None] = {}
    for one in node.all_input_nodes:
        if torch.is_tensor(value := one.meta.get("val")) and value.is_floating_point():
            sources[one] = None
        elif "no_gradient" in one.meta:  # the backward pass may reach past a comparison
            sources.update(dict.fromkeys(one.meta["no_gradient"][1][:_MOST_SOURCES]))
    why = f"{path} does not hold the backward pass of {lost}. {_ADVICE}"
    node.meta["no_gradient"] = why, list(sources)


def _is_without_gradients(node: Any) -> bool:
    return node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]


def _lost_function(node: Any) -> str | None:
    frames = _FRAME.findall(node.meta["stack_trace"])
    if any(Path(file).match("torch/utils/checkpoint.py") for file, _, _ in frames):
        return _CHECKPOINT
    if node.meta["strict_functions"]:
        is_lost = "autograd.Function" in node.meta["strict_functions"]
    else:  # autograd takes this view of an input that a function returns as it is
        is_own_view = node.target is torch.ops.aten.view_as.default and node.args[0] is node.args[1]
        is_lost = is_own_view or _has_stray_frame(node)
    place = "".join(f" at {file}:{line}" for file, line, _ in frames[-1:])
    return f"the torch.autograd.Function{place}" if is_lost else None


def _has_stray_frame(node: Any) -> bool:
    """Whether a method named forward is running that is no submodule's, nor called by name.

    Libraries also call modules that are no submodules, so there the `apply` must be in sight.
    """
    trace, modules = node.meta["stack_trace"], node.meta["nn_module_stack"]
    frames = _FRAME.findall(trace)
    if not modules or len(frames) <= len(modules) or "_dynamo" in trace:
        return False
    callers = [line for _, _, line in frames[:-1]]
    if _LIBRARY.search(frames[-1][0]) and not any(".apply(" in line for line in callers):
        return False
    by_name = sum(not line.strip() or bool(_CALLS_FORWARD.search(line)) for line in callers)
    return len(frames) - by_name > len(modules)
