"""Training loops, each against the same script without `prepare`."""

import contextlib
import copy
import dataclasses
import inspect
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import distrt
from distrt.errors import ArgumentError, ConfigError, GradientError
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


@both_forms
@pytest.mark.parametrize("make_model", [Net, normed])
def test_a_plain_loop(moves, make_model):
    check(lambda model, optimizer: train(model, optimizer, 4), moves, make_model)


@both_forms
def test_accumulation_clipping_and_evaluation(moves):
    def script(model, optimizer):
        results = []
        for step in range(4):
            for rows in (8, 5):
                (loss_of(model, rows) / 2).backward()
            order = (2, 1, float("inf"), 2)[step]
            results.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05, order))
            optimizer.step()
            model.zero_grad(set_to_none=step % 2 == 0)
            with (torch.no_grad, torch.inference_mode)[step % 2]():
                results.append(loss_of(model.eval()).clone())
            model.train()
        return results

    check(script, moves, normed)


@both_forms
def test_the_models_own_clipping_is_torchs(moves):
    def script(model, optimizer):
        (loss_of(model) + model.last.bias.square().sum()).backward()
        if hasattr(model, "pipeline"):
            norm = model.clip_grad_norm_(0.01)
        else:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        return norm

    check(script, moves)


def test_torchs_clipping_fetches_no_gradient_and_no_weight(monkeypatch):
    model = Net()
    with prepared(model, optimizer := sgd(model.parameters())):
        train(model, optimizer)
        with monkeypatch.context() as patch:
            patch.delattr("distrt.driver.state.transfer.read")
            loss_of(model.to("cpu").float()).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 1e-3) > 2e-3
            assert model.clip_grad_norm_(1.0) == pytest.approx(1e-3, rel=1e-3)
            optimizer.step()
            model.zero_grad()
        with torch._C.DisableTorchFunctionSubclass():
            assert {one.untyped_storage().nbytes() for one in model.parameters()} == {4}


@both_forms
def test_several_passes_in_one_loss_with_gradients_into_an_encoder(moves):
    def script(model, optimizer):
        encoder = nn.Linear(6, 6)
        optimizer.add_param_group({"params": encoder.parameters(), "lr": 0.03})

        def contrast(model):
            first, second = model(encoder(batch()[0])), model(encoder(batch(5)[0]))
            return (first @ second.T).logsumexp(1).mean()

        return train(model, optimizer, 3, contrast), encoder.state_dict()

    check(script, moves)


@both_forms
def test_the_model_can_take_its_own_output(moves):
    def twice(model):
        return model(model(batch()[0]).repeat(1, 2).relu_()).square().mean()

    check(lambda model, optimizer: train(model, optimizer, 2, twice), moves)


@both_forms
def test_a_penalty_on_the_weights_counts(moves):
    def penalised(model):
        before = sum(one.square().sum() for one in model.first.parameters())
        return before + loss_of(model) + model.last.weight.abs().sum()

    check(lambda model, optimizer: train(model, optimizer, 3, penalised), moves)


@both_forms
def test_a_retained_graph_serves_twice(moves):
    def script(model, optimizer):
        out = model(batch()[0])
        out.square().mean().backward(retain_graph=True)
        out[:, 0].sum().backward()
        optimizer.step()

    check(script, moves, normed)


@both_forms
def test_autograd_grad_returns_gradients_and_accumulates_none(moves):
    def script(model, optimizer):
        loss_of(model).backward()
        x = batch()[0].requires_grad_()
        of_input = torch.autograd.grad(model(x).square().sum(), x)
        of_weights = torch.autograd.grad(loss_of(model), list(model.parameters()))
        loss_of(model).backward(inputs=[model.last.weight])
        optimizer.step()
        return of_input, of_weights

    check(script, moves)


@both_forms
def test_hooks_on_parameters_run_once(moves):
    def hooked():
        model = Net()
        model.first.weight.register_hook(lambda gradient: gradient * 3)
        return model

    def script(model, optimizer):
        seen = []
        model.last.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        train(model, optimizer)
        loss_of(model).backward()
        return seen

    check(script, moves, hooked)


@both_forms
def test_gradients_can_be_read_changed_and_kept(moves):
    def script(model, optimizer):
        loss_of(model).backward()
        kept = model.first.bias.grad
        copy = torch.tensor(model.last.bias.grad.tolist())
        model.first.weight.grad.data.add_(0.1)
        model.last.weight.grad /= 3
        nn.utils.clip_grad_value_([model.last.bias], 0.01)
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss_of(model).backward()
        kept_longer = model.last.weight.grad
        model.last.weight.grad = torch.ones(3, 8)
        model.last.bias.grad = None
        optimizer.step()
        return kept.clone(), kept_longer.clone(), copy

    check(script, moves)


