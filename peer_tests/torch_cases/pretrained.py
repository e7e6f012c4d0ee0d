"""Tiny models in folders, as transformers saves them."""

import numpy as np
import torch
import transformers

import distrt
from peer_tests.torch_cases.architectures import build


def saved(name, folder, dtype=torch.bfloat16, **settings):
    """The model as ordinary loading gives it in float32, and a function that makes inputs."""
    module, inputs = build(name, **settings)
    module.to(dtype).save_pretrained(folder, max_shard_size="20KB")
    return loaded(type(module), folder), inputs


def loaded(kind, folder):
    kind = getattr(transformers, kind) if isinstance(kind, str) else kind
    module, found = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["unexpected_keys"]
    return module


def assert_same_state(state, module, tolerance=0.0):
    expected = module.state_dict()
    assert state.keys() == expected.keys()
    for name, tensor in expected.items():
        actual = np.asarray(state[name], tensor.numpy().dtype)
        np.testing.assert_allclose(actual, tensor.numpy(), rtol=0, atol=tolerance, err_msg=name)


def run(module, batch):
    return module(**{name: torch.from_numpy(array) for name, array in batch.items()})


def assert_same_logits(layer, module, batch, tolerance=2e-5):
    expected = run(module.eval(), batch).logits.detach()
    np.testing.assert_allclose(layer.eval()(**batch).logits.numpy(), expected, atol=tolerance)


def torch_losses(module, batch, steps=3):
    optimizer = torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(run(module, batch).loss)
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def training(layer, **settings):
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=1e-2)
    settings = {"cluster": "inprocess", "stages": 2, "microbatches": 2} | settings
    return distrt.Pipeline(layer, optimizer=optimizer, **settings)


def our_losses(layer, batch, steps=3, **settings):
    with training(layer, **settings) as pipeline:
        return [pipeline.train_step(batch).loss for _ in range(steps)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
