"""`from_torch` refuses an export that differs from its module, and no other."""

import copy
import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import distrt
from distrt.errors import ProgramError
from distrt.importers.torch.guard import live, trials
from distrt.importers.torch.guard.check import Guard
from distrt.opset.activations import Tanh
from distrt.opset.dropout import Dropout

X = torch.zeros(3, 4)  # only a placeholder


@pytest.fixture(autouse=True)
def _always_compared(caplog):
    torch.manual_seed(0)
    yield
    assert not [one for one in caplog.get_records("call") if "not compared" in one.getMessage()]


class Step(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def between(function, **attributes):
    return nn.Sequential(nn.Linear(4, 4), Step(function, **attributes), nn.Linear(4, 2))


def when_exported(exported, otherwise):
    return lambda self, x: exported(x) if torch.compiler.is_exporting() else otherwise(x)


def test_code_that_behaves_otherwise_under_export_is_refused_with_its_place():
    module = between(when_exported(torch.relu, functional.gelu))
    with pytest.raises(
        ProgramError, match=r"(?s)the output output, by.*begins in 1, at .*probe.py"
    ):
        distrt.from_torch(module, X)
    distrt.from_torch(module, X, check=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_difference_shows_in_every_precision(dtype):
    module = between(when_exported(torch.tanh, torch.sigmoid)).to(dtype)
    with pytest.raises(ProgramError, match="does not compute what the module does"):
        distrt.from_torch(module, X.to(dtype))


def test_each_mode_and_set_of_arguments_is_checked_when_it_is_exported():
    class Net(nn.Linear):
        def forward(self, x, scale=None):
            strays = self.training or scale is None
            return super().forward(x) + (strays and torch.compiler.is_exporting())

    layer = distrt.from_torch(Net(4, 2).eval(), (X, X))
    with pytest.raises(ProgramError, match=r"eval mode for x: float32\[3, 4\] does not"):
        layer(X)
    with pytest.raises(ProgramError, match="Net in train mode"):
        layer.train()(X, X)


def test_a_fault_of_distrts_own_is_caught_in_values_and_in_gradients(monkeypatch):
    module = between(lambda self, x: x.tanh())
    with monkeypatch.context() as patch:
        patch.setattr(Tanh, "compute", lambda self, xp, x: 1.01 * xp.tanh(x))
        with pytest.raises(ProgramError, match="begins in 1"):
            distrt.from_torch(module, X)
    monkeypatch.setattr(Tanh, "vjp", lambda self, dy, y, x: (dy * (1 - y),))
    with pytest.raises(ProgramError, match=r"(?s)gradient of 0\.weight.*The outputs agree"):
        distrt.from_torch(module, X)


def test_dropout_is_compared_with_its_rate(monkeypatch):
    monkeypatch.setattr(Dropout, "gain", 1.0)
    with pytest.raises(ProgramError, match="begins in 1"):
        distrt.from_torch(between(lambda self, x: functional.dropout(x, 0.1)), X)


def test_a_difference_behind_weights_that_start_at_zero_is_found():
    module = between(when_exported(torch.relu, torch.abs))
    nn.init.zeros_(module[2].weight)
    with pytest.raises(ProgramError, match="begins in 1"):
        distrt.from_torch(module, X)


class Doubled(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is functional.linear else result


def _subclass():
    module = nn.Linear(4, 2)
    module.weight = Doubled(module.weight.detach())
    return module


def _node_hook(self, x):
    x = x * 1
    x.grad_fn.register_hook(lambda to_inputs, _: (-to_inputs[0], None))
    return x


def _packed(self, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: kept.sign(), lambda kept: kept):
        return x * x


def _seeded(self, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(7)
        return x + torch.randn(4)


def _written_unseen(self, x):
    if not torch.compiler.is_exporting():
        self.total.numpy()[...] += 1
    return x


TRICKS = {
    "a tensor subclass": _subclass,
    "a hook on a node of the graph": lambda: between(_node_hook),
    "saved tensors that are compressed": lambda: between(_packed),
    "a draw that is seeded": lambda: between(_seeded),
    "a buffer written through NumPy": lambda: between(
        _written_unseen, total=nn.Buffer(torch.zeros(2))
    ),
    "a gradient cut by NumPy": lambda: between(
        when_exported(torch.tanh, lambda x: torch.from_numpy(np.tanh(x.detach().numpy())))
    ),
    "a test of autograd": lambda: between(lambda self, x: x * (1 + torch.is_grad_enabled())),
    "a test of freezing": lambda: between(lambda self, x: x * (1 + x.requires_grad)),
    "a test of the type": lambda: between(lambda self, x: x * (1 + (type(x) is torch.Tensor))),
}


@pytest.mark.parametrize("name", TRICKS)
def test_tricks_that_nothing_lists_are_refused(name):
    with pytest.raises(ProgramError, match="does not compute what the module does"):
        distrt.from_torch(TRICKS[name](), X)


def test_a_global_hook_that_tells_the_copy_from_the_module_is_refused():
    module = between(lambda self, x: x)
    chosen = id(module[0])
    with (
        nn.modules.module.register_module_forward_hook(
            lambda part, inputs, output: -output if id(part) == chosen else None
        ),
        pytest.raises(ProgramError, match="begins in 0"),
    ):
        distrt.from_torch(module, X)


def _noisy(self, x):
    x = functional.dropout(x, 0.3) + torch.randn_like(x) * torch.rand(x.shape[0], 1)
    x = functional.dropout1d(x[..., None], 0.2)[..., 0] * torch.randint(1, 4, x.shape)
    x = x * x.new_empty(x.shape).bernoulli_(0.7) + torch.empty_like(x).uniform_(-1, 1)
    heads = x[None, None]
    return functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.4)[0, 0]


SOUND = {
    "draws": lambda: between(_noisy),
    "dropout between recurrent layers": lambda: nn.GRU(4, 3, 2, dropout=0.5),
    "ties": lambda: between(
        lambda self, x: x.gather(1, (x > 0).float().topk(3).indices[:, [0] * 4])
    ),
    "cancellation": lambda: between(lambda self, x: ((x / 3 + 1e4).square() - 1e8) / 1e4),
    "chaos": lambda: between(lambda self, x: (1e4 * (1e3 * x.exp()).sin()).sin()),
    "a narrow domain": lambda: Step(lambda self, x: x.log() + x.acos()),
    "probabilities": lambda: Step(lambda self, x: functional.binary_cross_entropy(x, x.flip(0))),
    "weights in a tuple": lambda: between(
        lambda self, x: x * self.pair[0], gain=(gain := nn.Parameter(torch.ones(4))), pair=(gain,)
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_module_is_not_refused(name):
    distrt.from_torch(SOUND[name](), X)


def test_routing_in_half_precision_is_not_refused():
    def route(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return torch.einsum("nk,nkij,nj->ni", weights, self.experts[chosen], x)

    parts = {"router": nn.Linear(4, 32), "experts": nn.Parameter(torch.randn(32, 4, 4))}
    distrt.from_torch(between(route, **parts).bfloat16(), torch.zeros(4, 4).bfloat16())


def test_integers_stay_valid_and_the_example_is_not_held():
    module = Step(lambda self, ids: self.table(ids - 100).sum(1), table=nn.Embedding(5, 2)).eval()
    ids = np.random.default_rng(0).integers(100, 105, (50, 70))
    layer = distrt.from_torch(module, ids)
    valid, ids[...] = ids[:9].copy(), -1
    layer.train()(valid)


def test_the_module_and_the_random_state_are_left_alone():
    def forward(self, x):
        self.log.append(x)
        self.calls += random.random() < 2
        self.seen[0] += np.random.rand()
        return functional.dropout(self.norm(x))

    module = between(forward, norm=nn.BatchNorm1d(4), log=[], calls=0, seen=np.zeros(1))
    module[0].eval().weight.grad = gradient = torch.ones(4, 4)
    module[2].requires_grad_(False)
    pending = module[1].norm(module[0](torch.randn(3, 4))).square().sum()

    def described():
        tensors = module.state_dict(keep_vars=True).values()
        return (
            [(id(x), x.data_ptr(), x._version, x.requires_grad, x.tolist()) for x in tensors],
            [(part.training, sorted(vars(part))) for part in module.modules()],
            (list(module[1].log), module[1].calls, module[1].seen.tolist(), gradient.tolist()),
            [id(parameter.grad) for parameter in module.parameters()],
            (random.getstate(), torch.get_rng_state().tolist()),
            copy.deepcopy(np.random.mtrand._rand).rand(),
        )

    before = described()
    distrt.from_torch(module, X).eval()(X)
    assert described() == before
    pending.backward()


def test_memory_is_that_of_one_weight(monkeypatch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(40)))

        def forward(self, x):
            return self.layers(x)

    peaks, check = [], Guard.check

    def measured(*arguments):
        tracemalloc.start()
        check(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    monkeypatch.setattr(Guard, "check", measured)
    distrt.from_torch(Net(), torch.zeros(300, 512))
    assert peaks[0] < 10 * 512 * 512 * 4


def test_a_difference_is_found_through_large_weights_and_tables():
    module = nn.Sequential(
        nn.Embedding(40_000, 128),
        nn.Linear(128, 200, bias=False),
        Step(lambda self, x: x.tanh()),
    )
    ids = torch.tensor([[39_999, 20_000], [30_000, 25_000]])
    distrt.from_torch(module, ids)
    module[2].function = when_exported(torch.tanh, lambda x: x + (x.tanh() - x).detach())
    with pytest.raises(ProgramError, match=r"gradient of 1\.weight"):
        distrt.from_torch(module, ids)


@pytest.fixture
def probed(monkeypatch):
    """The shapes on which the module was run."""
    shapes, run = [], live.Live.run

    def noted(self, *arguments, **keywords):
        shapes.extend(x.shape for x in self._probe.inputs.values())
        return run(self, *arguments, **keywords)

    monkeypatch.setattr(live.Live, "run", noted)
    return shapes


def test_the_probe_is_small_whatever_the_example(probed):
    distrt.from_torch(nn.Linear(40, 2), torch.zeros(500, 300, 40))
    assert set(probed) == {(4, 32, 40)}


def test_an_export_for_large_images_is_checked_through_one_for_small_images(probed, monkeypatch):
    monkeypatch.setattr(trials, "_CHEAP_BYTES", 1 << 20)
    module = Step(when_exported(torch.relu, torch.abs))
    with pytest.raises(ProgramError, match="does not compute"):
        distrt.from_torch(module, torch.zeros(9, 1, 500, 500))
    assert set(probed) == {(2, 1, 64, 64)}


def test_the_guard_needs_no_values_of_weights_or_buffers(monkeypatch):
    start, check = Guard.__init__, Guard.check

    def hollow(method):
        return lambda self, module, *rest: method(self, copy.deepcopy(module).to("meta"), *rest)

    monkeypatch.setattr(Guard, "__init__", hollow(start))
    monkeypatch.setattr(Guard, "check", hollow(check))
    module = nn.Sequential(nn.Linear(4, 200), nn.BatchNorm1d(200), nn.Linear(200, 200))
    distrt.from_torch(module, X)
    with pytest.raises(ProgramError, match="begins in 3"):
        distrt.from_torch(module.append(Step(when_exported(torch.relu, torch.abs))), X)
