"""What the bridges to torch and to Paddle both need of a pipeline."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from distrt.buffers import Role
from distrt.config import Config
from distrt.driver.session import Session
from distrt.driver.state import transfer
from distrt.driver.state.sources import Source, blocks_of
from distrt.ir.slices import TensorSlice
from distrt.ir.types import Array


def config_of(settings: Mapping[str, Any]) -> Config:
    """That of a `Pipeline` with these keywords."""
    rest = {name: one for name, one in settings.items() if name not in ("config", "loss")}
    if (config := settings.get("config")) is None or isinstance(config, Config):
        return (config or Config()).replace(**rest)
    return Config.from_yaml(config, **rest)


def holds(source: Source, array: Array) -> bool:
    """Bit for bit. A weight that an optimizer has moved differs in its first piece already."""
    whole, bits = TensorSlice.whole(array.shape), f"u{array.dtype.itemsize}"
    return all(
        np.array_equal(values.view(bits), array[(*part.index_in(whole), ...)].view(bits))
        for block in blocks_of(source)
        for part, values in block.pieces(whole)
    )


def read_gradients(session: Session, names: Collection[str]) -> dict[str, Array]:
    """All in one round. The arrays are the caller's own."""
    store, buffers = session.store, {name: (name, Role.GRADIENT) for name in names}
    with store.lock:
        arrays = session.guard(lambda: transfer.read(store.rpc, store.blocks(buffers)))
        for name in arrays.keys() & store.gradient_factors.keys():
            arrays[name] *= store.gradient_factors[name]
    return arrays
