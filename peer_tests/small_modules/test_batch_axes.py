"""torch's layers that put the batch elsewhere than first, or deal images out, split exactly."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import distrt

SIZE = 4  # of every axis, so that no length gives the batch away


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(SIZE, 2, 8, dropout=0.0)

    def forward(self, mask, x):
        return self.block(x, mask)[..., 0].square().mean()


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.eyes = nn.Embedding(5, SIZE), nn.Conv2d(SIZE, SIZE, SIZE)

    def forward(self, ids, images):
        seen = torch.cat(list(self.eyes(images).flatten(2).mT))
        text = self.words(ids)
        text = text.masked_scatter((ids == 0)[..., None].expand_as(text), seen)
        return text.cumsum(1).square().mean()


def axes_of_an_exact_step(module, *inputs):
    layer, arrays = distrt.from_torch(module, inputs), tuple(one.numpy() for one in inputs)
    settings = {"stages": 2, "microbatches": 2, "replicas": 2, "cluster": "inprocess"}
    with distrt.Pipeline(layer, loss=lambda y: y, **settings) as pipeline:
        loss, axes = pipeline.forward_backward(arrays).loss, pipeline.plan(arrays).batch_axes
    expected = module(*inputs)
    expected.backward()
    assert_allclose(loss, expected.item(), rtol=1e-5)
    for name, weight in module.named_parameters():
        assert_allclose(layer.parameters()[name].grad.numpy(), weight.grad, atol=1e-5)
    return axes


def test_a_sequence_first_encoder_keeps_its_square_mask_whole():
    torch.manual_seed(0)
    inputs = torch.randn(SIZE, SIZE), torch.randn(SIZE, SIZE, SIZE)
    assert axes_of_an_exact_step(Encoder(), *inputs) == {"mask": None, "x": 1}


@pytest.mark.parametrize(("rows", "axis"), [([0, 1, 2, 3], 0), ([0, 0, 2, 3], None)])
def test_images_are_divided_if_each_row_has_one(rows, axis):
    torch.manual_seed(0)
    ids = torch.randint(1, 5, (SIZE, SIZE))
    ids[rows, [2, 0, 1, 3]] = 0
    axes = axes_of_an_exact_step(Captioner(), ids, torch.randn(*[SIZE] * 4))
    assert axes == {"ids": 0, "images": axis}
