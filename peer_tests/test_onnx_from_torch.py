"""A module that torch has exported to ONNX trains what the module would."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import distrt


class Mixed(nn.Module):
    """Buffers that look like weights, and parameters that look like masks, bounds or literals."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("mean", torch.rand(4))
        self.register_buffer("projection", torch.rand(4, 4), persistent=False)
        self.plain = torch.rand(4)
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.least = nn.Parameter(torch.tensor(-0.1))
        self.gate = nn.Parameter(torch.tensor([0.0, 1, 1, 0]))

    def forward(self, x):
        h = self.linear(x - self.mean) @ self.projection.T * self.temperature + self.plain
        return (h.sin() * 2.0 + torch.arange(4.0) / 3).clamp(min=self.least) + h * self.gate


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("optimize", [True, False])
def test_steps_give_the_outputs_that_they_give_in_torch(optimize, tmp_path):
    torch.manual_seed(0)
    module, x, target = Mixed().eval(), torch.randn(6, 3, 4), torch.randn(6, 3, 4)
    torch.onnx.export(module, (x,), tmp_path / "m.onnx", optimize=optimize, verbose=False)
    layer, theirs = distrt.load(tmp_path / "m.onnx"), torch.optim.SGD(module.parameters(), 0.05)
    settings = {"loss": distrt.ops.mse_loss, "cluster": "inprocess"}
    with distrt.Pipeline(
        layer, optimizer=distrt.optim.SGD(layer.parameters(), 0.05), **settings
    ) as run:
        for _ in range(3):
            run.train_step(x.numpy(), target.numpy())
            theirs.zero_grad()
            nn.functional.mse_loss(module(x), target).backward()
            theirs.step()
    layer.save(tmp_path / "trained.onnx")
    again = distrt.load(tmp_path / "trained.onnx")
    assert again.parameters().keys() == layer.parameters().keys()
    for one in (layer, again):
        assert_allclose(one(x.numpy()).numpy(), module(x).detach(), atol=1e-5)
    assert not np.isclose(layer.state_dict()["temperature"], 2)
