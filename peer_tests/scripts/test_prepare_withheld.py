"""Large outputs stay on the workers unless the script uses them, and are right when it does."""

import pytest
import torch
from torch import nn

from distrt.driver.execution import Execution
from distrt.torch import withheld
from peer_tests.scripts.prepare_recipes import Net, batch, both_forms, check, normed, prepared, sgd


@pytest.fixture(autouse=True)
def _scores_count_as_large(monkeypatch):
    monkeypatch.setattr(withheld, "LEAST_BYTES", 32)


@pytest.fixture
def sent(monkeypatch):
    """The names of the outputs of each forward pass."""
    names, wait = [], Execution.wait

    def noted(execution):
        wait(execution)
        names.extend([list(execution.outputs)] if execution.outputs else [])

    monkeypatch.setattr(Execution, "wait", noted)
    return names


class Scored(nn.Module):
    def __init__(self, make=Net):
        super().__init__()
        self.net = make()

    def forward(self, x, y):
        scores = self.net(x)
        return {"scores": scores, "loss": nn.functional.cross_entropy(scores, y), "twice": x * 2}


def test_outputs_that_nothing_uses_are_not_sent(sent):
    def script(model, optimizer):
        for rows in (8, 8, 5):
            out = model(*batch(rows))
            assert (list(out), out["scores"].shape) == (["scores", "loss", "twice"], (rows, 3))
            out["loss"].backward()
            del out
            optimizer.step()

    check(script, True, Scored)
    assert sent == [["loss"]] * 3


def at_once(model, optimizer):
    out = model(*batch())
    (out["loss"] + out["scores"].square().mean()).backward()
    return out["twice"].numpy()


def after_changes(model, optimizer):
    out = model(*batch())
    out["loss"].backward()
    model.net.gain += 1
    model.net.last.bias.data += 1
    return out["scores"].clone()


def after_the_step(model, optimizer):
    out = model(*batch())
    out["loss"].backward()
    optimizer.step()
    model(*batch())
    return out["scores"].clone()


def after_closing(model, optimizer):
    out = model(*batch())
    out["loss"].backward()
    return out


def only_for_a_gradient(model, optimizer):
    return torch.autograd.grad(model(*batch())["scores"], model.net.last.weight, torch.ones(8, 3))


@both_forms
@pytest.mark.parametrize(
    "use", [at_once, after_changes, after_the_step, after_closing, only_for_a_gradient]
)
def test_an_output_is_right_whenever_it_is_first_used(use, moves):
    def script(model, optimizer):
        model(*batch())["loss"].backward()
        optimizer.step()
        return use(model, optimizer)

    check(script, moves, Scored)


def test_a_repeated_call_has_the_same_dropout_and_is_the_only_one(sent):
    model = Scored()
    model.net.drop.p = 0.5
    x, y = batch()
    with prepared(model, sgd(model.parameters())):
        losses = []
        for _ in range(3):
            losses.append((out := model(x, y))["loss"].item())
            assert nn.functional.cross_entropy(out["scores"], y).item() == pytest.approx(losses[-1])
    assert len(set(losses)) == 3
    assert list(map(len, sent)) == [1, 3, 3, 3]


def test_statistics_move_once():
    check(at_once, True, lambda: Scored(normed))


class Counted(Net):
    def forward(self, x):
        return super().forward(x), x.mean()


def test_a_number_that_is_no_loss_withholds_no_gradient():
    check(lambda model, _: model(batch()[0])[0].sum().backward(), True, Counted)
