"""Whatever a script does to a prepared module takes effect or raises."""

import copy
import io
import logging
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils

from distrt.errors import ProgramError
from peer_tests.scripts.prepare_recipes import (
    Net,
    batch,
    both_forms,
    check,
    loss_of,
    normed,
    prepared,
    sgd,
    train,
)


def through_a_kept_array(model):
    array = model.last.bias.detach().numpy()
    yield
    array += 0.5
    yield
    array *= 2


def through_data(model):
    model.first.weight.data.mul_(0.5)
    yield
    model.last.weight.data = torch.ones(3, 8)
    yield
    nn.init.constant_(model.first.bias, 0.3)


def through_state_dicts(model):
    first = copy.deepcopy(model.state_dict())
    yield
    model.load_state_dict(first)
    yield
    model.state_dict()["last.bias"].zero_()


def attributes(model):
    model.gain = 2.0
    yield
    model.drop.p = 1.0
    yield
    model.drop.eval()
    yield
    model.gain = torch.tensor(3.0)
    yield
    model.gain.data.fill_(0.5)


def hooks(model):
    settings = {"factor": 2}
    handle = model.first.register_forward_hook(lambda _, x, y: y * settings["factor"])
    yield
    settings["factor"] = 3
    yield
    handle.remove()
    model.register_forward_hook(lambda _, x, y: y.flip(1))


def freezing(model):
    model.first.requires_grad_(False)
    yield
    model.first.weight.data.add_(0.1)
    yield
    model.requires_grad_(True)


def replacing(model):
    model.drop = nn.Softplus()
    yield
    model.last = nn.Linear(8, 5)
    yield
    model.first.bias = nn.Parameter(torch.ones(8))


def pruning(model):
    prune.l1_unstructured(model.first, "weight", 0.5)
    yield
    prune.remove(model.first, "weight")


def wrapping_forward(model):
    inner = model.forward
    model.forward = lambda x: inner(x * 2) + 1
    yield
    second = model.forward
    model.forward = types.MethodType(lambda self, x: second(x) + self.first(x)[:, :3], model)
    yield
    (inner(batch()[0]) + 2 * second(batch()[0])).sum().backward()
    model.last.bias.data += model.last.weight.grad.sum(1) / 100
    del model.forward


@both_forms
@pytest.mark.parametrize(
    "changes",
    [
        *(through_a_kept_array, through_data, through_state_dicts, attributes, hooks, freezing),
        *(replacing, pruning, wrapping_forward),
    ],
)
def test_a_change_between_steps_counts(changes, moves):
    def script(model, optimizer):
        losses = train(model, optimizer, 1)
        for _ in changes(model):
            losses += train(model, optimizer, 1)
        return losses + train(model, optimizer, 2)

    check(script, moves)


@both_forms
def test_a_weight_that_was_frozen_at_first_can_be_thawed(moves):
    def partly_frozen():
        model = Net()
        model.first.requires_grad_(False)
        return model

    def script(model, optimizer):
        losses = train(model, optimizer)
        model.first.requires_grad_(True)
        optimizer.add_param_group({"params": [model.first.weight]})
        return losses + train(model, optimizer) + train(model, sgd([model.first.bias]))

    check(script, moves, partly_frozen, lambda found: sgd(p for p in found if p.requires_grad))


@both_forms
def test_the_model_can_be_converted(moves):
    def script(model, optimizer):
        losses = train(model, optimizer)
        x = batch()[0].double()
        return losses, train(model.double(), optimizer, 2, lambda model: model(x).square().mean())

    check(script, moves, make_optimizer=lambda found: torch.optim.SGD(found, lr=0.1))


@both_forms
def test_weights_and_statistics_can_be_read_in_every_way(moves):
    def script(model, optimizer):
        live, view, readings = model.state_dict(), model[3].weight[0].detach(), []
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        for read in (torch.tensor, torch.clone, lambda x: x.tolist(), lambda x: x.detach() + 0):
            train(model, optimizer, 1)
            readings += [read(model[0].weight), read(model[1].running_var)]
            readings += [view.clone(), live["1.running_mean"].clone()]
            live = {"1.running_mean": live["1.running_mean"]}
        for _ in range(2):
            train(model, optimizer, 1)
            average.update_parameters(model)
        train(model, optimizer, 1)
        count, text = int(model[1].num_batches_tracked), repr(model[3].bias)
        assert text.startswith("Parameter containing:\ntensor([")
        return readings, count, model[1].running_mean.numpy().copy(), average.state_dict()

    with pytest.warns(UserWarning, match="copy construct"):
        check(script, moves, normed)


@both_forms
def test_statistics_can_be_reset_replaced_and_frozen(moves):
    def script(model, optimizer):
        losses = train(model, optimizer)
        pipeline = getattr(model, "pipeline", None)
        model[1].reset_running_stats()
        losses += train(model, optimizer)
        model[1].running_var = torch.full((8,), 4.0)
        model[1].eval()
        losses += train(model, optimizer)
        assert getattr(model, "pipeline", None) is pipeline
        return losses

    check(script, moves, normed)


@both_forms
def test_copies_and_pickles_are_plain_torch(moves):
    def script(model, optimizer):
        train(model, optimizer)
        torch.save((model, optimizer), file := io.BytesIO())
        assert b"distrt" not in file.getvalue()
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        copies = [loaded, copy.deepcopy((model, optimizer))]
        copies.append(pickle.loads(pickle.dumps((model, optimizer))))
        for one, its_optimizer in copies:
            assert (type(one), type(its_optimizer)) == (nn.Sequential, torch.optim.SGD)
            assert {type(x) for x in one.state_dict(keep_vars=True).values()} <= {
                nn.Parameter,
                torch.Tensor,
            }
        return [train(*pair) for pair in [*copies, (model, optimizer)]]

    check(script, moves, normed)


