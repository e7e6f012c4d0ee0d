"""Optimizers that move to the workers, each against the same script without `prepare`."""

import copy
import functools
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import distrt
from distrt.errors import ArgumentError
from peer_tests.scripts.prepare_recipes import Net, batch, check, loss_of, normed, prepared, train


def grouped(kind, **options):
    def make(parameters):
        first, *rest = parameters
        return kind([{"params": [first], "weight_decay": 0.2}, {"params": rest}], **options)

    return make


ADAMW = grouped(optim.AdamW, lr=0.02)
OPTIMIZERS = {
    "sgd": grouped(optim.SGD, lr=0.1),
    "nesterov": grouped(optim.SGD, lr=0.1, momentum=0.8, nesterov=True),
    "adam": grouped(optim.Adam, lr=torch.tensor(0.02), betas=(0.8, 0.9)),
    "fused": grouped(optim.AdamW, lr=0.02, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_moves_there_and_back(name):
    def make(parameters):
        optimizer = OPTIMIZERS[name](parameters := list(parameters))
        sum(one.square().sum() for one in parameters[1:]).backward()
        optimizer.step()
        return optimizer

    def script(model, optimizer):
        losses = train(model, optimizer)
        saved = copy.deepcopy(optimizer.state_dict())
        losses += train(model, optimizer)
        optimizer.load_state_dict(copy.deepcopy(saved))
        losses += train(model, optimizer)
        for value in optimizer.state[model.last.bias].values():
            value.mul_(2)
        losses += train(model, optimizer)
        optimizer.state.clear()
        return saved["state"], losses + train(model, optimizer)

    check(script, True, make_optimizer=make)


@pytest.mark.filterwarnings("error::UserWarning:torch.optim")
@pytest.mark.parametrize("is_earlier", [True, False], ids=["made before", "made after"])
def test_a_scheduler_changes_the_rate_and_the_betas(is_earlier):
    cycle, made = functools.partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9), []

    def make(parameters):
        optimizer = ADAMW(parameters)
        made[:] = [cycle(optimizer)] if is_earlier else []
        return optimizer

    def script(model, optimizer):
        scheduler, losses = made[0] if is_earlier else cycle(optimizer), []
        for _ in range(5):
            losses += train(model, optimizer, 1)
            scheduler.step()
        return losses

    check(script, True, make_optimizer=make)


def test_training_goes_on_in_plain_torch_after_closing():
    weights = []
    for has_line in (False, True):
        torch.manual_seed(0)
        optimizer = ADAMW((model := Net()).parameters())
        if has_line:
            distrt.torch.prepare(model, optimizer, cluster="inprocess")
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            loss_of(model).backward()
            if has_line and step == 2:
                model.close()
            optimizer.step()
            scheduler.step()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


def test_closures_hooks_and_a_gradient_scaler():
    def script(model, optimizer):
        calls, scaler = [], torch.amp.GradScaler("cpu")
        optimizer.register_step_post_hook(lambda *_: calls.append(model.last.bias.clone()))

        def closure():
            optimizer.zero_grad(set_to_none=False)
            (loss := loss_of(model)).backward()
            return loss

        with torch.no_grad():
            losses = [optimizer.step(closure), optimizer.step(closure=closure)]
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        scaler.step(optimizer)
        return losses, calls

    check(script, True, make_optimizer=OPTIMIZERS["fused"])


def with_temperature(parameters):
    return optim.Adam([*parameters, nn.Parameter(torch.tensor(2.0))], lr=0.05, eps=1e-4)


def tempered(model, optimizer, steps):
    temperature = optimizer.param_groups[0]["params"][-1]
    x, y = torch.arange(48.0).reshape(8, 6).sin(), torch.arange(8) % 3

    def loss(model):
        temperature.data.clamp_(max=2.05)
        return nn.functional.cross_entropy(model(x) * temperature, y)

    return train(model, optimizer, steps, loss), temperature.clone()


def test_a_parameter_outside_the_module_keeps_training():
    check(lambda model, optimizer: tempered(model, optimizer, 5), True, Net, with_temperature)


def test_clip_norm_acts_in_the_step():
    def script(model, optimizer):
        loss_of(model).backward()
        if not hasattr(model, "pipeline"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()

    check(script, True, clip_norm=0.01)


def test_two_optimizers_share_a_model():
    def script(model, optimizer):
        other = optim.RMSprop(model.last.parameters())
        for _ in range(3):
            model.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            other.step()

    check(script, True, make_optimizer=lambda found: optim.Adam(list(found)[:2]))


class Subclass(optim.SGD):
    pass


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (optim.RMSprop, "RMSprop"),
        (Subclass, "Subclass"),
        (functools.partial(optim.Adam, amsgrad=True), "amsgrad"),
        (functools.partial(optim.AdamW, maximize=True), "maximize"),
        (functools.partial(optim.SGD, momentum=0.9, dampening=0.1), "dampening"),
        (lambda _: optim.SGD(Net().parameters()), "none of this module's parameters"),
    ],
)
def test_what_cannot_move_is_refused_and_left_as_it_was(make, named):
    optimizer = make((model := Net()).parameters())
    kind = type(optimizer)
    with pytest.raises(ArgumentError, match=named):
        distrt.torch.prepare(model, optimizer, cluster="inprocess")
    assert (type(model), type(model.last.bias), type(optimizer)) == (Net, nn.Parameter, kind)


