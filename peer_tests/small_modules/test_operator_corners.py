"""Arguments and values that torch's own samples leave out give torch's results, or are refused."""

import functools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional as F

import distrt
from distrt.errors import GradientError, UnsupportedOpError
from peer_tests.torch_cases.compare import assert_same_gradients, assert_same_outputs
from peer_tests.torch_cases.modules import Lambda

NAN = math.nan
TIES = [[1.0, NAN, 2.0, 0.0, 2.0], [3.0, 1.0, 1.0, 1.0, -4.0], [NAN, NAN, 5.0, 2.0, 2.0]]
IMAGE = np.cos(np.arange(20.0)).reshape(1, 1, 5, 4)
REPEATS = torch.tensor([2, 0, 2])


def resized(x):
    """5 times 1.1 is 5 again, and 4 times 2.2 is twice 4."""
    resize = functools.partial(F.interpolate, scale_factor=(1.1, 2.2))
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
    # With antialiasing, torch's backward pass resamples an axis that its forward pass leaves alone.
    smooth = [resize(x.detach(), mode=mode, antialias=True) for mode in modes[2:]]
    return [*(resize(x, mode=mode) for mode in modes), *smooth]


def quantised(x):
    scales, points = torch.tensor([0.1, 0.3]), torch.tensor([1, -2], dtype=torch.int32)
    return [
        torch.fake_quantize_per_tensor_affine(x, 0.1, 2, -8, 7),
        torch.fake_quantize_per_tensor_affine(x, scales[:1], points[:1], -8, 7),
        torch.fake_quantize_per_channel_affine(x, scales, points, 0, -8, 7),
        torch.fake_quantize_per_channel_affine(x, scales, points + 0.4, 0, -8, 7),
    ]


