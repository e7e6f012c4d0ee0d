"""A layer cut into stages, on workers that hold its parameters."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from distrt.api.arguments import as_path, require
from distrt.api.batches import Batches
from distrt.api.checkpoints import Checkpointer
from distrt.api.engine import run_on
from distrt.api.layer import Layer
from distrt.api.loss import LOSS
from distrt.api.timeline import write_timeline
from distrt.config import Config
from distrt.driver.cluster import interrupts
from distrt.driver.cluster.inprocess import InProcessCluster
from distrt.driver.cluster.interface import Cluster, WorkerInfo
from distrt.driver.execution import Execution
from distrt.driver.monitor import Monitor
from distrt.driver.session import Session
from distrt.driver.state import updates
from distrt.driver.stream import stream_calls
from distrt.errors import ArgumentError, GradientError
from distrt.ir.program import Program
from distrt.optim import Optimizer
from distrt.schedule import Schedule
from distrt.scheduler.report.plan import Plan
from distrt.scheduler.simulate import validate
from distrt.tracing.storage import Storage
from distrt.tracing.tensor import Tensor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    step: int  # how many updates the pipeline has made
    seconds: float
    skipped: bool = False  # the loss or a gradient was not finite, so nothing was changed


class Pipeline:
    """While this is open it is the layer's engine. Closing brings the parameters home."""

    def __init__(
        self,
        layer: Layer,
        config: Config | str | os.PathLike[str] | None = None,
        *,
        loss: Callable[..., Any] | None = None,
        optimizer: Optimizer | None = None,
        **settings: Any,
    ) -> None:
        _check_arguments(layer, config, loss, optimizer)
        if isinstance(config, str | os.PathLike):
            self.config = Config.from_yaml(config, **settings)
        else:
            self.config = (config or Config()).replace(**settings)
        if isinstance(self.config.schedule, Schedule):
            validate(self.config.schedule)
        self._layer, self._loss, self._optimizer = layer, loss, optimizer
        self._batches = Batches(layer, loss, optimizer._rule.moments if optimizer else 0)
        opener = functools.partial(_open_cluster, self.config, layer._local._device)
        self._session = Session(self.config, opener, is_pipeline=True)
        self._monitor = Monitor(self._session)
        self._checkpointer = Checkpointer(self._session, optimizer)
        self._session.after_update = self._after_eager_update
        try:
            self._monitor.workers()  # which starts them
            layer._attach(self, self._session)
            if self.config.checkpoint_dir:
                self._checkpointer.resume(self.config.checkpoint_dir)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._session.lock, interrupts.held_back(), contextlib.ExitStack() as stack:
            stack.callback(self._checkpointer.close)
            if self._layer._pipeline is self:
                stack.callback(self._layer._detach)
            self._session.close()

    @property
    def step(self) -> int:
        """How many updates the run has made."""
        return self._session.counters.step

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._monitor.workers()

    @property
    def user_state(self) -> dict[str, Any]:
        """Yours to fill with JSON data, such as a place in the data. Checkpoints carry it."""
        return self._checkpointer.user_state

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint to a folder or a URL. It is whole when this returns."""
        self._checkpointer.save(as_path(path))

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Take up a checkpoint, or the newest whole one in a `checkpoint_dir`."""
        self._checkpointer.restore(as_path(path))

    def timeline(self, path: str | os.PathLike[str]) -> None:
        """Write the last call as a Chrome trace (.json), an .svg or an .html page."""
        with self._session.lock:
            write_timeline(Path(as_path(path)), self._session, self.workers)

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Inference with several batches in flight. Yields the layer's outputs, in order."""
        if not hasattr(batches, "__getitem__"):  # by which a data set may be iterable
            require("batches", batches, Iterable, "an iterable")
        pack = self._layer.function("forward")._programs.pack
        copies = (  # the user may refill an array while its batch is in flight
            (spec, {name: array.copy() for name, array in arrays.items()})
            for spec, arrays in map(self._batches.inference, batches)
        )
        for outputs in stream_calls(self._session, copies, self._frozen()):
            yield pack({name: Tensor._adopt(array) for name, array in outputs.items()})

    def run(
        self, program: Program, inputs: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        """As an `Engine`."""
        return run_on(self._session, program, inputs, parameters)

    def plan(self, inputs: Any, targets: Any = ()) -> Plan:
        """How a training step on such a batch will run; with no loss or optimizer, inference."""
        with self._session.lock:
            if self._loss is None and self._optimizer is None:
                spec, _ = self._batches.inference(inputs)
            else:
                spec, _ = self._batches.training(inputs, targets, self._optimizer)
            return self._session.surviving(lambda: self._session.planner.prepared(spec).summary)

    def train_step(self, inputs: Any, targets: Any = ()) -> StepResult:
        """Forward, backward and update. Earlier gradients count too; all are cleared.

        Inputs count as data: no gradient flows into whatever computed them.
        """
        start, session, optimizer = time.perf_counter(), self._session, self._optimizer
        if optimizer is None:
            raise ArgumentError("expected an optimizer, as in Pipeline(layer, optimizer=...)")

        def step() -> tuple[Execution, float, bool]:
            lr, call = optimizer._rate(), self._call(inputs, targets, optimizer)
            with interrupts.held_back():
                return call, *self._commit(optimizer, lr, call, _backward(call))

        with session.lock:
            call, norm, is_finite = session.surviving(step)
            if is_finite:
                self._checkpointer.save_if_due()
            return self._result(call, norm, start, is_finite)

    def forward_backward(self, inputs: Any, targets: Any = ()) -> StepResult:
        """Add this batch's gradients to the parameters', and update nothing."""
        start, session = time.perf_counter(), self._session

        def step() -> tuple[Execution, bool]:
            call = self._call(inputs, targets, None)
            call.keep_statistics()
            return call, _backward(call)

        with session.lock:
            call, is_finite = session.surviving(step)
            if not is_finite:
                session.rescale(overflowed=True)
            return self._result(call, math.sqrt(call.squared_norm), start, is_finite)

    def _call(self, inputs: Any, targets: Any, optimizer: Optimizer | None) -> Execution:
        spec, arrays = self._batches.training(inputs, targets, optimizer)
        call = Execution(self._session, spec, arrays, self._frozen())
        if not call.trained:
            raise GradientError("the loss depends on no parameter that is being trained")
        return call

    @interrupts.held_back(through_waits=True)
    def _commit(
        self, optimizer: Optimizer, lr: float, call: Execution, is_finite: bool
    ) -> tuple[float, bool]:
        """Returns the gradient's norm, and whether there was an update."""
        storages = optimizer._ready()
        norm = math.sqrt(call.squared_norm + updates.squared_norm(self._not_in(call, storages)))
        is_finite = is_finite and math.isfinite(norm)
        self._session.rescale(overflowed=not is_finite)
        if is_finite:
            optimizer._apply(storages, lr, updates.clip_factor(norm, self.config.clip_norm))
            self._session.counters.step += 1
        optimizer.zero_grad()
        return norm, is_finite

    def _after_eager_update(self, optimizer: int) -> None:
        if self._optimizer is None or self._optimizer._id == optimizer:
            with self._session.lock:
                self._session.counters.step += 1
                self._checkpointer.save_if_due()

    def _not_in(self, call: Execution, storages: Sequence[Storage]) -> list[Storage]:
        measured = {id(self._layer._storages[name]) for name in call.trained}
        return [storage for storage in storages if id(storage) not in measured]

    def _frozen(self) -> set[str]:
        return {name for name, one in self._layer._parameters.items() if one.stop_gradient}

    def _result(self, call: Execution, norm: float, start: float, is_finite: bool) -> StepResult:
        loss, seconds = float(call.outputs[LOSS]), time.perf_counter() - start
        if not is_finite:
            message = "step %d: Skipping the batch: the loss is %g and the gradient norm %g."
            logger.warning(message, self.step, loss, norm)
        self._monitor.observe(seconds, call.busy_seconds)
        return StepResult(loss, norm, self.step, seconds, not is_finite)

    def __repr__(self) -> str:
        state = "closed" if self._session.is_closed else f"at step {self.step}"
        return f"<Pipeline of {len(self._monitor.known)} workers, {state}>"


def _backward(call: Execution) -> bool:
    """Returns whether the loss and the gradients are finite."""
    (loss,) = call.spec.program.outputs
    return call.backward({LOSS: np.array(1, loss.type.dtype)}, measure=True)


def _open_cluster(config: Config, place: str) -> Cluster:
    if config.cluster == "inprocess":
        return InProcessCluster(config, place)
    from distrt.driver.cluster.ray_cluster import RayCluster

    return RayCluster(config)


def _check_arguments(layer: Any, config: Any, loss: Any, optimizer: Any) -> None:
    require("layer", layer, Layer, "a Layer, from trace, load or from_torch")
    require("config", config, Config | str | os.PathLike | None, "a Config or a YAML file's path")
    require("optimizer", optimizer, Optimizer | None, "one of distrt.optim's")
    require("loss", loss, Callable | None, "a function")
    layer._require_no_pipeline()
    if optimizer is not None and not layer._names_of(optimizer._tensors):
        raise ArgumentError("the optimizer has none of this layer's parameters")
