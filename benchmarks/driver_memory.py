"""What training a torch module of 0.4B weights adds to the driver's resident memory."""

import logging
import os
import re
import signal
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import distrt

WIDTH, DEPTH, ROWS, WORKERS = 4096, 24, 8, 4


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def network(width, depth):
    return nn.Sequential(
        *(one for _ in range(depth) for one in (nn.Linear(width, width), nn.Tanh()))
    )


def train(module, batch, folder, report):
    layer = distrt.from_torch(module, batch[0]).train()
    report("from_torch")
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=1e-5)
    settings = {"stages": WORKERS, "microbatches": 1, "checkpoint_every": 2}
    with distrt.Pipeline(
        layer, loss=distrt.ops.mse_loss, optimizer=optimizer, checkpoint_dir=folder, **settings
    ) as pipeline:
        losses = [pipeline.train_step(*batch).loss]
        report("the first step")
        losses.append(pipeline.train_step(*batch).loss)
        report("a step and a checkpoint")
        os.kill(pipeline.workers[1].pid, signal.SIGKILL)
        losses.append(pipeline.train_step(*batch).loss)
        report("a killed worker, the replay and a step")
    report("the close, with a checkpoint")
    state = layer.state_dict()
    report("state_dict()")
    return losses, state["0.weight"][:4, :4].copy()


def in_torch(module, batch):
    optimizer, losses = torch.optim.AdamW(module.parameters(), lr=1e-5), []
    for _ in range(3):
        loss = nn.functional.mse_loss(module(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, module[0].weight.detach()[:4, :4].numpy()


def main():
    logging.getLogger("distrt").setLevel(logging.ERROR)
    torch.manual_seed(0)
    torch.export.export(network(4, 1), (torch.zeros(2, 4),))  # torch's own lazy imports
    module, batch = network(WIDTH, DEPTH), tuple(torch.randn(2, ROWS, WIDTH))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, times = resident_mib("VmRSS"), [time.perf_counter()]

    def report(phase):
        times.append(time.perf_counter())
        added = resident_mib("VmHWM") - before
        print(f"{phase}: {times[-1] - times[-2]:.1f} s; the peak has risen by {added:.0f} MiB")

    weights = sum(one.numel() for one in module.parameters())
    print(f"{weights / 1e9:.2f}B weights ({weights * 4 >> 20} MiB), AdamW, {WORKERS} workers")
    with tempfile.TemporaryDirectory() as folder:
        ours = train(module, batch, folder, report)
    for actual, expected in zip(ours, in_torch(module, batch), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    print("the losses and weights are torch's")


if __name__ == "__main__":
    main()
