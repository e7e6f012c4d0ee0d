"""A stored weight gives what its widened form does, and is never widened more than it must be."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import ops
from distrt.errors import IndexRangeError
from distrt.ir.arrays import HOST
from distrt.ir.evaluate import evaluate
from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32
from distrt.ir.verify import verify
from distrt.opset.grouped import GroupedMatMul
from distrt.opset.packed import PackedMatMul, Packing, Unpack
from distrt.opset.quantise import scheme
from distrt.scheduler.cuts import resolve_cuts
from distrt.scheduler.passes import make_stages, optimize
from support.models import gradients
from support.splitting import traced

RANDOM = np.random.default_rng(0)
SIDE = 37


def normal(*shape):
    return (RANDOM.normal(size=shape) / 4).astype(FLOAT32)


def store(form, *shape):
    """The stored arrays of a random weight, how a program widens them, and what that gives."""
    if form == "half":
        weight = normal(*shape).astype(BFLOAT16)
        return [weight], lambda one: one.astype(FLOAT32), weight.astype(FLOAT32)
    if form == "tall blocks":
        packing, codes = Packing(8, shape[-1], (5, 16), True), RANDOM.integers(-9, 9, shape, "i1")
        stored = [codes, normal(*packing.scales_shape(shape)) / 4]
    else:
        chosen = scheme(form, shape)
        packing, stored = chosen.packing, chosen.quantise(normal(*shape))
    return stored, Unpack(packing), Unpack(packing).compute(HOST, *stored)


forms = pytest.mark.parametrize("form", ["half", "int4", "tall blocks"])
MATRIX_USES = {
    "product": lambda x, ids, w: x @ w,
    "transposed": lambda x, ids, w: x @ w.T + x[0].T[:, :1].T @ w,
    "on the left": lambda x, ids, w: w.T @ x.swapaxes(1, 2),
    "some rows": lambda x, ids, w: x @ w[3:30:2].T,
    "detached": lambda x, ids, w: x @ ops.stop_gradient(w),
    "in half": lambda x, ids, w: (x.astype(FLOAT16) @ w.astype(FLOAT16)).astype(FLOAT32),
    "tied": lambda x, ids, w: (w[ids] * x) @ w.T,
}
STACK_USES = {
    "grouped": lambda x, ids, w: GroupedMatMul(True)(x, w.swapaxes(1, 2), ids % 4),
    "copied": lambda x, ids, w: x[..., None, :] @ w[ids % 3],
    "one expert": lambda x, ids, w: x @ w[1].T,
}


def rewritten(form, use, *shape, precision=None):
    stored, widen, _ = store(form, *shape)
    inputs = normal(2, 3, SIDE), RANDOM.integers(-SIDE, SIDE, (2, 3))
    program, arrays = traced(lambda x, ids, *p: use(x, ids, widen(*p)), inputs, stored)
    return program, verify(optimize(program, (), precision, {"x0"})), arrays


@forms
@pytest.mark.parametrize("name", MATRIX_USES | STACK_USES)
def test_no_whole_matrix_is_ever_widened(form, name):
    shape = (SIDE, SIDE) if name in MATRIX_USES else (3, SIDE, SIDE)
    program, optimized, arrays = rewritten(form, (MATRIX_USES | STACK_USES)[name], *shape)
    error = 2e-3 if name == "in half" else 1e-5
    assert_allclose(evaluate(optimized, arrays), evaluate(program, arrays), atol=error)
    (stage,) = make_stages(optimized, [0], {"x0"}, {"y0"}, [False])
    for one in (*stage.forward.operations, *stage.backward.operations):
        assert all(v.type.size < 400 for v in one.results if v.type.dtype == FLOAT32), str(one)


@forms
def test_any_other_use_widens_again_in_the_backward_pass(form):
    def use(x, ids, w):
        return ops.tanh(x[..., None] * w.T[::-1]) @ (x[:, :, :5, None] * w[:, :5].T).swapaxes(2, 3)

    program, optimized, arrays = rewritten(form, use, SIDE, SIDE)
    (stage,) = make_stages(optimized, [0], {"x0"}, {"y0"}, [False])
    assert all(value.type.shape[0] == 2 for value in stage.saved)
    found = evaluate(stage.forward, arrays)
    arrays |= {value.name: y for value, y in zip(stage.forward.outputs, found, strict=True)}
    (dx,) = evaluate(stage.backward, arrays | {"y0@GRAD": np.ones_like(found[0])})
    step = normal(*dx.shape) / 50
    up, down = (evaluate(program, arrays | {"x0": arrays["x0"] + d})[0] for d in (step, -step))
    assert (dx * step).sum() == pytest.approx((up - down).sum() / 2, rel=1e-2, abs=1e-4)


@forms
def test_picked_rows_are_still_checked(form):
    _, optimized, arrays = rewritten(form, MATRIX_USES["tied"], SIDE, SIDE)
    with pytest.raises(IndexRangeError):
        evaluate(optimized, arrays | {"x1": np.full((2, 3), SIDE)})


def test_mixed_precision_rounds_the_rows_but_not_the_scales():
    use = MATRIX_USES["product"]
    _, optimized, _ = rewritten("tall blocks", use, SIDE, SIDE, precision="bfloat16")
    (product,) = (one for one in optimized.operations if isinstance(one.op, PackedMatMul))
    assert [v.type.dtype for v in product.operands] == [BFLOAT16, np.int8, FLOAT32]


def test_a_half_weight_that_is_trained_keeps_its_gradient():
    program, _, _ = rewritten("half", MATRIX_USES["tied"], SIDE, SIDE)
    (stage,) = make_stages(optimize(program, (), None, {"p0"}), [0], {"p0"}, {"y0"}, [False])
    assert [name for _, name in stage.terms] == ["p0"]


def language_model(w, p, ids):
    x = ops.embedding(ids, w["table"]) * p["gain"]
    x = x + ops.gelu(x @ w["up"].T + p["bias"])
    return (x + ops.tanh(x @ w["down"] + x @ p["a"] @ p["a"].T)) @ w["table"].T


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("half", {"cuts": ["up", "down"], "microbatches": 2}),
        ("int4", {"cuts": ["down"], "recompute": True}),
        ("int8", {"stages": 3, "microbatches": 4, "precision": "float16"}),
        ("tall blocks", {"stages": 2, "microbatches": 3}),
    ],
)
def test_a_pipeline_trains_around_stored_weights(form, settings):
    weights = {name: store(form, SIDE, SIDE) for name in ("down", "up", "table")}
    trained = {"gain": normal(SIDE) + 1, "bias": normal(SIDE), "a": normal(SIDE, 2)}
    stored = {f"{k}.{n}": x for k, (arrays, *_) in weights.items() for n, x in enumerate(arrays)}
    ids, labels = RANDOM.integers(SIDE, size=(2, 4, 3))

    def model(p, ids):
        wide = {
            name: widen(*(p[f"{name}.{n}"] for n in range(len(arrays))))
            for name, (arrays, widen, _) in weights.items()
        }
        return language_model(wide, p, ids)

    exact = {k: distrt.Tensor(x.astype(float), stop_gradient=False) for k, x in trained.items()}
    wide = {name: distrt.Tensor(one[2].astype(float)) for name, one in weights.items()}
    expected = ops.cross_entropy(language_model(wide, exact, ids), labels)
    expected.backward()
    layer, error = distrt.trace(model, trained | stored), 2e-2 if "precision" in settings else 1e-5
    for name in stored:
        layer.parameters()[name].stop_gradient = True
    with distrt.Pipeline(layer, loss=ops.cross_entropy, cluster="inprocess", **settings) as pipe:
        assert pipe.forward_backward(ids, labels).loss == pytest.approx(expected.item(), rel=error)
        found = gradients(layer.parameters())
    assert found.keys() == trained.keys()
    for name, gradient in gradients(exact).items():
        assert_allclose(found[name], gradient, atol=error)


def test_a_cut_by_name_falls_where_the_weight_is_used():
    def model(x, *stored):
        second, first = (weight.astype(FLOAT32).T for weight in stored)
        return ops.tanh(x @ first) @ second

    program, _ = traced(model, [normal(2, 4)], [normal(4, 4).astype(FLOAT16)] * 2)
    products = [one.origin.index for one in program.operations if one.op.name == "matmul"]
    assert list(resolve_cuts(program, ["p1", "p0"])) == products
