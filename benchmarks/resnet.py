"""Time a ResNet-18 training step on the automatic plan, beside torch in channels-last form.

With --replicas, time two workers of one thread each, which share each batch norm's moments, beside
one such worker. Both sides start from the same weights and use SGD with momentum, and their losses
must agree.
"""

import argparse
import contextlib
import copy
import operator
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from rows import THREADS, row, take_turns, timed_turns, torch_stepper
from torch import nn

import distrt

SETTINGS = {"lr": 1e-3, "momentum": 0.9}
CLASSES, CHECKED_STEPS = 1000, 5


def normed_conv(inputs, outputs, kernel, stride=1):
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *normed_conv(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *normed_conv(outputs, outputs, 3),
        )
        self.shortcut = nn.Sequential(*normed_conv(inputs, outputs, 1, 2) if stride > 1 else ())

    def forward(self, x):
        return torch.relu_(self.body(x) + self.shortcut(x))


def resnet18():
    """The network of He et al. (2016), table 1."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *normed_conv(3, 64, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, CLASSES),
    )


@contextlib.contextmanager
def training(module, images, labels, **settings):
    """A function that takes a step and gives its loss, and the layer that it trains."""
    batch = images.numpy(), labels.numpy()
    layer = distrt.from_torch(module, (images,)).train()
    optimizer = distrt.optim.SGD(layer.parameters(), **SETTINGS)
    loss = distrt.ops.cross_entropy
    with distrt.Pipeline(layer, loss=loss, optimizer=optimizer, **settings) as pipeline:
        print(pipeline.plan(*batch))
        yield lambda: pipeline.train_step(*batch).loss, layer


def beside_torch(module, images, labels, steps):
    peer = copy.deepcopy(module).to(memory_format=torch.channels_last)
    peer_images = images.contiguous(memory_format=torch.channels_last)
    torch_step = torch_stepper(
        torch.optim.SGD(peer.parameters(), fused=True, **SETTINGS),
        lambda: nn.functional.cross_entropy(peer(peer_images), labels),
    )
    with training(module, images, labels) as (step, _):
        seconds, losses = take_turns(step, torch_step, steps)
    np.testing.assert_allclose(*losses, atol=1e-2)
    return seconds


def beside_one_worker(module, images, labels, steps):
    """The seconds of two replicas, of one worker, and of two that take half each and never meet.

    The last shows what the machine allows, whose cores may slow each other or differ in speed.
    """
    settings = {"stages": 1, "threads": 1, "resources": {"CPU": 0.25}}  # so that all five fit
    half = images[: len(images) // 2], labels[: len(labels) // 2]
    with (
        training(module, images, labels, replicas=2, **settings) as (step, layer),
        training(module, images, labels, **settings) as (lone_step, lone_layer),
        training(module, *half, **settings) as (first, _),
        training(module, *half, **settings) as (second, _),
        ThreadPoolExecutor(2) as threads,
    ):

        def apart():
            return list(threads.map(operator.call, (first, second)))

        _, (losses, expected, _) = timed_turns((step, lone_step, apart), CHECKED_STEPS)
        state, expected_state = layer.state_dict(), lone_layer.state_dict()
        seconds, _ = timed_turns((step, lone_step, apart), steps)
    # Sums round in another order, and each step magnifies that.
    np.testing.assert_allclose(losses[0], expected[0], rtol=1e-5)
    np.testing.assert_allclose(losses, expected, atol=1e-2)
    for name, array in expected_state.items():
        np.testing.assert_allclose(state[name], array, rtol=1e-2, atol=1e-2, err_msg=name)
    return list(map(statistics.median, seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"batch": 16, "size": 224, "steps": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--replicas", action="store_true", help="compare two replicas with one")
    options = parser.parse_args()

    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    module = resnet18()
    images = torch.randn(options.batch, 3, options.size, options.size)
    labels = torch.randint(CLASSES, (options.batch,))
    batch = f"batch {options.batch} x {options.size} x {options.size}"
    if options.replicas:
        *seconds, apart = beside_one_worker(module, images, labels, options.steps)
        work = f"ResNet-18 on 2 one-thread replicas, {batch}"
        note = f"two workers that exchange nothing: {seconds[1] / apart:.2f}"
        print(row(work, "one such worker, with its result", seconds, 1.6, note=note))
    else:
        seconds = beside_torch(module, images, labels, options.steps)
        work = f"ResNet-18 training step, {batch}"
        print(row(work, "torch, 2 threads, channels last", seconds, 0.9))


if __name__ == "__main__":
    main()
