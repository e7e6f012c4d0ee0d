"""Whatever a loop does with a prepared layer gives what Paddle gives, or is refused."""

import copy
import dataclasses
import multiprocessing
import pickle
import subprocess
import sys

import paddle
import pytest
from paddle import nn
from paddle.base import core

import distrt
from distrt import errors
from distrt.importers.paddle.live.converter import Converter
from peer_tests.scripts.paddle_recipes import (
    SPEC,
    Applying,
    Net,
    assert_runs_unchanged,
    assert_same,
    data,
    state_of,
)

X, Z = data(8, 6), data(5, 6, seed=1)


def prepared(layer, **settings):
    return distrt.paddle.prepare(layer, SPEC, stages=2, cluster="inprocess", **settings)


def gradients(model):
    found = model.named_parameters()
    return {name: None if one.grad is None else one.grad.numpy() for name, one in found}


def stepper(model):
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters(), weight_decay=0.1)

    def step(loss=None):
        loss = model(X).square().mean() if loss is None else loss
        loss.backward()
        seen = float(loss), gradients(model)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        return seen

    return step


def several_passes(model):
    step = stepper(model)
    return [step((model(X)[:5] * model(Z)).mean() + model(X).abs().mean()) for _ in range(2)]


def accumulation(model):
    step = stepper(model)
    model(Z).square().mean().backward()
    with paddle.no_grad():
        between = model(X)
    return step(), between, between.stop_gradient, step()


def into_inputs(model):
    before, x = nn.Linear(6, 6), X.clone().detach()
    x.stop_gradient = False
    (slope,) = paddle.grad(model(x).square().sum(), x)
    untouched = gradients(model)
    model(before(x)).square().sum().backward()
    return slope, untouched, x.grad, before.weight.grad, gradients(model)


def kept_graph(model):
    y = model(X)
    slopes = paddle.grad(y[:, 0].square().sum(), model.head.parameters(), retain_graph=True)
    y[:, 1].square().sum().backward()
    return slopes, gradients(model)


def freezing(model):
    step, seen = stepper(model), []
    for frozen in (True, False, True):
        model.body[0].weight.stop_gradient = frozen
        model.head.bias.trainable = frozen
        seen += [step(), step()]
    return seen


def modes(model):
    step = stepper(model)
    seen = [step()]
    for change in (model.body[1].eval, model.train, model.eval, model.body.train):
        change()
        seen += [step(), model.training]
    return seen


def new_weights(model):
    step, start = stepper(model), state_of(model)
    model.head.weight.stop_gradient = True
    seen = [step(), state_of(model)]
    model.set_state_dict(start)
    seen.append(step())
    model.head.weight.set_value(-model.head.weight)
    with paddle.no_grad():
        model.body[1]._mean[0] = 5.0
    model.eval()
    seen.append(step())
    model.head = nn.Linear(8, 3)
    return *seen, stepper(model)()


def new_settings(model):
    step = stepper(model)
    seen = [step()]
    model.body[1]._momentum = 0.5
    seen.append(step())
    hook = model.body.register_forward_post_hook(lambda layer, x, y: y * 2)
    seen.append(step())
    hook.remove()
    return *seen, step()


def hooks_in_the_script(model):
    step, seen = stepper(model), []
    model.register_forward_post_hook(lambda layer, x, y: seen.append(float(y.sum())))
    model.head.weight.register_hook(lambda gradient: gradient * 3)
    return step(), step(), seen


def copies(model):
    step = stepper(model)
    step()
    teacher, sent = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    step()
    assert type(teacher) is type(sent) is Net
    return teacher(Z), state_of(sent)


LOOPS = [several_passes, accumulation, into_inputs, kept_graph, freezing, modes, new_weights]
LOOPS += [new_settings, hooks_in_the_script, copies]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_sees_what_it_would_without_the_line(loop):
    assert_runs_unchanged(lambda layer, line: loop(line(layer)))


@dataclasses.dataclass
class Output:
    scores: paddle.Tensor
    others: dict
    rows: int


