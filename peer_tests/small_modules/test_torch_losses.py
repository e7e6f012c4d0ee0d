"""torch's losses, given to a pipeline, train as they do in torch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import distrt
from distrt.errors import ArgumentError, ShapeError

torch.manual_seed(0)
X, Y = torch.randn(2, 6, 6, dtype=torch.float64)
LABELS = torch.tensor([0, 5, -100, 2, 2, 1])
WEIGHTS = torch.linspace(0.5, 2, 6, dtype=torch.float64)


def training(module, loss):
    layer = distrt.from_torch(module, X)
    optimizer = distrt.optim.SGD(layer.parameters(), lr=0.1)
    settings = {"stages": 2, "microbatches": 3, "cluster": "inprocess"}
    return distrt.Pipeline(layer, loss=loss, optimizer=optimizer, **settings)


def mlp():
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 6)).double()


def assert_trains_alike(loss, target, between=lambda: None):
    module = mlp()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    with training(copy.deepcopy(module), loss) as pipeline:
        for _ in range(2):
            expected = loss(module(X), target)
            expected.backward()
            optimizer.step()
            optimizer.zero_grad()
            np.testing.assert_allclose(pipeline.train_step(X, target).loss, expected.item())
            between()


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), LABELS),
        (functional.smooth_l1_loss, Y),
    ],
    ids=["module", "function"],
)
def test_a_torch_loss_gives_torchs_steps(loss, target):
    assert_trains_alike(loss, target)


def test_the_users_own_function_may_be_torch_code():
    assert_trains_alike(
        lambda out, y: functional.nll_loss(out.log_softmax(-1), y, WEIGHTS) + out.pow(2).mean(),
        LABELS,
    )


@pytest.mark.parametrize(
    "change",
    [lambda loss: loss.weight[2].add_(3), lambda loss: setattr(loss, "label_smoothing", 0.3)],
    ids=["buffer", "number"],
)
def test_a_change_to_the_loss_between_steps_counts(change):
    loss = nn.CrossEntropyLoss(WEIGHTS.clone())
    assert_trains_alike(loss, LABELS, lambda: change(loss))


def test_a_loss_with_weights_of_its_own_is_refused():
    with training(mlp(), nn.Bilinear(6, 6, 1).double()) as pipeline:  # noqa: SIM117
        with pytest.raises(ArgumentError, match="the loss has the parameter 'weight'"):
            pipeline.train_step(X, Y)


@pytest.mark.parametrize("changed", ["gains", "factor"])
def test_a_change_to_what_a_function_reads_counts(changed):
    settings = {"gains": WEIGHTS.clone(), "factor": 1.0}

    def loss(out, y):
        return settings["factor"] * functional.mse_loss(out * settings["gains"], y)

    def change():
        settings[changed] *= 2

    assert_trains_alike(loss, Y, change)


def test_a_transposition_means_what_it_does_in_torch():
    def loss(out, labels):
        return functional.cross_entropy(out[None].transpose(1, 2), labels[None])

    assert_trains_alike(loss, LABELS)


def test_a_wrong_shape_in_a_loss_of_distrt_s_ops_is_reported_as_that():
    with training(mlp(), distrt.ops.cross_entropy) as pipeline:  # noqa: SIM117
        with pytest.raises(ShapeError, match="a label per row"):
            pipeline.train_step(X, LABELS[:4])


def test_a_loss_may_call_a_teacher():
    teacher = mlp()
    assert_trains_alike(lambda out, y: functional.mse_loss(out, teacher(y).detach()), Y)


@pytest.mark.parametrize(
    "read", [lambda module: module[0].weight.pow(2), lambda module: module(X).detach()]
)
def test_a_loss_that_reads_the_untrained_module_is_refused(read):
    module = mlp()

    def loss(out, y):
        return functional.mse_loss(out, y.to(module[2].bias.dtype)) + read(module).sum()

    with training(module, loss) as pipeline:  # noqa: SIM117
        with pytest.raises(ArgumentError, match=r"reads 0.weight .*test_torch_losses.py:\d+"):
            pipeline.train_step(X, Y)
