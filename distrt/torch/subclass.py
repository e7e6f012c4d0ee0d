"""A prepared module or optimizer stays the object that it was, with a subclass of its class."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from distrt.errors import ArgumentError

_HOOKS = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_backward_hooks", "_backward_pre_hooks"),
)
_WRAPPERS = ("forward", "_original_forward", "_compiled_call_impl")
ADDED = ("pipeline", "close", "clip_grad_norm_")
RUN_BY_TORCH = (*_HOOKS, *_WRAPPERS)
"""Attributes of the module itself that act around its `forward`, and so in this process."""


def subclass_of(kind: type, members: Mapping[str, Any]) -> type:
    """Under the same name, which transformers writes into a saved config."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), {**names, "__doc__": kind.__doc__, **members})


def reduced_as(kind: type, instance: Any, protocol: int) -> Any:
    """What pickles or copies `instance` as one of the class `kind`."""
    subclass, instance.__class__ = type(instance), kind
    try:
        return instance.__reduce_ex__(protocol)
    finally:
        instance.__class__ = subclass


class Takeover:
    """Leads a module's calls to `prepared`, from `begin` to `end`."""

    def __init__(self, module: Any, prepared: Any) -> None:
        self._module, self._plain = module, type(module)
        # One that was patched in earlier is the module's code. A later one wraps ours.
        self._patched = {n: one for n, one in vars(module).items() if n == "forward"}
        self._calls, self._is_local = 0, False
        self._subclass = subclass_of(self._plain, self._members(prepared))

    def begin(self) -> None:
        vars(self._module).pop("forward", None)
        self._module.__class__ = self._subclass

    def end(self) -> None:
        self._is_local = True  # for whoever still holds our `forward`
        if type(self._module) is self._subclass:
            self._module.__class__ = self._plain
        for name, value in self._patched.items():
            vars(self._module).setdefault(name, value)

    @contextlib.contextmanager
    def as_plain(self) -> Iterator[Any]:
        """Within this, the module is the code that the pipeline runs."""
        module, attributes = self._module, vars(self._module)
        kind, outer = type(module), {n: attributes.pop(n) for n in RUN_BY_TORCH if n in attributes}
        attributes |= {name: OrderedDict() for name in _HOOKS} | self._patched
        module.__class__ = self._plain if kind is self._subclass else kind
        try:
            yield module
        finally:
            module.__class__ = kind
            for name in self._patched:
                del attributes[name]
            attributes |= outer

    def _members(self, prepared: Any) -> dict[str, Any]:
        plain: Any = self._plain

        @functools.wraps(plain.forward)
        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if module is not self._module:  # a copy, whose patched `forward` has led here
                return plain.forward(module, *args, **kwargs)
            self._calls += 1
            if not self._is_local:
                return prepared.call(args, kwargs)
            own = self._patched.get("forward") or functools.partial(plain.forward, module)
            return own(*args, **kwargs)

        def _call_impl(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls, result = self._calls, plain._call_impl(module, *args, **kwargs)
            if calls == self._calls and module is self._module:
                raise ArgumentError(
                    f"{plain.__name__}.forward was replaced after prepare, by code that does not "
                    "call it, so nothing would run on the pipeline. Replace it before prepare. "
                    "For TRL's SFTTrainer, pass loss_type='nll'"
                )
            return result

        def __reduce_ex__(module: Any, protocol: int) -> Any:
            make, arguments, state, *rest = reduced_as(plain, module, protocol)
            state = self._patched | state if isinstance(state, dict) else state
            return make, arguments, state, *rest

        def state_dict(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            prepared.fetch_all()  # at once, and not one by one
            return plain.state_dict(module, *args, **kwargs)

        def generate(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            was_local, self._is_local = self._is_local, True
            try:
                return plain.generate(module, *args, **kwargs)
            finally:
                self._is_local = was_local

        members = {
            "_distrt_prepared": prepared,
            "forward": forward,
            "_call_impl": _call_impl,
            "__reduce_ex__": __reduce_ex__,
            "pipeline": property(lambda _: prepared.pipeline),
            "close": staticmethod(prepared.close),
            "clip_grad_norm_": staticmethod(prepared.clip_grad_norm),
        }
        for function in (state_dict, generate):
            if hasattr(plain, function.__name__):
                members[function.__name__] = functools.wraps(getattr(plain, function.__name__))(
                    function
                )
        return members
