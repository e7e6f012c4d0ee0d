"""What a module does besides applying operators: training it must go as it does in torch."""

import functools
import types
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.autograd import Function
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import distrt
from distrt.errors import ArgumentError, BatchCoupledError, GradientError, ProgramError

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:.*weight_norm")

RNG = np.random.default_rng(0)
BATCHES = [(RNG.normal(size=(rows, 4)), RNG.normal(size=(rows, 4))) for rows in (7, 5)]
X = torch.tensor(BATCHES[0][0])
HERE = r"test_carried_over\.py:\d+"


class Net(nn.Module):
    """`between(self, h)` lies between two layers, and `prepare(self)` ends the constructor."""

    def __init__(self, between=lambda self, h: self.mid(h).tanh(), prepare=lambda self: None):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.mid, self.down = (nn.Linear(4, 4).double() for _ in range(3))
        self.mid.register_buffer("kept", torch.arange(4.0).double())
        self.between = between
        prepare(self)

    def forward(self, x):
        return self.down(self.between(self, self.up(x)))


def loss(y, target):
    return ((y - target) ** 2).mean()


def assert_trains_alike(module, microbatches=3, **settings):
    """The import comes first, so this also shows that it leaves the module as it was."""
    layer = distrt.from_torch(module, X)
    optimizer = distrt.optim.SGD(layer.parameters(), lr=0.1)
    settings |= {"stages": 2, "microbatches": microbatches, "cluster": "inprocess"}
    with distrt.Pipeline(layer, loss=loss, optimizer=optimizer, **settings) as pipeline:
        losses = [pipeline.train_step(*batch).loss for batch in BATCHES]
    theirs = torch.optim.SGD(module.parameters(), lr=0.1)
    for (x, target), got in zip(BATCHES, losses, strict=True):
        (expected := loss(module(torch.tensor(x)), torch.tensor(target))).backward()
        theirs.step()
        theirs.zero_grad()
        assert_allclose(got, expected.item(), rtol=1e-9)
    state = layer.state_dict()
    for name, tensor in module.state_dict().items():
        assert_allclose(state[name], tensor, atol=1e-10, err_msg=name)


def function(forward, backward, **others):
    members = {"forward": forward, "backward": backward, **others}
    return type("Own", (Function,), {name: staticmethod(f) for name, f in members.items()}).apply


def scale_and_keep(ctx, h, factor):
    ctx.factor, ctx.rows = factor, h.shape[0]
    return h.view_as(h)


reverse = function(scale_and_keep, lambda ctx, dy: (dy.neg_() * ctx.factor / ctx.rows, None))


