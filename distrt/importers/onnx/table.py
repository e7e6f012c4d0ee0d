"""What ONNX's operators mean. Those without a row use the standard's definition, if it has one."""

from distrt.importers.onnx.converters import (
    creation,
    elementwise,
    flow,
    images,
    indexing,
    layers,
    quantised,
    recurrent,
    reductions,
    resize,
    shapes,
)
from distrt.importers.source import Table

SECTIONS = {
    "Arithmetic and activations": elementwise.ROWS,
    "New tensors": creation.ROWS,
    "Shapes": shapes.ROWS,
    "Indexing": indexing.ROWS,
    "Products and reductions": reductions.ROWS,
    "Images": {**images.ROWS, **resize.ROWS},
    "Layers and losses": {**layers.ROWS, **recurrent.ROWS},
    "Quantisation": quantised.ROWS,
    "Sequences and optionals": flow.ROWS,
}

# The reader tells any row that asks the opset, which outputs are wanted, and how to apply the
# standard's definition. The last two matter only to float8, which is refused as a type.
_HARMLESS = frozenset(["opset", "outputs", "body", "saturate", "round_mode"])

TABLE = Table(
    {name: row for rows in (*SECTIONS.values(), flow.PARTS) for name, row in rows.items()},
    _HARMLESS,
)
