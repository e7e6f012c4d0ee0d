"""A layer cut into stages, on workers that hold its parameters."""

from __future__ import annotations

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

from distrt.api.checkpoints import Checkpointer
from distrt.api.engine import run_on
from distrt.api.layer import Layer
from distrt.api.loss import LOSS, target_name, with_loss
from distrt.api.optim import Optimizer
from distrt.api.timeline import write_timeline
from distrt.config import Config
from distrt.driver import updates
from distrt.driver.cache import Cache
from distrt.driver.calls import Call
from distrt.driver.cluster import Cluster, WorkerInfo
from distrt.driver.inprocess import InProcessCluster
from distrt.driver.monitor import Monitor
from distrt.driver.parameters import Parameter
from distrt.driver.runner import Runner
from distrt.driver.stream import stream_calls
from distrt.errors import ArgumentError, GradientError
from distrt.ir.program import Program
from distrt.ir.types import Array, TensorType
from distrt.ops.expr import numeric_array
from distrt.ops.storage import Storage
from distrt.ops.tensor import Tensor
from distrt.schedule import Schedule
from distrt.scheduler.pieces import Request
from distrt.scheduler.report import Plan
from distrt.scheduler.simulate import validate

logger = logging.getLogger(__name__)

_CACHED_LOSSES = 32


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
        base = Config.from_yaml(config) if isinstance(config, str | os.PathLike) else config
        self.config = (base or Config()).replace(**settings)
        if isinstance(self.config.schedule, Schedule):
            validate(self.config.schedule)
        self._layer, self._loss, self._optimizer = layer, loss, optimizer
        self._with_loss = Cache[Program](_CACHED_LOSSES)
        opener = functools.partial(_open_cluster, self.config, layer._local._device)
        self._runner = Runner(self.config, opener, measures=True)
        self._monitor, self._checkpointer = (
            Monitor(self._runner),
            Checkpointer(self._runner, optimizer),
        )
        self._runner.after_update = self._after_update
        try:
            self._monitor.workers()  # which starts them
            layer._attach(self, self._runner)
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
        with self._runner.lock:
            self._checkpointer.close()
            if self._layer._pipeline is self:
                self._layer._detach(self._runner)
            self._runner.close()

    @property
    def step(self) -> int:
        """How many updates the run has made."""
        return self._runner.counters.step

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._monitor.workers()

    @property
    def user_state(self) -> dict[str, Any]:
        """Yours to fill with JSON data, such as a place in the data. Checkpoints carry it."""
        return self._checkpointer.user_state

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint to a folder or a URL. It is whole when this returns."""
        self._checkpointer.save(os.fspath(path))

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Take up a checkpoint, or the newest whole one in a `checkpoint_dir`."""
        self._checkpointer.restore(os.fspath(path))

    def timeline(self, path: str | os.PathLike[str]) -> None:
        """Write the last call as a Chrome trace (.json), an .svg or an .html page."""
        with self._runner.lock:
            write_timeline(Path(path), self._runner, self.workers)

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Inference with several batches in flight. Yields the layer's outputs, in order."""
        pack = self._layer.function("forward")._programs.pack
        for outputs in stream_calls(self._runner, map(self._inference, batches), self._frozen()):
            yield pack({name: Tensor._adopt(array) for name, array in outputs.items()})

    def run(
        self, program: Program, inputs: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        """As an `Engine`."""
        return run_on(self._runner, program, inputs, parameters)

    def plan(self, inputs: Any, targets: Any = ()) -> Plan:
        """How a training step on such a batch will run; with no loss or optimizer, inference."""
        if self._loss is None and self._optimizer is None:
            request = Request(self._program(inputs)[0])
        else:
            request = self._request(inputs, targets, self._optimizer)[0]
        return self._runner.surviving(lambda: self._runner.planner.prepared(request).summary)

    def train_step(self, inputs: Any, targets: Any = ()) -> StepResult:
        """Forward, backward and update. Earlier gradients count too; all are cleared."""
        start, runner, optimizer = time.perf_counter(), self._runner, self._optimizer
        if optimizer is None:
            raise ArgumentError("expected an optimizer, as in Pipeline(layer, optimizer=...)")

        def step() -> tuple[Call, float, bool]:
            lr = optimizer._rate()
            call, is_finite = self._forward_backward(inputs, targets, optimizer)
            storages = optimizer._ready()
            norm = math.sqrt(call.squared_norm + updates.squared_norm(self._not_in(call, storages)))
            is_finite = is_finite and math.isfinite(norm)
            runner.rescale(overflowed=not is_finite)
            if is_finite:
                optimizer._apply(storages, lr, updates.clip_factor(norm, self.config.clip_norm))
            optimizer.zero_grad()
            return call, norm, is_finite

        with runner.lock:
            call, norm, is_finite = runner.surviving(step)
            if is_finite:
                self._after_update(optimizer._id)
            return self._result(call, norm, start, is_finite)

    def forward_backward(self, inputs: Any, targets: Any = ()) -> StepResult:
        """Add this batch's gradients to the parameters', and update nothing."""
        start, runner = time.perf_counter(), self._runner
        with runner.lock:
            call, is_finite = runner.surviving(
                lambda: self._forward_backward(inputs, targets, None)
            )
            if not is_finite:
                runner.rescale(overflowed=True)
            return self._result(call, math.sqrt(call.squared_norm), start, is_finite)

    def _after_update(self, optimizer: int) -> None:
        if self._optimizer is None or self._optimizer._id == optimizer:
            with self._runner.lock:
                self._runner.counters.step += 1
                self._checkpointer.save_if_due()

    def _forward_backward(
        self, inputs: Any, targets: Any, optimizer: Optimizer | None
    ) -> tuple[Call, bool]:
        request, arrays = self._request(inputs, targets, optimizer)
        call = Call(self._runner, request, arrays, self._frozen())
        if not call.trained:
            raise GradientError("the loss depends on no parameter that is being trained")
        seed = np.ones((), request.program.outputs[0].type.dtype)
        return call, call.backward({LOSS: seed}, measure=True)

    def _not_in(self, call: Call, storages: Sequence[Storage]) -> list[Storage]:
        measured = {id(self._layer._storages[name]) for name in call.trained}
        return [storage for storage in storages if id(storage) not in measured]

    def _frozen(self) -> set[str]:
        return {name for name, one in self._layer._parameters.items() if one.stop_gradient}

    def _result(self, call: Call, norm: float, start: float, is_finite: bool) -> StepResult:
        loss, seconds = float(call.outputs[LOSS]), time.perf_counter() - start
        if not is_finite:
            message = "step %d: Skipping the batch: the loss is %g and the gradient norm %g."
            logger.warning(message, self.step, loss, norm)
        self._monitor.observe(seconds, call.busy_seconds)
        return StepResult(loss, norm, self.step, seconds, not is_finite)

    def _inference(self, inputs: Any) -> tuple[Request, dict[str, Array]]:
        program, arrays = self._program(inputs)
        return Request(program), {name: array.copy() for name, array in arrays.items()}

    def _program(self, inputs: Any) -> tuple[Program, dict[str, Array]]:
        programs = self._layer.function("forward")._programs
        if isinstance(inputs, Mapping):
            tensors = programs.bind((), inputs, copy=False)
        else:
            tensors = programs.bind(_several(inputs), {}, copy=False)
        program = programs.get(tensors, self._layer.training)
        return program, {name: tensor.known for name, tensor in tensors.items()}

    def _request(
        self, inputs: Any, targets: Any, optimizer: Optimizer | None
    ) -> tuple[Request, dict[str, Array]]:
        layer, (model, arrays) = self._layer, self._program(inputs)
        labels = list(map(numeric_array, _several(targets)))
        arrays |= {target_name(index): label for index, label in enumerate(labels)}
        types = tuple(map(TensorType.of, labels))
        program = self._with_loss.find((model, types))
        if program is None:
            pack = layer._programs["forward"].pack
            program = with_loss(model, self._loss, pack, types, layer._parameters, layer.training)
            self._with_loss.put((model, types), program)
        tensors = optimizer._tensors if optimizer else layer._parameters.values()
        wanted = frozenset(
            one.name for one in _own(layer, (t for t in tensors if not t.stop_gradient))
        )
        moments = self._optimizer._rule.moments if self._optimizer else 0
        return Request(program, wanted, frozenset([LOSS]), moments=moments), arrays

    def __repr__(self) -> str:
        state = "closed" if self._runner.is_closed else f"at step {self.step}"
        return f"<Pipeline of {len(self._monitor.known)} workers, {state}>"


def _open_cluster(config: Config, place: str) -> Cluster:
    if config.cluster == "inprocess":
        return InProcessCluster(config, place)
    from distrt.driver.ray_cluster import RayCluster

    return RayCluster(config)


def _check_arguments(layer: Any, config: Any, loss: Any, optimizer: Any) -> None:
    expected: dict[str, tuple[Any, Any, str]] = {
        "layer": (layer, Layer, "a Layer, from trace, load or from_torch"),
        "config": (config, Config | str | os.PathLike | None, "a Config or a YAML file's path"),
        "optimizer": (optimizer, Optimizer | None, "one of distrt.optim's"),
        "loss": (loss, Callable | None, "a function"),
    }
    for name, (value, kinds, description) in expected.items():
        if not isinstance(value, kinds):
            raise ArgumentError(f"expected {name} to be {description}, got {type(value).__name__}")
    layer._require_no_pipeline()
    if optimizer is not None and not _own(layer, optimizer._tensors):
        raise ArgumentError("the optimizer has none of this layer's parameters")


def _several(arrays: Any) -> tuple[Any, ...]:
    """A list of numbers is one array, but a list of arrays is several."""
    if isinstance(arrays, list) and all(hasattr(one, "shape") and one.shape for one in arrays):
        return tuple(arrays)
    return () if arrays is None else arrays if isinstance(arrays, tuple) else (arrays,)


def _own(layer: Layer, tensors: Iterable[Tensor]) -> list[Parameter]:
    storages = (tensor._storage for tensor in tensors)
    return [s for s in storages if isinstance(s, Parameter) and layer._storages.get(s.name) is s]
