"""A layer's submodules are in the modes that the same calls would leave torch's in."""

import numpy as np
import pytest
import torch
from torch import nn

import distrt

X = 3 + 2 * np.random.default_rng(0).standard_normal((6, 4))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.double()

    def forward(self, x):
        return self.head(self.trunk(x).tanh()) * (2 if self.training else 1)


class FrozenTrunk(Net):
    def train(self, mode=True):
        super().train(mode)
        self.trunk.eval()
        return self


def assert_alike(layer, module):
    assert layer.training == module.training
    np.testing.assert_allclose(layer(X).numpy(), module(torch.tensor(X)).detach(), atol=1e-10)
    for name, tensor in module.state_dict().items():
        np.testing.assert_allclose(layer.state_dict()[name], tensor, atol=1e-10, err_msg=name)


def test_modes_start_as_in_the_module_and_follow_the_same_calls():
    module = Net()
    module.trunk[1].eval()
    layer = distrt.from_torch(module, X)
    assert_alike(layer, module)
    for call, path in [("eval", "head"), ("train", "trunk.1"), ("eval", ""), ("train", "head")]:
        getattr(layer, call)(path)
        getattr(module.get_submodule(path), call)()
        assert_alike(layer, module)


def test_a_modules_own_train_method_counts():
    module = FrozenTrunk().eval()
    assert_alike(distrt.from_torch(module, X).train(), module.train())


def test_map_is_inference_unless_train_mode_was_asked_for():
    module = Net()
    layer = distrt.from_torch(module, X)
    with distrt.Pipeline(layer, stages=2, cluster="inprocess") as pipeline:
        (output,) = pipeline.map([X])
    np.testing.assert_allclose(output.numpy(), module.eval()(torch.tensor(X)).detach(), atol=1e-10)
    assert layer.state_dict()["head.1.num_batches_tracked"] == 0


def test_an_unknown_submodule_is_named():
    with pytest.raises(distrt.errors.ArgumentError, match=r"no submodule 'heads'.*head"):
        distrt.from_torch(Net().eval(), X).train("heads")
