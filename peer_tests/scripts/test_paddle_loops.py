"""Whatever a loop does with a prepared layer gives what Paddle gives."""

import copy
import pickle

import paddle
import pytest
from paddle import nn

from peer_tests.scripts.paddle_recipes import (
    Applying,
    Heads,
    Net,
    Output,
    X,
    Z,
    assert_runs_unchanged,
    gradients,
    state_of,
    stepper,
)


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
    seen.append(step())
    inner = model.forward
    model.forward = lambda x: inner(x * 2)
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
