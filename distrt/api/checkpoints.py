"""A run's state as a checkpoint, by parameter name, so that it restores onto any cut."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from distrt.driver.cluster import interrupts
from distrt.driver.session import Counters, Session
from distrt.driver.state import checkpoint_files
from distrt.driver.state.checkpoint_files import Checkpoint
from distrt.errors import CheckpointError
from distrt.ir.types import TensorType
from distrt.opset.updates import SgdRule
from distrt.optim import Optimizer
from distrt.tracing.storage import Moments, Record

logger = logging.getLogger(__name__)

_MOST_USER_BYTES = 1 << 20


class Checkpointer:
    def __init__(self, session: Session, optimizer: Optimizer | None) -> None:
        self.user_state: dict[str, Any] = {}
        self._session, self._optimizer = session, optimizer
        self._writer = ThreadPoolExecutor(1, "distrt checkpoints")
        self._writing: Future[None] | None = None
        self._has_warned = False

    def save(self, location: str) -> None:
        checkpoint_files.write(location, self._capture())

    def save_if_due(self) -> None:
        """In the background. A failure is only logged: the run is worth more than a checkpoint."""
        config, step = self._session.config, self._session.counters.step
        if config.checkpoint_dir and step % config.checkpoint_every == 0:
            self.wait()  # so that there is never more than one copy on its way
            self._writing = self._writer.submit(
                _write, config.checkpoint_dir, step, self._capture()
            )

    def wait(self) -> None:
        if self._writing is not None:
            self._writing.result()
            self._writing = None

    def close(self) -> None:
        self._writer.shutdown()

    def resume(self, location: str) -> None:
        checkpoint_files.check_writable(location)
        found = checkpoint_files.read_newest(location), checkpoint_files.read_saved(location)
        if any(found):
            newest = max(filter(None, found), key=lambda one: one.state["counters"]["step"])
            self._apply(newest, location)
            logger.warning("Resuming from step %d of %s.", self._session.counters.step, location)

    def restore(self, location: str) -> None:
        self.wait()
        self._apply(checkpoint_files.read(location), location)

    def _capture(self) -> Checkpoint:
        session, optimizer, user_state = self._session, self._optimizer, self._checked_user_state()
        with session.lock:
            records = session.surviving(session.snapshot)
            state = {"counters": dataclasses.asdict(session.counters), "user": user_state}
            optimizer_steps = optimizer.steps if optimizer else 0
            self._warn_of_other_state()
        arrays = {f"parameter/{name}": record.value for name, record in records.items()}
        if optimizer is not None:
            found = {
                n: r.moments[optimizer._id]
                for n, r in records.items()
                if optimizer._id in r.moments
            }
            for name, moments in found.items():
                arrays |= {f"moment{i}/{name}": array for i, array in enumerate(moments.arrays)}
            steps = {name: moments.steps for name, moments in found.items()}
            state["optimizer"] = {
                "kind": _kind(optimizer),
                "steps": optimizer_steps,
                "parameter_steps": steps,
            }
        return Checkpoint(arrays, state)

    def _warn_of_other_state(self) -> None:
        optimizer, held = self._optimizer, set(map(id, self._session.parameters.values()))
        has_strays = optimizer and any(id(one._storage) not in held for one in optimizer._tensors)
        if not self._has_warned and (has_strays or self._has_other_optimizers()):
            self._has_warned = True
            logger.warning(
                "Checkpoints hold the layer's parameters, and the state that the pipeline's own "
                "optimizer has for them. This run has other optimizers or tensors too."
            )

    def _has_other_optimizers(self) -> bool:
        ours = {self._optimizer._id} if self._optimizer else set()
        return any(
            (one.home.moments if one.home else one.held_moments).keys() - ours
            for one in self._session.parameters.values()
        )

    def _checked_user_state(self) -> dict[str, Any]:
        try:
            text = json.dumps(self.user_state)
            copy: dict[str, Any] = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(f"expected user_state to be plain JSON data: {error}") from None
        if len(text) > _MOST_USER_BYTES:
            raise CheckpointError("user_state is over the limit of 1 MiB")
        return copy

    def _apply(self, checkpoint: Checkpoint, location: str) -> None:
        session, optimizer, arrays = self._session, self._optimizer, checkpoint.arrays
        values = {k.partition("/")[2]: a for k, a in arrays.items() if k.startswith("parameter/")}
        _check_same_model(session, {name: TensorType.of(a) for name, a in values.items()}, location)
        records = {name: Record(value) for name, value in values.items()}
        saved = checkpoint.state.get("optimizer") if optimizer else None
        if optimizer and saved:
            if saved["kind"] != _kind(optimizer):
                raise CheckpointError(
                    f"{location} holds the state of {saved['kind']}, not of {_kind(optimizer)}. "
                    "Restore it in a pipeline with no optimizer to take its weights alone."
                )
            for name, steps in saved["parameter_steps"].items():
                moments = (arrays[f"moment{i}/{name}"] for i in range(optimizer._rule.moments))
                records[name].moments[optimizer._id] = Moments(steps, tuple(moments))
        counters = Counters(**checkpoint.state["counters"])
        if (session.config.precision == "float16") != (counters.loss_scale != 1):
            counters.loss_scale = session.counters.loss_scale
        if optimizer and not saved:
            logger.warning("%s holds no optimizer state, so the optimizer starts afresh.", location)

        @interrupts.held_back()
        def take_up() -> None:
            if self._has_other_optimizers():
                logger.warning("Optimizers other than Pipeline(optimizer=...) lose their moments.")
            session.load(records)
            session.counters, self.user_state = counters, dict(checkpoint.state["user"])
            session.recovery.begin_step(session)
            if optimizer:
                optimizer.steps = saved["steps"] if saved else 0

        session.surviving(take_up)


def _write(location: str, step: int, checkpoint: Checkpoint) -> None:
    try:
        checkpoint_files.write_step(location, step, checkpoint)
        logger.info("step %d: checkpoint written to %s", step, location)
    except Exception as error:
        logger.error("step %d: no checkpoint was written: %s", step, error)


def _kind(optimizer: Optimizer) -> str:
    if isinstance(optimizer._rule, SgdRule):
        return "sgd with momentum" if optimizer._rule.moments else "sgd"
    return "adam"


def _check_same_model(session: Session, saved: Mapping[str, TensorType], location: str) -> None:
    ours = {name: parameter.type for name, parameter in session.parameters.items()}
    for name in {**ours, **saved}:
        if ours.get(name) != saved.get(name):
            raise CheckpointError(
                f"{location} is another model's checkpoint: the parameter {name!r} is "
                f"{saved.get(name, 'absent')} there and {ours.get(name, 'absent')} here"
            )
