"""Optimizers with torch's update rules."""

from distrt.api.optim import SGD, Adam, AdamW, Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