@both_forms
def test_a_submodule_can_be_called_by_itself(moves):
    def mixed(model):
        return model[1](model[0](batch()[0])).pow(3).mean() + loss_of(model)

    check(lambda model, optimizer: train(model, optimizer, 3, mixed), moves, normed)


def test_a_forward_that_was_patched_earlier_runs_on_the_workers():
    def patched():
        model = Net()
        model.forward = types.MethodType(lambda self, x: self.last(self.first(x)), model)
        return model

    check(
        lambda model, optimizer: (train(model, optimizer), loss_of(copy.deepcopy(model))),
        True,
        patched,
    )


def test_only_attributes_that_forward_reads_cost_an_export(caplog):
    with prepared(Net()) as model, caplog.at_level(logging.INFO, "distrt"):
        model.history = []
        for step in range(6):
            model.step, model.gain = step, 1.0 + step % 2
            model.history.append(loss_of(model))
    assert sum("exporting" in one.message for one in caplog.records) == 2


class Late(Net):
    extra = 0.0

    def forward(self, x):
        return super().forward(x) + (self.extra * x[:, :3] if len(x) > 8 else 0)


def test_an_attribute_that_only_a_later_export_reads_is_current():
    def script(model, _):
        losses = [loss_of(model)]
        model.extra = 1.0
        losses += [loss_of(model), loss_of(model, 12)]
        del model.extra
        return losses, loss_of(model, 12)

    check(script, False, Late)


class Branching(Net):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.first(x) * self.gain, self.first, (x,))[:, :3]


def test_an_attribute_that_is_read_in_a_branch_counts():
    def script(model, _):
        first = model(torch.ones(2, 6))
        model.gain = 2.0
        return first, model(torch.ones(2, 6))

    check(script, False, Branching)


class Keeping(Net):
    def forward(self, x):
        self.hidden = self.first(x)
        return self.last(self.hidden)


def test_what_forward_keeps_in_an_attribute_is_not_left_stale():
    model = Keeping()
    loss_of(model)
    with prepared(model):
        loss_of(model).backward()
        with pytest.raises(ProgramError, match=r"keeps a value in hidden"):
            model.hidden.square()
        with pytest.raises(ProgramError, match=r"keeps a value in hidden"):
            torch.ones(()) + model.hidden


class Counting(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def test_a_count_of_calls_is_refused():
    with prepared(Counting()) as model, pytest.raises(ProgramError, match=r"changes self\.calls"):
        loss_of(model)


class Caching(Net):
    width, table = 0, None

    def forward(self, x):
        if self.width != self.first.in_features:
            self.width = self.first.in_features
            self.table = torch.arange(self.width).sin()
        return super().forward(x + self.table)


def test_a_cache_is_allowed():
    check(train, True, Caching)


@pytest.mark.parametrize("seen", [{}, []], ids=["dict", "list"])
def test_a_hook_that_collects_activations_is_refused(seen):
    def collect(_, x, y):
        seen.append(y.detach()) if isinstance(seen, list) else seen.update(first=y)

    with prepared(Net()) as model:
        model.first.register_forward_hook(collect)
        with pytest.raises(ProgramError, match="keeps a tensor in seen"):
            loss_of(model)


def test_a_hook_that_counts_runs_on_the_model_and_is_refused_on_a_part():
    calls = []
    with prepared(Net()) as model:
        model.register_forward_hook(lambda *_: calls.append(1))
        loss_of(model), loss_of(model)
        assert calls == [1, 1]
        model.first.register_forward_pre_hook(lambda *_: calls.append(2))
        with pytest.raises(ProgramError, match="changes calls"):
            loss_of(model)


def test_an_attribute_that_awaits_a_gradient_is_refused():
    with prepared(Net()) as model:
        model.gain = torch.ones((), requires_grad=True)
        with pytest.raises(ProgramError, match=r"gain.*requires a gradient"):
            loss_of(model)


class Attached(Net):
    def __getstate__(self):
        return super().__getstate__() | {"trainer": None}

    def forward(self, x):
        return super().forward(x) * (self.trainer.epoch if self.trainer else 0)


def test_an_attribute_that_copies_leave_out_is_refused():
    with prepared(Attached()) as model:
        model.trainer = types.SimpleNamespace(epoch=1)
        for _ in range(2):
            with pytest.raises(ProgramError, match="forward reads trainer"):
                loss_of(model)


@both_forms
def test_recurrent_and_attention_layers(moves):
    class Sequences(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(6, 4, batch_first=True)
            self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
            self.head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))

        def forward(self, x):
            return self.head(self.block(self.lstm(torch.stack([x, -x, x * x], 1))[0])[:, -1])

    def script(model, optimizer):
        losses = train(model, optimizer)
        with torch.no_grad():
            return losses, loss_of(model.eval()), model.lstm(batch()[0])[0]

    check(script, moves, Sequences)


@both_forms
def test_a_weight_may_be_assigned_to_another_tensors_data(moves):
    def script(model, optimizer):
        train(model, optimizer)
        alias, gradient = torch.empty(0), torch.empty(0)
        alias.data, gradient.data = model.first.weight, model.last.bias.grad
        seen = alias.clone(), gradient.clone()
        train(model, optimizer)
        return seen, alias

    check(script, moves)
    assert "__setattr__" not in vars(torch.Tensor)
