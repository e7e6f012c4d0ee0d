"""Gradient hooks, Python's draws and Python state are refused by name, unless they are harmless."""

import inspect
import itertools
import random
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import distrt
from distrt.errors import ProgramError

X = torch.linspace(-1, 1, 12).reshape(3, 4)
STEPS = 0
SHARED = np.random.default_rng(0)


class Net(nn.Linear):
    """`function` runs after the linear layer, and may keep state."""

    count = 0

    def __init__(self, function, **attributes):
        super().__init__(4, 4)
        self.function = function
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(self, super().forward(x))


def place_of(function, line=0):
    return re.escape(f"{__file__}:{inspect.getsourcelines(function)[1] + line}") + r"\b"


def halve(*gradients):
    return gradients[-1] / 2


def test_a_hook_on_a_parameters_accumulated_gradient_is_refused():
    module = nn.Sequential(nn.Linear(4, 4))
    handle = module[0].bias.register_post_accumulate_grad_hook(halve)
    with pytest.raises(ProgramError, match=rf"halve \({place_of(halve)}\) on the parameter 0.bias"):
        distrt.from_torch(module, X)
    handle.remove()
    distrt.from_torch(module, X)


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        nn.Module.register_backward_hook,
        lambda part, hook: nn.modules.module.register_module_full_backward_hook(hook),
    ],
)
def test_a_backward_hook_on_a_module_is_refused(register, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    module = nn.Sequential(nn.Linear(4, 4))
    with register(module[0], halve), pytest.raises(ProgramError, match=place_of(halve)):
        distrt.from_torch(module, X)


DRAWS = {
    "Python's generator": lambda self, x: x * random.uniform(0, 1),
    "Python's generator, seldom": lambda self, x: x if random.random() < 0.9999 else -x,
    "NumPy's generator": lambda self, x: x + torch.tensor(np.random.randn(4)),
    "NumPy's generator, seldom": lambda self, x: x * (np.random.rand() > 1e-5),
    "self.own": lambda self, x: x.roll(self.own.randrange(4), 1),
    "SHARED": lambda self, x: x * float(SHARED.random() < 0.999),
    "a new generator": lambda self, x: x * float(np.random.default_rng().random() < 0.999),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_that_can_matter_is_refused_with_its_line(name):
    source, before = name.partition(",")[0], SHARED.bit_generator.state
    with pytest.raises(ProgramError, match=f"draws from {source} at {place_of(DRAWS[name])}"):
        distrt.from_torch(Net(DRAWS[name], own=random.Random(0)), X)
    assert SHARED.bit_generator.state == before


def test_a_draw_in_train_mode_is_refused_only_there():
    module = Net(lambda self, x: x * random.random() if self.training else x).eval()
    layer = distrt.from_torch(module, X)
    with pytest.raises(ProgramError, match="Python's generator"):
        layer.train()(X)


def warm_up(self, x):
    self.count += 1
    return x * min(1.0, self.count / 10)


def late_switch(self, x):
    self.count += 1
    return -x if 5000 < self.count < 6000 else x


def in_a_dict(self, x):
    self.notes["step"] = self.notes.get("step", 0) + 1
    return x if self.notes["step"] % 100 else 0 * x


def in_a_global(self, x):
    globals()["STEPS"] += 1
    return x * (STEPS < 100)


def in_the_class(self, x):
    Net.count += 1
    return x * (Net.count < 100)


def in_an_array(self, x):
    self.array += 1
    return x * float(self.array[0] < 100)


def in_a_list(self, x):
    self.history.append(1)
    return x * (len(self.history) < 100)


def from_the_first_batch(self, x):
    self.notes.setdefault("mean", x.detach().mean(0))
    return x - self.notes["mean"]


def from_the_last_batch(self, x):
    before, self.last = getattr(self, "last", 0), x.detach()
    return x + before


def stateful(function):
    return Net(function, notes={}, history=[], array=np.zeros(1), turns=itertools.cycle([1, -1]))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (warm_up, "self.count"),
        (late_switch, "self.count"),
        (in_a_dict, "self.notes['step']"),
        (in_a_global, "STEPS"),
        (in_the_class, "Net.count"),
        (in_an_array, "self.array"),
        (in_a_list, "self.history"),
        (from_the_first_batch, "self.notes['mean']"),
        (from_the_last_batch, "self.last"),
    ],
)
def test_state_that_matters_is_refused_with_its_line_and_left_as_it_was(function, name):
    module = stateful(function)
    with pytest.raises(ProgramError, match=f"{re.escape(name)} at {place_of(function, 1)}"):
        distrt.from_torch(module, X)
    assert not any([module.count, module.notes, module.history, module.array[0], STEPS])


