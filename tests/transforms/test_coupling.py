"""What replicas exchange for ops that mix rows, and that the work stays divided."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from distrt import ops
from distrt.config import Config
from distrt.ir.layout import Shard
from distrt.opset.collectives import CollectiveOp
from distrt.opset.linalg import MatMul
from distrt.scheduler.choice import Target
from distrt.scheduler.compile import compile_call
from distrt.scheduler.cost import Device
from distrt.scheduler.passes import PassManager
from support.coupled_models import MIXES, contrastive, mixing, residual_network
from support.models import training_spec


def with_loss(case):
    def fn(p, *arrays):
        inputs, targets = arrays[: len(case.inputs)], arrays[len(case.inputs) :]
        return case.loss(case.fn(p, *inputs), *targets)

    return replace(case, fn=fn, inputs=(*case.inputs, *case.targets))


def passes_of(case, replicas, **settings):
    return PassManager(training_spec(case), Config(**settings), ()).over(replicas, 1)


def collectives(passes, replicas, rows=None):
    """Those of the forward pass and those of the backward pass, each with its operand's type."""
    (stage,) = passes.stages(replicas, [0], [False], rows)
    return [
        [(o.op.name, o.operands[0].type) for o in one.operations if isinstance(o.op, CollectiveOp)]
        for one in (stage.forward, stage.backward)
    ]


def rows_of_products(passes, replicas):
    operations = passes.microbatched(replicas).program.operations
    return [one.results[0].type.shape[0] for one in operations if isinstance(one.op, MatMul)]


@pytest.mark.parametrize("name", MIXES)
def test_replicas_of_every_size_have_the_same_operations_and_divide_what_follows(name):
    passes = passes_of(mixing(MIXES[name], rows=7), 3)
    larger, smaller = (passes.microbatched(3, rows).program.operations for rows in (3, 2))
    assert [one.op.name for one in larger] == [one.op.name for one in smaller]
    assert collectives(passes, 3, 3) == collectives(passes, 3, 2)
    assert rows_of_products(passes, 3)[-1] == 3


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_batch_norm_takes_one_small_collective_each_way(precision):
    case = with_loss(residual_network(dtype=np.float32))
    forward, backward = collectives(passes_of(case, 2, precision=precision), 2)
    assert [(name, kind.shape) for name, kind in forward] == [("all_gather", (2, 4))] * 3
    # No gradient passes through the norm of the input.
    assert [(name, kind.shape) for name, kind in backward] == [("all_reduce", (2, 4))] * 2


def test_a_sum_is_reduced_once_however_often_it_is_read():
    def mix(h, p):
        mean = h.mean(0)
        return (h - mean) * ops.tanh(mean * 2) + h * (mean + p["a"][0])

    forward, _ = collectives(passes_of(mixing(mix), 2), 2)
    assert Counter(name for name, _ in forward) == {"all_reduce": 1}


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("rows", [4, 6])  # the first is also the width
def test_both_towers_of_a_contrastive_loss_are_divided(rows, symmetric):
    passes = passes_of(with_loss(contrastive(rows, symmetric)), 2)
    assert list(passes.batch.inputs.values()) == [Shard(0), Shard(0)]
    assert rows_of_products(passes, 2) == [rows // 2] * 3
    losses = (o for o in passes.microbatched(2).program.operations if o.op.name == "cross_entropy")
    assert [one.results[0].type.shape for one in losses] == [(rows // 2,)] * (1 + symmetric)


def test_inputs_that_are_joined_along_the_batch_are_divided_again():
    case = mixing(lambda h, p: h, rows=6)
    joined = replace(case, fn=lambda p, x: case.fn(p, ops.concat([x, -x], 0)))
    assert rows_of_products(passes_of(joined, 3), 3) == [4, 4]


@pytest.mark.parametrize(("size", "replicas"), [(2, 1), (256, 2)])
def test_automatic_replicas_divide_a_batch_norm_where_that_is_faster(size, replicas):
    case = residual_network(dtype=np.float32)
    case.inputs = (np.zeros((16 if size > 2 else 2, 4, size, size), np.float32),)
    target = Target([Device()] * 2)
    summary = compile_call(training_spec(case), Config(replicas="auto"), target).summary
    assert (summary.replicas, summary.microbatches) == (replicas, 1)
