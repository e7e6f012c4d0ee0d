"""Ops that mix rows give the result of one process when replicas divide the batch."""

import pytest

from support.coupled_models import MIXES, contrastive, mixing, outcome, residual_network
from support.models import assert_same


@pytest.mark.parametrize("name", MIXES)
def test_an_op_that_mixes_rows_is_exact_on_uneven_shares(name):
    case = mixing(MIXES[name])
    assert_same(outcome(case, replicas=3), outcome(case, microbatches=1))


@pytest.mark.parametrize("model", [contrastive, residual_network])
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (4, {"replicas": 2}),
        (2, {"replicas": 3}),
        (5, {"replicas": 2, "stages": 2, "recompute": True}),
        (5, {"replicas": 2, "stages": 2, "schedule": "zero_bubble"}),
        (5, {"replicas": 2, "tensor_parallel": 2}),
    ],
    ids=str,
)
def test_models_are_exact_on_any_mesh(model, rows, settings):
    case = model(rows)
    assert_same(outcome(case, **settings), outcome(case, microbatches=1))
