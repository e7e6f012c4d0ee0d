"""A mixture of experts, however it sorts its rows, costs each row its own experts and splits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from distrt import ops
from distrt.errors import BatchCoupledError, IndexRangeError
from distrt.ir.division import divide
from distrt.ir.evaluate import evaluate
from distrt.ir.layout import Shard
from distrt.ir.types import BFLOAT16
from distrt.opset.grouped import GroupedMatMul, GroupedOuter, GroupsEndingAt
from distrt.scheduler.passes import make_stages, optimize
from distrt.transforms.microbatch import Batching, microbatch
from support.splitting import traced

ROWS, CHOICES, WIDTH = 7, 2, 6


def by_comparing(keys, count):
    return ops.cumsum((keys[:, None] == np.arange(count)).sum(0), 0)


def by_adding(keys, count):
    return ops.cumsum(ops.index_add(np.zeros(count + 1, np.int64), keys, 1)[:count], 0)


def by_writing(y, order):
    return ops.set_item(np.zeros(y.shape), order, y).reshape(ROWS, CHOICES, -1).sum(1)


def by_inverting(y, order):
    inverse = ops.set_item(np.zeros(order.shape, np.int64), order, np.arange(order.size))
    return y[inverse].reshape(ROWS, CHOICES, -1).sum(1)


def by_sorting_again(y, order):
    return y[ops.argsort(order)].reshape(ROWS, CHOICES, -1).sum(1)


def by_adding_rows(y, order):
    return ops.index_add(np.zeros((ROWS, WIDTH)), order // CHOICES, y)


def by_adding_elements(y, order):
    rows = (order // CHOICES)[:, None].broadcast_to(y.shape)
    return ops.put_along_axis(np.zeros((ROWS, WIDTH)), rows, y, 0, "add")


def sorting(ends_of=by_comparing, restore=by_writing, between=ops.tanh):
    def mixture(x, choices, up, bias, down):
        keys = choices.reshape(-1)
        order = ops.argsort(keys)
        groups = GroupsEndingAt(keys.size)(ends_of(keys[order], up.shape[0]))
        hidden = GroupedMatMul()(x[order // CHOICES], up, groups) + bias[keys[order]]
        return restore(GroupedMatMul()(between(hidden), down.swapaxes(1, 2), groups), order)

    return mixture


def copying(x, choices, up, bias, down):
    x = x[:, None, None].broadcast_to((ROWS, CHOICES, 1, WIDTH))
    hidden = (x @ up[choices])[:, :, 0] + bias[choices]
    return (down[choices] @ ops.tanh(hidden)[..., None]).sum((1, 3))


def operands(count=4):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(ROWS, WIDTH)), random.integers(0, count - 1, (ROWS, CHOICES))
    shapes = (count, WIDTH, 5), (count, 5), (count, WIDTH, 5)
    return inputs, [random.normal(size=shape) for shape in shapes]


def split(program):
    names = frozenset(value.name for value in program.inputs)
    batching = Batching(divide(ROWS, ROWS), dict.fromkeys(names, Shard(0)))
    return microbatch(program, batching, 1, names).program


RESTORERS = [by_writing, by_inverting, by_sorting_again, by_adding_rows, by_adding_elements]
MIXTURES = {
    **{restore.__name__: sorting(restore=restore) for restore in RESTORERS},
    "counted by adding": sorting(ends_of=by_adding),
    "copying": copying,
}


@pytest.mark.parametrize("mixture", MIXTURES.values(), ids=MIXTURES)
def test_each_row_meets_its_own_experts_in_a_microbatch_of_its_own(mixture):
    (x, choices), (up, bias, down) = operands()
    program, arrays = traced(mixture, (x, choices), (up, bias, down))
    piece = split(optimize(program, (), None))
    for row in range(ROWS):
        expected = sum(down[e] @ np.tanh(x[row] @ up[e] + bias[e]) for e in choices[row])
        (y,) = evaluate(piece, arrays | {"x0": x[row, None], "x1": choices[row, None]})
        assert_allclose(y, expected[None], rtol=1e-12)


@pytest.mark.parametrize("mixture", [sorting(), copying], ids=["sorting", "copying"])
def test_work_and_activations_do_not_grow_with_the_number_of_experts(mixture):
    def costs(count):
        program = optimize(traced(mixture, *operands(count))[0], (), None)
        (stage,) = make_stages(program, [0], {"x0", "p0", "p1", "p2"}, {"y0"}, [False])
        operations = [*stage.forward.operations, *stage.backward.operations]
        flops = sum(one.op.flops(*(v.type for v in one.operands)) for one in operations)
        return flops, max(v.type.size for one in stage.forward.operations for v in one.results)

    products = 3 * 2 * (2 * ROWS * CHOICES * WIDTH * 5)
    assert costs(4) == costs(64)
    assert products <= costs(64)[0] < 2 * products
    assert costs(64)[1] == ROWS * CHOICES * WIDTH


UNLIKE = {
    "a capacity": sorting(lambda keys, count: ops.minimum(by_comparing(keys, count), 12)),
    "other bins": sorting(lambda keys, count: by_comparing(keys // 2, count)),
    "a head start": sorting(lambda keys, count: by_comparing(keys, count) + 1),
    "a running total": sorting(between=lambda hidden: ops.cumsum(hidden, 0)),
    "a term by place": sorting(between=lambda hidden: hidden + np.arange(14.0)[:, None]),
    "sorted twice": sorting(restore=lambda y, order: y[order]),
    "left sorted": sorting(restore=lambda y, order: y),
}


@pytest.mark.parametrize("mixture", UNLIKE.values(), ids=UNLIKE)
def test_what_really_depends_on_the_order_is_kept_and_is_not_split(mixture):
    program, arrays = traced(mixture, *operands())
    rewritten = optimize(program, (), None)
    assert_allclose(evaluate(rewritten, arrays), evaluate(program, arrays), rtol=1e-12)
    with pytest.raises(BatchCoupledError):
        split(rewritten)


def test_copied_matrices_still_count_from_the_end_and_check_their_range():
    program, arrays = traced(copying, *operands())
    rewritten, choices = optimize(program, (), None), arrays["x1"]
    assert_allclose(evaluate(rewritten, arrays | {"x1": choices - 4}), evaluate(program, arrays))
    with pytest.raises(IndexRangeError):
        evaluate(rewritten, arrays | {"x1": np.full_like(choices, 4)})


def test_mixed_precision_runs_the_products_in_half_and_sums_the_gradients_wide():
    (x, choices), weights = operands()
    singles = [weight.astype(np.float32) for weight in weights]
    mixture = sorting(restore=by_sorting_again)
    program, _ = traced(mixture, (x.astype(np.float32), choices), singles)
    (stage,) = make_stages(optimize(program, (), "bfloat16"), [0], {"p0", "p2"}, {"y0"}, [False])
    products = [o for o in stage.forward.operations if isinstance(o.op, GroupedMatMul)]
    assert [one.results[0].type.dtype for one in products] == [BFLOAT16] * 2
    wrapped = [getattr(one.op, "op", None) for one in stage.backward.operations]
    assert wrapped.count(GroupedOuter(4)) == 2
