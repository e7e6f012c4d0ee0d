"""Work is reused from layer to layer, yet each layer keeps all that sets it apart."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import distrt
from distrt.errors import CheckError
from distrt.importers.torch import layouts
from peer_tests.torch_cases.plain import assert_same_as_plain

DEPTH = 4
turn = 0


class Block(nn.Linear):
    def __init__(self, index, step):
        super().__init__(6, 6)
        self.index, self.step = index, step
        self.total = nn.Buffer(torch.zeros(6))

    def forward(self, x, kept):
        return self.step(self, super().forward(x).tanh(), kept)


class Stack(nn.Module):
    def __init__(self, step_for):
        super().__init__()
        self.blocks = nn.ModuleList(Block(index, step_for(index)) for index in range(DEPTH))

    def forward(self, x):
        global turn
        turn, kept = 0, []
        for block in self.blocks:
            x = block(x, kept)
        return x


def _by_a_counter(self, x, kept):
    global turn
    turn += 1
    return x.flip(1) if turn == 3 else x


def _by_a_cache(self, x, kept):
    kept.append(x)
    return x + kept[self.index // 2]


def _by_layout(self, x, kept):
    """The write reaches `x` only where the reshape is a view."""
    x = x.clone() if self.index % 2 else x.transpose(0, 1).contiguous().transpose(0, 1)
    x.reshape(-1).mul_(2)
    return x


def _by_a_buffer(self, x, kept):
    self.total.add_(x.detach().mean((0, 1)))
    return x + self.total


def _by_a_window(self, x, kept):
    return x * 2 if x.shape[1] > (9, 9, 6, 9)[self.index] else x


def _by_autograd(self, x, kept):
    with torch.set_grad_enabled(self.index != 2):
        gain = x.sigmoid()
    return x * gain


STEPS = {
    "index": lambda _: lambda self, x, kept: x / (1 + self.index // 3),
    "closure": lambda index: lambda self, x, kept: x.relu() if index == 3 else x,
    "type of a number": lambda index: lambda self, x, kept: x + (x > 0) * (1, 1, 1.5, True)[index],
    "counter": lambda _: _by_a_counter,
    "cache": lambda _: _by_a_cache,
    "layout": lambda _: _by_layout,
    "buffer": lambda _: _by_a_buffer,
    "window": lambda _: _by_a_window,
    "autograd": lambda _: _by_autograd,
}


def batches():
    return [{"x": torch.randn(rows, length, 6)} for rows, length in ((2, 5), (3, 8))]


@pytest.mark.parametrize("name", STEPS)
def test_layers_that_differ_only_as_they_run_stay_different(name):
    module = Stack(STEPS[name])
    layer = distrt.from_torch(module, batches()[0], check=False)
    for batch in batches():
        actual, expected = layer(**batch), module(**batch)
        np.testing.assert_allclose(actual.numpy(), expected.detach(), atol=1e-5)
        actual.sum().backward()
        expected.sum().backward()
    gradient = layer.parameters()["blocks.0.weight"].grad.numpy()
    np.testing.assert_allclose(gradient, module.blocks[0].weight.grad, atol=1e-4)


def test_paths_dropout_sites_and_free_sizes_are_those_of_a_plain_export():
    def step(self, x, kept):
        return functional.dropout(_by_a_window(self, x, kept), 0.5, self.index != 1)

    assert_same_as_plain(Stack(lambda _: step), *batches())


def test_a_check_in_a_later_layer_names_its_own_line():
    def forward(self, x, kept):
        if self.index < 3:
            torch._assert_async((x < 2).all())
        else:
            torch._assert_async((x > 2).all())
        return x

    layer = distrt.from_torch(Stack(lambda _: forward), batches()[0], check=False)
    with pytest.raises(CheckError, match=f"layers.py:{forward.__code__.co_firstlineno + 4} "):
        layer(**batches()[0])


def test_more_layers_need_no_more_layouts_worked_out(monkeypatch):
    counts, noted = [], layouts.Layouts._noted

    def counted(*arguments):
        counts[-1] += 1
        return noted(*arguments)

    monkeypatch.setattr(layouts.Layouts, "_noted", counted)
    for depth in (3, 9):
        counts.append(0)
        parts = (nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU()) for _ in range(depth))
        distrt.from_torch(nn.Sequential(*parts), batches()[0]["x"], check=False)
    assert counts[0] == counts[1] > 0
