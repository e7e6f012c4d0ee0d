"""How weights are divided, and what the shards then exchange. tests/integration has the results."""

from collections import Counter

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.ir.division import Division, divide
from distrt.ir.verify import verify
from distrt.opset.collectives import CollectiveOp
from distrt.opset.grouped import GroupedMatMul
from distrt.scheduler.passes import make_stages, optimize
from distrt.transforms.sharding import rules
from distrt.transforms.sharding.choose import alike, choose_divisions
from distrt.transforms.sharding.rewrite import shard
from support import random_models
from support.random_models import RandomModel

IDS = np.zeros((3, 5), int)


def program_of(model):
    return optimize(model.layer().program(IDS), (), None, set(model.weights))


def model_of(layer, seed=0, count=1):
    return RandomModel(np.random.default_rng(seed), [layer], count)


def collectives(program, shards):
    """Of the forward pass, and of the backward pass."""
    divisions = choose_divisions(program, shards, {})
    own = shard(program, divisions, shards, 0)
    (stage,) = make_stages(own, [0], set(divisions), {own.outputs[0].name}, [False])
    return [
        Counter(one.op.name for one in part.operations if isinstance(one.op, CollectiveOp))
        for part in (stage.forward, stage.backward)
    ]


@pytest.mark.parametrize("shards", [2, 3])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "name", ["attention", "gated", "low_rank", "experts", "convolved", "clipped_gradient"]
)
def test_half_a_block_takes_one_all_reduce_in_each_direction(name, seed, shards):
    layer = getattr(random_models, name)
    none, one = (collectives(program_of(model_of(layer, seed, n)), shards) for n in (0, 1))
    added = [more - fewer for fewer, more in zip(none, one, strict=True)]
    assert added == [{"all_reduce": 1}] * 2


def test_a_joint_projection_is_divided_in_each_of_its_sections():
    def attend(p, x):
        joint = x @ p["qkv"]
        q, k, v = joint[..., :24], joint[..., 24:32], joint[..., 32:]
        return random_models.attended(q, k, v, heads=6, groups=2) @ p["out"]

    weights = {"qkv": np.zeros((16, 40)), "out": np.zeros((24, 16))}
    program = distrt.trace(attend, weights).program(np.zeros((2, 3, 16)))
    divisions = choose_divisions(program, 2, {})
    assert divisions["qkv"].runs(range(1, 2)) == [range(12, 24), range(28, 32), range(36, 40)]
    assert (divisions["out"].axis, divisions["out"].runs(range(1, 2))) == (0, [range(12, 24)])
    assert collectives(program, 2) == [{"all_reduce": 1}] * 2


def test_experts_are_divided_by_expert_and_their_router_is_not():
    model = model_of(random_models.experts)
    divisions = choose_divisions(program_of(model), 2, {})
    stacks = [name for name, weight in model.weights.items() if weight.ndim == 3]
    count = len(model.weights[stacks[0]])
    assert [divisions[name] for name in stacks] == [Division(0, count)] * 2
    (router,) = (n for n, w in model.weights.items() if w.shape == (random_models.WIDTH, count))
    assert divisions[router] is None


@pytest.mark.parametrize("seed", range(6))
def test_members_run_the_same_operations_and_those_that_are_alike_the_same_program(seed):
    program = program_of(RandomModel(np.random.default_rng(seed)))
    divisions = choose_divisions(program, 4, {})
    members = [verify(shard(program, divisions, 4, member)) for member in range(4)]
    steps = [[(o.op.name, [v.name for v in o.results]) for o in m.operations] for m in members]
    assert steps == steps[:1] * 4
    for member, first in enumerate(alike(divisions, 4)):
        assert str(members[member]) == str(members[first])


def test_what_an_earlier_plan_settled_stays():
    program = program_of(model_of(random_models.gated))
    first = choose_divisions(program, 2, {})
    settled = {name: None if one else Division(0, 2, (8,)) for name, one in first.items()}
    assert choose_divisions(program, 2, settled) == settled


@pytest.mark.parametrize("plain", [False, True])
def test_choosing_takes_steps_in_proportion_to_the_layers(monkeypatch, plain):
    def steps(count):
        def fn(p, x):
            for n in range(count):  # with no norm to end the search along the residual
                h = ops.tanh(x @ p[f"up{n}"])
                x = x + (h if plain else h @ p[f"down{n}"])
            return x

        weights = {f"{name}{n}": np.zeros((8, 8)) for n in range(count) for name in ("up", "down")}
        program, calls = distrt.trace(fn, weights).program(np.zeros((2, 8))), []
        with monkeypatch.context() as patch:
            patch.setattr(
                rules, "rule_of", lambda one, real=rules.rule_of: calls.append(1) or real(one)
            )
            choose_divisions(program, 2, {})
        return len(calls)

    assert steps(100) < 12 * steps(10)


@pytest.mark.parametrize("division", [Division(1, 5, (2, 1, 3)), Division(0, 4, (2,), outer=3)])
def test_the_portions_of_all_members_cover_a_tensor_once(division):
    shape = tuple(
        division.length(division.units) if axis == division.axis else 2 for axis in (0, 1)
    )
    counts = np.zeros(shape, int)
    for span in divide(division.units, 3):
        portion = division.portion(shape, span)
        assert portion.shape[division.axis] == division.length(len(span))
        for starts, sizes in portion.blocks:
            counts[starts[0] : starts[0] + sizes[0], starts[1] : starts[1] + sizes[1]] += 1
    assert (counts == 1).all()


def test_narrow_matrices_are_divided_where_they_hold_much_of_the_model():
    def fn(p, x, chosen):
        q, k = (ops.rms_norm(x @ p[f"{n}_down"], p["gain"]) @ p[f"{n}_up"] for n in "qk")
        x = x + random_models.attended(q, k, k, heads=8, groups=8) @ p["out"]
        h = ops.tanh(GroupedMatMul()(x, p["experts_up"], chosen))
        return GroupedMatMul()(h, p["experts_down"], chosen)

    shapes = {"q_down": (64, 8), "k_down": (64, 8), "q_up": (8, 128), "k_up": (8, 128), "gain": 8}
    shapes |= {"out": (128, 64), "experts_up": (32, 64, 8), "experts_down": (32, 8, 64)}
    layer = distrt.trace(fn, {name: np.zeros(shape) for name, shape in shapes.items()})
    program = layer.program(np.zeros((3, 5, 64)), IDS)
    whole = {name for name, one in choose_divisions(program, 2, {}).items() if one is None}
    assert whole == {"q_down", "k_down", "gain"}
    assert collectives(program, 2) == [{"all_reduce": 2}] * 2
