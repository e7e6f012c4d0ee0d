"""An ONNX graph becomes a source graph. Local functions are written out where they are called."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from distrt.errors import ModelFileError, UnsupportedOpError
from distrt.importers.build import Walk
from distrt.importers.model import InputSpec
from distrt.importers.onnx.control import CONTROL, Call
from distrt.importers.onnx.dtypes import DTYPES, NARROW, type_name
from distrt.importers.onnx.schemas import (
    body_for,
    check_signature,
    find_schema,
    has_body,
    is_too_new,
)
from distrt.importers.onnx.scope import (
    Attributes,
    Scope,
    check_depth,
    domain_name,
    in_order,
    read_opsets,
    text,
)
from distrt.importers.onnx.table import RUNTIME_DOMAIN, TABLE
from distrt.importers.onnx.tensors import Store
from distrt.importers.source import Block, Graph, Key, Node, Step, keys_in, keys_read
from distrt.ir.program import Origin
from distrt.ir.types import BOOL, FLOAT32, INT64, Array, DType
from distrt.mapped import unmapped
from distrt.tracing.expr import Expr

MAX_NODES = 250_000  # with every call of a function written out

_PLAIN_VALUES: dict[str, DType] = {
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
}
_UNSUPPORTED = ""  # the kind of a node that no row translates
_TAKING_NARROW = ("QuantizeLinear", "DequantizeLinear", "GatherBlockQuantized")


@dataclass(frozen=True)
class Stored:
    """The value of an initializer or of a `Constant` node."""

    array: Array
    tensor: TensorProto | None  # where a new value could be saved
    is_initializer: bool


class Reader:
    """Gives every value a key of its own: its name, unless another value has that already.

    No step gives the `stored` values, since each may yet become a parameter or a constant.
    """

    def __init__(self, store: Store, functions: Iterable[FunctionProto] = ()) -> None:
        self._store = store
        self._functions = {(domain_name(f.domain), f.name, f.overload): f for f in functions}
        self._keys: set[Key] = set()
        self._nodes = 0
        self._sizes: dict[tuple[str, str, str], int] = {}
        self._narrow: dict[Key, dict[str, Any]] = {}  # with how each is packed, if it is
        self.stored: dict[Key, Stored] = {}
        self.switches: set[Key] = set()  # the model's boolean inputs
        self.counts: Counter[str] = Counter()

    def read(self, graph: GraphProto, scope: Scope, has_defaults: bool) -> Graph:
        """With `has_defaults`, an input that is an initializer too may be given another value."""
        initialized = {t.name: t.data_type for t in graph.initializer}
        initialized |= {t.values.name: t.values.data_type for t in graph.sparse_initializer}
        inputs, refusals = {}, []
        for value in (value for value in graph.input if value.name not in initialized):
            key, kind = self._define(value.name, scope), value.type.tensor_type
            dtype = DTYPES.get(kind.elem_type)
            inputs[key] = InputSpec(value.name, _declared_shape(value), dtype)
            if dtype is None:
                form = (value.type.WhichOneof("value") or "undefined").removesuffix("_type")
                name = type_name(kind.elem_type) if form == "tensor" else form
                refusals.append(_refusal(f"an input of type {name}", value.name, key))
            elif dtype == BOOL:
                self.switches.add(key)
        block = self._block(graph, scope)
        for value in graph.input if has_defaults else ():
            if (dtype := DTYPES.get(initialized.get(value.name, 0))) is not None:
                spec = InputSpec(value.name, _declared_shape(value), dtype, True, has_default=True)
                inputs[scope.names[value.name] or ""] = spec
        outputs = dict(zip((value.name for value in graph.output), block.results, strict=True))
        if not outputs:
            raise ModelFileError("expected a graph with outputs")
        return Graph(inputs, {}, (*refusals, *block.steps), outputs)

    def subgraph(self, call: Call, name: str) -> Block:
        attribute, outer = call.attributes[name]
        scope = outer.inner({}, call.origin.path)
        arguments = tuple(self._define(value.name, scope) for value in attribute.g.input)
        return replace(self._block(attribute.g, scope), arguments=arguments)

    def fresh(self, name: str = "") -> Key:
        key = name
        while not key or key in self._keys:
            key = f"{key}#{len(self._keys)}"
        self._keys.add(key)
        return key

    def plain(self, attributes: Attributes) -> dict[str, Any]:
        return {name: self._value(attribute) for name, (attribute, _) in attributes.items()}

    def constants(self, but: Collection[Key] = (), inputs: Collection[Key] = ()) -> list[Step]:
        """The steps that give the stored values, unless they are `inputs` and were given."""
        steps: list[Step] = []
        for key, stored in self.stored.items():
            if key not in but:
                kind, operands = ("default", (key,)) if key in inputs else ("Constant", ())
                values = {"value": unmapped(stored.array)}  # which no change to a file reaches
                steps.append(Node(kind, Origin("Constant"), operands, (key,), values))
        return steps

    def _define(self, name: str, scope: Scope) -> Key:
        if name in scope.names.maps[0]:
            raise ModelFileError(f"the value {name!r} is defined twice")
        key = scope.names[name] = self.fresh(text(name))
        return key

    def _block(self, graph: GraphProto, scope: Scope) -> Block:
        steps: list[Step] = []
        for tensor in graph.initializer:
            steps += self._keep(self._define(tensor.name, scope), tensor, scope, True)
        for sparse in graph.sparse_initializer:
            key = self._define(sparse.values.name, scope)
            self.stored[key] = Stored(self._store.dense(sparse), None, True)
        steps += self._steps(graph.node, scope)
        results = [scope.lookup(value.name) for value in graph.output]
        if None in results:
            raise ModelFileError(f"expected a value for each output of the graph {graph.name!r}")
        steps += self._refuse_narrow(results, Origin("an output", scope.path))
        return Block(tuple(steps), (), tuple(keys_in(results)))

    def _keep(self, key: Key, tensor: TensorProto, scope: Scope, initializer: bool) -> list[Step]:
        if tensor.data_type in NARROW:
            self._narrow[key] = {"shape": tuple(tensor.dims), "code": tensor.data_type}
        elif tensor.data_type not in DTYPES:
            return [_refusal(f"a tensor of type {type_name(tensor.data_type)}", str(key), key)]
        place = tensor if scope.caller is None else None  # all calls share a function's tensors
        self.stored[key] = Stored(self._store.array(tensor), place, initializer)
        return []

    def _steps(self, nodes: Sequence[NodeProto], scope: Scope) -> list[Step]:
        steps: list[Step] = []
        self._nodes += len(nodes)
        if max(self._nodes, self._size(nodes) if self._functions else 0) > MAX_NODES:
            raise ModelFileError(f"the graph is past the limit of {MAX_NODES} nodes")
        for node in in_order(nodes):
            steps += self._node(node, scope)
        return steps

    def _size(self, nodes: Sequence[NodeProto], depth: int = 0) -> int:
        """How many nodes these become, found without writing any function out."""
        total = len(nodes)
        check_depth(depth if nodes else 0)
        for node in nodes:
            name = (domain_name(node.domain), node.op_type, node.overload)
            if name in self._functions and name not in self._sizes:
                self._sizes[name] = 0  # ends a recursion, which the limit on nesting refuses
                self._sizes[name] = self._size(self._functions[name].node, depth + 1)
            total += self._sizes.get(name, 0)
            total += sum(self._size(a.g.node, depth + 1) for a in node.attribute)
        return total

    def _node(self, node: NodeProto, scope: Scope) -> list[Step]:
        domain, kind = domain_name(node.domain), text(node.op_type)
        if not kind:
            raise ModelFileError("expected every node to name its operator")
        origin = Origin(f"{domain}.{kind}" if domain else kind, _layer_path(node, scope))
        operands, attributes = tuple(map(scope.lookup, node.input)), scope.attributes(node)
        results = tuple(self._define(name, scope) if name else None for name in node.output)
        call = Call(origin, operands, results, attributes)
        if function := self._functions.get((domain, kind, node.overload)):
            return self.inline(function, call, scope)
        self.counts[origin.source] += 1
        if kind in _TAKING_NARROW and origin.source in TABLE.rows:
            steps, call = self._with_packing(call)
        elif steps := self._refuse_narrow(operands, origin, *results):
            return steps
        is_stored = kind == "DequantizeLinear" and bool(operands) and operands[0] in self.stored
        facts = {"is_stored": True} if is_stored else {}
        if not domain:
            return [*steps, *self._standard(node, call, scope, facts)]
        if domain != RUNTIME_DOMAIN or origin.source not in TABLE.rows:
            return [_refusal(origin.source, origin.path, *results)]
        values = self.plain(attributes) | facts
        return [*steps, Node(origin.source, origin, call.operands, results, values)]

    def _refuse_narrow(
        self, keys: Iterable[Key | None], origin: Origin, *results: Key | None
    ) -> list[Step]:
        what = f"{origin.source} with integers of fewer than 8 bits"
        is_narrow = any(key in self._narrow for key in keys)
        return [_refusal(what, origin.path, *results)] if is_narrow else []

    def _with_packing(self, call: Call) -> tuple[list[Step], Call]:
        """Steps that tell how the call's operands are packed, and the call on their results."""
        steps: list[Step] = []
        operands = list(call.operands)
        for place, key in enumerate(call.operands):
            if key is not None and (packing := self._narrow.get(key)):
                operands[place] = self.fresh()
                steps.append(Node("packed", call.origin, (key,), (operands[place],), packing))
        is_narrow = self.plain(call.attributes).get("output_dtype") in list(NARROW)
        if call.origin.source.endswith("QuantizeLinear") and (steps or is_narrow):
            self._narrow.update((key, {}) for key in keys_in(call.results))
        return steps, replace(call, operands=tuple(operands))

    def _standard(
        self, node: NodeProto, call: Call, scope: Scope, facts: dict[str, Any]
    ) -> list[Step]:
        origin, kind, results = call.origin, call.origin.source, call.results
        if (opset := scope.opsets.get("")) is None:
            raise ModelFileError(f"{origin}: expected the model to import the default opset")
        schema = find_schema(kind, opset)
        if is_too_new(schema, opset):
            return [_refusal(f"{kind} of opset {opset}", origin.path, *results)]
        if schema:
            try:
                check_signature(node, schema)
            except ModelFileError as error:
                raise ModelFileError(f"{origin}: {error}") from None
        if kind == "Constant":
            return self._constant(call, scope)
        if kind in CONTROL and (kind != "Scan" or opset > 8):
            return CONTROL[kind](self, call)
        values = self.plain(call.attributes)
        facts = {**facts, "opset": opset, "outputs": [r is not None for r in results]}
        if schema and has_body(schema):
            bare = _bare(kind, call)
            facts["body"] = functools.partial(_run_body, self._store, origin, bare, opset)
            if kind not in TABLE.rows:  # the body reads all that the standard declares
                kind = "body"
                values = {name: v for name, v in values.items() if name not in schema.attributes}
        return [Node(kind, origin, call.operands, results, values | facts)]

    def _constant(self, call: Call, scope: Scope) -> list[Step]:
        if len(call.attributes) != 1:
            raise ModelFileError(f"{call.origin}: expected one attribute")
        ((name, (attribute, _)),), key = call.attributes.items(), call.results[0] or self.fresh()
        if name == "value":
            return self._keep(key, attribute.t, scope, False)
        if name == "sparse_value":
            array = self._store.dense(attribute.sparse_tensor)
        elif name in _PLAIN_VALUES:
            array = np.asarray(self._value(attribute), _PLAIN_VALUES[name])
        else:
            return [_refusal(f"Constant with {name}", call.origin.path, key)]
        self.stored[key] = Stored(array, None, False)
        return []

    def inline(self, function: FunctionProto, call: Call, scope: Scope) -> list[Step]:
        if len(call.operands) > len(function.input) or len(call.results) > len(function.output):
            raise ModelFileError(f"{call.origin} has more inputs or outputs than its function")
        names: dict[str, Key | None] = dict.fromkeys(function.input)
        names.update(zip(function.input, call.operands, strict=False))
        defaults = {attribute.name: (attribute, scope) for attribute in function.attribute_proto}
        opsets = {**scope.opsets, **read_opsets(function.opset_import)}
        sealed = Scope(opsets, caller={**defaults, **call.attributes}, depth=scope.depth)
        inner = sealed.inner(names, call.origin.path)
        steps = self._steps(function.node, inner)
        for result, name in zip(call.results, function.output, strict=False):
            if result is not None:
                steps += self._refuse_narrow([inner.lookup(name)], call.origin, result)
                steps.append(Node("Identity", call.origin, (inner.lookup(name),), (result,)))
        return steps

    def _value(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR and attribute.t.data_type in DTYPES:
            return unmapped(self._store.array(attribute.t))
        if attribute.type == AttributeProto.STRING:
            return text(attribute.s)
        if attribute.type == AttributeProto.STRINGS:
            return list(map(text, attribute.strings))
        return helper.get_attribute_value(attribute)


def _declared_shape(value: ValueInfoProto) -> tuple[int | None, ...] | None:
    kind = value.type.tensor_type
    sizes = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in kind.shape.dim)
    return sizes if kind.HasField("shape") else None


