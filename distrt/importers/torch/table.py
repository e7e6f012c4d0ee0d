"""The table of ATen operators. A row serves every overload that has no row of its own."""

import functools
from dataclasses import replace

from distrt.importers.source import Table
from distrt.importers.torch.converters import (
    creation,
    elementwise,
    gradients,
    images,
    indexing,
    layers,
    losses,
    pairs,
    plumbing,
    quantised,
    reductions,
    shapes,
)

SECTIONS = {
    "Arithmetic and activations": elementwise.ROWS,
    "New tensors and copies": creation.ROWS,
    "Shapes": shapes.ROWS,
    "Indexing": indexing.ROWS,
    "Products and reductions": reductions.ROWS,
    "Images": images.ROWS,
    "Layers": layers.ROWS,
    "Losses": losses.ROWS,
    "Fake quantisation": quantised.ROWS,
    "Sizes and assertions": plumbing.ROWS,
}

# Where and in which order torch would store a result, and how it would draw random numbers.
_HARMLESS = """
    device layout memory_format pin_memory non_blocking cudnn_enable cudnn_enabled generator
"""
_INERT = {"scale_grad_by_freq": (False,)}


@functools.cache
def torch_table() -> Table:
    rows = {name: row for section in SECTIONS.values() for name, row in section.items()}
    rows |= {pairs.PREFIX + name: pairs.on_pairs(row) for name, row in pairs.ROWS.items()}
    return Table(
        rows | {**plumbing.INTERNAL, **gradients.INTERNAL}, frozenset(_HARMLESS.split()), _INERT
    )


@functools.cache
def complex_table() -> Table:
    """Which operators and arguments `torch_table` has for complex numbers."""
    return replace(torch_table(), rows=pairs.ROWS)