class Sign(Function):
    @staticmethod
    def forward(h, limit=1.0):
        return h.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.limit = inputs[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        dy[ctx.saved_tensors[0].abs() > ctx.limit] = 0
        return dy, None


class Many(Function):
    @staticmethod
    def forward(ctx, h, name, weight, bias):
        y, order = h @ weight + bias, h.argsort(1)
        ctx.save_for_backward(h, weight, y, None)
        ctx.mark_non_differentiable(fixed := h.cos())
        return y, order, name, h.exp(), fixed, h * 2

    @staticmethod
    def backward(ctx, dy, dorder, dname, dexp, dfixed, dunused):
        h, weight, y, _ = ctx.saved_tensors
        assert dname is None
        dh = dy.clamp(-0.02, 0.02) @ weight + dexp.mul_(y.sin_()) + dunused + dfixed + dorder
        return dh, None, 2 * h.T @ dy if ctx.needs_input_grad[2] else None, dy.float().double()


def several(self, h):
    y, order, _, exp, fixed, _ = Many.apply(h, "name", self.mid.weight, self.mid.bias)
    return y.gather(1, order) + exp + fixed


def in_place(self, h):
    def forward(ctx, h):
        ctx.mark_dirty(h)
        ctx.set_materialize_grads(False)
        return h.mul_(2), h.argmax(1)

    function(forward, lambda ctx, dy, none: dy * (5 if none is None else 7))(h)
    return h


@pytest.mark.parametrize(
    ("between", "settings"),
    [
        (lambda self, h: reverse(Sign.apply(h) @ Sign.apply(self.mid.weight, 0.3), 2.0), {}),
        (several, {"recompute": True}),
        (in_place, {"schedule": "zero_bubble"}),
    ],
    ids=["straight through", "several", "in place"],
)
def test_a_function_keeps_its_own_backward_pass(between, settings):
    assert_trains_alike(Net(between), **settings)


def test_a_function_on_an_input_gives_that_its_gradient():
    class First(nn.Module):
        def forward(self, x):
            return reverse(x, 14.0)

    x = distrt.Tensor(X.numpy(), stop_gradient=False)
    distrt.from_torch(First(), X)(x).sum().backward()
    assert_allclose(x.grad.numpy(), np.full(X.shape, -2.0))


def test_a_backward_pass_over_the_whole_batch_is_not_split():
    centre = function(lambda ctx, h: h * 1, lambda ctx, dy: dy - dy.mean(0))
    with pytest.raises(BatchCoupledError):
        assert_trains_alike(Net(lambda self, h: centre(h)))


@pytest.mark.parametrize(
    ("backward", "why"),
    [
        (lambda self, dy: dy if dy.sum() > 0 else -dy, "without values"),
        (lambda self, dy: self.mid.kept.mul_(1) * dy, f"writes to mid.kept at .*{HERE}"),
        (lambda self, dy: torch.autograd.grad(dy, dy, dy), "another backward pass"),
        (lambda self, dy: torch.special.airy_ai(dy), "need operators: aten.special_airy_ai"),
    ],
)
def test_a_backward_pass_that_cannot_be_exported_is_refused_only_for_training(backward, why):
    def between(self, h):
        return function(lambda ctx, h: h * 2, lambda ctx, dy: backward(self, dy))(h)

    module = Net(between)
    layer = distrt.from_torch(module, X)
    with distrt.no_grad():
        assert_allclose(layer(X).numpy(), module(X).detach())
    with pytest.raises(GradientError, match=f"{HERE}.*{why}"):
        layer(X).sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_give_the_gradients_that_torch_gives(reentrant):
    def between(self, h):
        def block(h, factor):
            self.seen = self.mid(h)  # these two take no gradient from a reentrant one
            return self.seen.tanh() * factor, {"sine": self.seen.sin()}

        y, others = checkpoint(block, h, 2, use_reentrant=reentrant)
        steps = [self.mid, torch.tanh, self.down]
        y = checkpoint_sequential(steps, 2, y, use_reentrant=reentrant)
        return y + others["sine"] + self.seen

    assert_trains_alike(Net(between))


@pytest.mark.parametrize("asks", [False, True])
def test_a_reentrant_checkpoint_behind_frozen_layers_trains_only_if_asked_to(asks):
    def prepare(self):
        self.up.requires_grad_(False)
        if asks:
            self.up.register_forward_hook(lambda part, inputs, y: y.requires_grad_(True))

    assert_trains_alike(Net(lambda s, h: checkpoint(s.mid, h, use_reentrant=True), prepare))


def hold_on(self):
    seen, forward, weight, me = {}, self.mid.forward, self.mid.weight, weakref.ref(self)
    holder = types.SimpleNamespace(part=self.down, log=[])
    self.seen, self.transposed, self.row = seen, weight.t(), self.up.weight.detach()[1]
    self.up.register_forward_hook(lambda part, inputs, y: seen.update(up=y))
    self.mid.forward = types.MethodType(lambda part, h: forward(h) + self.mid.kept, self.mid)
    self.steps = (
        lambda h: h + self.seen["up"] @ weight,
        lambda h, bias=self.up.bias: me().mid(h) * bias,
        functools.partial(lambda part, h: holder.part(part(h)).tanh(), self.mid),
        self.mid.bias.mul,
        lambda h: h @ self.transposed + self.row,
    )
    self(X[:1])  # which leaves a tensor with a history in `seen`


def test_functions_that_hold_on_to_the_module_follow_the_layers_weights():
    def between(self, h):
        return functools.reduce(lambda h, step: step(h), self.steps, h)

    assert_trains_alike(Net(between, hold_on))


def test_globals_that_hold_the_module_follow_the_layers_weights_and_mode(monkeypatch):
    class Global(Net):
        def forward(self, x):
            return MODULE.drop(MODULE.mid(super().forward(x))) + MODULE.up.bias + self.tapped

    def tap(part, inputs, y):
        MODULE.tapped = y

    module = Global(prepare=lambda self: self.add_module("drop", nn.Dropout(1.0)))
    monkeypatch.setitem(globals(), "MODULE", module)
    module.up.register_forward_hook(tap)
    layer = distrt.from_torch(module, X).eval()
    assert not hasattr(module, "tapped")
    assert_allclose(layer(X).numpy(), module.eval()(X).detach())
    assert_trains_alike(module)


MODULE = None


@pytest.mark.parametrize("spectral", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_pruned_and_normalised_weights_train_as_in_torch(spectral):
    def prepare(self):
        prune.l1_unstructured(self.up, "weight", 0.5)
        spectral(self.mid)
        is_old = spectral is nn.utils.spectral_norm
        (nn.utils.weight_norm if is_old else parametrizations.weight_norm)(self.down)

    assert_trains_alike(Net(prepare=prepare))


def test_buffers_that_are_assigned_to_keep_their_values():
    def prepare(self):
        for name, start in (("a", 1.0), ("b", 2.0), ("c", 3.0)):
            self.register_buffer(name, torch.tensor(start).double())
        self.register_buffer("calls", torch.tensor(0))

    def between(self, h):
        old, old_data = self.mid.kept, self.c.data
        self.mid.kept = 0.5 * old + h.detach().mean(0)
        self.a, self.b = self.b, self.a
        self.c.data = self.c + self.a
        self.calls += 1
        h.data = h.data.round()
        return h * old * old_data + self.mid.kept * self.c / self.calls

    assert_trains_alike(Net(between, prepare), microbatches=1)


@pytest.mark.parametrize(
    "block", [torch.no_grad, lambda: torch.autocast("cpu", enabled=False)], ids=["grad", "autocast"]
)
def test_a_block_whose_results_nothing_uses_keeps_its_writes(block):
    def between(self, h):
        y = h + self.mid.kept
        with block():
            self.mid.kept[1:].add_(h.detach().mean())
        with block():
            self.mid.kept[0] = 7
        return y

    assert_trains_alike(Net(between), microbatches=1)


def test_a_buffer_that_changes_its_shape_is_refused_by_name():
    def between(self, h):
        self.mid.kept = torch.cat([self.mid.kept, h[0].detach()])
        return h

    with pytest.raises(ProgramError, match=rf"mid\.kept from .*\[4\] to .*\[8\] at .*{HERE}"):
        distrt.from_torch(Net(between), X)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[:, 0].add_(1),
        lambda x: x.data.__imul__(2),
        lambda x: torch.neg(x, out=x),
        lambda x: nn.functional.relu(x, True),
        lambda x: setattr(x, "data", x + 1),
    ],
)
def test_a_write_to_an_input_is_refused_by_name(write):
    module = Net()
    module.register_forward_pre_hook(lambda part, inputs: [write(*inputs), None][1])
    with pytest.raises(ArgumentError, match=f"writes to its input 'x' at .*{HERE}"):
        distrt.from_torch(module, X)


