"""What the `onnx` package knows about an operator: its signature, and perhaps a body."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import FunctionProto, NodeProto, TypeProto, checker, defs, helper, shape_inference

from distrt.errors import ModelFileError, UnsupportedOpError
from distrt.importers.onnx.dtypes import to_code
from distrt.ir.types import TensorType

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


def body_for(
    node: NodeProto, opset: int, types: Sequence[TensorType | None]
) -> tuple[FunctionProto, int]:
    """The standard's definition of `node` in simpler operators, and the opset that it uses."""
    schema = defs.get_schema(node.op_type, opset)
    versions = _body_opsets(schema)
    version = max((one for one in versions if one <= opset), default=min(versions))
    protos = [
        helper.make_tensor_type_proto(to_code(kind.dtype), kind.shape) if kind else TypeProto()
        for kind in types
    ]
    try:  # the code that builds a body takes for granted that its node is valid
        shape_inference.infer_node_outputs(schema, node, dict(zip(node.input, protos, strict=True)))
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise ModelFileError(f"{error!s:.300}") from None
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version,
            node.SerializeToString(),
            [proto.SerializeToString() for proto in protos],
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
