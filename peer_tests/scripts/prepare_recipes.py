"""Small models, and a way to run one script with and without the added line."""

import contextlib

import pytest
import torch
import transformers
from torch import nn

import distrt

SETTINGS = {"cluster": "inprocess", "stages": 2}
both_forms = pytest.mark.parametrize("moves", [False, True], ids=["local", "resident"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(6, 8), nn.Dropout(0.0), nn.Linear(8, 3)
        self.gain = 1.0

    def forward(self, x):
        return self.last(self.drop(self.first(x).tanh())) * self.gain


def normed():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def llama(**options):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
        num_attention_heads=2, initializer_range=0.2, **options,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def batch(rows=8):
    return torch.randn(rows, 6), torch.randint(3, (rows,))


def loss_of(model, rows=8):
    x, y = batch(rows)
    return nn.functional.cross_entropy(model(x), y)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def train(model, optimizer, steps=2, loss_of=loss_of):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


@contextlib.contextmanager
def prepared(model, optimizer=None, **settings):
    distrt.torch.prepare(model, optimizer, **SETTINGS | settings)
    try:
        yield model
    finally:
        model.close()


def check(script, moves, make_model=Net, make_optimizer=sgd, **settings):
    """`script(model, optimizer)` must give the same, and leave the same weights and state."""
    outcomes = []
    for has_line in (False, True):
        torch.manual_seed(0)
        model = make_model()
        optimizer = make_optimizer(model.parameters())
        line = prepared(model, optimizer if moves else None, **settings)
        with line if has_line else contextlib.nullcontext():
            results = script(model, optimizer)
            assert not has_line or model.pipeline._session.recent_plan, "nothing ran on the workers"
        gradients = [one.grad for one in model.parameters()]
        outcomes.append([results, model.state_dict(), optimizer.state_dict()["state"], gradients])
    expected, actual = outcomes
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5)
