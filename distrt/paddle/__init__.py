"""Run a Paddle script's layer on a pipeline, with its own loop, loss and optimizer."""

from distrt.paddle.prepared import prepare

__all__ = ["prepare"]
