"""Modules whose code does something else after `train()`, or after the script changes a value."""

import logging
from types import SimpleNamespace

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import distrt
from distrt.errors import ProgramError

X = torch.linspace(-1, 1, 12).reshape(4, 3)


class Switching(nn.Linear):
    def __init__(self, on_train):
        super().__init__(3, 3)
        self.on_train, self.gain = on_train, 1.0

    def train(self, mode=True):
        self.on_train(self, mode)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.gain


def test_what_train_sets_lasts_as_long_as_the_mode():
    module = Switching(lambda self, mode: setattr(self, "gain", 2.0 if mode else 3.0))
    layer, plain = distrt.from_torch(module, X), module(X).detach()
    with distrt.Pipeline(layer, stages=1, cluster="inprocess") as pipeline:
        assert_allclose(next(iter(pipeline.map([X]))), 3 * plain, rtol=1e-5)
    assert_allclose(layer(X[:1]).numpy(), plain[:1], rtol=1e-5)
    assert_allclose(layer.train()(X).numpy(), 2 * plain, rtol=1e-5)


def test_a_weight_that_train_freezes_gets_no_gradient():
    module = Switching(lambda self, mode: self.weight.requires_grad_(not mode))
    layer = distrt.from_torch(module, X).train()
    layer(X).sum().backward()
    assert layer.parameters()["weight"].grad is None
    assert_allclose(layer.parameters()["bias"].grad.numpy(), 4)


@pytest.mark.parametrize(
    ("on_train", "why"),
    [
        (lambda self, _: self.weight.data.add_(1), r"writes to weight at .*changing_code.py:\d+"),
        (lambda self, _: setattr(self, "weight", nn.Parameter(X[:3])), "replaces weight"),
        (lambda self, _: self.requires_grad_(), "unfreezes bias"),
    ],
)
def test_other_changes_that_train_makes_to_weights_are_refused(on_train, why):
    module = Switching(on_train)
    module.bias.requires_grad_(False)
    with pytest.raises(ProgramError, match=why):
        distrt.from_torch(module, X).eval()(X)


def test_a_change_to_what_forward_reads_from_the_script_counts(caplog):
    settings, shift = SimpleNamespace(heat=2.0, step=0), torch.zeros(3)

    class Heated(nn.Linear):
        def forward(self, x):
            return super().forward(x + shift) / settings.heat

    module = Heated(3, 3)
    layer = distrt.from_torch(module, X)
    for name, value in [("step", 1), ("heat", 4.0), ("step", 2)]:
        setattr(settings, name, value)
        assert_allclose(layer(X).numpy(), module(X).detach(), rtol=1e-5)
    (warning,) = [one for one in caplog.records if one.levelno == logging.WARNING]
    assert "settings.heat has changed" in warning.getMessage()
    shift += 1
    assert_allclose(layer(X).numpy(), module(X).detach(), rtol=1e-5)