Pair = namedtuple("Pair", "scores spare")


@dataclasses.dataclass
class Result:
    loss: torch.Tensor
    parts: Pair
    named: OrderedDict
    note: str = "none"

    def __post_init__(self):
        self.loss = self.loss * 2


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.spare = Net(), nn.Linear(6, 2)

    def forward(self, views, /, extra=None, *, count, mode="sum"):
        x = views[0] + views[1]["x"] + (0 if extra is None else extra)
        scores = self.net(x)
        loss = (scores.sum() if mode == "sum" else scores.square().sum()) / count
        return Result(loss, Pair(scores, self.spare(x)), OrderedDict(best=scores.argmax(1)), mode)


@both_forms
def test_calls_of_any_form_give_the_modules_own_classes(moves):
    def script(model, optimizer):
        results = []
        for step, mode in enumerate(["sum", "square", "sum"]):
            views, count = [batch()[0], {"x": batch()[0]}], torch.tensor(step + 3)
            extra = [batch()[0]] if step == 1 else []
            out = model(views, *extra, mode=mode, count=count)
            assert (type(out), type(out.parts), type(out.named)) == (Result, Pair, OrderedDict)
            assert out.note == mode
            out.loss.backward()
            optimizer.step()
            results.append([out.loss, out.parts, out.named])
        assert model.spare.weight.grad is None
        return results

    check(script, moves, Nested)


def test_the_result_is_the_module_and_closing_leaves_plain_torch():
    model = Net()
    optimizer, parameters = sgd(model.parameters()), list(model.parameters())
    signature = inspect.signature(model.forward)
    assert distrt.torch.prepare(model, optimizer, cluster="inprocess") == (model, optimizer)
    assert isinstance(model, Net)
    assert isinstance(model.pipeline, distrt.Pipeline)
    assert (type(model).__name__, inspect.signature(model.forward)) == ("Net", signature)
    train(model, optimizer)
    assert model.pipeline.step == 2
    model.close()
    model.close()
    assert (type(model), type(optimizer)) == (Net, torch.optim.SGD)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert {type(one) for one in parameters} == {nn.Parameter}
    assert not any(map(vars, parameters))


@both_forms
def test_the_pipelines_own_steps_mix_with_the_loop(moves):
    def script(model, optimizer):
        losses = train(model, optimizer, 1)
        model.gain = 0.5
        x, y = batch()
        if hasattr(model, "pipeline"):
            losses.append(torch.tensor(model.pipeline.forward_backward(x, y).loss))
            losses.append(torch.tensor(model.pipeline.eval_step(x, y).loss))
        else:
            losses += [cross_entropy(model(x), y)] * 2
            losses[-1].backward()
        optimizer.step()
        if moves and hasattr(model, "pipeline"):
            model.pipeline.train_step(x, y)
        else:
            cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses, model.last.weight.clone()

    check(script, moves, loss=nn.CrossEntropyLoss())


def test_the_pipeline_maps_batches_in_eval_mode():
    model, inputs = normed(), [batch(rows)[0] for rows in (4, 8, 3)]
    expected = [model.eval()(x).detach() for x in inputs]
    with prepared(model.train()):
        actual = [torch.from_dlpack(one) for one in model.pipeline.map(inputs)]
    torch.testing.assert_close(actual, expected)


@both_forms
def test_a_generator_and_a_critic_are_both_prepared(moves):
    def script(critic, critics_optimizer):
        generator = nn.Linear(6, 6)
        optimizer, losses = torch.optim.Adam(generator.parameters()), []
        has_line = hasattr(critic, "pipeline")
        with prepared(generator, optimizer, stages=1) if has_line else contextlib.nullcontext():
            for _ in range(3):
                fake = generator(batch()[0])
                critic.requires_grad_(True).zero_grad()
                (critic(fake.detach()).mean() - critic(batch()[0]).square().mean()).backward()
                critic.requires_grad_(False)
                critics_optimizer.step()
                optimizer.zero_grad()
                (loss := -critic(fake).mean()).backward()
                optimizer.step()
                losses.append(loss)
        return losses, generator.state_dict()

    check(script, moves)


