"""ATen's operators give torch's values, dtypes and gradients."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils._pytree import tree_leaves

import distrt
from peer_tests.torch_cases.compare import array, assert_same_gradients, assert_same_outputs
from peer_tests.torch_cases.modules import Lambda
from peer_tests.torch_cases.operators import CASES


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore")  # some cases take logarithms of negative numbers
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    module = Lambda(lambda x, y: tree_leaves(CASES[name](x, y)))
    theirs = [torch.randn(4, 6, 5, dtype=torch.float64, requires_grad=True) for _ in "xy"]
    ours = [distrt.Tensor(array(x), stop_gradient=False) for x in theirs]
    pairs = list(zip(distrt.from_torch(module, theirs)(*ours), module(*theirs), strict=True))
    totals = [0, 0]
    for place, (actual, expected) in enumerate(pairs):
        rtol = 1e-6 if expected.dtype == torch.float32 else 1e-9
        assert_allclose(array(actual), array(expected), rtol, 1e-12, err_msg=place, strict=True)
        if expected.requires_grad:
            weights = torch.randn_like(expected)
            totals[0] += (actual * weights.numpy()).sum()
            totals[1] += (expected * weights).sum()
    if torch.is_tensor(totals[1]):
        for total in totals:
            total.backward()
        for actual, expected in zip(ours, theirs, strict=True):
            if expected.grad is not None:
                assert_allclose(actual.grad.numpy(), expected.grad, 1e-6, 1e-6)


class CausalTransformer(nn.Transformer):
    def __init__(self):
        super().__init__(5, 1, 1, 1, 8, dropout=0.0, batch_first=True)

    def forward(self, x):
        mask = self.generate_square_subsequent_mask(x.shape[1])
        return super().forward(x, x, mask, mask)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 4, 2, batch_first=True, bidirectional=True),
        lambda: nn.GRU(5, 4, bias=False, batch_first=True),
        lambda: nn.RNN(5, 4, nonlinearity="relu", batch_first=True),
        lambda: nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 2, 3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 4)),
        CausalTransformer,
    ],
    ids=["lstm", "gru", "rnn", "instance_norm", "weight_norm", "spectral_norm", "transformer"],
)
def test_layers_with_weights_or_state(make):
    module, x = make(), torch.randn(3, 6, 5)
    layer = distrt.from_torch(module, x)
    assert_same_gradients(layer.train(), module, (x,), stages=1)
    assert_same_outputs(layer.eval(), module.eval(), (torch.randn(2, 6, 5),))


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (torch.rand_like, 1 / 2, 1 / 12),
        (torch.randn_like, 0, 1),
        (lambda x: torch.randint(2, 6, x.shape), 3.5, 15 / 12),
        (lambda x: torch.empty_like(x).uniform_(-1, 3), 1, 16 / 12),
        (lambda x: torch.empty_like(x).normal_(2, 3), 2, 9),
        (lambda x: torch.empty_like(x).bernoulli_(0.2), 0.2, 0.16),
        (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.16),
        (lambda x: nn.functional.dropout1d(x, 0.2), 1, 0.25),
    ],
)
def test_random_numbers_have_the_right_moments(draw, mean, variance):
    x = torch.ones(200, 200, 2)
    drawn = np.asarray(distrt.from_torch(Lambda(draw), x)(x))
    assert_allclose([drawn.mean(), drawn.var()], [mean, variance], rtol=0.03, atol=0.01)