class Heads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.main, self.side = nn.Linear(6, 6), nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x, extra=None, scale=1.0):
        hidden = self.body(x if extra is None else x + extra["a"][0]) * scale
        scores = self.main(hidden)
        others = {"side": self.side(hidden), "best": scores.argmax(1), "fixed": hidden.detach()}
        return Output(scores, others, x.shape[0])

    def loss(self, x):
        return self(x).scores.square().mean()


def test_calls_may_differ_from_the_spec_and_leave_outputs_unused():
    def script(layer, line):
        model = line(layer)
        step = stepper(model)
        out = model(Z, scale=2.0, extra={"a": [Z * 3]})
        assert isinstance(out, Output)
        flags = [one.stop_gradient for one in out.others.values()]
        seen = [out.rows, out.others, flags, step(out.others["side"].mean())]
        return *seen, step(model.loss(X)), model(X, scale=0.5).rows, model(X, scale=3.0).scores

    seen = assert_runs_unchanged(script, Heads)
    assert seen[3][1]["main.weight"] is None


def test_a_tensor_that_gets_no_gradient_harms_nothing_before_it():
    class Two(Heads):
        def forward(self, x, other, state):
            return self.main(x + state.detach()), self.side(other)

    def script(layer, line):
        model, before = line(layer), nn.Linear(6, 6)
        state = before(X).tanh()
        state.sum().backward()
        model(X, before(X) * 2, state)[0].sum().backward()
        return gradients(model), gradients(before)

    assert_runs_unchanged(script, Two, [X, X, X])


def test_the_pipelines_own_methods_use_the_layers_weights(tmp_path):
    layer = Net().eval()
    with prepared(layer) as model:
        layer.head.bias.set_value(paddle.ones([3]))
        model.pipeline.save(tmp_path / "saved")
        saved = state_of(layer)
        layer.head.bias.set_value(paddle.zeros([3]))
        assert_same(list(model.pipeline.map([X, Z])), [layer(X), layer(Z)])
        assert model.pipeline.plan(X).stages == 2
        model.pipeline.restore(tmp_path / "saved")
        assert_same(state_of(layer), saved, 0)
        with pytest.raises(errors.ArgumentError, match="your own loop"):
            model.pipeline.forward_backward(X)


def test_paddles_seed_chooses_the_masks():
    def masks(seed):
        paddle.seed(seed)
        with prepared(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Dropout())) as model:
            return (model(X) == 0).tolist()

    assert masks(1) == masks(1) != masks(2)


@pytest.mark.parametrize("start", [None, "tensor"])
def test_tensors_that_forward_or_a_hook_stores_reach_the_script(start):
    def store(layer, hidden):
        layer.penalty = hidden.square().mean()
        return hidden.tanh()

    def script(layer, line):
        features = {}
        layer.first.register_forward_post_hook(lambda _, x, y: features.update(first=y))
        model = line(layer)
        step = stepper(model)
        return [step(model(x).mean() + layer.penalty + features["first"].max()) for x in (X, X, Z)]

    assert_runs_unchanged(script, lambda: Applying(store, penalty=start and paddle.zeros([])))


TEMPERATURE = {"value": 1.0}


def test_a_change_to_what_forward_reads_is_followed():
    def script(layer, line):
        TEMPERATURE["value"], offset = 1.0, paddle.ones([6])
        layer.function = lambda layer, hidden: hidden / TEMPERATURE["value"] + offset
        model = line(layer)
        seen = [model(X)]
        TEMPERATURE["value"] = 2.0
        seen.append(model(X))
        offset.set_value(offset * 3)
        return *seen, model(X)

    assert_runs_unchanged(script, lambda: Applying(None))


@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_reparametrised_weight_trains(wrap):
    def script(layer, line):
        step = stepper(line(layer))
        return [step() for _ in range(3)]

    assert_runs_unchanged(script, lambda: nn.Sequential(wrap(nn.Linear(6, 5)), nn.Linear(5, 3)))


