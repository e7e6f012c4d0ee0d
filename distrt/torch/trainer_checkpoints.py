"""What distrt adds to a Trainer's checkpoint, so that a resumed run goes on exactly.

The stock Trainer and `from_pretrained` pass it by.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

from distrt.driver.counters import Counters
from distrt.errors import DamagedCheckpointError

_COUNTERS, _UNROUNDED = "distrt_state.json", "distrt_float32"


def save_beside(model: Any, folder: Path) -> None:
    if _has_rounded_weights(model):
        model.pipeline.save(folder / _UNROUNDED)
    counters = dataclasses.asdict(model.pipeline._session.counters)
    (folder / _COUNTERS).write_text(json.dumps(counters))


def restore_beside(model: Any, folder: Path) -> None:
    """After the Trainer has loaded the rest. A checkpoint of the stock Trainer has neither part."""
    if (folder / _UNROUNDED).exists() and _has_rounded_weights(model):
        model.pipeline.restore(folder / _UNROUNDED)
    elif (folder / _COUNTERS).exists():
        try:
            counters = Counters(**json.loads((folder / _COUNTERS).read_text()))
        except (TypeError, ValueError) as error:
            raise DamagedCheckpointError(f"cannot read {folder / _COUNTERS}: {error}") from None
        model.pipeline._session.go_on_from(counters)


def _has_rounded_weights(model: Any) -> bool:
    """The workers update those of 16 bits in float32, for which torch's files have no place."""
    is_on_workers = model.pipeline._optimizer is not None
    return is_on_workers and any(
        one.requires_grad and one.itemsize < 4 for one in model.parameters()
    )
