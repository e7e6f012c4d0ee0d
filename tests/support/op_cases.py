"""At least one awkward use of every op, for the suites that check ops on any device."""

import math
from dataclasses import dataclass

import numpy as np

from distrt import ops
from distrt.ir.arrays import HOST
from distrt.ir.division import Division
from distrt.ir.layout import Shard
from distrt.ir.op import Op
from distrt.ir.program import Program, Value
from distrt.ir.types import TensorType
from distrt.opset import activations as act
from distrt.opset import (
    channels,
    class_shares,
    conv,
    index,
    moments,
    norms,
    ordering,
    pool,
    reduce,
    shape,
    softmax,
    special,
    transcendental,
)
from distrt.opset import elementwise as ew
from distrt.opset.checks import Check, Checked
from distrt.opset.custom import Custom, OpMetaInfo
from distrt.opset.dropout import Dropout, Uniform
from distrt.opset.fused import Fused, Step
from distrt.opset.grouped import GroupedMatMul, GroupedOuter, GroupsEndingAt
from distrt.opset.linalg import AddProduct, Determinant, Inverse, MatMul
from distrt.opset.packed import PackedMatMul, Packing, Unpack
from distrt.opset.paged import PagedAttention
from distrt.opset.pieces import OnlyAt, RowIndices
from distrt.opset.recurrent import GATES, Recurrence, RecurrenceGrad
from distrt.opset.sampling import Sample
from distrt.opset.shares import LocalIndices, ShareIndices
from distrt.opset.widened import Widened
from distrt.opset.window import Window
from distrt.tracing.blocks import Cond, While, WhileGrad
from distrt.tracing.custom_gradient import CustomGradient
from distrt.tracing.trace import Trace

_RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    """An op and operands for it. `smooth` is false where finite differences say nothing."""

    op: Op
    operands: tuple
    smooth: bool = True

    @property
    def any_float(self):
        """Whether the op takes floats of any width. A program that an op holds has fixed types."""
        return not isinstance(self.op, Cond | While | WhileGrad | CustomGradient)

    def arrays(self, dtype=np.float64):
        """Fresh copies of the operands, with floats of `dtype` if the op takes any."""
        dtype = dtype if self.any_float else np.float64
        return [x.astype(dtype if x.dtype.kind == "f" else x.dtype) for x in self.operands]

    def __str__(self):
        shapes = ",".join("x".join(map(str, x.shape)) or "scalar" for x in self.operands)
        return f"{self.op.name}({shapes})"


def case(op, *operands, smooth=True):
    return Case(op, tuple(map(np.asarray, operands)), smooth)


def normal(*sizes):
    return _RANDOM.normal(size=sizes)


def between(low, high, *sizes):
    return _RANDOM.uniform(low, high, sizes)


def integers(low, high, *sizes):
    return _RANDOM.integers(low, high, sizes)


def flags(*sizes):
    return _RANDOM.random(sizes) < 0.5


def _results(op, *operands):
    """Random arrays of the types of an op's results."""
    return [normal(*t.shape) for t in op.result_types([TensorType.of(x) for x in operands])]


