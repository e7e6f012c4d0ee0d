"""A `.pt2` holds its module in one mode, and does not say which.

Operators such as dropout and batch norm take the mode as a flag, so they show it and can be
switched. Where the file shows that the other mode would differ in more than that, it is refused.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from distrt.errors import UnsupportedOpError
from distrt.importers.torch.pt2.graph import nodes_in
from distrt.importers.torch.tensors import named_arguments
from distrt.ir.modes import Modes, enclosing_paths

_aten = torch.ops.aten
_FLAGS = ("train", "training", "use_input_stats")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_NORM_IN_EVAL_MODE = _aten._native_batch_norm_legit_no_training.default
# In eval mode these leave no rate behind, unless they appear as one operator with a flag.
_WITH_DROPOUT = re.compile(r"dropout|attention|rrelu|^lstm$|^gru$|^rnn_")
_WHOLE_CALL = re.compile(r"\b(F|functional|torch)\.\w*dropout\w*\(.*\)$")
_STAY_IN_EVAL_MODE = "leave out train(). Its weights are trained without that too."
_STAY_IN_TRAIN_MODE = "leave out eval(), and call train() before map(), which takes eval mode."
_MODES = {True: "train", False: "eval"}


class FileModes:
    """`parts` are the paths of all submodules, and `written` the buffers that a call changes."""

    def __init__(
        self, module: Any, parts: Collection[str], state: Collection[str], written: Collection[str]
    ) -> None:
        nodes = list(nodes_in(module))
        flagged = [node for node in nodes if _flag(node) and _follows_mode(node) is not False]
        self._shown: dict[str, set[bool]] = defaultdict(set)  # the flags within each part
        for node in flagged:
            for part in ("", *enclosing_paths(_path(node))):
                self._shown[part].add(_is_on(node))
        draws = [node for node in nodes if _draws(node)]
        self.initial = True in self._shown[""] if flagged else bool(draws)
        norms = {_path(node) for node in flagged if "running_mean" in _arguments(node)}
        self._obstacles = {
            False: [
                *((_path(one), f"draws random numbers with {one.target}") for one in draws),
                *_other_writes(written, norms),
            ],
            True: [*_lost_rates(nodes), *_idle_parts(nodes, parts, state)],
        }

    def switch(self, module: Any, modes: Modes, counters: Mapping[str, Any]) -> None:
        """Put a fresh graph into `modes`. `counters` are its batch counts, by path."""
        self._check(modes)
        nodes, stopped = list(nodes_in(module)), set()
        for node in filter(_flag, nodes):
            path = _path(node)
            if (training := _chosen(modes, path)) in (None, _is_on(node)):
                continue
            if not _follows_mode(node) and (training or _follows_mode(node) is False):
                reason = f"calls {node.target} with a flag that may not be its mode"
                raise _refusal(path, reason, bool(training))
            _set_flag(node, bool(training))
            if training and path in counters and node.meta["function_name"] == "batch_norm":
                _count_batch(module.graph, counters[path], node)
            elif path in counters:
                stopped.add(path)
        for node in nodes:
            if _path(node) in stopped and _counts_batch(node):
                node.replace_all_uses_with(node.args[0])
                node.graph.erase_node(node)

    def _check(self, modes: Modes) -> None:
        for training, obstacles in self._obstacles.items():
            for path, reason in obstacles:
                if _chosen(modes, path) is training and self._mode_of(path) is not training:
                    raise _refusal(path, reason, training)

    def _mode_of(self, path: str) -> bool | None:
        """What the flags nearest to `path` show, if there are any."""
        for part in (*reversed(enclosing_paths(path)), ""):
            if flags := self._shown.get(part):
                return True in flags
        return True if self.initial else None


def _refusal(path: str, reason: str, training: bool) -> UnsupportedOpError:
    return UnsupportedOpError(
        f"cannot switch to {_MODES[training]} mode, since {path or 'the model'} {reason}, and a "
        f".pt2 holds only the mode that it was exported in. Export it in {_MODES[training]} mode, "
        "or use from_torch. To run it as it was exported, "
        + (_STAY_IN_EVAL_MODE if training else _STAY_IN_TRAIN_MODE)
    )


def _chosen(modes: Modes, path: str) -> bool | None:
    """The mode that the user asked for at `path`, if any."""
    answers = {Modes(initial, modes.choices).of(path) for initial in (False, True)}
    return answers.pop() if len(answers) == 1 else None


def _innermost(node: Any) -> tuple[str, str]:
    """The path and the class of the module that made a call."""
    return [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]


def _path(node: Any) -> str:
    return _innermost(node)[0]


def _arguments(node: Any) -> dict[str, Any]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return {}
    schema = node.target._schema.arguments
    defaults = {one.name: one.default_value for one in schema}
    return defaults | named_arguments(node)


def _flag(node: Any) -> str | None:
    """The argument that a module's mode would decide."""
    arguments = _arguments(node)
    if arguments.get("running_mean", True) is None:  # it always uses the batch's statistics
        return None
    if node.target is _NORM_IN_EVAL_MODE:
        return "training"
    if arguments.get("dropout_p"):
        return "dropout_p"
    return next((name for name in _FLAGS if name in arguments), None)


