"""The layer's one function, which follows the module as the script changes it.

An export is made of a private copy of the module, for one form of call. The form, which knows its
copy, travels in the layer's modes, and so keys every cache of programs.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from distrt.errors import ArgumentError, DistrtError
from distrt.importers import trees
from distrt.importers.fixed import state_of
from distrt.importers.model import Function, Model
from distrt.importers.torch.capture import Call
from distrt.importers.torch.guard.check import Guard
from distrt.importers.torch.guard.hooks import refuse_hooks
from distrt.importers.torch.module import Exports, call_of
from distrt.importers.torch.program import weights_only
from distrt.importers.torch.stored import tensors_of
from distrt.importers.torch.twin import Twin, state_of_module
from distrt.ir.modes import Modes
from distrt.torch.attributes import Attributes, noting_reads
from distrt.torch.effects import noting_stores
from distrt.torch.results import Absent
from distrt.torch.subclass import RUN_BY_TORCH
from distrt.tracing.expr import Expr
from distrt.tracing.trace import Trace

_log = logging.getLogger(__name__)
_KEPT_COPIES, _KEPT_FORMS = 8, 32
AsPlain = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class _NotedCall(Call):
    attributes: Attributes

    def apply(self, module: Any, arguments: Mapping[str, Any]) -> Any:
        with noting_stores(module, arguments, self.attributes.stored), noting_reads(module) as read:
            try:
                return super().apply(module, arguments)
            finally:
                self.attributes.note(read)


class _Copy:
    def __init__(self, module: Any, aliases: Mapping[str, str]) -> None:
        twin = self.twin = Twin(module, {}, is_live=True)
        refuse_hooks(twin.module)
        self.attributes = Attributes(module, RUN_BY_TORCH, lambda one: bool(twin.owner(one)))
        frozen = (name for name, one in state_of_module(module).items() if not one.requires_grad)
        self.weights = Model({}, {}, frozenset(frozen), aliases=aliases)
        self.forms: LRUCache[Hashable, Form] = LRUCache(_KEPT_FORMS)
        self.has_exported = False


@dataclass(eq=False)
class Form:
    """Calls that differ only in their tensors' sizes and values."""

    copy: _Copy
    exports: Exports
    names: Sequence[str]  # of its tensors, in the order of the arguments as they were given
    modes: Modes = field(init=False)


@dataclass(frozen=True)
class _FormModes(Modes):
    form: Form | None = None