def started():
    torch.manual_seed(0)
    model = normed()
    return model, with_temperature(model.parameters())


def test_a_checkpoint_can_be_restored_in_the_middle_of_a_script(tmp_path):
    model, optimizer = started()
    with prepared(model, optimizer):
        tempered(model, optimizer, 2)
        model[3].bias.data.fill_(1)
        model.pipeline.save(tmp_path / "saved")
        expected = tempered(model, optimizer, 3), copy.deepcopy(model.state_dict())
        optimizer.param_groups[0]["lr"] = 1.0
        model.pipeline.restore(tmp_path / "saved")
        torch.testing.assert_close((tempered(model, optimizer, 3), model.state_dict()), expected)


_NEVER_CLOSES = """
import gc, sys, distrt
from peer_tests.scripts.test_prepare_optimizers import started, tempered
model, optimizer = distrt.torch.prepare(*started(), cluster="inprocess", checkpoint_dir=sys.argv[1])
tempered(model, optimizer, 3)
optimizer.param_groups[0]["lr"] = 0.01
del model, optimizer
gc.collect()
"""


def test_a_script_that_ends_without_closing_can_be_resumed(tmp_path):
    subprocess.run([sys.executable, "-c", _NEVER_CLOSES, tmp_path], check=True, timeout=200)
    plain, its_optimizer = started()
    tempered(plain, its_optimizer, 3)
    its_optimizer.param_groups[0]["lr"] = 0.01
    expected = tempered(plain, its_optimizer, 2), plain.state_dict()
    model, optimizer = started()
    with prepared(model, optimizer, checkpoint_dir=tmp_path):
        assert model.pipeline.step == 3
        actual = tempered(model, optimizer, 2), model.state_dict()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.ray
@pytest.mark.parametrize("moves", [False, True], ids=["local", "resident"])
def test_a_loop_on_ray_goes_on_through_killed_workers(moves):
    def script(model, optimizer):
        results = []
        for step in range(6):
            x, y = batch()
            kill(model, step == 4, 1)
            penalty = model[3].weight.square().sum() if step == 4 else 0
            loss = penalty + nn.functional.cross_entropy(model(x), y)
            kill(model, step == 1, 0)
            loss.backward()
            kill(model, step == 2, 1)
            results += [loss, nn.utils.clip_grad_norm_(model.parameters(), 0.1)]
            optimizer.step()
            optimizer.zero_grad()
        kill(model, True, 0)
        return results, model[0].weight.clone()

    def kill(model, is_time, worker):
        if is_time and hasattr(model, "pipeline"):
            os.kill(model.pipeline.workers[worker].pid, signal.SIGKILL)

    check(script, moves, normed, OPTIMIZERS["nesterov"], cluster="local")