class Turning(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.weight = Net(), nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.register_buffer("turn", torch.polar(torch.ones(3), torch.arange(3.0)))

    def forward(self, weight):
        return (
            torch.view_as_complex(weight.reshape(-1, 3, 2)) * self.turn * self.weight
        ).real + self.net(weight)


@both_forms
def test_complex_weights_and_an_input_with_a_weights_name(moves):
    check(lambda model, optimizer: train(model, optimizer, 3), moves, Turning)


@both_forms
def test_bfloat16_weights_train(moves):
    torch.manual_seed(0)
    model, (x, y) = Net().bfloat16(), batch()
    plain = copy.deepcopy(model).float()
    expected = train(plain, sgd(plain.parameters()), 4, lambda one: cross_entropy(one(x), y))
    optimizer = sgd(model.parameters())
    with prepared(model, optimizer if moves else None):
        losses = train(model, optimizer, 4, lambda one: cross_entropy(one(x.bfloat16()), y))
        assert {model.last.bias.grad.dtype, losses[0].dtype} == {torch.bfloat16}
    assert list(map(float, losses)) == pytest.approx(list(map(float, expected)), abs=0.02)


def test_float16_gradients_that_torch_updates_from_are_scaled_only_by_the_script():
    model, (x, _) = Net(), batch()
    (expected,) = torch.autograd.grad(model(x).sum() * 100, model.last.weight)
    with prepared(model, precision="float16"):
        (model(x).sum() * 100).backward()
    torch.testing.assert_close(model.last.weight.grad, expected, rtol=0.01, atol=0.5)


@both_forms
def test_torch_compile_leaves_the_call_to_the_pipeline(moves):
    check(lambda model, optimizer: train(torch.compile(model, backend="eager"), optimizer), moves)


def test_dropout_follows_torchs_seed_and_differs_between_models():
    def masks(seed):
        torch.manual_seed(seed)
        pair = [nn.Sequential(nn.Linear(6, 64), nn.Dropout(0.5)) for _ in range(2)]
        with prepared(pair[0]), prepared(pair[1]):
            return [(one(torch.ones(2, 6)) == 0).tolist() for one in pair]

    first, again, other = masks(0), masks(0), masks(1)
    assert first == again
    assert first[0] != first[1]
    assert first[0] != other[0]


def test_gradients_of_gradients_are_refused():
    with prepared(Net()) as model:
        x = batch()[0].requires_grad_()
        with pytest.raises(GradientError, match="create_graph"):
            torch.autograd.grad(model(x).sum(), x, create_graph=True)


@both_forms
def test_a_backward_pass_after_a_step_is_refused(moves):
    model = Net()
    optimizer = sgd(model.parameters())
    with prepared(model, optimizer if moves else None):
        late = loss_of(model)
        train(model, optimizer, 2)
        with pytest.raises(GradientError, match="has changed since the forward pass"):
            late.backward()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_the_model_is_refused_if_dropout_would_differ(is_reentrant):
    def checkpointed(model):
        x = batch()[0].requires_grad_()
        return checkpoint(lambda x: model(x).square().sum(), x, use_reentrant=is_reentrant)

    check(lambda model, optimizer: train(model, optimizer, 2, checkpointed), True)
    with prepared(Net()) as model:
        model.drop.p = 0.5
        with pytest.raises(GradientError, match="other masks"):
            checkpointed(model).backward()


def test_functional_calls_and_forward_mode_are_refused():
    with prepared(Net()) as model:
        x, doubled = batch()[0], {name: one * 2 for name, one in model.named_parameters()}
        with pytest.raises(ArgumentError, match="functional_call"):
            torch.func.functional_call(model, doubled, x)
        with forward_ad.dual_level(), pytest.raises(GradientError, match="forward-mode"):
            model(forward_ad.make_dual(x, x))


@both_forms
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_and_exporting_record_the_module_itself(moves):
    def script(model, optimizer):
        train(model, optimizer)
        x, other = batch()[0], batch()[0]
        traced = torch.jit.trace(model, x)(other)
        train(model, optimizer)
        return traced, torch.export.export(model, (x,)).module()(other), train(model, optimizer)

    check(script, moves)


def test_autocast_needs_the_same_precision():
    x, model = batch()[0], Net()
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x).float()
        with prepared(model), pytest.raises(ConfigError, match="precision='bfloat16'"):
            model(x)
        with prepared(model, precision="bfloat16"):
            torch.testing.assert_close(model(x).float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("setting", [{"clip_norm": 1.0}, {"checkpoint_dir": "run"}])
def test_a_setting_that_would_do_nothing_is_refused(setting):
    with pytest.raises(ConfigError, match="needs the optimizer"):
        distrt.torch.prepare(Net(), cluster="inprocess", **setting)


def test_a_model_is_prepared_once():
    with prepared(Net()) as model:
        for module in (model, nn.Sequential(model)):
            with pytest.raises(ArgumentError, match="prepared already"):
                distrt.torch.prepare(module, cluster="inprocess")
