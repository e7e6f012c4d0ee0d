"""Python code in `forward` that looks at values: checks stay, and branches go as in torch."""

import functools
import logging

import numpy as np
import pytest
import torch
from torch import nn

import distrt
from distrt.errors import CheckError, UnsupportedOpError
from peer_tests.torch_cases.compare import arrays, assert_same_gradients, assert_same_outputs


class Net(nn.Module):
    """`middle(hidden, n)` runs between two layers. `n` is an input with a number for each row."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.middle = nn.Linear(3, 3), nn.Linear(3, 2), middle
        self.register_buffer("limit", torch.tensor(5))

    def forward(self, x, n):
        hidden = self.first(x)
        changed = self.middle(hidden, n)
        return self.last(hidden if changed is None else changed)


def batch(*n, last=0.5):
    x = torch.linspace(-1, 1, 3 * len(n)).reshape(-1, 3)
    x[-1] = last
    return x, torch.tensor(n)


def raises_on_weights(h, n):
    if (h.abs() > 50).any():
        raise ValueError("too large")


def raises_on_a_number(h, n):
    if h.abs().max().item() > 50:
        raise ValueError("too large")


def asks_twice(h, n):
    if h.min() < -50 or h.max() > 50:
        raise ValueError("too large")


def asserts(h, n):
    assert h.max() < 50, "too large"


def raises_on_inputs(h, n):
    if (n > 5).any():
        raise ValueError("too large")


def counts_a_selection(h, n):
    if h[n <= 5].numel() != h.numel():
        raise ValueError("too large")


CHECKS = [
    raises_on_weights,
    raises_on_a_number,
    asks_twice,
    asserts,
    raises_on_inputs,
    counts_a_selection,
    lambda h, n: torch._check(h.abs().max().item() < 50.0, lambda: "too large"),
    lambda h, n: torch._check((h.abs() < 50).all().item(), lambda: "too large"),
    lambda h, n: torch._check_tensor_all(h.abs() < 50, lambda: "too large"),
    lambda h, n: torch._assert_async((h.abs() < 50).all(), "too large"),
]


@pytest.mark.parametrize("check", CHECKS)
def test_a_check_splits_and_fails_for_one_bad_row(check):
    module = Net(check)
    layer = distrt.from_torch(module, batch(1, 2))
    assert_same_gradients(layer, module, batch(1, 2, 3, 4), stages=2, microbatches=2)
    settings = {"stages": 2, "microbatches": 2, "cluster": "inprocess"}
    with (
        distrt.Pipeline(layer, loss=lambda y: y.sum(), **settings) as pipeline,
        pytest.raises(CheckError, match=r"(?s)test_values_in_python.py:\d+.*too large"),
    ):
        pipeline.forward_backward(arrays(batch(1, 2, 3, 9, last=1e4)))


def test_a_check_on_the_size_of_a_selection_is_kept():
    module = Net(lambda h, n: torch._check(h[n <= 5].numel() == h.numel()))
    layer = distrt.from_torch(module, batch(1, 2))
    assert_same_gradients(layer, module, batch(1, 2, 3, 4), stages=2, microbatches=2)
    with pytest.raises(CheckError, match=r"test_values_in_python.py:\d+"):
        layer(*arrays(batch(1, 2, 9)))


def test_a_check_on_the_loss_is_kept():
    def finite(y):
        loss = y.square().mean()
        if not torch.isfinite(loss):
            raise FloatingPointError("diverged")
        return loss

    module = Net(lambda h, n: None)
    module.register_forward_hook(lambda module, inputs, y: finite(y))
    layer = distrt.from_torch(module, batch(1, 2))
    assert_same_outputs(layer, module, batch(1, 2, 3, 4))
    with pytest.raises(CheckError, match="diverged"):
        layer(*arrays(batch(1, 2, 3, 4, last=np.nan)))


def written_through_a_view(h, n):
    marks = torch.zeros(2, len(n))
    marks[1] += n
    return h.sin() if marks.max() > 5 else h


def repeated(h, n):
    for _ in range(n.max().item() // 4):
        h = h.tanh()
    return h


BRANCHES = [
    lambda h, n: h.sin() if (n > 5).any() else h,
    lambda h, n: h.sin() if n.max().item() > 5 else h,
    lambda h, n: h.sin() if 9 in n else h,
    lambda h, n: h.sin() if torch.equal(n, n.clamp(max=5)) else h,
    lambda h, n: h * max(n.tolist()),
    lambda h, n: h * len(set(n[n > 3].tolist())),
    lambda h, n: h / float(n.max()),
    lambda h, n: h.sin() if h[:, : n.max() // 4].shape[1] > 1 else h,
    written_through_a_view,
    repeated,
]


@pytest.mark.parametrize("middle", BRANCHES)
def test_a_branch_on_the_inputs_follows_each_call(middle, caplog):
    module = Net(middle)
    layer = distrt.from_torch(module, batch(1, 2, 3, 4))
    # Only the second micro-batch has the row that decides for both.
    assert_same_gradients(layer, module, batch(1, 2, 3, 9), stages=2, microbatches=2)
    with caplog.at_level(logging.INFO, "distrt.importers"):
        for n in [(1, 2, 3, 4), (1, 2, 3, 9), (1, 2, 3, 4)]:
            assert_same_outputs(layer, module, batch(*n))
    assert "exporting" not in caplog.text


def test_a_branch_on_a_tensor_of_sizes_follows_the_sizes():
    module = Net(lambda h, n: h.sin() if torch.arange(h.shape[0]).max() > 3 else h)
    layer = distrt.from_torch(module, batch(1, 2))
    for rows in (3, 6, 4, 5):
        assert_same_outputs(layer, module, batch(*range(rows)))


def test_a_branch_on_a_buffer_follows_it():
    class Limited(Net):
        def forward(self, x, n):
            return super().forward(x.sin() if self.limit > 3 else x, n)

    module = Limited(lambda h, n: None)
    layer = distrt.from_torch(module, batch(1, 2))
    assert_same_outputs(layer, module, batch(1, 2, 3))
    layer.set_state_dict(layer.state_dict() | {"limit": np.array(0)})
    module.limit.zero_()
    assert_same_outputs(layer, module, batch(1, 2, 3))


def test_a_buffer_that_the_module_writes_decides_later_calls():
    class Queue(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.place, self.kept = map(torch.nn.Buffer, [torch.tensor(0), torch.zeros(3, 2)])

        def forward(self, x):
            y = super().forward(x)
            place = int(self.place)
            self.kept[place] = y.detach()[0]
            self.place.fill_((place + 1) % 3)
            return y + self.kept.sum(0) if self.place.item() == 2 else y

    module = Queue()
    layer = distrt.from_torch(module, torch.ones(4, 2))
    with distrt.Pipeline(layer, stages=1, cluster="inprocess"):
        for x in torch.randn(5, 4, 2):
            np.testing.assert_allclose(layer(x).numpy(), module(x).detach(), atol=1e-6)


@pytest.mark.parametrize(
    "middle",
    [lambda h, n: h if h.sum() > 0 else -h, lambda h, n: h if torch.rand(()) < 0.5 else -h],
)
def test_a_branch_on_weights_or_chance_is_refused_with_its_line(middle):
    with pytest.raises(UnsupportedOpError, match=r"test_values_in_python.py:\d+"):
        distrt.from_torch(Net(middle), batch(1, 2))


def test_a_loop_over_a_selection_by_weights_is_refused_with_its_line():
    with pytest.raises(UnsupportedOpError, match=r"test_values_in_python.py:\d+ needs a size"):
        distrt.from_torch(Net(lambda h, n: h + sum(one for one in h[h > 0])), batch(1, 2))


def test_a_distribution_checks_its_arguments():
    # Asked for, since an earlier use of torch.cond or torch.compile turns the default off.
    normal = functools.partial(torch.distributions.Normal, validate_args=True)
    module = Net(lambda h, n: normal(h, n[:, None] / 2).log_prob(h.sin()))
    layer = distrt.from_torch(module, batch(1, 2))
    assert_same_gradients(layer, module, batch(1, 2, 3, 4), stages=2, microbatches=2)
    with pytest.raises(CheckError, match="scale"):
        layer(*arrays(batch(1, -2)))


def test_a_tensor_is_made_of_scalar_tensors():
    module = Net(lambda h, n: h * torch.tensor([n.max(), n.min(), h.sum()]))
    assert_same_gradients(distrt.from_torch(module, batch(1, 2)), module, batch(1, 2, 3))


def test_a_mask_takes_its_values_in_turn():
    def marked(h, n):
        h, turned = h.clone(), h.T.clone()
        h[n > 5] = h[:2].tanh()
        turned[:, n > 5] = turned[:, :1].exp()
        return h + turned.T

    module = Net(marked)
    layer = distrt.from_torch(module, batch(9, 1, 9))
    assert_same_gradients(layer, module, batch(1, 9, 3, 9), stages=2, microbatches=1)
    with pytest.raises(CheckError, match="pick 2 places"):
        layer(*arrays(batch(9, 9, 9)))


def test_vmap_is_written_out():
    module = Net(lambda h, n: torch.vmap(lambda row, k: torch.outer(row, row).sum(0) * k)(h, n))
    layer = distrt.from_torch(module, batch(1, 2))
    assert_same_gradients(layer, module, batch(1, 2, 3, 9), stages=2, microbatches=2)


def test_a_size_that_is_returned_as_a_python_value_is_that_of_the_call():
    class Counting(nn.Linear):
        def forward(self, x):
            return {"y": super().forward(x), "size": f"{int(x.shape[0])} rows", "other": object()}

    layer = distrt.from_torch(Counting(2, 2), torch.ones(3, 2))
    for rows in (3, 4, 3):
        out = layer(torch.ones(rows, 2))
        assert (out["y"].shape, out["size"], out["other"]) == ((rows, 2), f"{rows} rows", None)