def _elementwise():
    anywhere = [ew.Identity, ew.Negative, ew.Abs, ew.Sign, ew.Floor, ew.Exp, ew.Sin, ew.Cos, ew.Erf]
    anywhere += [special.Sinh, special.Cosh, special.Arcsinh, special.Expm1]
    anywhere += [special.Ceil, special.Round, special.Trunc]
    anywhere += [act.Relu, act.Tanh, act.Sigmoid, act.Silu, act.Gelu, act.GeluTanh]
    for kind in anywhere:
        yield case(kind(), 2 * normal(3, 4))
    for kind in (special.Tan, special.Arcsin, special.Arccos, special.Arctanh, special.Log1p):
        yield case(kind(), between(-0.9, 0.9, 3, 4))
    for kind in (ew.Log, ew.Sqrt, special.Arccosh):
        yield case(kind(), between(1.1, 4, 3, 4))
    for function in transcendental.SLOPES:
        yield case(transcendental.Special(function), between(0.1, 0.9, 3, 4))
    yield case(transcendental.Zeta(3), between(1.1, 4, 3, 4))
    binary = [ew.Add, ew.Subtract, ew.Multiply, ew.Divide, ew.FloorDivide, ew.Remainder]
    for kind in (*binary, ew.Maximum, ew.Minimum, special.Arctan2, special.Logaddexp):
        yield case(kind(), normal(3, 1, 4), between(0.5, 2, 2, 1) * [[1], [-1]])
    for kind in (ew.Add, ew.Multiply, ew.FloorDivide, ew.Remainder, ew.Power):
        yield case(kind(), integers(-9, 9, 3, 4), integers(1, 4, 4))
    for kind in (ew.Equal, ew.NotEqual, ew.Less, ew.LessEqual):
        yield case(kind(), normal(3, 4).round(), normal(4).round())
    for kind in (ew.And, ew.Or, ew.Xor):
        yield case(kind(), flags(3, 4), flags(4))
        yield case(kind(), integers(-9, 9, 3, 4), integers(0, 9, 3, 1))
    yield case(ew.Not(), flags(3, 4))
    yield case(ew.Add(), normal(), normal())
    yield case(ew.Multiply(), normal(0, 3), normal(3))
    yield case(ew.Power(), between(0.5, 2, 3, 4), normal(4))
    yield case(ew.Where(), flags(3, 1), normal(3, 4), normal())
    yield case(ew.StopGradient(), normal(3, 4), smooth=False)
    yield case(ew.Cast(np.dtype(np.float64)), normal(3, 4))
    yield case(ew.Cast(np.dtype(np.int32)), 3 * normal(3, 4))
    yield case(act.ActivationGrad(act.Gelu()), normal(3, 4), normal(3, 4), normal(4))
    yield case(act.Epilogue(act.Silu()), normal(2, 3, 4), normal(4), normal(2, 3, 4))
    yield case(act.Epilogue(None), normal(3, 4), normal(4), normal(3, 4))
    steps = Step(ew.Less(), (0, 1)), Step(ew.Multiply(), (0, 0)), Step(ew.Where(), (2, 3, 1))
    yield case(Fused(steps), normal(3, 4), normal(4))


def _shapes():
    yield case(shape.Constant(integers(0, 9, 2, 3)))
    yield case(shape.Reshape((6, 4)), normal(2, 3, 4))
    yield case(shape.Reshape((3, 2, 1, 4)), normal(6, 4))
    yield case(shape.Transpose((2, 0, 1)), normal(2, 3, 4))
    yield case(shape.Broadcast((2, 3, 4)), normal(3, 1))
    yield case(shape.Slice(1, range(4, -1, -2)), normal(3, 5))
    yield case(shape.Slice(0, range(2, 2)), normal(3, 5))
    yield case(shape.Spread(1, range(5, 0, -2), 7), normal(2, 3))
    yield case(shape.Concat(1, 3), normal(3, 2), normal(3, 0), normal(3, 4))
    yield case(RowIndices(Shard(0, 2, 3), batch=5, rows=2), [7, 1])
    yield case(OnlyAt(1), normal(3), np.zeros(3), [7, 1])
    yield case(ShareIndices(Division(0, 3, (2, 1), 2), count=2), 1)
    yield case(LocalIndices(5, from_end=True, count=2), [0, 2, -2, 4], 2)
    yield case(Check("none may be set", expected=False), np.zeros((4, 3), bool))
    yield case(Checked(), np.arange(12.0).reshape(4, 3), True)
    grid = np.arange(12.0).reshape(4, 3)
    yield case(ew.GradientGate(), grid, np.ones(2))
    seed = Value("seed", TensorType.of(grid))
    yield case(CustomGradient(1, Program((seed,), (), (), (seed,))), grid, -grid, smooth=False)


def _reductions():
    yield case(reduce.Sum((0, 2)), normal(2, 3, 4))
    yield case(reduce.Sum((1,)), normal(3, 0))
    yield case(reduce.Sum((0,)), integers(-9, 9, 3, 2))
    yield case(reduce.Extreme("max", (1,)), normal(2, 3, 4))
    yield case(reduce.Extreme("min", (0, 2)), normal(2, 3, 4))
    yield case(reduce.ArgExtreme("argmax", 1), normal(3, 4).round())
    yield case(reduce.Cumsum(1), normal(2, 3, 4))
    yield case(special.Cumprod(1), normal(3, 4) * [[1, 1, 1, 1], [1, 0, 1, 1], [0, 1, 0, 1]])
    yield case(ordering.Argsort(1), normal(3, 6).round())
    yield case(ordering.Argsort(0, descending=True), normal(6, 3).round())


