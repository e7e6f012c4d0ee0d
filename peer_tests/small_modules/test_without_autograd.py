"""An operator that returns its own operand leaves it its gradient, even under `no_grad`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import distrt
from peer_tests.torch_cases.compare import assert_same_gradients

LOOKS = [
    lambda h: h.float(),
    lambda h: h.to(h.device, h.dtype).contiguous(),
    lambda h: h.type_as(h),
    lambda h: h.flatten(1),
    lambda h: torch.atleast_2d(+h),
    lambda h: h.conj().real.resolve_conj().resolve_neg(),
    lambda h: F.dropout(h, 0.5, training=False),
    lambda h: F.alpha_dropout(h, 0.0, training=True),
    # These give a new tensor, through which no gradient goes.
    lambda h: h.to(torch.float32, copy=True),
    lambda h: h.double().float(),
    lambda h: h.reshape(h.shape),
]


class Net(nn.Module):
    def __init__(self, look):
        super().__init__()
        self.first, self.look = nn.Linear(3, 3), look

    def forward(self, x):
        hidden = self.first(x)
        with torch.no_grad():
            seen = self.look(hidden)
        return hidden.sin() + seen


@pytest.mark.parametrize("look", LOOKS)
def test_gradients_pass_where_they_do_in_torch(look):
    module, inputs = Net(look), (torch.randn(4, 3),)
    assert_same_gradients(distrt.from_torch(module, inputs, check=False), module, inputs)
