"""Complex tensors inside a model give torch's values and gradients."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import distrt
from distrt.errors import DTypeError, UnsupportedOpError
from peer_tests.torch_cases.compare import assert_same_gradients, assert_same_outputs
from peer_tests.torch_cases.modules import Lambda


class Rotary(nn.Module):
    """One table is a buffer, one a plain attribute, and one is computed in each call."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 3)
        self.register_buffer("table", torch.polar(torch.ones(9, 3), torch.randn(9, 3)))
        self.constant = torch.randn(3, dtype=torch.complex64).conj()

    def forward(self, x):
        angles = torch.outer(torch.arange(x.shape[1]), torch.tensor([1.0, 0.3, 0.1]))
        turns = torch.polar(torch.ones_like(angles), angles) * 0.9
        z = torch.view_as_complex(self.first(x).float().reshape(*x.shape[:-1], -1, 2))
        table = self.table.to(x.device)[: z.shape[1]].view(1, z.shape[1], -1)
        return self.last(torch.view_as_real(z * table * turns[None] * self.constant).flatten(2))


def test_rotary_tables_train_in_microbatches_at_any_length():
    torch.manual_seed(0)
    module = Rotary()
    layer = distrt.from_torch(module, torch.randn(4, 5, 4))
    assert_same_outputs(layer, module, (torch.randn(2, 7, 4),))
    assert_same_gradients(layer, module, (torch.randn(4, 5, 4),), stages=2, microbatches=2)
    assert_allclose(layer.state_dict()["table"], torch.view_as_real(module.table))


def arithmetic(z, w, x):
    sums = [z + w, z - x, 2 - z, z + 1j, torch.add(x, w, alpha=2 - 1j), -z, z.sum(1), z.mean()]
    products = [z * w, x * z, z * (1 + 2j), 3j * x, z @ w.mH, torch.outer(z[0], x[1])]
    quotients = [z / w, x / w, z / x, z / (2 - 1j)]
    return [*sums, *products, *quotients, z.abs(), z.angle(), z.exp(), z.conj().imag, z.real]


def rearrangements(z, w, x):
    views = [z.T, z[:, None, 1:], z[[2, 0]], z[..., -1], z.flip(-1), z.ravel(), z.movedim(0, -1)]
    joined = [torch.cat([z, x], -1), torch.stack([z, w], -1), *z.chunk(2, -1), z.expand(2, -1, -1)]
    made = [torch.ones_like(z) * x, z.new_zeros(2), x.to(z.dtype), z.bool().to(x.dtype)]
    return [*views, *joined, *made, torch.where(x > 0, z, 1j), z.to(torch.complex128), z.detach()]


def writes(z, w, x):
    pairs = torch.stack([x, -x], -1)
    view, z = torch.view_as_complex(pairs), z.clone()
    view[1] += w[0]
    view.imag[0] = 3
    z.conj()[2] = w[1]
    z[:, 0] = 2j
    torch.view_as_real(z)[0, 1].add_(1)
    return [pairs, view, z]


@pytest.mark.parametrize("function", [arithmetic, rearrangements, writes])
def test_values_and_gradients(function):
    def forward(a, b, x):
        results = function(torch.complex(a, b), torch.polar(b * b + 1, a), x)
        return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]

    torch.manual_seed(0)
    theirs = [torch.randn(3, 4, requires_grad=True) for _ in range(3)]
    ours = [distrt.Tensor(x.detach().numpy(), stop_gradient=False) for x in theirs]
    totals = [0, 0]
    layer = distrt.from_torch(Lambda(forward), theirs)
    for place, (actual, expected) in enumerate(zip(layer(*ours), forward(*theirs), strict=True)):
        wanted = expected.detach().resolve_neg().numpy()
        assert_allclose(actual.numpy(), wanted, 1e-5, 1e-5, err_msg=place, strict=True)
        weights = torch.randn(expected.shape)
        totals[0] += (actual * weights.numpy()).sum()
        totals[1] += (expected * weights).sum()
    for total in totals:
        total.backward()
    for actual, expected in zip(ours, theirs, strict=True):
        assert_allclose(actual.grad.numpy(), expected.grad, 1e-4, 1e-4)


def test_complex_inputs_outputs_and_other_operators_are_refused():
    x = torch.ones(3)
    with pytest.raises(DTypeError, match="complex64"):
        distrt.from_torch(Lambda(torch.abs), x * 1j)
    with pytest.raises(DTypeError, match="complex64"):
        distrt.from_torch(Lambda(lambda x: x * 1j), x)
    with pytest.raises(UnsupportedOpError, match=r"aten\.sqrt on complex numbers"):
        distrt.from_torch(Lambda(lambda x: (x * 1j).sqrt().real), x)
