"""What the `onnx` package knows about an operator: its signature, and perhaps a body."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import (
    FunctionProto,
    NodeProto,
    TensorProto,
    TypeProto,
    checker,
    defs,
    helper,
    numpy_helper,
    shape_inference,
)

from distrt.errors import ModelFileError, UnsupportedOpError
from distrt.importers.onnx.dtypes import to_code
from distrt.importers.source import Node
from distrt.ir.types import TensorType
from distrt.tracing.expr import Expr

NEWEST_OPSET = 29  # a row says nothing of what a later opset makes of its operator


@functools.lru_cache(maxsize=1024)
def find_schema(op_type: str, opset: int) -> defs.OpSchema | None:
    """For the default domain."""
    return defs.get_schema(op_type, opset) if defs.has(op_type, opset) else None


def is_too_new(schema: defs.OpSchema | None, opset: int) -> bool:
    if schema is None or opset > defs.onnx_opset_version():
        return opset > NEWEST_OPSET
    return schema.since_version > NEWEST_OPSET


def has_body(schema: defs.OpSchema) -> bool:
    takes_graph = any(a.type == defs.OpSchema.AttrType.GRAPH for a in schema.attributes.values())
    return bool(_body_opsets(schema)) and not takes_graph


def check_signature(node: NodeProto, schema: defs.OpSchema) -> None:
    for role, count, least, most in (
        ("inputs", len(node.input), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            expected = f"at least {least}" if count < least else f"at most {most}"
            raise ModelFileError(f"expected {expected} {role}, got {count}")
    declared: Mapping[str, Any] = schema.attributes if node.attribute else {}
    for attribute in node.attribute:
        if attribute.ref_attr_name or attribute.name not in declared:
            continue
        if attribute.type != int(declared[attribute.name].type):
            kind = declared[attribute.name].type.name.lower()
            raise ModelFileError(f"expected the attribute {attribute.name} to be of type {kind}")


def find_fault(node: Node, operands: Sequence[Any]) -> str | None:
    """Why ONNX's own checks reject the node with these operands, if they do."""
    opset = node.attributes.get("opset")
    schema = find_schema(node.kind, opset) if opset else None
    if schema is None or not all(isinstance(x, Expr | None) for x in operands):
        return None
    names = ["" if x is None else f"input {place}" for place, x in enumerate(operands)]
    outputs = [f"output {place}" for place in range(len(node.results))]
    proto = NodeProto(op_type=schema.name, input=names, output=outputs)
    attributes: Mapping[str, Any] = schema.attributes
    for name, declared in attributes.items():
        if (value := node.attributes.get(name)) is not None:
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            proto.attribute.append(helper.make_attribute(name, value, attr_type=int(declared.type)))
    given = {name: x for name, x in zip(names, operands, strict=True) if name}
    known = {n: numpy_helper.from_array(x.known) for n, x in given.items() if x.known is not None}
    return _rejection(schema, proto, {name: x.type for name, x in given.items()}, known)


def _rejection(
    schema: defs.OpSchema,
    node: NodeProto,
    types: Mapping[str, TensorType],
    known: dict[str, TensorProto] | None = None,
) -> str | None:
    protos = {name: _type_proto(types.get(name)) for name in node.input}
    try:
        shape_inference.infer_node_outputs(schema, node, protos, known)
    except (checker.ValidationError, shape_inference.InferenceError, ValueError) as error:
        return f"{error!s:.300}"
    return None


def _type_proto(kind: TensorType | None) -> TypeProto:
    return helper.make_tensor_type_proto(to_code(kind.dtype), kind.shape) if kind else TypeProto()


def body_for(
    node: NodeProto, opset: int, types: Sequence[TensorType | None]
) -> tuple[FunctionProto, int]:
    """The standard's definition of `node` in simpler operators, and the opset that it uses."""
    schema = defs.get_schema(node.op_type, opset)
    versions = _body_opsets(schema)
    version = max((one for one in versions if one <= opset), default=min(versions))
    given = {name: kind for name, kind in zip(node.input, types, strict=True) if kind}
    if fault := _rejection(schema, node, given):  # building a body takes a valid node for granted
        raise ModelFileError(fault)
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version,
            node.SerializeToString(),
            [_type_proto(kind).SerializeToString() for kind in types],
        )
    body = FunctionProto.FromString(data)
    if not body.node:
        raise UnsupportedOpError("ONNX gives no definition for these operands and attributes")
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            body.attribute_proto.add().CopyFrom(attribute.default_value)
            body.attribute_proto[-1].name = name
    return body, version


def _body_opsets(schema: defs.OpSchema) -> list[int]:
    return [
        *schema.function_opset_versions,  # type: ignore[attr-defined]
        *schema.context_dependent_function_opset_versions,  # type: ignore[attr-defined]
    ]
