"""Join a batch norm, its weight and bias, a residual, a ReLU and its running statistics.

Only GPUs have kernels for the result. This precedes differentiation, so that the backward pass
keeps no value between those steps.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from distrt.ir.builder import needed_for
from distrt.ir.op import Op
from distrt.ir.program import Operation, Program, Value
from distrt.ir.types import FLOAT32, HALVES, DType
from distrt.opset.activations import Relu
from distrt.opset.channels import ChannelNorm, MovedMoments, PooledChannelNorm
from distrt.opset.elementwise import Add, Cast, Identity, Multiply
from distrt.opset.moments import Normalize
from distrt.opset.norms import BatchNorm, RunningMoments
from distrt.opset.reduce import kept_as_ones, other_axes
from distrt.opset.shape import Constant, Reshape, Transpose
from distrt.transforms.rewriting import Replacement


def fuse_batch_norms(program: Program) -> Program:
    norms = [one for one in program.operations if isinstance(one.op, BatchNorm | Normalize)]
    if not norms:
        return program
    fusion = _Fusion(program)
    for norm in norms:
        fusion.fuse(norm)
    operations = [new for old in program.operations for new in fusion.changed.get(old, [old])]
    return replace(program, operations=needed_for(operations, program.live_out))


def _wide(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


def _cast(out: Replacement, value: Value, dtype: DType) -> Value:
    return value if value.type.dtype == dtype else out.emit(Cast(dtype), value)[0]


def _fused(op: BatchNorm | Normalize, relu: bool) -> Op:
    if isinstance(op, Normalize):
        return PooledChannelNorm(op.eps, relu, op.count, op.replicas)
    return ChannelNorm(op.eps, relu)


class _Fusion:
    def __init__(self, program: Program) -> None:
        self.changed: dict[Operation, list[Operation]] = {}
        self._kept = set(program.live_out)
        self._positions = {one: index for index, one in enumerate(program.operations)}
        self._makers = {one.results[0]: one for one in program.operations}
        self._readers: dict[Value, list[Operation]] = defaultdict(list)
        self._running: dict[tuple[Value, tuple[int, ...]], Operation] = {}
        for one in program.operations:
            for value in one.operands:
                self._readers[value].append(one)
            if isinstance(one.op, RunningMoments):
                self._running[self._unwidened(one.operands[0]), one.op.axes] = one

    def fuse(self, norm: Operation) -> None:
        op, (x, *pooled) = norm.op, norm.operands
        assert isinstance(op, BatchNorm | Normalize)
        channels, wide = other_axes(x.type.ndim, op.axes), _wide(x.type.dtype)
        if len(channels) != 1 or not x.type.size:
            return
        running = None if pooled else self._running_after(norm, op.axes)
        chain = _Chain(self, norm, running)
        per_channel = kept_as_ones(x.type.shape, op.axes)
        weight, bias = chain.take(Multiply(), per_channel), chain.take(Add(), per_channel)
        residual, before = chain.take(Add(), x.type.shape), chain.last
        chain.take(Relu())

        order, width = (*op.axes, *channels), x.type.shape[channels[0]]
        out = Replacement(chain.last, "norm")

        def vector(value: Value | None, absent: int) -> Value:
            if value is None:
                return out.emit(Constant(np.full(width, absent, wide)))[0]
            return out.emit(Reshape((width,)), _cast(out, self._before_cast(value, wide), wide))[0]

        images = [out.emit(Transpose(order), value)[0] for value in (x, residual) if value]
        operands = images[0], vector(weight, 1), vector(bias, 0), *pooled, *images[1:]
        y, *moments = out.emit(_fused(op, relu=chain.last is not before), *operands)
        out.give(Transpose(tuple(map(order.index, range(len(order))))), y, chain.last.results[0])
        self.changed[chain.last] = out.operations
        if running:
            later = max(running, chain.last, key=self._positions.__getitem__)
            self.changed[running] = []
            self.changed[later] += _moved(running, moments[0], x.type.size // width)

    def sole_reader(self, value: Value, running: Operation | None) -> Operation | None:
        """Statistics are moved after the joined op, so it must precede whatever reads them."""
        if len(self._readers[value]) != 1 or value in self._kept:
            return None
        (reader,) = self._readers[value]
        waiting = (
            one for new in (running.results if running else ()) for one in self._readers[new]
        )
        is_in_time = all(self._positions[reader] < self._positions[one] for one in waiting)
        return reader if is_in_time and reader not in self.changed else None

    def _running_after(self, norm: Operation, axes: tuple[int, ...]) -> Operation | None:
        """The update of running statistics that the norm's own moments can serve."""
        (x,) = norm.operands
        running = self._running.pop((self._unwidened(x), axes), None)
        if running is None or self._positions[running] < self._positions[norm]:
            return None
        is_as_wide = all(_wide(v.type.dtype) == _wide(x.type.dtype) for v in running.results)
        return running if is_as_wide else None

    def _before_cast(self, value: Value, *dtypes: DType) -> Value:
        maker = self._makers.get(value)
        if maker and isinstance(maker.op, Cast) and maker.operands[0].type.dtype in dtypes:
            return maker.operands[0]
        return value

    def _unwidened(self, value: Value) -> Value:
        return value if value.type.dtype in HALVES else self._before_cast(value, *HALVES)


class _Chain:
    """A norm and the operations after it, each of which alone reads the one before."""

    def __init__(self, fusion: _Fusion, norm: Operation, running: Operation | None) -> None:
        self._fusion, self._running, self.last = fusion, running, norm

    def take(self, op: Op, shape: tuple[int, ...] | None = None) -> Value | None:
        """Go on through `op`, if it comes next, and give its other operand, which has `shape`."""
        (value,) = self.last.results
        reader = self._fusion.sole_reader(value, self._running)
        if reader is None or reader.op != op:
            return None
        other = next((one for one in reader.operands if one != value), None)
        if other and other.type.shape != shape:
            return None
        self._fusion.changed[self.last], self.last = [], reader
        return other


def _moved(running: Operation, moments: Value, count: int) -> list[Operation]:
    op, out = running.op, Replacement(running, "norm")
    assert isinstance(op, RunningMoments)
    moved = MovedMoments.of(op, count)
    olds = [_cast(out, value, moments.type.dtype) for value in running.operands[1:]]
    for new, result in zip(out.emit(moved, moments, *olds), running.results, strict=True):
        out.give(Identity() if new.type == result.type else Cast(result.type.dtype), new, result)
    return out.operations
