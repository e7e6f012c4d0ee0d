"""Optimizer steps on parameters that may be at home or on workers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from distrt.driver.state.journal import Kind
from distrt.driver.state.store import Parameter
from distrt.ir.arrays import HOST
from distrt.opset.updates import UpdateRule
from distrt.tracing.storage import Moments, Record, Storage

if TYPE_CHECKING:
    from distrt.driver.session import Session


def with_gradients(storages: Iterable[Storage]) -> list[Storage]:
    return [
        one
        for one in storages
        if (one.has_grad if isinstance(one, Parameter) else one.read_grad() is not None)
    ]


def squared_norm(storages: Sequence[Storage]) -> float:
    """Of their gradients together. A tied weight counts once."""
    total = 0.0
    groups: dict[Session, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for storage in storages:
        if isinstance(storage, Parameter) and storage.home is None:
            groups[storage.session][storage.require_holders()[0]].append(storage.name)
        else:
            total += float(np.square(np.asarray(storage.read_grad(), np.float64)).sum())
    for session, by_worker in groups.items():
        commands = {worker: ("measure", tuple(names)) for worker, names in by_worker.items()}
        total += sum(session.rpc.call(commands).values())
    return total


def clip_factor(norm: float, limit: float | None) -> float:
    """As `torch.nn.utils.clip_grad_norm_` has it."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


def update(
    storages: Sequence[Storage], optimizer: int, rule: UpdateRule, lr: float, scale: float
) -> None:
    """Workers get their share with their next call, which saves a round trip in every step."""
    parameters = [one for one in storages if isinstance(one, Parameter)]
    held = [one for one in parameters if one.home is None]
    if new := [one for one in held if optimizer not in one.held_moments]:
        _make_room(new, optimizer, rule)
    groups: dict[tuple[Session, int, int], list[str]] = defaultdict(list)
    for parameter in held:
        for worker in parameter.require_holders():
            step = parameter.held_moments[optimizer][0] + 1
            groups[parameter.session, worker, step].append(parameter.name)
    for (session, worker, step), names in groups.items():
        session.rpc.queue([worker], "update", tuple(names), optimizer, rule, lr, step, scale)
    for storage in storages if len(held) < len(storages) else ():
        record = storage.home if isinstance(storage, Parameter) else storage
        if isinstance(record, Record):
            _update_here(record, optimizer, rule, lr, scale)
    for parameter in held:
        steps, count = parameter.held_moments[optimizer]
        parameter.held_moments[optimizer] = steps + 1, count
    for parameter in parameters:
        parameter.version += 1
    for session in {one.session for one in parameters}:
        if not session.recovery.is_journaling:
            continue
        own = [one for one in parameters if one.session is session]
        session.recovery.record(partial(update, own, optimizer, rule, lr, scale), Kind.UPDATE)
        session.recovery.begin_step(session)


def forget(storages: Iterable[Storage], optimizer: int) -> None:
    """Free the state of an optimizer that is gone."""
    sessions = set()
    for storage in storages:
        record = storage.home if isinstance(storage, Parameter) else storage
        if isinstance(record, Record):
            record.moments.pop(optimizer, None)
        if isinstance(storage, Parameter) and optimizer in storage.held_moments:
            del storage.held_moments[optimizer]
            sessions.add(storage.session)
    for session in sessions:
        session.queue("forget", optimizer)


def _make_room(parameters: Sequence[Parameter], optimizer: int, rule: UpdateRule) -> None:
    groups: dict[Session, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for parameter in parameters:
        for worker in parameter.require_holders():
            groups[parameter.session][worker].append(parameter.name)
    for session, by_worker in groups.items():
        session.rpc.call(
            {w: ("prepare", tuple(names), optimizer, rule) for w, names in by_worker.items()}
        )
    for parameter in parameters:
        parameter.held_moments[optimizer] = 0, rule.moments


def _update_here(record: Record, optimizer: int, rule: UpdateRule, lr: float, scale: float) -> None:
    assert record.grad is not None
    zeros = (np.zeros(record.type.shape, record.type.dtype),) * rule.moments
    before = record.moments.get(optimizer, Moments(0, zeros))
    weight, *moments = (np.array(array) for array in (record.value, *before.arrays))
    with np.errstate(all="ignore"):
        rule.apply(HOST, lr, before.steps + 1, weight, record.grad * scale, *moments)
    record.value, record.moments[optimizer] = weight, Moments(before.steps + 1, tuple(moments))