def test_hooks_that_return_gradients_are_honoured():
    def prepare(self):
        keep = torch.rand(4, 4) < 0.5
        self.mid.weight.register_hook(lambda gradient: gradient * keep)
        self.mid.weight.register_hook(lambda gradient: gradient + self.mid.kept)
        self.mid.register_full_backward_hook(lambda part, inputs, _: (inputs[0] * 0.1,))
        self.mid.register_full_backward_hook(lambda part, inputs, _: (inputs[0].sin(),))
        self.down.register_full_backward_pre_hook(lambda part, outputs: (-outputs[0],))

    def between(self, h):
        h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return self.mid(h) * h + self.mid.weight[0]

    assert_trains_alike(Net(between, prepare))


@pytest.mark.parametrize(
    ("between", "why"),
    [
        (lambda self, h: [h.register_hook(lambda g: None), h][1], "returns nothing"),
        (lambda self, h: [h * 2, h.register_hook(lambda g: -g)][0], "was used before"),
        (lambda self, h: [h.register_hook(lambda g: -g), h.relu_()][1], "writes to its tensor"),
        (lambda self, h: [h.register_hook(lambda g: -g).remove(), h][1], "removes it again"),
    ],
)
def test_other_hooks_are_refused_by_name(between, why):
    with pytest.raises(ProgramError, match=f"gradient hook .*{HERE}.*{why}"):
        distrt.from_torch(Net(between), X)
