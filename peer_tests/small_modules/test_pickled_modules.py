"""A layer from torch is pickled without a second copy of its weights, and exports again."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import distrt
from distrt import ops
from distrt.errors import ArgumentError

GLOBALS = {}


class ThroughGlobal(nn.Linear):
    def forward(self, x):
        return x @ GLOBALS["module"].weight.T


def assert_same_gradients(layer, module, x):
    output, expected = layer(x), module(x)
    np.testing.assert_allclose(output.numpy(), expected.detach(), atol=1e-5)
    ops.sum(output * output).backward()
    expected.square().sum().backward()
    for name, theirs in module.named_parameters():
        ours = layer.parameters()[name].grad
        assert (ours is None) == (theirs.grad is None)
        if ours is not None:
            np.testing.assert_allclose(ours.numpy(), theirs.grad, 1e-4, 1e-5)
    for name, buffer in module.named_buffers():
        np.testing.assert_allclose(layer.state_dict()[name], buffer, atol=1e-6)


@pytest.mark.parametrize("source", ["module", "pt2"])
def test_modes_frozen_weights_and_statistics_go_along(source, tmp_path):
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3))
    x = torch.randn(5, 4)
    if source == "pt2":
        torch.export.save(torch.export.export(copy.deepcopy(module), (x,)), tmp_path / "m.pt2")
    layer = distrt.load(tmp_path / "m.pt2") if source == "pt2" else distrt.from_torch(module, x)
    layer(x), module(x)
    layer.eval("3"), module[3].eval()
    layer.parameters()["0.bias"].stop_gradient, module[0].bias.requires_grad = True, False
    assert_same_gradients(pickle.loads(pickle.dumps(layer)), module, x)


def test_every_way_to_a_weight_still_leads_to_it():
    class Winding(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
            self.second.weight = self.first.weight
            self.listed, self.row = [self.first.bias], self.first.weight.detach()[1]
            self.normed, weak = weight_norm(nn.Linear(4, 4)), weakref.ref(self)
            self.closure = lambda x: self.normed(weak().second(x))
            self.first.bias.register_hook(lambda gradient: 2 * gradient)

        def forward(self, x):
            return self.closure(x) * self.listed[0] + self.row + module.first(x) @ table

    module, x = Winding(), torch.randn(3, 4)
    table = module.first.weight
    twin = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(distrt.from_torch(module, x)))))
    with torch.no_grad():
        table += 1
    twin.set_state_dict({name: one.numpy() for name, one in module.state_dict().items()})
    assert_same_gradients(twin, module, x)


def test_a_way_that_a_pickle_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setitem(GLOBALS, "module", ThroughGlobal(4, 4))
    layer = distrt.from_torch(GLOBALS["module"], torch.ones(2, 4))
    with pytest.raises(ArgumentError, match="reaches 'weight' through a global"):
        pickle.dumps(layer)


def test_the_weights_are_written_once():
    layer = distrt.from_torch(nn.Linear(1024, 1024), torch.ones(2, 1024))
    assert 4 << 20 < len(pickle.dumps(layer)) < 1.05 * (4 << 20)
