"""Mixtures of experts in torch's spellings train as they do there, in pieces."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import distrt
from distrt.errors import BatchCoupledError

EXPERTS, CHOICES, WIDTH = 5, 2, 8


class Mixture(nn.Module):
    def __init__(self, spelling, balances=False):
        super().__init__()
        self.router, self.head = nn.Linear(WIDTH, EXPERTS), nn.Linear(WIDTH, 3)
        self.up = nn.Parameter(torch.randn(EXPERTS, 12, WIDTH) / 3)
        self.down = nn.Parameter(torch.randn(EXPERTS, 12, WIDTH) / 3)
        self.bias = nn.Parameter(torch.randn(EXPERTS, 12))
        self.spelling, self.balances = spelling, balances

    def forward(self, x):
        tokens = x.flatten(0, 1)
        scores = self.router(tokens).softmax(-1)
        shares, choices = scores.topk(CHOICES)
        mixed = self.spelling(self, tokens, shares.flatten(), choices.flatten())
        loss = self.head(mixed).square().mean()
        return loss + scores.mean(0).square().sum() if self.balances else loss

    def sorted_outputs(self, tokens, keys, order):
        ends = torch.histc(keys.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        hidden = torch._grouped_mm(tokens[order // CHOICES], self.up.mT, ends)
        return torch._grouped_mm((hidden + self.bias[keys[order]]).tanh(), self.down, ends)


def copied_back(module, tokens, shares, keys):
    _, order = keys.sort()
    y = module.sorted_outputs(tokens, keys, order)
    y = torch.empty_like(y).index_copy_(0, order, y) * shares[:, None]
    return y.view(-1, CHOICES, WIDTH).sum(1)


def assigned_back(module, tokens, shares, keys):
    order = keys.argsort()
    y = module.sorted_outputs(tokens, keys, order)
    back = torch.empty_like(y)
    back[order] = y
    return (back * shares[:, None]).view(-1, CHOICES, WIDTH).sum(1)


def scattered_back(module, tokens, shares, keys):
    order = keys.argsort(stable=True)
    y = module.sorted_outputs(tokens, keys, order) * shares[order, None]
    return tokens.scatter_add(0, (order // CHOICES)[:, None].expand(-1, WIDTH), y)


def batched(module, tokens, shares, keys):
    x = tokens.repeat_interleave(CHOICES, 0)
    hidden = (torch.bmm(module.up[keys], x[..., None])[..., 0] + module.bias[keys]).tanh()
    y = torch.bmm(hidden[:, None], module.down[keys])[:, 0] * shares[:, None]
    return y.view(-1, CHOICES, WIDTH).sum(1)


def assert_trains_alike(module, **settings):
    x = torch.randn(7, 3, WIDTH)
    layer = distrt.from_torch(module, (x,))
    with distrt.Pipeline(layer, loss=lambda y: y, cluster="inprocess", **settings) as pipeline:
        loss = pipeline.forward_backward(x.numpy()).loss
    expected = module(x)
    assert_allclose(loss, expected.item(), rtol=1e-5)
    gradients = torch.autograd.grad(expected, list(module.parameters()))
    for (name, _), gradient in zip(module.named_parameters(), gradients, strict=True):
        scale = np.abs(gradient.numpy()).max()
        assert_allclose(layer.parameters()[name].grad.numpy(), gradient, atol=1e-5 * scale)


@pytest.mark.parametrize("spelling", [copied_back, assigned_back, scattered_back, batched])
def test_a_mixture_splits_into_stages_microbatches_and_replicas(spelling):
    torch.manual_seed(0)
    assert_trains_alike(Mixture(spelling), stages=2, microbatches=2, replicas=2)


def test_a_balancing_loss_needs_the_whole_batch():
    torch.manual_seed(0)
    module = Mixture(copied_back, balances=True)
    with pytest.raises(BatchCoupledError, match="needs a sum over the whole batch"):
        assert_trains_alike(module, microbatches=2)
    assert_trains_alike(module, microbatches=1)