class Copies:
    """Within `as_plain`, the module is as it would be without `prepare`."""

    def __init__(self, module: Any, as_plain: AsPlain) -> None:
        self._module, self._as_plain = module, as_plain
        self._copies: list[_Copy] = []  # the one that was last used comes first
        self._made = 0
        self._aliases: Mapping[str, str] = {}
        self._form: Form | None = None
        self._call: tuple[Sequence[Any], Mapping[str, Any]] = (), {}

    def model(self) -> Model:
        """It takes the tensors that `select` gives, by name."""
        weights = weights_only(tensors_of(self._module), self._module.state_dict(), {})
        self._aliases = weights.aliases
        function = Function(
            "forward",
            (),
            (),
            self._body,
            arrange=lambda _, tensors: tensors,
            pack=lambda outputs: trees.fill(self.template(tuple(outputs)), outputs),
            weight_in=lambda tensor: self._copies[0].twin.name_of(tensor),
            choose=self._choose,
        )
        return replace(weights, functions={"forward": function}, is_borrowed=True)

    def select(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Modes, dict[str, Any]]:
        """The modes with which the layer runs this call, and the call's tensors."""
        tensors: list[Any] = []
        key = _key({**dict(enumerate(args)), **kwargs}, tensors)
        if not tensors:
            raise ArgumentError(f"expected a tensor in a call of {type(self._module).__name__}")
        copy = self._current()
        form = self._form = copy.forms.get(key) or self._new_form(copy, key, args, kwargs)
        self._call = args, kwargs
        return form.modes, dict(zip(form.names, tensors, strict=True))

    def template(self, names: tuple[str, ...]) -> Any:
        """Of the results of the call that was last selected."""
        assert self._form
        return self._form.exports.results[names]

    def end_call(self) -> None:
        """The attributes that the call would have assigned to hold old values."""
        assert self._form
        for part, name, path in self._form.copy.attributes.only_stored():
            if not isinstance(vars(part).get(name), Absent):
                vars(part)[name] = Absent(
                    f"forward keeps a tensor in {path}, which a prepared model cannot bring from "
                    "the workers. Return it from forward"
                )

    def _current(self) -> _Copy:
        copies = self._copies
        if copies and copies[0].attributes.hold():
            return copies[0]
        copy = next((one for one in copies[1:] if one.attributes.hold()), None)
        if copy is None:
            self._made += 1
            if self._made == _KEPT_COPIES:
                _log.warning(
                    "The model is exported again whenever an attribute that forward reads has a "
                    "new value, as %s has now. That is slow, so keep what changes often in a "
                    "buffer, or pass it as a tensor.",
                    copies[0].attributes.last_change if copies else "one",
                )
            with self._as_plain(), torch.inference_mode(False):
                copy = _Copy(self._module, self._aliases)
        self._copies = [copy, *(one for one in copies if one is not copy)][:_KEPT_COPIES]
        return copy

    def _new_form(
        self, copy: _Copy, key: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Form:
        with self._as_plain() as module, torch.inference_mode(False):
            plain, types, examples = call_of(module, args, kwargs)
            call = _NotedCall(plain.templates, plain.positional, plain.defaults, copy.attributes)
            guard = Guard(module, copy.twin, call, examples)
        given = [*list(call.templates)[: len(args)], *kwargs]
        names = list(trees.slots([call.templates[name] for name in given]))
        form = copy.forms[key] = Form(
            copy, Exports(copy.twin, copy.weights, call, types, guard), names
        )
        form.modes = _FormModes(self._module.training, form=form)
        return form

    def _choose(self, tensors: Mapping[str, Expr], modes: Modes) -> Function:
        """An export may read an attribute that none has read before, and that the script has
        changed since the copy was made. That copy is then given up.
        """
        assert isinstance(modes, _FormModes)
        assert modes.form
        assert self._form
        form = modes.form if modes.form.copy in self._copies else self._form
        copy, choose = form.copy, form.exports.chooser().choose
        assert choose
        try:
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                function = choose(tensors, modes)
        except DistrtError:
            if copy.attributes.hold():
                if not copy.has_exported:
                    self._copies.remove(copy)
                raise
        else:
            if copy.attributes.hold():
                copy.attributes.refuse_gradients()
                copy.has_exported = True
                return function
        self._copies.remove(copy)
        self.select(*self._call)
        return self._choose(tensors, modes)

    def _body(
        self, trace: Trace, parameters: Mapping[str, Expr], inputs: Mapping[str, Expr]
    ) -> Mapping[str, Expr]:
        return self._choose(inputs, trace.modes).body(trace, parameters, inputs)


def _key(arguments: Mapping[Any, Any], tensors: list[Any]) -> Hashable:
    """All of a call but its tensors' sizes and values. The tensors are added to the list."""
    key: list[tuple[Any, ...]] = []
    for path, leaf in trees.leaves(arguments):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            tensors.append(leaf)
            key.append((path, leaf.ndim, leaf.dtype))
        elif trees.is_plain(leaf):
            key.append((path, type(leaf), leaf))
        elif not isinstance(leaf, Absent) and (state := state_of(leaf)) is not None:
            key.append((path, state))
        else:
            raise ArgumentError(
                f"the argument {path} is a cache, or another object that holds tensors, which a "
                "prepared model cannot take. Pass tensors in lists, tuples, dicts and dataclasses. "
                "For text, call model.generate(), or pass use_cache=False and all the tokens"
            )
    return tuple(key)
