"""Operations that work in place give the eager tape's results, and spoil no value that is read."""

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.executable import Region
from distrt.opset.fused import LEAST_FUSED
from distrt.schedule import Phase
from distrt.scheduler.choice import CallSpec
from distrt.scheduler.memory import lay_out
from distrt.scheduler.passes import PassManager
from support.models import assert_same, gradients, normal

WIDTH, CLASSES = 128, 1024
SHAPES = {"base": (WIDTH, WIDTH), "down": (WIDTH, 4), "up": (4, WIDTH), "head": (WIDTH, CLASSES)}
WEIGHTS = {name: one.astype(np.float32) / 4 for name, one in normal(0, **SHAPES).items()}
X = normal(1, x=(4, LEAST_FUSED // WIDTH // 2, WIDTH))["x"].astype(np.float32)
LABELS = np.random.default_rng(0).integers(CLASSES, size=X.shape[:2])


def term(p, x):
    return x @ p["down"] @ p["up"] * 0.3


LAYERS = {
    "adapted": lambda p, x: x @ p["base"] + term(p, x),
    "on its input": lambda p, x: term(p, x) + x,
    "read again": lambda p, x: ((y := x @ p["base"]) + term(p, x)) * y,
    "seen twice": lambda p, x: ((y := x @ p["base"])[::-1] + term(p, x)) - y,
    "reversed": lambda p, x: (x @ p["base"])[:, ::-1] + term(p, x),
    "term read again": lambda p, x: (x @ p["base"] + (y := term(p, x))) * y,
    "twice": lambda p, x: x @ p["base"] + term(p, x) + term(p, -x * x),
}


def model(layer):
    def loss(p, x, labels):
        return ops.cross_entropy(layer(p, ops.tanh(layer(p, x))) @ p["head"], labels)

    return loss


@pytest.mark.parametrize(
    "settings",
    [{"stages": 1, "microbatches": 1}, {"stages": 2, "microbatches": 2, "schedule": "zero_bubble"}],
    ids=["whole", "zero_bubble"],
)
@pytest.mark.parametrize("name", LAYERS)
def test_the_loss_and_the_gradients_are_the_tape_s(name, settings):
    function = model(LAYERS[name])
    tensors = {name: distrt.Tensor(one, stop_gradient=False) for name, one in WEIGHTS.items()}
    expected = function(tensors, distrt.Tensor(X), distrt.Tensor(LABELS))
    expected.backward()
    layer = distrt.trace(function, WEIGHTS)
    with distrt.Pipeline(layer, cluster="inprocess", **settings) as pipeline:
        loss = pipeline.forward_backward((X, LABELS)).loss
        actual = loss, gradients(layer.parameters())
    assert_same(actual, (expected.item(), gradients(tensors)), 1e-5)


def test_a_low_rank_term_and_a_loss_take_no_memory_of_their_own():
    program = distrt.trace(model(LAYERS["adapted"]), WEIGHTS).program(X, LABELS)
    spec = CallSpec(program, frozenset({"down", "up"}), frozenset({program.outputs[0].name}))
    code = lay_out(*PassManager(spec, distrt.Config(), ()).stages(1, [0], [False]), False)
    operations = *code.operations[Phase.FORWARD], *code.operations[Phase.BACKWARD]
    in_place = [one for one in operations if one.op.overwrites]
    names = ["add_product", "add_product", "cross_entropy_grad_and_loss", "add_product"]
    assert [one.name() for one in in_place] == names
    for one in in_place:
        assert code.places[one.results[0].name] == code.places[one.operands[0].name]
    assert code.places[in_place[2].results[0].name].region is Region.SCRATCH
    assert all(one.results[0].type.size < X.size for one in operations if one.name() == "multiply")
