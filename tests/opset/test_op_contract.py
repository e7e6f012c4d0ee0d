"""Every op keeps each promise of `Op`, checked by really doing what the rule predicts."""

import importlib
import inspect
import itertools
import pkgutil

import cloudpickle
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

import distrt
from distrt.ir.arrays import HOST
from distrt.ir.layout import PARTIAL, REPLICATE, Shard
from distrt.ir.op import Op
from distrt.ir.program import CONTEXT
from distrt.ir.strides import View
from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32, TensorType, is_float
from distrt.opset.class_shares import ShareExponentials, ShareTotals
from distrt.opset.collectives import GroupOp
from distrt.opset.dropout import Dropout, Uniform
from distrt.opset.elementwise import Cast
from distrt.opset.moments import Moments
from distrt.opset.packed import PackedMatMul, Unpack
from distrt.opset.pieces import OnlyAt
from distrt.opset.sharded_loss import (
    ShardedCrossEntropy,
    ShardedCrossEntropyGrad,
    ShardedLogSoftmax,
)
from distrt.opset.widened import Widened
from distrt.tracing.tensor import EAGER
from support.differences import assert_gradients
from support.op_cases import CASES


def cases(keep=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(keep, CASES)), ids=str)


def run(op, arrays):
    with np.errstate(all="ignore"):
        return op.evaluate(HOST, arrays)


def types_of(arrays):
    return tuple(map(TensorType.of, arrays))


def overrides(case, rule):
    return getattr(type(case.op), rule) is not getattr(Op, rule)


def assert_same(actual, expected, tolerance=1e-12):
    for one, other in zip(actual, expected, strict=True):
        assert one.shape == other.shape
        assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def test_every_op_has_a_case():
    frameworks = "importers.torch.", "importers.paddle.live.", "pretrained.", "torch", "paddle"
    found, left_out = set(), tuple(f"distrt.{name}" for name in ("__main__", *frameworks))
    for info in pkgutil.walk_packages(distrt.__path__, "distrt."):
        if not info.name.startswith(left_out):
            members = vars(importlib.import_module(info.name)).values()
            found.update(m for m in members if inspect.isclass(m) and issubclass(m, Op))
    covered = {type(case.op) for case in CASES}
    bases = {base for kind in found for base in kind.__mro__[1:]}
    need_workers = GroupOp | ShardedCrossEntropy | ShardedCrossEntropyGrad | ShardedLogSoftmax
    alone = {kind for kind in found if not issubclass(kind, need_workers)}
    assert sorted(kind.__name__ for kind in alone - covered - bases) == []


@cases()
def test_results_have_the_inferred_types_and_operands_stay(case):
    arrays = case.arrays()
    for array in arrays:
        array.flags.writeable = False
    types = types_of(arrays)
    assert types_of(run(case.op, arrays)) == case.op.result_types(types)
    assert case.op.flops(*types) >= 0
    assert str(case.op).startswith(case.op.name)


CHOOSE_THEIR_TYPES = Cast | Widened | Uniform | Unpack | ShareTotals | ShareExponentials | Moments


@cases(lambda case: case.any_float and not isinstance(case.op, CHOOSE_THEIR_TYPES))
@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT32, 1e-4), (FLOAT16, 0), (BFLOAT16, 0)])
def test_narrow_floats_stay_narrow(case, dtype, tolerance):
    arrays = case.arrays(dtype)
    results = run(case.op, arrays)
    assert types_of(results) == case.op.result_types(types_of(arrays))
    assert all(y.dtype == dtype for y in results if is_float(y.dtype))
    if tolerance:
        assert_same(results, run(case.op, case.arrays()), tolerance)


@cases()
def test_strides_and_pickling_change_nothing(case):
    arrays = case.arrays()
    strided = [np.flip(np.array(np.flip(x), order="F")) if x.ndim else x for x in arrays]
    assert_same(run(cloudpickle.loads(cloudpickle.dumps(case.op)), strided), run(case.op, arrays))


def differentiable(case):
    results = case.op.result_types(types_of(case.operands))
    return case.op.vjp and case.smooth and any(kind.is_float for kind in results)