def test_state_in_a_closure_or_an_iterator_is_refused():
    calls = 0

    def counted(self, x):
        nonlocal calls
        calls += 1
        return x * (calls < 100)

    with pytest.raises(ProgramError, match=f"changes calls at {place_of(counted, 2)}"):
        distrt.from_torch(Net(counted), X)
    module = stateful(lambda self, x: x * next(self.turns))
    with pytest.raises(ProgramError, match="other results each time"):
        distrt.from_torch(module, X)
    assert (calls, next(module.turns)) == (0, 1)


def records(self, x):
    self.last = x
    self.history.append(x.detach().norm())
    return x


def caches(self, x):
    if "table" not in self.notes:
        self.notes["table"] = torch.arange(4.0)
    return x * self.notes["table"]


def counts(self, x):
    self.count += 1
    self.share = x.detach().sum() / self.count
    if self.count % 100 == 0:
        self.notes["said"] = f"{self.count:,} calls"
    return x


def never_drops(self, x):
    if random.random() < 0.0:
        return 0 * x
    return x if np.random.uniform() > 0.0 else 0 * x


def own_seed(self, x):
    return x * float(np.random.default_rng(3).random())


@pytest.mark.parametrize("function", [records, caches, counts, never_drops, own_seed])
def test_what_cannot_matter_is_allowed(function, caplog):
    module = stateful(function)
    layer = distrt.from_torch(module, X)
    for x in (X, -X):
        assert_allclose(layer(x), module(x).detach(), atol=1e-6)
    assert "not compared" not in caplog.text


def test_state_and_draws_that_only_the_backward_pass_has_are_refused():
    class Fading(torch.autograd.Function):
        steps = 0
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, gradient):
            Fading.steps += 1
            return gradient * (Fading.steps < 1000)

    with pytest.raises(ProgramError, match=f"Fading.steps at {place_of(Fading.backward, 2)}"):
        distrt.from_torch(Net(lambda self, x: Fading.apply(x)), X)
    module = nn.Linear(4, 4)
    module.bias.register_hook(lambda gradient: gradient * (random.random() < 0.999))
    with pytest.raises(ProgramError, match="draws from Python's generator"):
        distrt.from_torch(module, X)
    assert Fading.steps == 0


@pytest.mark.parametrize(
    ("effect", "name"),
    [
        (lambda self: random.random(), "Python's generator"),
        (lambda self: setattr(self, "calls", self.calls + 1), "self.calls"),
        (lambda self: None, ""),
    ],
)
def test_without_a_probe_all_that_advances_is_refused(effect, name, caplog):
    class Picky(torch.nn.Module):
        calls = 0

        def forward(self, x):
            effect(self)
            torch._check_tensor_all(x == 7)
            return x * 2

    if name:
        with pytest.raises(ProgramError, match=f"changes {name}.*No probe"):
            distrt.from_torch(Picky(), torch.zeros(2))
    else:
        assert distrt.from_torch(Picky(), torch.zeros(2))(torch.full((2,), 7.0)).numpy()[0] == 14
        assert "was not compared" in caplog.text
