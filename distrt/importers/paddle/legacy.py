"""Read the protobuf `.pdmodel` programs that Paddle 2 saves."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from distrt.errors import ModelFileError
from distrt.importers.limits import check_nesting, check_shape
from distrt.importers.model import InputSpec
from distrt.importers.paddle.converters import custom
from distrt.importers.paddle.converters.older import Release, kind_in
from distrt.importers.paddle.forms import FORMS, Form
from distrt.importers.paddle.program import SavedProgram, input_spec, name_outputs, text
from distrt.importers.paddle.schema import SCHEMA, dtype_name
from distrt.importers.paddle.tensors import Declared
from distrt.importers.source import Block, Branch, Graph, Key, Loop, Node, Ref, Step, keys_in
from distrt.ir.program import Origin
from distrt.ops.custom import registered

_DENSE, _TENSOR_ARRAY = 7, 13
_ATTRIBUTE_FIELDS = (
    *("int", "float", "string", "ints", "floats", "strings", "bool", "bools", "block", "long"),
    *("blocks", "longs", "doubles", "variable", "variables", "double", "scalar", "scalars"),
)
_STATISTICS = {"batch_norm": ("Mean", "Variance"), "sync_batch_norm": ("Mean", "Variance")}
_STATISTICS |= {"spectral_norm": ("U", "V")}

Slots = dict[str, tuple[str, ...]]


def read_legacy(data: bytes, layers: Mapping[str, str], frozen: Collection[str]) -> SavedProgram:
    """`layers` and `frozen` are what the `.pdiparams.info` file says about the parameters."""
    program = SCHEMA.parse("Program", data)
    if not program.blocks:
        raise ModelFileError("expected a Paddle program, but it is empty or of another format")
    return _Reader(program, layers, set(frozen)).program()


def _slots(listed: Any) -> Slots:
    return {text(slot.name): tuple(map(text, slot.variables)) for slot in listed if slot.variables}


def _scalar(scalar: Any) -> Any:
    return getattr(scalar, {1: "bool", 2: "long", 3: "double"}[scalar.type])


def _attributes(op: Any) -> tuple[dict[str, Any], Slots]:
    """The plain attributes, and those that name variables."""
    plain, variables = {}, {}
    for attribute in op.attributes:
        field = _ATTRIBUTE_FIELDS[attribute.type]
        value = getattr(attribute, field)
        values = list(value) if field.endswith("s") else [value]
        values = list(map(_scalar, values)) if field.startswith("scalar") else values
        if field.startswith("variable"):
            variables[text(attribute.name)] = tuple(values)
        else:
            plain[text(attribute.name)] = values if field.endswith("s") else values[0]
    return plain, variables


def _ref(slots: Slots, slot: str) -> Ref:
    """A star after the slot's name marks a list."""
    if slot.endswith("*"):
        return slots.pop(slot[:-1], ())
    names = slots.pop(slot, None)
    return None if names is None else names[0] if len(names) == 1 else names


def _form(kind: str, inputs: Slots, outputs: Slots) -> Form:
    if kind in FORMS:
        return FORMS[kind]
    if (info := registered(kind)) is None:
        return Form(f"legacy.{kind}", (), tuple(f"{slot}*" for slot in outputs), {})
    if set(inputs) != set(info.inputs) or set(outputs) != set(info.outputs):
        raise ModelFileError(
            f"expected the custom operator {kind!r} to be declared with the inputs "
            f"{list(inputs)} and the outputs {list(outputs)}"
        )
    return Form(f"{custom.DIALECT}.{kind}", tuple(info.inputs), tuple(info.outputs), {})


def _mend_reversed_spans(attributes: dict[str, Any]) -> None:
    """Going backwards, Paddle 2 reads an end of -1 as "before the first element"."""
    ends, steps = attributes.get("ends", []), attributes.get("strides") or attributes.get("steps")
    for place, (end, step) in enumerate(zip(ends, steps or (), strict=False)):
        if end == -1 and step < 0:
            ends[place] = -sys.maxsize


def _node(form: Form, origin: Origin, inputs: Slots, outputs: Slots, given: dict[str, Any]) -> Node:
    operands = tuple(_ref(inputs, slot) for slot in form.operands)
    named: dict[str, Ref] = {}
    for name, sources in form.sources.items():
        tensors = [_ref(inputs, source) for source in sources if source in inputs]
        values = [given.pop(source) for source in sources if source in given]
        if tensors:
            named[name] = tensors[0]
        elif values:
            given[name] = values[0]
    named |= {slot: _ref(inputs, slot) for slot in list(inputs)}
    results = tuple(_ref(outputs, slot) for slot in form.results)
    return Node(form.kind, origin, operands, results, given | form.fixed, named)


