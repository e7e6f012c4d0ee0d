"""A layer cut into stages, on workers that hold its parameters."""

from __future__ import annotations

import functools
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distrt.api.engine import run_on
from distrt.api.layer import Layer
from distrt.api.loss import LOSS, target_name, with_loss
from distrt.api.optim import Optimizer
from distrt.config import Config
from distrt.driver import updates
from distrt.driver.cache import Cache
from distrt.driver.cluster import Cluster, WorkerInfo
from distrt.driver.inprocess import InProcessCluster
from distrt.driver.parameters import Parameter
from distrt.driver.runner import Call, Runner
from distrt.errors import ArgumentError, GradientError
from distrt.ir.program import Program
from distrt.ir.types import Array, TensorType
from distrt.ops.expr import numeric_array
from distrt.ops.storage import Storage
from distrt.ops.tensor import Tensor
from distrt.scheduler.compile import Request
from distrt.scheduler.report import Plan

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
        self.step = 0
        self._layer, self._loss, self._optimizer = layer, loss, optimizer
        self._with_loss = Cache[Program](_CACHED_LOSSES)
        opener = functools.partial(_open_cluster, self.config, layer._local._device)
        self._runner = Runner(self.config, opener)
        self._workers = list(self._runner.dispatcher.cluster.workers)
        try:
            layer._attach(self, self._runner)
        except BaseException:
            self._runner.close(())
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._runner.lock:
            if not self._runner.is_closed:
                self._layer._detach(self._runner)

    @property
    def workers(self) -> list[WorkerInfo]:
        if not self._runner.is_closed:
            statuses = self._runner.dispatcher.cluster.statuses()
            self._workers = [
                replace(worker, peak_bytes=status.peak_bytes) if status else worker
                for worker, status in zip(self._workers, statuses, strict=True)
            ]
        return list(self._workers)

    def run(
        self, program: Program, inputs: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        """As an `Engine`."""
        return run_on(self._runner, program, inputs, parameters)

    def plan(self, inputs: Any, targets: Any = ()) -> Plan:
        """How a training step on such a batch will run; with no loss or optimizer, inference."""
        with self._runner.lock:
            if self._loss is None and self._optimizer is None:
                return self._runner.plan(Request(self._program(inputs)[0]))
            return self._runner.plan(self._request(inputs, targets, self._optimizer)[0])

    def train_step(self, inputs: Any, targets: Any = ()) -> StepResult:
        """Forward, backward and update. Earlier gradients count too; all are cleared."""
        start, optimizer = time.perf_counter(), self._optimizer
        if optimizer is None:
            raise ArgumentError("expected an optimizer, as in Pipeline(layer, optimizer=...)")
        with self._runner.lock:
            lr = optimizer._rate()
            call, is_finite = self._forward_backward(inputs, targets, optimizer)
            storages = optimizer._ready()
            norm = math.sqrt(call.squared_norm + updates.squared_norm(_not_in(call, storages)))
            is_finite = is_finite and math.isfinite(norm)
            self._runner.rescale(overflowed=not is_finite)
            if is_finite:
                optimizer._apply(storages, lr, updates.clip_factor(norm, self.config.clip_norm))
                self.step += 1
            optimizer.zero_grad()
            return self._result(call, norm, start, is_finite)

    def forward_backward(self, inputs: Any, targets: Any = ()) -> StepResult:
        """Add this batch's gradients to the parameters', and update nothing."""
        start = time.perf_counter()
        with self._runner.lock:
            call, is_finite = self._forward_backward(inputs, targets, None)
            if not is_finite:
                self._runner.rescale(overflowed=True)
            return self._result(call, math.sqrt(call.squared_norm), start, is_finite)

    def _forward_backward(
        self, inputs: Any, targets: Any, optimizer: Optimizer | None
    ) -> tuple[Call, bool]:
        request, arrays = self._request(inputs, targets, optimizer)
        frozen = {name for name, one in self._layer._parameters.items() if one.stop_gradient}
        call = self._runner.begin(request, arrays, self._layer._storages, frozen)
        if not call.trained:
            raise GradientError("the loss depends on no parameter that is being trained")
        seed = np.ones((), request.program.outputs[0].type.dtype)
        return call, self._runner.backward(call, {LOSS: seed}, measure=True)

    def _result(self, call: Call, norm: float, start: float, is_finite: bool) -> StepResult:
        loss = float(call.outputs[LOSS])
        if not is_finite:
            logger.warning("Skipping a step: the loss is %g and the gradient norm %g.", loss, norm)
        return StepResult(loss, norm, self.step, time.perf_counter() - start, not is_finite)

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
        return f"<Pipeline of {len(self._workers)} workers, {state}>"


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


def _not_in(call: Call, storages: Sequence[Storage]) -> list[Storage]:
    measured = {id(call.parameters[name]) for name in call.trained}
    return [storage for storage in storages if id(storage) not in measured]
