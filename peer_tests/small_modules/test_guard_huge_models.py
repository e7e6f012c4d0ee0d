"""The probe of a huge model has repeating matrices. It finds the same faults, in little memory."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import distrt
from distrt.errors import ProgramError
from distrt.importers.torch.guard import repeating, samples
from distrt.importers.torch.guard.repeating import PERIOD, Shortcuts, Strip
from distrt.opset import linalg
from distrt.opset.grouped import GroupedMatMul
from distrt.opset.linalg import MatMul

WIDTH = 600
X = torch.zeros(3, WIDTH)


@pytest.fixture(autouse=True)
def _huge_and_compared(monkeypatch, caplog):
    monkeypatch.setattr(samples, "_HUGE_MODEL", 0)
    monkeypatch.setattr(repeating, "_HUGE", 0)
    yield
    assert not [one for one in caplog.get_records("call") if "not compared" in one.getMessage()]


class Net(nn.Module):
    """The second product is `exported` for the exporter, and `otherwise` for all others."""

    def __init__(self, exported=functional.linear, otherwise=None):
        super().__init__()
        self.exported, self.otherwise = exported, otherwise or exported
        self.first, self.other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.weight = nn.Parameter(torch.zeros(WIDTH, WIDTH))

    def forward(self, x):
        product = self.exported if torch.compiler.is_exporting() else self.otherwise
        return product(self.first(x).tanh(), self.weight) + self.other(x)


def test_a_shortcut_gives_the_whole_product():
    random = np.random.default_rng(0)
    stack = Strip(random.standard_normal(PERIOD), [(3, 700, 520)]).matrix((3, 700, 520), 5)
    shortcuts, dense = Shortcuts({"stack": stack}), stack.copy()
    for view in (np.s_[1], np.s_[2, 9:, ::2], np.s_[:]):
        matrix, whole = stack[view], dense[view]
        x = random.standard_normal((*matrix.shape[:-2], 4, matrix.shape[-2]))
        np.testing.assert_allclose(shortcuts.evaluate(MatMul(), [x, matrix])[0], x @ whole)
        (turned,) = shortcuts.evaluate(MatMul(True, True), [matrix, x])
        np.testing.assert_allclose(turned.swapaxes(-1, -2), x @ whole)
        with shortcuts.in_torch():
            np.testing.assert_allclose(torch.from_numpy(x) @ torch.from_numpy(matrix), x @ whole)
    x, groups = random.standard_normal((4, 520)), np.array([2, 0, 1, 2])
    np.testing.assert_allclose(
        shortcuts.evaluate(GroupedMatMul(True), [x, stack, groups])[0],
        np.einsum("nk,njk->nj", x, dense[groups]),
    )


FAULTS = {
    "the output": lambda x, w: x @ w,
    "the gradient of first": lambda x, w: functional.linear(x.detach(), w),
    "the gradient of weight": lambda x, w: functional.linear(x, w.detach()),
}


@pytest.mark.parametrize("what", FAULTS)
def test_a_difference_is_found(what):
    with pytest.raises(ProgramError, match=what):
        distrt.from_torch(Net(otherwise=FAULTS[what]), X)


def test_one_matrix_in_the_place_of_another_is_found():
    net = Net()
    net.otherwise = lambda x, w: functional.linear(x, net.other.weight)
    with pytest.raises(ProgramError, match="the output"):
        distrt.from_torch(net, X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_whole_matrix_is_multiplied(dtype, monkeypatch):
    sizes, product = [], linalg.product

    def noted(xp, a, b):
        result = product(xp, a, b)
        sizes.extend([a.size, b.size, result.size])
        return result

    monkeypatch.setattr(linalg, "product", noted)
    distrt.from_torch(Net().to(dtype), X.to(dtype))
    assert max(sizes) == 256 * 256


def test_a_matrix_that_is_reshaped_or_computed_with_is_made_whole():
    distrt.from_torch(Net(lambda x, w: x @ w.view(-1).tanh().view(WIDTH, WIDTH)), X)
