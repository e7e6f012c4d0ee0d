"""Hold a layer against the module that it came from."""

import numpy as np
import torch
from numpy.testing import assert_allclose
from torch.utils import _pytree

import distrt


def floats_in(output):
    """The floating-point tensors of a nest, whether torch's or distrt's."""
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, tuple | list):
        return [leaf for part in output for leaf in floats_in(part)]
    return [output] if "float" in str(getattr(output, "dtype", "")) else []


def array(tensor):
    return tensor.detach().numpy() if torch.is_tensor(tensor) else tensor.numpy()


def arrays(inputs):
    return _pytree.tree_map_only(torch.Tensor, array, inputs)


def call(function, inputs):
    return function(**inputs) if isinstance(inputs, dict) else function(*inputs)


def assert_close(actual, expected, tolerance, name="", scale=None):
    """The tolerance is a share of the largest element."""
    actual, expected = array(actual), array(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    scale = scale or np.abs(expected[np.isfinite(expected)]).max(initial=0)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-12, err_msg=name)


def assert_same_outputs(layer, module, inputs, tolerance=1e-4):
    actual, expected = floats_in(call(layer, arrays(inputs))), floats_in(call(module, inputs))
    assert len(actual) == len(expected) > 0
    for place, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, tolerance, f"output {place}")


def any_loss(output):
    """The model's own loss, or else a number that every element of its first output counts in."""
    first = floats_in(output)[0]
    if first.ndim == 0:
        return first
    # A target that varies, since the distance from a constant is the same for any normalised row.
    target = np.cos(np.arange(first.shape[-1]), dtype=np.float32)
    return ((first - (torch.from_numpy(target) if torch.is_tensor(first) else target)) ** 2).mean()


def assert_same_gradients(layer, module, inputs, tolerance=1e-3, **settings):
    module.zero_grad()
    expected = any_loss(call(module, inputs))
    expected.backward()
    with distrt.Pipeline(layer, loss=any_loss, cluster="inprocess", **settings) as pipeline:
        loss = pipeline.forward_backward(arrays(inputs)).loss
    assert_allclose(loss, expected.item(), rtol=1e-4)
    gradients = {
        name: p.grad for name, p in module.named_parameters() if p.grad is not None and p.numel()
    }
    # A gradient that is zero but for rounding, such as a key's bias has, needs another's scale.
    floor = 1e-3 * max(gradient.abs().max().item() for gradient in gradients.values())
    for name, weight in layer.parameters().items():
        if name in gradients:
            actual = weight.grad if weight.grad is not None else 0 * gradients[name]
            scale = max(gradients[name].abs().max().item(), floor)
            assert_close(actual, gradients[name], tolerance, name, scale)
        else:
            assert weight.grad is None or not weight.grad.numpy().any(), name
        weight.clear_grad()
