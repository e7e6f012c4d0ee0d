"""What the driver knows of an optimizer. Its moments are in the stores of its tensors."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from distrt.driver.local import local_session
from distrt.driver.session import Session
from distrt.driver.state.store import Kind, Store
from distrt.driver.storage import Parameter
from distrt.opset.updates import SgdRule, UpdateRule
from distrt.tracing.tensor import Tensor

_IDS = itertools.count()
_LIVE: weakref.WeakValueDictionary[int, OptimizerState] = weakref.WeakValueDictionary()


class Signature(NamedTuple):
    """By which a checkpoint of one layer knows an optimizer again."""

    kind: str
    parameters: tuple[str, ...]  # of that layer
    others: tuple[str, ...]  # the name and type of each other tensor


class OptimizerState:
    def __init__(
        self, tensors: Sequence[Tensor], rule: UpdateRule, lr: float | Callable[[int], float]
    ) -> None:
        self.id, self.tensors, self.rule = next(_IDS), tensors, rule
        self.lr = self.initial_lr = lr
        self.steps = 0
        self.is_dropped = False  # by the user; a pipeline may keep it for its checkpoints
        parameters = self.parameters()
        self._adopted = [t for t, one in zip(tensors, parameters, strict=True) if one.is_adopted]
        stores = {one.store for one in parameters}
        self.store_ids = {store.id for store in stores}
        # Which it is, among those of its signature that were made for each store.
        self.ordinals: dict[int, int] = {}
        for store in stores:
            self.ordinals[store.id] = store.optimizers[signature := self.signature(store)]
            store.optimizers[signature] += 1
        weakref.finalize(self, _forget, stores, self.id).atexit = False
        _LIVE[self.id] = self

    @property
    def kind(self) -> str:
        if isinstance(self.rule, SgdRule):
            return "sgd with momentum" if self.rule.moments else "sgd"
        return "adam"

    def parameters(self) -> list[Parameter]:
        """One for each tensor. Those that belong to no layer get a store here."""
        parameters = [tensor._stored for tensor in self.tensors]
        if not all(type(one) is Parameter for one in parameters):
            _adopt(tensor for tensor in self.tensors if not isinstance(tensor._stored, Parameter))
            return self.parameters()
        return parameters  # type: ignore[return-value]

    def names_by_session(self, trained_only: bool = False) -> dict[Session, list[str]]:
        groups: dict[Session, list[str]] = {}
        for tensor, parameter in zip(self.tensors, self.parameters(), strict=True):
            names = groups.setdefault(parameter.session, [])
            if not (trained_only and tensor.stop_gradient):
                names.append(parameter.name)
        return groups

    def signature(self, store: Store) -> Signature:
        pairs = list(zip(self.tensors, self.parameters(), strict=True))
        names = sorted(one.name for _, one in pairs if one.store is store)
        others = (f"{t.name or ''}: {one.type}" for t, one in pairs if one.store is not store)
        return Signature(self.kind, tuple(names), tuple(others))

    def serves(self, store: Store) -> bool:
        """Whether it has tensors of that store, or some that a backward pass reached with them."""
        return (
            store.id in self.store_ids
            or not store.partners.isdisjoint(self.store_ids)
            or any(store.id in tensor._trained_with for tensor in self._adopted)
        )


def live_optimizers() -> list[OptimizerState]:
    """In the order in which they were made."""
    return list(_LIVE.values())


def _adopt(tensors: Iterable[Tensor]) -> None:
    session = local_session(Store())
    for number, tensor in enumerate(tensors):
        record = tensor._stored
        session.store.add(str(number), record.read(), Kind.TRAINED)
        parameter = Parameter(str(number), session, is_adopted=True)
        if (gradient := record.read_grad()) is not None:
            parameter.add_grad(gradient)
        tensor._storage = parameter


def _forget(stores: Iterable[Store], optimizer: int) -> None:
    """A finalizer may run anywhere, so the stores' sessions do the work at their next action."""
    for store in stores:
        store.dropped_optimizers.append(optimizer)
