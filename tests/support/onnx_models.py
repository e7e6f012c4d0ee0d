"""Small ONNX models, and the `onnx` package's reference runtime to check them against."""

import numpy as np
import onnx
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import distrt

FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def node(kind, inputs, outputs, **attributes):
    """Names are parted by spaces, and `_` leaves one out."""
    inputs, outputs = (
        [n if n != "_" else "" for n in names.split()] for names in (inputs, outputs)
    )
    return helper.make_node(kind, inputs, outputs, **attributes)


def constant(name, value):
    return node("Constant", "", name, value=numpy_helper.from_array(np.asarray(value), name))


def _declared_shape(x):
    return x.shape if x.ndim == 1 else [None] * x.ndim


def graph(nodes, inputs, outputs, stored=None):
    """`inputs` maps names to examples, which give the types, or to None in a subgraph."""
    declared = [
        helper.make_empty_tensor_value_info(name)
        if x is None
        else helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), _declared_shape(x)
        )
        for name, x in inputs.items()
    ]
    return helper.make_graph(
        nodes,
        "graph",
        declared,
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (stored or {}).items()],
    )


def model(nodes, inputs, outputs="y", stored=None, opset=21, functions=(), **fields):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_model(
        graph(nodes, inputs, outputs, stored),
        opset_imports=opsets,
        functions=functions,
        ir_version=10,
        **fields,
    )


def write(proto, folder, name="model.onnx"):
    (folder / name).write_bytes(proto.SerializeToString())
    return folder / name


def load(proto, folder):
    return distrt.load(write(proto, folder))


def reference(proto, inputs):
    return ReferenceEvaluator(proto).run(None, inputs)


def assert_outputs(layer, inputs, expected, tolerance=1e-5):
    for got, want in zip(layer.forward(list(inputs.values())), expected, strict=True):
        want = np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            assert_allclose(got.numpy(), want, rtol=tolerance, atol=tolerance)
        else:
            assert_array_equal(got.numpy(), want)


def padded_tokens(lengths, vocabulary=20):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(0, vocabulary, mask.shape)
    return {"ids": ids, "mask": mask}


def encoder(layers=2, width=8, heads=2, dtype=np.float32):
    """A BERT as torch wrote it in opset 11: shape arithmetic, a mask, and layers taken apart."""
    numbers = {"one": 1, "half": 0.5, "two": 2, "eps": 1e-5, "far": -1e4, "root2": np.sqrt(2)}
    numbers["root_dim"] = np.sqrt(width / heads)
    nodes = [constant(name, np.asarray(value, dtype)) for name, value in numbers.items()]
    stored = {"words": normal(20, width, dtype=dtype), "places": normal(16, width, dtype=dtype)}

    def apply(kind, inputs, layer="", **attributes):
        name = f"/{layer}/{kind}_{len(nodes)}"
        nodes.append(node(kind, inputs, f"{name}_output", name=name, **attributes))
        return f"{name}_output"

    def weight(name, *shape):
        stored[name] = normal(*shape, seed=len(stored), dtype=dtype) / 2
        return name

    def linear(x, layer, inner, outer):
        product = apply("MatMul", f"{x} {weight(f'{layer}.weight', inner, outer)}", layer)
        return apply("Add", f"{weight(f'{layer}.bias', outer)} {product}", layer)

    def norm(x, layer):
        gap = apply("Sub", f"{x} {apply('ReduceMean', x, layer, axes=[-1])}", layer)
        variance = apply("ReduceMean", apply("Pow", f"{gap} two", layer), layer, axes=[-1])
        spread = apply("Sqrt", apply("Add", f"{variance} eps", layer), layer)
        y = apply("Div", f"{gap} {spread}", layer)
        y = apply("Mul", f"{y} {weight(f'{layer}.weight', width)}", layer)
        return apply("Add", f"{y} {weight(f'{layer}.bias', width)}", layer)

    def regrouped(x, tail, layer):
        lead = apply("Slice", f"{apply('Shape', x, layer)} from_0 to_2", layer)
        return apply("Reshape", f"{x} {apply('Concat', f'{lead} {tail}', layer, axis=0)}", layer)

    integers = {"from_0": [0], "to_2": [2], "split": [heads, -1], "joined": [width], "0": 0, "1": 1}
    nodes += [constant(name, np.array(value, np.int64)) for name, value in integers.items()]
    length = apply("Gather", f"{apply('Shape', 'ids')} 1")
    places = apply("Gather", f"places {apply('Range', f'0 {length} 1')}")
    x = apply("Add", f"{apply('Gather', 'words ids')} {places}")
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    seen = apply("Cast", apply("Unsqueeze", "mask", axes=[1, 2]), to=code)
    mask = apply("Mul", f"{apply('Sub', f'one {seen}')} far")
    for at in (f"layer.{number}" for number in range(layers)):
        q, k, v = (
            apply(
                "Transpose",
                regrouped(linear(x, f"{at}.{n}", width, width), "split", at),
                at,
                perm=p,
            )
            for n, p in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
        )
        scores = apply("Div", f"{apply('MatMul', f'{q} {k}', at)} root_dim", at)
        shares = apply("Softmax", apply("Add", f"{scores} {mask}", at), at, axis=3)
        mixed = apply("Transpose", apply("MatMul", f"{shares} {v}", at), at, perm=[0, 2, 1, 3])
        x = norm(apply("Add", f"{x} {regrouped(mixed, 'joined', at)}", at), f"{at}.norm")
        h = linear(x, f"{at}.up", width, 2 * width)
        gate = apply("Add", f"{apply('Erf', apply('Div', f'{h} root2', at), at)} one", at)
        h = apply("Mul", f"{apply('Mul', f'{h} {gate}', at)} half", at)
        x = linear(h, f"{at}.down", 2 * width, width)
    nodes.append(node("Identity", x, "y"))
    return model(nodes, padded_tokens([1]), stored=stored, opset=11, producer_name="pytorch")


def classifier():
    """A convolutional network as Paddle2ONNX writes one: every weight is a `Constant` node."""
    weights = {
        "conv.w_0": normal(4, 3, 3, 3) / 3,
        "conv.b_0": normal(4),
        "bn.scale": np.ones(4, np.float32),
        "bn.offset": np.zeros(4, np.float32),
        "bn.mean": normal(4, seed=1),
        "bn.variance": 1 + normal(4, seed=2) ** 2,
        "fc.w_0": normal(4, 1),
        "fc.b_0": normal(1),
        "per_channel": np.array([1, -1, 1, 1]),
        "scales": np.array([1, 1, 2, 2], np.float32),
        "six": np.array([6], np.float32),
    }
    nodes = [
        *(constant(name, value) for name, value in weights.items()),
        node("Conv", "x conv.w_0", "a", pads=[1, 1, 1, 1]),
        node("Reshape", "conv.b_0 per_channel", "bias"),
        node("Add", "a bias", "b"),
        node("BatchNormalization", "b bn.scale bn.offset bn.mean bn.variance", "c"),
        node("HardSigmoid", "c", "d"),
        node("Resize", "d _ scales", "e"),
        node("Mul", "e six", "f"),
        node("GlobalAveragePool", "f", "g"),
        node("Flatten", "g", "h"),
        node("MatMul", "h fc.w_0", "i"),
        node("Add", "i fc.b_0", "y"),
    ]
    return model(nodes, {"x": normal(1, 3, 5, 5)}, opset=15)
