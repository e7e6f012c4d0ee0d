"""Run a torch program's own loop on a pipeline. Importing this imports torch."""

from typing import TYPE_CHECKING, Any

from distrt.torch.prepared import prepare

if TYPE_CHECKING:
    from distrt.torch.trainer import Trainer as Trainer

__all__ = ["prepare"]  # without Trainer, which alone needs transformers


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from distrt.torch.trainer import Trainer

    return Trainer