def _is_on(node: Any) -> bool:
    flag = _arguments(node).get(_flag(node) or "", False)
    return flag is None or bool(flag)


def _follows_mode(node: Any) -> bool | None:
    """Whether the flag is the module's mode, as far as its class or its line of code shows."""
    line = node.meta["stack_trace"].rstrip("^~ \n").rpartition("\n")[2][:500]
    if _innermost(node)[1].startswith("torch.nn.modules.") or ".training" in line:
        return True
    return False if _WHOLE_CALL.search(line) and line.count("(") == line.count(")") else None


def _set_flag(node: Any, training: bool) -> None:
    flag, arguments = _flag(node), _arguments(node)
    if node.target is _NORM_IN_EVAL_MODE:
        node.target = _aten._native_batch_norm_legit.default
    arguments[flag or ""] = 0.0 if flag == "dropout_p" else training
    schema = node.target._schema.arguments
    node.args = tuple(arguments[one.name] for one in schema if not one.kwarg_only)
    node.kwargs = {one.name: arguments[one.name] for one in schema if one.kwarg_only}


def _counts_batch(node: Any) -> bool:
    value = node.meta.get("val")
    adds_one = node.target in (_aten.add.Tensor, _aten.add_.Tensor) and node.args[1] == 1
    return adds_one and value.dtype == torch.int64 and not value.ndim


def _count_batch(graph: Any, counter: Any, norm: Any) -> None:
    with graph.inserting_before(graph.output_node()):
        call = graph.call_function(_aten.add_.Tensor, (counter, 1))
    call.meta.update(norm.meta | {"val": counter.meta["val"]})


def _draws(node: Any) -> bool:
    """Whether it draws random numbers, with no flag to stop it."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and not _flag(node) and "dropout_p" not in _arguments(node)


def _other_writes(written: Collection[str], norms: Collection[str]) -> Iterator[tuple[str, str]]:
    for path, _, name in (one.rpartition(".") for one in written):
        if path not in norms or name not in _STATISTICS:
            yield path, f"updates its buffer {name}"


def _lost_rates(nodes: list[Any]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        function, arguments = node.meta["function_name"], _arguments(node)
        if not _flag(node) and _WITH_DROPOUT.search(function):
            yield _path(node), f"has lost any rate of dropout in {function}"
        elif _flag(node) and arguments.get("momentum") == 0:
            yield _path(node), "has no momentum for its statistics"
        elif _flag(node) and getattr(arguments.get("running_mean"), "op", "") == "call_function":
            yield _path(node), "has lost the way to update its statistics"


def _idle_parts(
    nodes: list[Any], parts: Collection[str], state: Collection[str]
) -> Iterator[tuple[str, str]]:
    """In eval mode, a module that drops paths or adds noise leaves no operator behind."""
    busy = {part for path in (*map(_path, nodes), *state) for part in enclosing_paths(path)}
    for part in parts:
        if part and part not in busy:
            yield part, "does nothing in the file but may in train mode"
