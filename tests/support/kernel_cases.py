"""Cases that hold any backend's kernels against the plain forms of the ops."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from distrt.ir.arrays import HOST
from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.types import TensorType
from distrt.kernels.backend import ALIGNMENT, Site, Workspace, bind
from distrt.opset import (
    activations,
    class_shares,
    conv,
    elementwise,
    index,
    moments,
    norms,
    pool,
    shape,
    softmax,
)
from distrt.opset.dropout import Dropout
from distrt.opset.fused import FUSIBLE, Fused, Step
from distrt.opset.grouped import GroupedMatMul, GroupedOuter
from distrt.opset.linalg import AddProduct, MatMul
from distrt.opset.packed import PackedMatMul, Unpack
from distrt.opset.paged import PagedAttention
from distrt.opset.quantise import scheme
from distrt.opset.reduce import Sum
from distrt.opset.sampling import Sample
from distrt.opset.updates import AdamRule, SgdRule
from distrt.opset.window import Window

LAYOUTS = ("dense", "padded", "transposed", "stepped", "reversed", "repeated")
SPECIAL_VALUES = (np.nan, -np.nan, np.inf, -np.inf)
RULES = (
    SgdRule(0, 0),
    SgdRule(0.9, 0.1),
    SgdRule(0.8, 0.1, nesterov=True),
    AdamRule(0.9, 0.999, 1e-8, 0, decoupled=False),
    AdamRule(0.9, 0.999, 1e-8, 0.1, decoupled=False),
    AdamRule(0.8, 0.9, 1e-3, 0.1, decoupled=True),
)
_GUARD = 0xFF  # as a float it is NaN, so reading outside an operand shows in the result


@dataclass(frozen=True)
class Case:
    """An op and its operands. A shape stands for random floats, and an array for itself."""

    op: Op
    operands: tuple
    dtype: str = "float32"
    spread: float = 1.0  # of the random values
    tolerance: float = 2e-5
    special: bool = True  # whether NaN and infinities must spread as in the plain form
    finite: tuple = ()  # the operands for which that is not promised

    def arrays(self, seed=0):
        rng = np.random.default_rng(seed)
        return [
            np.asarray(rng.standard_normal(item) * self.spread).astype(self.dtype)
            if isinstance(item, tuple)
            else item.copy()
            for item in self.operands
        ]

    @property
    def is_empty(self):
        return any(array.size == 0 for array in self.arrays())

    def __str__(self):
        shapes = ("x".join(map(str, getattr(item, "shape", item))) for item in self.operands)
        return f"{self.op}-{self.dtype}-{'-'.join(shapes)}".replace(" ", "")


def case(op, *operands, **settings):
    return Case(op, operands, **settings)


def _view(sizes, layout):
    """A view in `layout`, and how many elements its buffer needs."""
    if not sizes or 0 in sizes or layout == "dense":
        return View.dense(sizes), int(np.prod(sizes))
    dense, count = View.dense(sizes).strides, int(np.prod(sizes))
    if layout == "padded":
        wider = (*sizes[:-1], sizes[-1] + 3)
        return View(sizes, View.dense(wider).strides, 1), int(np.prod(wider))
    if layout == "transposed":
        order = [*range(len(sizes) - 2), *reversed(range(len(sizes))[-2:])]
        strides = View.dense(tuple(sizes[axis] for axis in order)).strides
        return View(sizes, tuple(strides[axis] for axis in order)), count
    if layout == "stepped":
        return View(sizes, tuple(2 * stride for stride in dense)), 2 * count
    if layout == "reversed":
        return View(sizes, tuple(-stride for stride in dense), count - 1), count
    return View(sizes, (0, *dense[1:])), count


def _guarded(backend, sizes, dtype, layout="dense"):
    """An array between two margins, and the bytes of those margins."""
    view, count = _view(sizes, layout)
    buffer = backend.allocate(count * dtype.itemsize + 2 * ALIGNMENT)
    backend.upload(buffer, np.full(buffer.size, _GUARD, np.uint8))
    return backend.window(buffer, ALIGNMENT, dtype, view), (buffer[:ALIGNMENT], buffer[-ALIGNMENT:])


def place(backend, array, layout="dense"):
    """`array` on the device. The layout "repeated" keeps only its first row, with stride zero."""
    target, _ = _guarded(backend, array.shape, array.dtype, layout)
    if layout == "repeated" and array.ndim and array.size:
        backend.upload(target[:1], array[:1])
    else:
        backend.upload(target, array)
    return target


def run(backend, op, operands, start=None):
    """Bind `op` and run it twice. Returns its results, and whether a kernel took it.

    With `start`, the op accumulates into that array.
    """
    kinds = op.result_types([TensorType.of(array) for array in operands])
    guarded = [_guarded(backend, kind.shape, kind.dtype) for kind in kinds]
    results = [array for array, _ in guarded]
    calls = bind(op, Site(backend, Workspace(backend), operands, results, start is not None))
    for _ in range(2):  # the second run meets what the first left behind
        if start is not None:
            backend.upload(results[0], start)
        for call in calls:
            call()
        backend.finish()
    for _, margins in guarded:
        assert all((backend.download(margin) == _GUARD).all() for margin in margins)
    is_plain = any(op is argument for call in calls for argument in getattr(call, "args", ()))
    return [backend.download(array) for array in results], not is_plain


def check(backend, case, layout="dense", special=None, accumulate=False, poisoned=0):
    """Compare the backend's results with the plain ones, and return whether a kernel ran.

    `special` replaces one element of operand number `poisoned`.
    """
    arrays = case.arrays()
    if special is not None:
        arrays[poisoned].flat[arrays[poisoned].size // 3] = special
    operands = [place(backend, array, layout) for array in arrays]
    arrays = [backend.download(array) for array in operands]
    with np.errstate(all="ignore"):
        expected = case.op.evaluate(HOST, arrays)
        start = None
        if accumulate:
            start = (np.arange(expected[0].size) % 5).astype(expected[0].dtype)
            start = start.reshape(expected[0].shape)
            expected = [expected[0] + start]
        results, is_fast = run(backend, case.op, operands, start)
    for actual, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind == "f" and case.tolerance:
            is_double = wanted.dtype == np.float64 and not isinstance(case.op, moments.Moments)
            tolerance = 1e-12 if is_double else case.tolerance
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            assert_allclose(actual, wanted, tolerance, tolerance * scale / 4, strict=True)
        else:
            assert_array_equal(actual, wanted, strict=True)
    for operand, array in zip(operands, arrays, strict=True):
        assert_array_equal(backend.download(operand), array, "an operand was overwritten")
    return is_fast


def check_update(backend, rule, size, dtype="float32", special=None):
    """Compare three of the backend's updates with the rule's own."""
    rng = np.random.default_rng(size)
    expected = [rng.standard_normal(size).astype(dtype)]
    expected += [np.zeros(size, dtype) for _ in range(rule.moments)]
    weight, *state = (place(backend, array) for array in expected)
    for step, scale in enumerate((1.0, 0.25, 1), 1):
        grad = rng.standard_normal(size).astype(dtype)
        if special is not None:
            grad[step] = special
        with np.errstate(all="ignore"):
            rule.apply(HOST, 0.1, step, expected[0], grad * scale, *expected[1:])
            backend.update(rule, 0.1, step, scale, weight, place(backend, grad), state)
    for actual, wanted in zip((weight, *state), expected, strict=True):
        assert_allclose(backend.download(actual), wanted, rtol=1e-5, atol=1e-6)


def _integers(sizes, low, high, dtype="int64"):
    return np.asarray(np.random.default_rng(1).integers(low, high, sizes)).astype(dtype)


def _grouped_products():
    for groups, depth, columns in [
        (np.array([[3, 0, 4], [0, 3, 1]], "int32"), 8, 12),  # group 2 is empty, and 4 is no group
        (_integers(9, 0, 4), 1, 5),
        (np.array(2), 19, 1),
        (_integers(0, 0, 4), 3, 2),
        (_integers(3, 0, 4), 0, 2),
    ]:
        x, y = (*groups.shape, depth), (*groups.shape, columns)
        yield case(GroupedMatMul(), x, (4, depth, columns), groups)
        yield case(GroupedMatMul(transposed=True), x, (4, columns, depth), groups)
        yield case(GroupedOuter(4), x, y, groups)


def _products():
    pairs = [
        ((5, 7), (7, 3)),
        ((1, 9), (9, 1)),
        ((6, 1), (1, 4)),
        ((1, 70), (70, 90)),
        ((33, 65), (65, 129)),
        *(((rows, 64), (64, 32)) for rows in (1, 8, 11, 15)),
        ((5, 272), (272, 64)),
        ((2, 3, 5, 7), (7, 4)),
        ((5, 7), (1, 1, 7, 4)),
        ((5, 7), (3, 7, 4)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((2, 3, 1, 4, 5), (3, 2, 5, 6)),
        ((0, 4), (4, 3)),
        ((3, 0), (0, 2)),
        ((0, 3, 4), (4, 2)),
    ]
    for (a, b), flip_a, flip_b in itertools.product(pairs, (False, True), (False, True)):
        a = (*a[:-2], a[-1], a[-2]) if flip_a else a
        b = (*b[:-2], b[-1], b[-2]) if flip_b else b
        for dtype in ("float32", "float64"):
            yield case(MatMul(flip_a, flip_b), a, b, dtype=dtype, tolerance=1e-4)
    yield case(MatMul(True, False), (130, 256), (130, 7), tolerance=1e-4)
    yield case(AddProduct(MatMul(False, True)), (2, 9, 40), (2, 9, 8), (40, 8), tolerance=1e-4)
    yield case(AddProduct(MatMul()), (3, 2), (3, 0), (0, 2))


def _activations():
    names = ("Relu", "Tanh", "Sigmoid", "Silu", "Gelu", "GeluTanh")
    functions = [getattr(activations, name)() for name in names]
    for function, sizes in itertools.product([None, *functions], [(2, 3, 37), (5, 1), (0, 4)]):
        yield case(activations.Epilogue(function), sizes, sizes[-1:], spread=2)
        yield case(activations.Epilogue(function), sizes, sizes[-1:], sizes, spread=2)
        if function:
            yield case(activations.ActivationGrad(function), sizes, sizes, sizes[-1:], spread=2)
    for function, sizes in itertools.product(functions, [(), (3, 701), (4, 0)]):
        yield case(function, sizes, spread=3)
        yield case(activations.ActivationGrad(function), sizes, sizes, spread=3)


def _sums():
    for count in range(5):
        for axes in itertools.combinations(range(4), count):
            yield case(Sum(axes), (3, 4, 5, 37))
    yield case(Sum((0, 2, 4)), (2, 3, 2, 3, 2))
    yield case(Sum((0,)), (0, 3))
    yield case(Sum((1,)), (0, 3))
    yield case(Sum(()), ())
    yield case(Sum((0,)), (9, 3), dtype="float64")
    yield case(Sum((1,)), (9, 3), dtype="int32", spread=100)


def _softmaxes():
    for sizes, axis in [((3, 77), 1), ((2, 5, 3), 1), ((4, 1), 1), ((9,), 0), ((2, 0), 1)]:
        yield case(softmax.Softmax(axis), sizes, spread=10)
        yield case(softmax.LogSoftmax(axis), sizes, spread=100)
        yield case(softmax.SoftmaxGrad(axis), sizes, sizes)
    for sizes, ignored, dtype in [
        ((2, 9, 77), -100, "int64"),
        ((30, 3), 1, "uint8"),
        ((4, 1), -1, "int32"),
        ((5,), -100, "int64"),
        ((0, 5), -100, "int64"),
    ]:
        labels = _integers(sizes[:-1], 0, sizes[-1], dtype)
        labels.reshape(-1)[1::4] = ignored
        yield case(softmax.CrossEntropy(ignored), sizes, labels, spread=5)
        yield case(softmax.CrossEntropyGrad(ignored), sizes[:-1], sizes, labels, spread=5)
        yield case(softmax.CrossEntropyGradAndLoss(ignored), sizes, sizes[:-1], labels, spread=5)
        places, rows = _integers(sizes[:-1], -2, sizes[-1], "int64"), sizes[:-1]
        # Where a row has a NaN, only some of its totals must be NaN.
        yield case(class_shares.ShareTotals(), sizes, places, spread=5, special=False)
        yield case(class_shares.ShareExponentials(), sizes, places, spread=5, special=False)
        yield case(class_shares.ShareGradOfExponentials(), sizes, rows, places, rows)


def _norms():
    for sizes, center in itertools.product([(2, 3, 77), (5,), (0, 4), (3, 0)], (True, False)):
        yield case(norms.LayerNorm(1e-5, center), sizes, sizes[-1:], sizes[-1:])
        yield case(norms.LayerNormGrad(1e-5, center), sizes, sizes, sizes[-1:])
        yield case(norms.LayerNormWeightGrad(1e-5, center), sizes, sizes)
    for sizes, axes in [
        ((3, 4, 5, 9), (0, 2, 3)),
        ((3, 4, 5, 9), (2, 3)),
        ((3, 4, 5, 9), (0, 1, 2)),
        ((3, 4, 5, 9), (1, 3)),
        ((2, 3, 2, 3, 2), (0, 2, 4)),
        ((7, 3), (0,)),
        ((0, 3), (0,)),
    ]:
        yield case(norms.Standardize(axes, 1e-5), sizes)
        yield case(norms.BatchNorm(axes, 1e-3), sizes)
        yield case(norms.StandardizeGrad(axes, 1e-5), sizes, sizes)
        if axes == (0, 2, 4):
            continue  # replicas leave such scattered axes to the plain forms
        kept = [size for axis, size in enumerate(sizes) if axis not in axes]
        pair = np.random.default_rng(0).uniform(0.5, 1, (2, *kept)).astype(np.float32)
        yield case(moments.Moments(axes), sizes, special=False)  # an infinite mean may be NaN
        yield case(moments.Normalize(axes, 1e-3, 50, 2), sizes, pair, np.array([0, 0]))
        yield case(moments.NormalizeSums(axes, 1e-3), sizes, sizes, pair)
        yield case(moments.NormalizeGrad(axes, 1e-3, 50), sizes, sizes, pair, pair.shape)
    for sizes in [(3, 2, 4, 5), (2, 2)]:
        yield case(moments.PooledMoments(7), sizes, dtype="float64", special=False)
    for unbiased in (False, True):
        yield case(norms.RunningMoments((0, 2, 3), 0.9, unbiased), (3, 4, 5, 9), (4,), (4,))
        yield case(norms.RunningMoments((0,), 0.9, unbiased), (7, 4), (4,), (4,))
        yield case(norms.RunningMoments((0,), 0.9, unbiased), (1, 4), (4,), (4,))


def _attentions():
    lengths = [(7, 7), (1, 9), (9, 1), (5, 11), (150, 150), (140, 70), (70, 140), (0, 3), (3, 0)]
    for (queries, keys), causal in itertools.product(lengths, (False, True)):
        op = softmax.Attention(0.4, causal)
        q, k, v, dy = (2, 3, queries, 5), (2, 3, keys, 5), (2, 3, keys, 4), (2, 3, queries, 4)
        hiding = np.where(_integers((queries, keys), 0, 3), 0, -np.inf).astype("float32")
        hiding[2:3] = -np.inf  # a query that sees nothing
        # A kernel may skip masked keys, through which the plain form would spread a NaN.
        special = not causal or keys <= queries < 16
        for mask in [(), (hiding,), ((2, 1, 1, keys),), ((3, queries, 1),)]:
            yield case(op, q, k, v, *mask, special=special)
            yield case(softmax.AttentionGrad(op), dy, q, k, v, *mask, special=special)
    context, whole = np.array([-(2**62) - 12345, 3]), Dropout(0.3, 2)
    dropouts = [whole, replace(whole, run=35, stride=175, row=5), Dropout(1, 0), None]
    for dropout, (queries, keys, causal) in itertools.product(
        dropouts, [(7, 9, False), (35, 41, True), (35, 3, True)]
    ):
        op, drawn = softmax.Attention(0.4, causal, dropout), [context] if dropout else []
        q, k, v, dy = (2, 3, queries, 5), (2, 3, keys, 5), (2, 3, keys, 4), (2, 3, queries, 4)
        mask, promised = (3, queries, keys), {"special": dropout is None and not causal}
        yield case(op, q, k, v, *drawn, **promised)
        yield case(softmax.AttentionGrad(op), dy, q, k, v, mask, *drawn, **promised)
        yield case(softmax.AttentionScoresGrad(op), dy, q, k, v, mask, *drawn, **promised)
    sizes = [(64, 64), (40, 150), (150, 24)]
    for (depth, width), causal in itertools.product(sizes, (False, True)):
        op = softmax.Attention(depth**-0.5, causal)
        q, k, v, dy = (1, 3, 170, depth), (1, 3, 300, depth), (1, 3, 300, width), (1, 3, 170, width)
        yield case(op, q, k, v, special=False)
        yield case(softmax.AttentionGrad(op), dy, q, k, v, special=False)


def _generation():
    positions, starts = np.array([*range(19), -1, 0, 1]), np.array([0] * 20 + [2] * 2)
    qkv, pages = ((22, 2, 3, 12), (22, 2, 12), (22, 2, 5)), np.array([2, 0, 1], np.int32)
    yield case(PagedAttention(0.3, "cache", 3), *qkv, positions, 0 * positions, starts, pages)
    places = (one.astype(np.int16) for one in (positions, (positions - 4).clip(0), starts, pages))
    yield case(PagedAttention(0.3, "cache", 3, 0.7, True), *qkv, *places, (2, 3))
    settings = np.float32([[0.5, 300, 0.8, 0.4], [0, 300, 1, 0], [1, 300, 1, 0.7], [2, 9, 1, 0.2]])
    yield case(Sample(), (4, 300), settings, special=False)


def _lookups():
    for sizes, axis, picks, dtype in [
        ((11, 37), 0, (3, 9), "int64"),
        ((3, 5, 2), 1, (8,), "int32"),
        ((3, 5), 1, (), "int8"),
        ((4, 3), 0, (0,), "int64"),
        ((4, 0), 0, (2,), "int64"),
    ]:
        indices = _integers(picks, -sizes[axis], sizes[axis], dtype)
        picked = (*sizes[:axis], *picks, *sizes[axis + 1 :])
        yield case(index.Take(axis), sizes, indices, tolerance=0)
        yield case(index.TakeGrad(axis, sizes[axis]), picked, indices)


def _dropouts():
    context = np.array([-(2**62) - 12345, 3])
    for p, site in [(0.3, 0), (0.5, 1), (0, 2), (1, 3)]:
        op = Dropout(p, site)
        for variant in (op, replace(op, run=74, stride=370, row=37)):
            yield case(variant, (3, 2, 37), context, tolerance=0)
    yield case(Dropout(0.5, 0), (0, 3), context, tolerance=0)


def _copies():
    for dtype, sizes in itertools.product(("float32", "float64", "int32"), [(3, 5), (0, 5)]):
        settings = {"dtype": dtype, "spread": 9, "tolerance": 0}
        for op in (elementwise.Add(), elementwise.Maximum(), elementwise.Less()):
            yield case(op, sizes, (5,), **settings)
        yield case(elementwise.Multiply(), (), (), **settings)
        yield case(elementwise.Negative(), sizes, **settings)
        yield case(elementwise.Where(), _integers((5,), 0, 2, "bool"), sizes, (), **settings)
        yield case(elementwise.Cast(np.dtype("float16")), sizes, **settings)
        yield case(elementwise.Cast(np.dtype("int64")), sizes, special=False, **settings)
        yield case(shape.Reshape(sizes[::-1]), sizes, **settings)
        yield case(shape.Concat(0, 3), sizes, (2, 5), sizes, **settings)
        yield case(shape.Spread(1, range(9, 0, -2), 11), sizes, **settings)
    yield case(shape.Reshape((3, 10)), (3, 5, 2), tolerance=0)
    yield case(elementwise.Exp(), (3, 5))
    yield case(elementwise.Power(), (3, 5), _integers((5,), 1, 4, "float32"), special=False)
    yield case(elementwise.Xor(), _integers((3, 5), 0, 2, "bool"), _integers((5,), 0, 2, "bool"))


def _fusions():
    where, less, add = elementwise.Where(), elementwise.Less(), elementwise.Add()
    for op in sorted(FUSIBLE - {where}, key=str):
        is_unary = op.name in ("negative", "abs", "sqrt", "relu")
        first, last = Step(op, (0,) if is_unary else (0, 1)), Step(add, (2, 1))
        last = Step(where, (2, 0, 1)) if isinstance(op, elementwise.Predicate) else last
        yield case(Fused((first, last)), (3, 37), (37,), tolerance=0)
        yield case(Fused((first, last)), *_integers((2, 37), -1, 2, "float32"), tolerance=0)
    clipped = Fused(
        (Step(add, (0, 1)), Step(less, (3, 2)), Step(where, (4, 2, 3)), Step(add, (5, 3)))
    )
    for sizes in [
        ((2, 3, 5, 7), (3, 1, 1), ()),
        ((2, 1, 16), (3, 1), (1, 16)),
        ((2, 3, 2, 3, 2), (2, 1, 2, 1, 2), (1,)),  # too many axes for one loop
        ((), (), ()),
        ((0, 3), (3,), ()),
    ]:
        yield case(clipped, *sizes, tolerance=0)
    yield case(clipped, (3, 5), (5,), (), dtype="float64", tolerance=0)
    masked = Fused((Step(where, (0, 1, 2)), Step(add, (3, 1))))
    for sizes in [(37,), (3, 1)]:
        yield case(masked, _integers(sizes, 0, 2, "bool"), (3, 37), (), tolerance=0)
    biased = Step(activations.ActivationGrad(activations.Relu()), (0, 1, 2))
    yield case(Fused((biased,)), (3, 37), (3, 37), (37,), tolerance=0)


def _window(kernel, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    return Window(kernel, stride, padding, dilation)


_SAME = _window((3, 3), padding=((1, 1), (1, 1)))
_WINDOWS = [
    (_SAME, (5, 7)),
    (_SAME, (1, 1)),
    (_window((1, 1)), (4, 5)),
    (_window((4, 5)), (4, 5)),
    (_window((1, 1), (2, 2)), (5, 6)),
    (_window((3, 3), (2, 2), ((1, 1), (1, 1))), (7, 37)),
    (_window((2, 3), (1, 3), ((0, 3), (4, 1)), (2, 1)), (6, 8)),
    (_window((3, 2), (2, 1), ((-1, 2), (1, -2)), (1, 3)), (6, 9)),
    (Window((3,), (2,), ((2, 1),), (2,)), (11,)),
    (Window((3,), (1,), ((2, 0),), (1,)), (11,)),
]


def _stored_products():
    chosen = scheme("int4", (24, 72))
    stored = chosen.quantise(np.random.default_rng(0).standard_normal(chosen.shape))
    yield case(Unpack(chosen.packing), *stored)
    for count in (3, 20):
        yield case(PackedMatMul(chosen.packing), (count, 24), *stored)
        yield case(PackedMatMul(chosen.packing, transpose=True), (count, 72), *stored)


def _convolutions():
    small = itertools.product(_WINDOWS, [(3, 3, 4, 1), (1, 4, 6, 2), (2, 3, 3, 3), (2, 2, 4, 2)])
    large = [  # so large that a kernel takes them in pieces
        ((_SAME, (41, 30)), (2, 40, 3, 1)),
        ((_window((3, 3), (2, 2), ((1, 1), (1, 1))), (71, 50)), (1, 64, 2, 2)),
        ((_SAME, (13, 12)), (7, 64, 3, 1)),
        ((_window((1, 1)), (30, 30)), (2, 3, 4, 1)),
        ((_window((1, 1)), (15, 15)), (5, 3, 4, 1)),
        ((_SAME, (3, 4)), (2, 131, 133, 1)),
    ]
    for (window, sizes), counts in [*small, *large, ((_SAME, (4, 4)), (0, 2, 3, 1))]:
        batch, inputs, outputs, groups = counts
        op, x = conv.Conv(window, groups), (batch, inputs, *sizes)
        weight = (outputs, inputs // groups, *window.kernel)
        y, special = (batch, outputs, *window.places(sizes)), np.prod(x) < 1000
        yield case(op, x, weight, special=special)
        yield case(conv.ConvInputGrad(op, sizes), y, weight, special=special, finite=(1,))
        yield case(conv.ConvWeightGrad(op), y, x, special=special)


def _pools():
    for (window, sizes), batch in itertools.product(_WINDOWS, (2, 0)):
        x, y = (batch, 3, *sizes), (batch, 3, *window.places(sizes))
        yield case(pool.SumPool(window), x)
        yield case(pool.SumPoolGrad(window, sizes), y)
        yield case(pool.MaxPool(window), x, tolerance=0)
        tied = _integers(x, 0, 3, "float32")
        tied[:, 0] = -np.inf  # the padding must not win even against this
        yield case(pool.MaxPoolGrad(window), y, pool.MaxPool(window).compute(HOST, tied), tied)


CASES = [
    *_products(),
    *_grouped_products(),
    *_stored_products(),
    *_activations(),
    *_sums(),
    *_softmaxes(),
    *_norms(),
    *_attentions(),
    *_generation(),
    *_lookups(),
    *_dropouts(),
    *_copies(),
    *_fusions(),
    *_convolutions(),
    *_pools(),
]