@cases(differentiable)
def test_vjp_matches_finite_differences(case):
    skip = [1] if isinstance(case.op, OnlyAt) else []  # which is never differentiated
    if isinstance(case.op, PackedMatMul):  # whose matrix is frozen
        skip = range(1, len(case.operands))
    step = 64 if isinstance(case.op, Unpack) else 1e-6  # it is linear in each, and in float32
    assert_gradients(lambda *x: EAGER.apply(case.op, x), *case.arrays(), skip=skip, step=step)


def piece_of(array, layout, start, rows):
    if layout is REPLICATE:
        return array
    return layout.window(array, start, rows).reshape(
        layout.resize(TensorType.of(array), rows).shape
    )


def splits(case):
    """Each way to split one operand that the rule allows, with the number of rows."""
    rule = case.op.split(*types_of(case.operands))
    for position, x in enumerate(case.operands):
        for axis, size in enumerate(x.shape):
            for outer, inner in [(1, 1), (2, 1), (1, 2)]:
                batch, rest = divmod(size, outer * inner)
                split = rule.follow(position, Shard(axis, outer, inner))
                if split and batch > 1 and not rest:
                    yield split, batch


@cases(lambda case: case.op.split and any(splits(case)))
def test_split_matches_really_splitting(case):
    arrays = case.arrays()
    whole = run(case.op, arrays)
    for split, batch in splits(case):
        sums = [np.zeros_like(y) for y in whole]
        for start, rows in [(0, 1), (1, batch - 1)]:
            pieces = [
                piece_of(*both, start, rows) for both in zip(arrays, split.operands, strict=True)
            ]
            if isinstance(getattr(case.op, "dropout", case.op), Dropout):
                pieces[-1] = np.array([arrays[-1][0], start], CONTEXT.type.dtype)
            first, kind = split.results[0], TensorType.of(whole[0])
            piece = first.resize(kind, rows) if isinstance(first, Shard) else kind
            op = case.op.for_piece(first, piece, kind)
            results = run(op, pieces)
            assert types_of(results) == op.result_types(types_of(pieces))
            for y, expected, total, layout in zip(results, whole, sums, split.results, strict=True):
                if layout is PARTIAL:
                    total += y
                else:
                    assert_same([y], [piece_of(expected, layout, start, rows)])
        partial = [n for n, layout in enumerate(split.results) if layout is PARTIAL]
        assert_same([sums[n] for n in partial], [whole[n] for n in partial])


def linear_sets(case):
    floats = [n for n, x in enumerate(case.operands) if x.dtype.kind == "f"]
    subsets = (itertools.combinations(floats, size + 1) for size in range(len(floats)))
    return [one for one in itertools.chain(*subsets) if case.op.is_linear(frozenset(one))]


@cases(linear_sets)
def test_is_linear_matches_really_adding(case):
    arrays, random = case.arrays(), np.random.default_rng(2)
    for positions in linear_sets(case):
        first, second = list(arrays), list(arrays)
        for n in positions:
            first[n] = random.normal(size=arrays[n].shape)
            second[n] = arrays[n] - first[n]
        added = [a + b for a, b in zip(run(case.op, first), run(case.op, second), strict=True)]
        assert_same(added, run(case.op, arrays))


@cases(lambda case: overrides(case, "view"))
def test_view_shows_what_compute_gives(case):
    x, *others = case.arrays()
    buffer = np.concatenate([[np.nan] * 3, x.ravel(), [np.nan]])
    view = case.op.view(View.dense(x.shape, offset=3))
    shown = as_strided(buffer[view.offset :], view.shape, [8 * step for step in view.strides])
    assert_array_equal(shown, run(case.op, [x, *others])[0], strict=True)


@cases(lambda case: case.op.add_to)
def test_add_to_adds_what_compute_gives(case):
    (result,) = run(case.op, case.arrays())
    total = np.ones(result.shape, order="F")
    case.op.add_to(HOST, total, *case.arrays())
    assert_same([total], [result + 1])
