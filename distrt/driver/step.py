"""An optimizer's step, for `train_step` and eager loops alike: measure, clip, update and count."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from distrt.buffers import Role
from distrt.driver.checkpoints.checkpointer import checkpointers_of
from distrt.driver.cluster import interrupts
from distrt.driver.execution import Execution
from distrt.driver.groups import Setting
from distrt.driver.optimizers import OptimizerState, Share
from distrt.driver.session import Session
from distrt.driver.state import updates
from distrt.driver.state.updates import Update
from distrt.driver.storage import clear_gradients
from distrt.errors import GradientError

_MOST_SKIPS_IN_A_ROW = 100  # float16's loss scale falls from its first value to 1 in 16


class Taken(NamedTuple):
    norm: float  # of the gradients, before clipping; 0 if no pipeline holds any of them
    is_finite: bool  # if not, nothing was updated


def take_step(
    optimizer: OptimizerState, settings: Sequence[Setting], execution: Execution | None = None
) -> Taken:
    """After `train_step`'s `execution`, which has measured its gradients, they are all cleared."""
    return optimizer.locked(
        lambda shares: interrupts.uninterrupted(
            lambda: _take_step(optimizer, settings, execution, shares)
        )
    )


def note_outcome(session: Session, is_finite: bool) -> None:
    """Adapt the loss scale, and end a run that no longer learns anything."""
    if session.config.precision == "float16":
        session.counters.rescale(overflowed=not is_finite)
    session.skipped_in_a_row = 0 if is_finite else session.skipped_in_a_row + 1
    if session.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
        raise GradientError(
            f"the loss or a gradient has not been finite for {session.skipped_in_a_row} batches in "
            "a row, so nothing is being learned. Look for NaN in the weights or the data, or lower "
            "the learning rate."
        )


def _take_step(
    optimizer: OptimizerState,
    settings: Sequence[Setting],
    execution: Execution | None,
    shares: Sequence[Share],
) -> Taken:
    grouped = {
        share.session: [share.session.store.having(names, Role.GRADIENT) for names in share.groups]
        for share in shares
    }
    ready = {session: list(itertools.chain(*groups)) for session, groups in grouped.items()}
    pipelines = [session for session in ready if session.is_pipeline]
    norm = math.sqrt(_squared_norm(ready, execution)) if pipelines else 0.0
    is_finite = math.isfinite(norm) and (execution is None or execution.is_finite)
    checkpointers = checkpointers_of(optimizer)
    try:
        if is_finite:
            for checkpointer in checkpointers:
                checkpointer.before_update(optimizer)
            scale = _clip_factor(norm, pipelines)
            changes = [
                (session, Update(names, optimizer.id, rule, lr, scale))
                for session, groups in grouped.items()
                for names, (rule, lr) in zip(groups, settings, strict=True)
                if names
            ]
            _update(changes)
            optimizer.steps += 1
    finally:  # also if there was no room for the update, or the batch would count twice
        for session, names, *_ in shares if execution else ():
            clear_gradients(session, names)
    interrupts.point_of_no_return()
    for session in pipelines:
        note_outcome(session, is_finite)
    for checkpointer in checkpointers:
        checkpointer.after_update(optimizer, is_finite)
    return Taken(norm, is_finite)


def _clip_factor(norm: float, pipelines: Sequence[Session]) -> float:
    """As `torch.nn.utils.clip_grad_norm_` has it."""
    limits = [limit for session in pipelines if (limit := session.config.clip_norm)]
    return min(1.0, min(limits) / (norm + 1e-6)) if limits else 1.0


def _squared_norm(ready: Mapping[Session, Sequence[str]], execution: Execution | None) -> float:
    if execution and execution.input_gradients:  # which may have added to what it measured
        execution = None
    total = execution.squared_norm if execution else 0.0
    for session, names in ready.items():
        measured = set(execution.trained if execution and execution.store is session.store else ())
        if rest := [name for name in names if name not in measured]:
            total += session.guard(partial(updates.squared_norm, session.store, rest))
    return total


def _update(changes: Sequence[tuple[Session, Update]]) -> None:
    """No tensor changes before there is room for the moments of all."""
    for session, update in changes if len(changes) > 1 else ():
        session.guard(partial(updates.prepare, session.store, update))
    for session, update in changes:
        session.guard(partial(session.apply, update))