def _refusal(what: str, path: str, *results: Key | None) -> Node:
    return Node(_UNSUPPORTED, Origin(what, path), (), results)


def _layer_path(node: NodeProto, scope: Scope) -> str:
    """torch names a node `/encoder/layer.0/Add`, which is in the layer `encoder.layer.0`."""
    name = text(node.name) or scope.path or text(next(iter(node.output), ""))
    return name.rpartition("/")[0].strip("/").replace("/", ".") or name.strip("/")


def _bare(kind: str, call: Call) -> bytes:
    """The node by itself. As bytes, since a message keeps all of the parsed file alive."""
    inputs, outputs = (
        ["" if key is None else f"{prefix}{place}" for place, key in enumerate(keys)]
        for prefix, keys in (("in", call.operands), ("out", call.results))
    )
    node = NodeProto(op_type=kind, input=inputs, output=outputs)
    for name, (attribute, _) in call.attributes.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = name
    return bytes(node.SerializeToString())


def _run_body(
    store: Store, origin: Origin, data: bytes, opset: int, *operands: Expr | None
) -> tuple[Any, ...]:
    """Apply the standard's definition of a node, which may depend on the types of its operands."""
    node, reader = NodeProto.FromString(data), Reader(store)
    operands = operands[: len(node.input)]
    body, version = body_for(node, opset, [None if x is None else x.type for x in operands])
    scope = Scope({"": version})
    inputs = tuple(reader.fresh(name) if name else None for name in node.input)
    outputs = tuple(reader.fresh(name) if name else None for name in node.output)
    steps = reader.inline(body, Call(origin, inputs, outputs, scope.attributes(node)), scope)
    graph = Graph({}, {}, (*reader.constants(), *steps), {})
    if missing := TABLE.unsupported(graph):
        raise UnsupportedOpError(f"its definition needs operators: {'; '.join(missing)}")
    variables = {key: x for key, x in zip(inputs, operands, strict=True) if key is not None}
    walk = Walk(TABLE, frozenset(keys_read(graph.steps)), f"the definition of {node.op_type}")
    walk.run(graph.steps, variables)
    return tuple(None if key is None else variables[key] for key in outputs)
