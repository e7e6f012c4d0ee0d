"""Run a torch program's own loop on a pipeline. Importing this imports torch."""

from distrt.torch.prepared import prepare

__all__ = ["prepare"]