def test_a_generator_and_a_critic_train_against_each_other():
    def script(critic, line):
        generator = line(Applying(lambda _, hidden: hidden.tanh()))
        critic, seen = line(critic), []
        teach_critic, teach_generator = stepper(critic), stepper(generator)
        for _ in range(2):
            fake = generator(X).tile([1, 2])
            seen.append(teach_critic(critic(fake.detach()).mean() - critic(X).square().mean()))
            seen.append(teach_generator(-critic(fake).mean()))
            critic.clear_gradients(set_to_zero=False)
        return seen

    def critic():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 5)), nn.Tanh(), nn.Linear(5, 1))

    assert_runs_unchanged(script, critic)


def test_nothing_is_converted_or_sent_again_without_a_reason(monkeypatch):
    converted, convert = [], Converter.convert
    monkeypatch.setattr(Converter, "convert", lambda *args: converted.append(1) or convert(*args))
    layer = Net()
    layer(X)  # whose batch norm rewrites one of its settings
    layer.body[0].weight.stop_gradient = True
    with prepared(layer) as model:
        step = stepper(model)
        for _ in range(3):
            model.train(), step(), model.eval(), model(Z)
        store = model.pipeline._session.store
        assert (store["body.0.weight"].version, store["head.weight"].version) == (0, 3)
    assert len(converted) == 3  # the spec, and one call in each mode


def test_dropout_follows_the_mode():
    layer = nn.Sequential(nn.Linear(6, 200), nn.Dropout(0.25), nn.Identity())
    with distrt.paddle.prepare(layer, SPEC, stages=1, cluster="inprocess") as model:
        first, second = model(X), model(X)
        whole = model.eval()(X)
    assert float((first == 0).astype("float32").mean()) == pytest.approx(0.25, abs=0.05)
    assert not paddle.equal_all(first, second)
    assert_same(first, paddle.where(first == 0, first, whole / 0.75))
    assert_same(whole, layer(X))


def test_a_closed_model_and_a_fork_run_in_paddle():
    layer = Net().eval()
    with prepared(layer) as model:
        assert isinstance(model, Net)
        expected = model(X)
        context = multiprocessing.get_context("fork")
        results = context.SimpleQueue()
        child = context.Process(target=lambda: results.put(model(X).numpy()))
        child.start()
        assert_same(results.get(), expected)
        child.join()
        assert_same(model(X), expected)
    assert "closed" in repr(model.pipeline)
    assert_same(model(X), expected)


def test_what_cannot_work_is_refused_by_name(monkeypatch):
    x = X.clone().detach()
    x.stop_gradient = False
    with prepared(Net()) as model:
        with pytest.raises(Exception, match="gradients of gradients"):
            paddle.grad(model(x).square().sum(), x, create_graph=True)
        with monkeypatch.context() as patch:  # as auto_cast does, but only on an accelerator
            patch.setattr(core._get_amp_attrs(), "_amp_level", core.AmpLevel.O1)
            with pytest.raises(errors.ConfigError, match="auto_cast"):
                model(X)
        loss = model(X).sum()
        loss.backward(retain_graph=True)
        with pytest.raises(Exception, match="second time"):
            loss.backward()
        loss = model(X).sum()
        model.head.weight.set_value(model.head.weight * 2)
        with pytest.raises(Exception, match=r"head\.weight.* has changed since the forward pass"):
            loss.backward()
        with pytest.raises(errors.ArgumentError, match="prepared already"):
            prepared(model)
        model.head = nn.Linear(8, 4)
        with pytest.raises(errors.ProgramError, match=r"head\.\w+ has changed"):
            model(X)
    with pytest.raises(errors.ConfigError, match="grad_clip"):
        prepared(Net(), clip_norm=1.0)


def test_the_bridge_loads_when_it_is_first_used():
    code = "import sys, distrt; assert 'paddle' not in sys.modules; distrt.paddle.prepare"
    subprocess.run([sys.executable, "-c", code], check=True)
