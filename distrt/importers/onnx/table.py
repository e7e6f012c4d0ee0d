"""What ONNX's operators mean. Those without a row use the standard's definition, if it has one."""

from distrt.importers.onnx.converters import (
    blocks,
    creation,
    elementwise,
    encoders,
    flow,
    images,
    indexing,
    layers,
    qlinear,
    quantised,
    recurrent,
    reductions,
    resize,
    shapes,
)
from distrt.importers.onnx.schemas import find_fault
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
RUNTIME_DOMAIN = "com.microsoft"
RUNTIME_SECTIONS = {
    "8-bit tensors": qlinear.ROWS,
    "weights in blocks": blocks.ROWS,
    "fused encoders": encoders.ROWS,
}

# The reader tells any row that asks the opset, which outputs are wanted, and how to apply the
# standard's definition. The last two matter only to float8, which is refused as a type.
_HARMLESS = frozenset(["opset", "outputs", "body", "saturate", "round_mode"])

_ROWS = {name: row for rows in (*SECTIONS.values(), flow.PARTS) for name, row in rows.items()}
_ROWS |= {
    f"{RUNTIME_DOMAIN}.{name}": row
    for rows in RUNTIME_SECTIONS.values()
    for name, row in rows.items()
}


def _table() -> Table:
    return Table(_ROWS, _HARMLESS, find_fault=find_fault, make=_table)


TABLE = _table()
