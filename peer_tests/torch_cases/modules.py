"""Small modules that several tests use."""

import torch
from torch import nn


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Stateful(nn.Module):
    """Has a tie, a frozen weight, a constant, and buffers that are saved, unsaved and written."""

    def __init__(self, dropout=0.5):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.last.bias.requires_grad_(False)
        self.norm, self.dropout = nn.BatchNorm1d(4, momentum=0.3), nn.Dropout(dropout)
        self.register_buffer("average", torch.randn(4))
        self.register_buffer("shift", torch.randn(4), persistent=False)
        self.scale = torch.rand(4)

    def forward(self, x):
        hidden = self.dropout(self.norm(self.first(x).tanh()))
        if self.training:
            with torch.no_grad():
                self.average.mul_(0.5).add_(hidden.square().mean(0), alpha=0.5)
        return self.last(hidden * self.scale + self.shift - self.average)
