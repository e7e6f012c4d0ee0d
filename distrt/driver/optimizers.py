"""What the driver knows of an optimizer. Its moments are in the stores of its tensors."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from distrt.buffers import BufferKind, Moment, Role
from distrt.driver.local import local_session
from distrt.driver.session import Session
from distrt.driver.state.store import Assign, Kind, Store
from distrt.driver.storage import Parameter
from distrt.ir.types import Array
from distrt.opset.updates import SgdRule, UpdateRule
from distrt.tracing.tensor import Tensor

Result = TypeVar("Result")
_IDS = itertools.count()
_LIVE: weakref.WeakValueDictionary[int, OptimizerState] = weakref.WeakValueDictionary()


class Signature(NamedTuple):
    """By which a checkpoint of one layer knows an optimizer again."""

    kind: str
    parameters: tuple[str, ...]  # of that layer
    others: tuple[str, ...]  # the name and type of each other tensor


class Share(NamedTuple):
    """An optimizer's tensors in one session's store."""

    session: Session
    names: Sequence[str]
    trained: Sequence[str]  # those that are not frozen


class OptimizerState:
    def __init__(
        self, tensors: Sequence[Tensor], rule: UpdateRule, lr: float | Callable[[int], float]
    ) -> None:
        self.id, self.tensors, self.rule = next(_IDS), tensors, rule
        self.lr = self.initial_lr = lr
        self.steps = 0
        self.is_dropped = False  # by the user; a pipeline may keep it for its checkpoints
        self._cached: tuple[Sequence[object], Sequence[Share]] = (), ()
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

    def shares(self) -> Sequence[Share]:
        """In the order in which to lock them. A step is too short to work this out each time."""
        key, shares = self._cached
        if key != self._key() or any(share.session.is_closed for share in shares):
            groups: dict[Session, list[tuple[str, bool]]] = defaultdict(list)
            for tensor, parameter in zip(self.tensors, self.parameters(), strict=True):
                groups[parameter.session].append((parameter.name, tensor.stop_gradient))
            shares = [
                Share(session, [n for n, _ in pairs], [n for n, stops in pairs if not stops])
                for session, pairs in sorted(groups.items(), key=lambda item: id(item[0].lock))
            ]
            self._cached = self._key(), shares  # together, whenever Ctrl-C comes
        return shares

    def _key(self) -> Sequence[object]:
        return [(tensor._storage, tensor.stop_gradient) for tensor in self.tensors]

    def locked(self, action: Callable[[Sequence[Share]], Result]) -> Result:
        """Do `action` on `shares`, whose sessions no other thread can use or close meanwhile."""
        shares = self.shares()
        if len(shares) == 1:  # as nearly always
            with shares[0].session.lock:
                return action(self.shares() if shares[0].session.is_closed else shares)
        with contextlib.ExitStack() as stack:
            for share in shares:
                stack.enter_context(share.session.lock)
            return action(self.shares())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_cached": ((), ())}  # a session cannot be pickled

    def signature(self, store: Store) -> Signature:
        pairs = list(zip(self.tensors, self.parameters(), strict=True))
        names = sorted(one.name for _, one in pairs if one.store is store)
        others = (f"{t.name or ''}: {one.type}" for t, one in pairs if one.store is not store)
        return Signature(self.kind, tuple(names), tuple(others))

    def copy_for(self, tensors: Sequence[Tensor]) -> OptimizerState:
        """With this one's rate, counts and moments, for as many other tensors."""
        twin = OptimizerState(tensors, self.rule, self.lr)
        twin.initial_lr, twin.steps = self.initial_lr, self.steps
        kinds: dict[BufferKind, BufferKind] = {Role.MASTER: Role.MASTER}
        kinds |= {Moment(self.id, n): Moment(twin.id, n) for n in range(self.rule.moments)}

        def state_of(one: Parameter) -> dict[BufferKind, Array]:
            held = kinds.keys() & one.store[one.name].sources.keys()
            return {kind: one.store.read(one.name, kind) for kind in held}

        for old, new in zip(self.parameters(), twin.parameters(), strict=True):
            arrays, keep = old.session.guard(partial(state_of, old)), new.store.spool.keep
            change = Assign(
                {(new.name, kinds[kind]): keep(array) for kind, array in arrays.items()},
                {(new.name, twin.id): old.store[old.name].steps.get(self.id, 0)},
            )
            new.session.guard(partial(new.session.apply, change))
        return twin

    def serves(self, store: Store) -> bool:
        """Whether it has tensors of that store, or some that a backward pass reached with them."""
        return (
            store.id in self.store_ids
            or not store.partners.isdisjoint(self.store_ids)
            or any(store.id in tensor._trained_with for tensor in self._adopted)
        )


def live_optimizers() -> list[OptimizerState]:
    """In the order in which they were made."""
    references = _LIVE.valuerefs()  # taken at once, since another thread may be making one
    return [optimizer for reference in references if (optimizer := reference())]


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