CASES = {
    "tails": (lambda x: [torch.erfc(x).log(), torch.special.log_ndtr(-x)], [1.0, 4.0, 8.0, 20.0]),
    "long_sides": (lambda x: [torch.hypot(x, 2 * x) / x], [1e200, 1e-200]),
    "no_axes": (lambda x: [(x > 0).any(dim=()), (x > 0).all(dim=()), x.sum(dim=())], IMAGE),
    "medians": (
        lambda x: [x.median(1).values, x.median(), x[1].median(), x.nanmedian(), x.nanmedian(0)[0]],
        [[1.0, NAN, 2.0, 0.0], [3.0, 1.5, 1.5, -4.0], [NAN, 7.0, 5.0, 6.0]],
    ),
    "nan_is_passed_on": (
        lambda x: [*x.detach().cummax(1), F.hardshrink(x.detach()), F.threshold(x.detach(), 1, 0)],
        TIES,
    ),
    "nan_is_last": (lambda x: [torch.bucketize(x, torch.tensor([0.0, 1, 1, 2.5]).double())], TIES),
    "equal_bounds": (
        lambda x: [torch.histc(x.detach(), 2, 1, 1), torch.histc(x.detach() * 0, 3)],
        [0.0, 3.0, 4.0],
    ),
    "sizes_that_stay": (resized, IMAGE),
    "fake_quantisation": (quantised, np.linspace(-2, 3.05, 102, dtype=np.float32).reshape(2, -1)),
    "labels_that_end_early": (
        lambda x: [F.multilabel_margin_loss(x, torch.tensor([[3, 3, -1, 1], [-1, 0, 0, 0]]))],
        [[0.1, 0.2, 0.4, 0.8], [0.5, -1.0, 2.0, 0.3]],
    ),
    "numbers_that_wrap": (lambda x: [x.byte() == -1, x.byte() < 256, x.byte() * 300], [255.0, 3.0]),
    "evenly_spaced_indices": (
        lambda x: [
            *(torch.linspace(1, 31, count).long() for count in (0, 1, 2, 39, 47, 51, 55)),
            *(torch.linspace(4.3, -61.5, count, dtype=torch.int64) for count in (1, 5, 56)),
        ],
        [0.0],
    ),
    "mask_wider_than_its_tensor": (
        lambda x: [x[0].masked_scatter(x > 0, x * 2)],
        [[1.0, -2.0], [-3.0, 4.0]],
    ),
    "repeated_writes": (
        lambda x: [
            x.index_put((REPEATS,), x[:1] * x[1:2].expand(3)),
            x.scatter(0, REPEATS, x[:1].expand(3) * 3),
            x.index_copy(0, REPEATS, x[1:2].expand(3) * 3),
        ],
        [1.0, 2.0, 3.0, 4.0],
    ),
    # The derivatives of these decompositions are not torch's gradients.
    "decomposed": (
        lambda x: [
            F.max_unpool1d(x[None, :1].expand(1, 3), REPEATS[None], 1),
            torch.logit(x, 0.25),
            torch.sinc(x),
            torch.xlogy(x, x + 1),
        ],
        [0.0, 0.25, 0.5, 1.0],
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    function, data = CASES[name]
    theirs = torch.tensor(np.asarray(data), requires_grad=True)
    layer = distrt.from_torch(Lambda(function), theirs, check=False)
    for place, expected in enumerate(function(theirs)):
        ours = distrt.Tensor(np.asarray(data), stop_gradient=False)
        actual, wanted = layer(ours)[place], expected.detach().numpy()
        assert_allclose(actual.numpy(), wanted, 1e-6, 1e-9, err_msg=f"result {place}", strict=True)
        if expected.requires_grad and name != "long_sides":
            seed = torch.arange(1, expected.numel() + 1).reshape(expected.shape).to(expected.dtype)
            (actual * seed.numpy()).sum().backward()
            (gradient,) = torch.autograd.grad(expected, theirs, seed, retain_graph=True)
            assert_allclose(ours.grad.numpy(), gradient, 1e-6, 1e-9, err_msg=f"gradient {place}")


@pytest.mark.parametrize("dim", [-3, -2, -1, 1])
def test_weight_norm_counts_an_axis_from_the_end(dim):
    torch.manual_seed(0)
    module = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 2), dim=dim)
    x = torch.randn(2, 4, 5)
    assert_same_outputs(distrt.from_torch(module, x, check=False), module, (x,))


def test_torchs_own_gradients_split_into_microbatches():
    def middle(x):
        top, places = x.topk(2)
        routed = torch.zeros_like(x).scatter(1, places, top)
        return torch.sinc(routed) + torch.fake_quantize_per_tensor_affine(x, 0.05, 0, -8, 7)

    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(3, 5), Lambda(middle), nn.Linear(5, 2)), torch.randn(6, 3)
    assert_same_gradients(distrt.from_torch(module, x), module, (x,), stages=2, microbatches=3)


def test_a_decomposition_never_drops_an_argument_that_a_row_objects_to():
    module = nn.Embedding(3, 2, scale_grad_by_freq=True)
    with pytest.raises(UnsupportedOpError, match="scale_grad_by_freq=True"):
        distrt.from_torch(module, torch.tensor([1, 1, 2]), check=False)


def test_interpolating_bytes_is_refused():
    module, x = nn.Upsample(size=3, mode="bilinear"), torch.ones(1, 1, 4, 4, dtype=torch.uint8)
    with pytest.raises(UnsupportedOpError, match="uint8 images in fixed point"):
        distrt.from_torch(module, x)(x)


def test_a_gradient_that_torch_lacks_is_refused_only_when_it_is_asked_for():
    x = torch.tensor([-1.0, 0.0, 2.0])
    layer = distrt.from_torch(Lambda(lambda x: torch.heaviside(x, x + 3)), x)
    assert_allclose(layer(x).numpy(), [0, 3, 1])
    with pytest.raises(GradientError, match="heaviside"):
        layer(distrt.Tensor(x.numpy(), stop_gradient=False)).sum().backward()
