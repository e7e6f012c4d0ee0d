"""Ops whose float32 sums are so long, and of terms so alike, that adding in turn goes wrong."""

import numpy as np
from numpy.testing import assert_allclose

from distrt.ir.arrays import HOST
from distrt.opset import conv, index, norms, pool, softmax
from distrt.opset.linalg import MatMul
from distrt.opset.moments import NormalizeSums
from distrt.opset.reduce import Cumsum, Sum
from distrt.opset.window import Window

LONG = 2**20 + 3


def alike(*shape):
    return np.full(shape, 0.1, np.float32)


def two_valued(*shape):
    x = alike(*shape)
    x.reshape(-1)[::5] = 0.7
    return x


def window(size):
    return Window((size,), (1,), ((0, 0),), (1,))


def picks(count):
    """Two rows that are picked often, of which one also from the end, and one picked once."""
    indices = np.resize([1, -4, 3], count)
    indices[7] = 0
    return indices


def cases(n=LONG):
    """Each name's op, and a function that makes its operands."""
    dense, depthwise = conv.Conv(window(1)), conv.Conv(window(1), 2)
    attention, taps = softmax.Attention(1.0, False), window(n // 64)
    qkv = (1, 1, 1, 1), (1, 1, n // 16, 1), (1, 1, n // 16, 1)
    return {
        "columns": (Sum((0,)), lambda: [alike(n, 3)]),
        "rows": (Sum((1,)), lambda: [alike(2, n)]),
        "scattered axes": (Sum((0, 2, 4)), lambda: [alike(n // 16, 2, 2, 2, 2, 2)]),
        "running sum": (Cumsum(0), lambda: [alike(n)]),
        "layer norm": (norms.LayerNorm(0.0), lambda: [two_valued(1, n), alike(n), alike(n)]),
        "layer norm's input": (
            norms.LayerNormGrad(0.0, True),
            lambda: [two_valued(1, n)[:, ::-1] + 1, two_valued(1, n), alike(n)],
        ),
        "layer norm's weight": (
            norms.LayerNormWeightGrad(0.0, False),
            lambda: [alike(n, 2), alike(n, 2)],
        ),
        "batch norm": (norms.BatchNorm((0,), 0.0), lambda: [two_valued(n, 2)]),
        "batch norm's input": (
            norms.StandardizeGrad((0,), 0.0),
            lambda: [two_valued(n, 2)[::-1] + 1, two_valued(n, 2)],
        ),
        "running moments": (
            norms.RunningMoments((0, 2), 0.0, False),
            lambda: [two_valued(1, 2, n), alike(2), alike(2)],
        ),
        "a share's sums": (
            NormalizeSums((0, 2), 0.0),
            lambda: [alike(1, 2, n), two_valued(1, 2, n), alike(2, 2)],
        ),
        "softmax": (softmax.Softmax(0), lambda: [two_valued(n, 2)]),
        "log softmax": (softmax.LogSoftmax(0), lambda: [two_valued(n, 2)]),
        "softmax's input": (softmax.SoftmaxGrad(0), lambda: [two_valued(n, 2), alike(n, 2)]),
        "loss": (softmax.CrossEntropy(-1), lambda: [two_valued(1, n), np.array([1])]),
        "attention": (attention, lambda: [two_valued(*shape) for shape in qkv]),
        "embedding": (index.TakeGrad(0, 5), lambda: [alike(n, 2), picks(n)]),
        "inner embedding": (index.TakeGrad(1, 5), lambda: [alike(2, n), picks(n)]),
        "scatter": (index.AddAlong(0), lambda: [alike(5), picks(n), alike(n)]),
        "dot product": (MatMul(), lambda: [alike(1, n), alike(n, 1)]),
        "weight": (MatMul(True), lambda: [alike(n, 4), alike(n, 4)]),
        "thin product": (MatMul(False, True), lambda: [alike(3, n - 3), alike(4, n - 3)]),
        "filters": (conv.ConvWeightGrad(dense), lambda: [alike(1, 2, n), alike(1, 2, n)]),
        "depthwise places": (conv.ConvWeightGrad(depthwise), lambda: [alike(1, 2, n)] * 2),
        "depthwise rows": (conv.ConvWeightGrad(depthwise), lambda: [alike(n, 2, 1)] * 2),
        "pool": (pool.SumPool(taps), lambda: [alike(1, 2, n // 64 + 1)]),
        "pool's input": (
            pool.SumPoolGrad(taps, (2 * (n // 64) - 1,)),
            lambda: [alike(1, 1, n // 64)],
        ),
    }


def assert_accurate(op, arrays, results, start=0):
    exact = op.evaluate(HOST, [x.astype(float) if x.dtype.kind == "f" else x for x in arrays])
    for actual, expected in zip(results, exact, strict=True):
        assert actual.dtype == np.float32
        assert_allclose(actual, expected + start, rtol=0, atol=5e-5 * np.abs(expected).max())