def _indexing():
    picks = integers(-4, 4, 3, 6)  # with repeats
    yield case(index.Take(1), normal(2, 4, 3), integers(-4, 4, 2, 3))
    yield case(index.Take(0, from_end=False), normal(5, 3), integers(0, 5))
    yield case(index.TakeGrad(1, 4), normal(2, 3, 6, 2), picks)
    yield case(index.TakeAlong(1), normal(3, 4), picks)
    yield case(index.AddAlong(1), normal(3, 4), picks, normal(3, 6))
    yield case(ordering.LastWriter(1, 4), picks)
    yield case(ordering.CombineAlong("maximum", 1), normal(3, 4), picks, normal(3, 6))
    yield case(ordering.CombineAlong("minimum", 0), normal(4, 3), picks.T, normal(6, 3))
    yield case(ordering.CombineAlong("multiply", 1), normal(3, 4), picks, normal(3, 6).round())


def _products():
    yield case(MatMul(), normal(2, 3, 4), normal(4, 5))
    yield case(MatMul(False, True), normal(2, 3, 4), normal(5, 4))
    yield case(MatMul(True, False), normal(2, 1, 4, 3), normal(3, 4, 2))
    yield case(MatMul(True, True), normal(4, 3), normal(2, 5, 4))
    yield case(MatMul(), normal(3, 0), normal(0, 2))
    yield case(AddProduct(MatMul(False, True)), normal(2, 3, 5), normal(2, 3, 4), normal(5, 4))
    groups = np.array([[3, 0, 4], [0, 3, 1]])  # group 2 is empty, and 4 is no group
    yield case(GroupedMatMul(), normal(2, 3, 4), normal(4, 4, 5), groups)
    yield case(GroupedMatMul(transposed=True), normal(6, 3), normal(4, 2, 3), groups.ravel())
    yield case(GroupedOuter(4), normal(2, 3, 4), normal(2, 3, 5), groups)
    yield case(GroupsEndingAt(7), np.array([2, 2, 5], np.int32))
    for op, x, filters in [
        (conv.Conv(Window((3,), (2,), ((2, 0),), (2,))), normal(3, 2, 9), 3),
        (conv.Conv(Window((2, 3), (1, 2), ((0, 1), (2, -1)), (2, 1)), 2), normal(2, 4, 4, 5), 6),
        (conv.Conv(Window((3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1)), 3), normal(2, 3, 3, 2), 3),
        (conv.Conv(Window((1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))), normal(2, 3, 2, 3), 2),
        (
            conv.Conv(Window((2, 1, 2), (2, 1, 1), ((0, 0),) * 3, (1,) * 3)),
            normal(2, 1, 5, 2, 3),
            2,
        ),
    ]:
        weight = normal(filters, x.shape[1] // op.groups, *op.window.kernel)
        (dy,) = _results(op, x, weight)
        yield case(op, x, weight)
        yield case(conv.ConvInputGrad(op, x.shape[2:]), dy, weight)
        yield case(conv.ConvWeightGrad(op), dy, x)


def _pools():
    window, x = Window((3, 2), (2, 1), ((1, 1), (0, 1)), (1, 2)), normal(2, 3, 5, 4)
    (dy,) = _results(pool.MaxPool(window), x)
    yield case(pool.MaxPool(window), x)
    yield case(pool.MaxPool(window), integers(-9, 0, 2, 1, 5, 4))
    yield case(pool.MaxPoolGrad(window), dy, pool.MaxPool(window).compute(np, x), x)
    yield case(pool.SumPool(window), x)
    yield case(pool.SumPoolGrad(window, x.shape[2:]), dy)


def _channels():
    window, x = Window((2,), (1,), ((1, 0),), (1,)), normal(2, 3, 4)
    yield case(channels.ChannelsLast(conv.Conv(window)), x, normal(5, 3, 2))
    dy, weight, pair = normal(2, 3, 4), normal(4), between(1, 2, 2, 4)
    # The moments carry no gradient, so whole models in tests/gpu check that of the first result.
    yield case(channels.ChannelNorm(1e-3, False), x, weight, normal(4), smooth=False)
    yield case(channels.ChannelNorm(1e-3, True), x, weight, normal(4), dy, smooth=False)
    yield case(channels.ChannelNormSums(1e-3), dy, x, pair)
    yield case(channels.ChannelNormGrad(1e-3), dy, x, pair, weight, normal(4), normal(4))
    yield case(channels.MovedMoments(0.9, 1.2), pair, normal(4), np.ones(4), smooth=False)
    # These gradients need the other replicas, so whole models check them.
    context = np.array([0, 0])
    pooled = channels.PooledChannelNorm(1e-3, True, 12, 2)
    yield case(pooled, x, weight, normal(4), pair, context, dy, smooth=False)
    yield case(moments.Normalize((0, 1), 1e-3, 12, 2), x, pair, context, smooth=False)
    yield case(moments.Moments((0, 2)), x)
    yield case(moments.PooledMoments(7), between(1, 2, 3, 2, 4))
    yield case(moments.NormalizeSums((0, 1), 1e-3), dy, x, pair)
    yield case(moments.NormalizeGrad((0, 1), 1e-3, 12), dy, x, pair, normal(2, 4))


def _layers():
    x, dy, weight = normal(2, 3, 4), normal(2, 3, 4), normal(4)
    for center in (True, False):
        yield case(norms.LayerNorm(1e-3, center), x, weight, normal(4))
        yield case(norms.LayerNormGrad(1e-3, center), dy, x, weight)
        yield case(norms.LayerNormWeightGrad(1e-3, center), dy, x)
    yield case(norms.Standardize((2,), 1e-3), x)
    yield case(norms.BatchNorm((0, 2), 1e-3), x)
    yield case(norms.StandardizeGrad((0, 2), 1e-3), dy, x)
    yield case(norms.RunningMoments((0, 2), 0.9, True), x, normal(3), np.ones(3), smooth=False)
    yield case(softmax.Softmax(1), x)
    yield case(softmax.LogSoftmax(2), 30 * x)
    yield case(softmax.SoftmaxGrad(1), dy, between(0, 1, 2, 3, 4))
    labels = [[0, -100, 3], [2, 2, -100]]
    yield case(softmax.CrossEntropy(-100), x, labels)
    yield case(softmax.CrossEntropyGrad(-100), normal(2, 3), x, labels)
    yield case(softmax.CrossEntropyGradAndLoss(-100), x, normal(2, 3), labels)
    yield case(softmax.PaddedCrossEntropyGrad(-100, 7), normal(2, 3), x, labels)
    yield case(class_shares.PlacesInShare(-100, 14, 7, 3), [[0, -100, 6], [9, 10, 5]], 1)
    places, rows = [[0, -2, 3], [-1, 2, -1]], (2, 3)
    yield case(class_shares.ShareTotals(), x, places)
    yield case(class_shares.ShareExponentials(), x, places)
    everyones = between(0, 3, 4, *rows, 3)
    yield case(class_shares.JoinTotals(), everyones[1], everyones, places)
    yield case(class_shares.ShareGrad(3), x, normal(*rows), places, normal(*rows), normal(*rows))
    yield case(class_shares.ShareGradOfExponentials(), x, normal(*rows), places, normal(*rows))
    yield case(Widened(norms.LayerNormWeightGrad(1e-3, True)), dy, x)
    yield case(Dropout(0.4, site=3), x, [-12345, 0])


def _attention():
    q, k, v, dy = normal(2, 2, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 2), normal(2, 2, 3, 2)
    mask = np.where(flags(2, 1, 3, 5), -math.inf, normal(2, 1, 3, 5))
    mask[0, 0, 1] = -math.inf  # a query that sees no key
    causal, masked = softmax.Attention(0.5, True), softmax.Attention(0.5, False)
    yield case(causal, q, k, v)
    yield case(masked, q, k, v, mask)
    yield case(softmax.AttentionGrad(causal), dy, q, k, v)
    yield case(softmax.AttentionGrad(masked), dy, q, k, v, mask)
    y = causal.compute(HOST, q, k, v)
    yield case(softmax.AttentionGradGivenOutput(causal), y, dy, q, k, v)
    yield case(softmax.AttentionScoresGrad(masked), dy, q, k, v, mask)
    dropping = softmax.Attention(0.5, False, Dropout(0.4, site=3))
    yield case(dropping, q, k, v, [-12345, 0])
    yield case(dropping, q, k, v, mask, [-12345, 0])


def _generation():
    q, k, v = normal(5, 2, 3, 4), normal(5, 2, 4), normal(5, 2, 2)
    places = [0, 1, 2, -1, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 1], [2, 0, 1]
    yield case(PagedAttention(0.5, "cache", 3), q, k, v, *places)
    yield case(PagedAttention(0.5, "cache", 3, 0.7, True), q, k, v, *places, normal(2, 3))
    settings = [[0, 9, 1, 0.5], [1, 9, 1, 0.25], [0.5, 3, 1, 0.75], [2, 9, 0.5, 0.875]]
    yield case(Sample(), normal(4, 9), settings)


def _recurrences():
    for kind, reverse in [("lstm", False), ("gru", True), ("tanh", True), ("relu", False)]:
        op, width = Recurrence(kind, reverse), 2 * GATES[kind]
        state = [normal(3, 2) for _ in range(1 + (kind == "lstm"))]
        operands = normal(4, 3, width), normal(width, 2), normal(width), np.array([4, 0, 2]), *state
        yield case(op, *operands)
        yield case(RecurrenceGrad(op), *_results(op, *operands), *operands)


def _traced(kind, function, *operands):
    """The one op of `kind` that `function` applies. It must read its arguments in their order."""
    with Trace() as trace:
        function(*(trace.input(f"x{n}", TensorType.of(x)) for n, x in enumerate(operands)))
    (op,) = (o.op for o in trace.builder.operations if isinstance(o.op, kind))
    return op


def _control():
    def branch(flag, x, weight):
        return ops.cond(flag, lambda: [ops.tanh(x @ weight), x.argmax()], lambda: [x * x, 0])

    def loop(x, turn, weight):
        return ops.while_loop(
            lambda x, turn: turn < 3, lambda x, turn: [ops.tanh(x @ weight), turn + 1], [x, turn]
        )

    def loop_gradient(*inputs):
        return turns.vjp((inputs[1], inputs[2]), None, *inputs)

    x, weight, true, zero = normal(2, 3), normal(3, 3), np.array(True), np.array(0)
    choice, turns = _traced(Cond, branch, true, x, weight), _traced(While, loop, x, zero, weight)
    for flag in (True, False):
        yield case(choice, flag, x, weight)
        yield case(turns, flag, x, zero, weight)
    backward = _traced(WhileGrad, loop_gradient, true, x, zero, weight)
    yield case(backward, true, x, zero, weight, normal(2, 3))


def _matrices_and_noise():
    for op in (Inverse(), Determinant()):
        yield case(op, normal(4, 3, 3) / 3 + 2 * np.eye(3))
    yield case(Uniform((2, 3), site=1), np.array([5, 0]))


def _parts():
    picks = integers(-4, 4, 3, 6)
    along, one = index.TakeAlongGrad(1, 4), index.TakeGrad(1, 4)
    yield case(along, normal(3, 6), picks)
    yield case(one, normal(3), -1)
    parts = (along, 2), (shape.Spread(0, range(2, -1, -2), 3), 1), (one, 2)
    yield case(index.SumOfParts(parts), normal(3, 6), picks, normal(2, 4), normal(3), 2)


def _packed():
    def stored(packing, *rows, zeros=False):
        codes = integers(0, 256, *rows, packing.row_bytes + 1).astype(np.uint8)
        sizes = packing.scales_shape(codes.shape)
        return codes, *(integers(1, 9, *sizes) / 64 for _ in range(1 + zeros))

    nibbles, columns = Packing(4, 5, (1, 2)), Packing(8, 3, (4, 1), signed=True, zero=-3)
    yield case(Unpack(nibbles), *stored(nibbles, 2, 4, zeros=True))
    yield case(Unpack(columns), *stored(columns, 6))
    yield case(PackedMatMul(nibbles, True), normal(2, 3, 5), *stored(nibbles, 4, zeros=True))
    yield case(PackedMatMul(columns), normal(4, 6), *stored(columns, 6))
    yield case(PackedMatMul(None), normal(4, 3), integers(-9, 9, 3, 2) / 4)


def _custom():
    forward = OpMetaInfo("cube", ("X",), ("Y",), kernel_fn=lambda x: [x * x * x], rowwise=True)
    backward = OpMetaInfo(
        "cube_grad", ("X", "Y@GRAD"), ("X@GRAD",), kernel_fn=lambda x, dy: [3 * x * x * dy]
    )
    yield case(Custom((forward, backward), rows=(True,)), normal(3, 4))


_GROUPS = [_elementwise, _shapes, _reductions, _indexing, _products, _pools, _channels, _layers]
_GROUPS += [_attention, _recurrences, _control, _custom, _matrices_and_noise, _parts, _packed]
_GROUPS += [_generation]
CASES = [one for group in _GROUPS for one in group()]