class _Reader:
    def __init__(self, program: Any, layers: Mapping[str, str], frozen: set[str]) -> None:
        self.blocks = program.blocks
        self.release: Release = divmod(program.version.number // 1000, 1000)
        self.layers, self.frozen = layers, frozen
        self.variables = {text(v.name): v for block in self.blocks for v in block.variables}
        self.stored = {
            v.name: v.type.dense.tensor
            for v in self.blocks[0].variables
            if v.persistable and v.type.kind == _DENSE
        }
        self.inputs: list[tuple[int, str]] = []
        self.fetched: list[tuple[int, str, Key]] = []
        self.entered: set[int] = set()
        self.path = ""

    def program(self) -> SavedProgram:
        steps = self.steps(0, 0)
        inputs: dict[Key, InputSpec] = {}
        for _, name in sorted(self.inputs):
            tensor = self.variables[name].type.dense.tensor
            inputs[name] = input_spec(name, tensor.dims, tensor.dtype)
            if name in self.stored:
                raise ModelFileError("expected inputs and parameters with distinct names")
        declared = {}
        for name, tensor in self.stored.items():
            check_shape(tensor.dims)
            dtype = dtype_name(tensor.dtype)
            learns = "float" in dtype and name not in self.frozen
            declared[name] = Declared(tuple(tensor.dims), dtype, learns)
        outputs = name_outputs(self.fetched, [*declared, *map(str, inputs)])
        graph = Graph(inputs, {name: name for name in declared}, steps, outputs)
        return SavedProgram(graph, declared)

    def steps(self, index: int, depth: int) -> tuple[Step, ...]:
        check_nesting(depth)
        if index in self.entered or not 0 <= index < len(self.blocks):
            raise ModelFileError(f"expected block {index} to exist and to have one owner")
        self.entered.add(index)
        arrays = [v.name for v in self.blocks[index].variables if v.type.kind == _TENSOR_ARRAY]
        steps: list[Step] = [Node("create_array", Origin("array"), (), (name,)) for name in arrays]
        for op in self.blocks[index].ops:
            steps += self.operator(op, depth)
        return tuple(steps)

    def operator(self, op: Any, depth: int) -> list[Step]:
        kind, inputs, outputs = text(op.type), _slots(op.inputs), _slots(op.outputs)
        attributes, tensor_attributes = _attributes(op)
        read = [name for names in inputs.values() for name in names]
        # The format has no layer paths, so an operator goes with the last parameter read.
        for name in (name for name in read if name in self.stored):
            self.path = self.layers.get(name) or name.partition(".")[0]
        origin = Origin(kind, self.path)
        if kind == "feed":
            self.inputs.append((attributes["col"], outputs["Out"][0]))
            return []
        if kind == "fetch":
            self.fetched.append((attributes["col"], inputs["X"][0], inputs["X"][0]))
            return []
        if kind in ("conditional_block", "while"):
            body, made = self.steps(attributes["sub_block"], depth + 1), outputs.get("Out", ())
            if kind == "while":
                (flag,) = inputs["Condition"]
                return [Loop(origin, flag, Block(body, made, (flag, *made)), made, made)]
            (flag,) = inputs["Cond"]
            return [Branch(origin, flag, (Block(body, (), made), Block((), (), made)), made)]
        if kind == "pylayer":  # saving leaves only the forward block
            made = outputs.get("Out", ())
            end = Node("builtin.pylayer", origin, (made, inputs.get("Input", ())), (made,))
            return [*self.steps(attributes["blocks"][0], depth + 1), end]
        self.frozen.update(name for slot in _STATISTICS.get(kind, ()) for name in inputs[slot])
        if kind == "write_to_array":
            inputs["Array"] = outputs["Out"]
        form = _form(kind, inputs, outputs)
        if kind in ("strided_slice", "set_value") and self.release < (3, 0):
            _mend_reversed_spans(attributes)
        node = _node(form, origin, inputs | tensor_attributes, outputs, attributes)
        return [replace(node, kind=kind_in(self.release, node.kind)), *self.vectors(node)]

    def vectors(self, node: Node) -> list[Node]:
        """Until Paddle 2.5, what is reduced or indexed down to one number keeps an axis."""
        if self.release >= (2, 5):
            return []
        declared = (self.variables.get(str(key)) for key in keys_in(node.results[:1]))
        single = (one.name for one in declared if one and one.type.dense.tensor.dims == [1])
        origin = Origin("keep_axis", node.origin.path)
        return [Node("older.vector", origin, (key,), (key,)) for key in single]
