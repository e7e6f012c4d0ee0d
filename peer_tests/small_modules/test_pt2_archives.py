"""A `.pt2` is read as data, keeps its mode or switches exactly, and can be written again."""

import collections
import copy
import dataclasses
import functools
import io
import json
import random
import sys
import zipfile

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

import distrt
from distrt.cli import main
from distrt.errors import (
    DistrtError,
    GradientError,
    ImporterError,
    ModelFileError,
    ShapeError,
    UnsupportedOpError,
)
from distrt.importers.load import load_model

X = torch.linspace(-1, 2, 24).reshape(6, 4).sin()
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


class Around(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        hidden = self.function(self, self.first(x))
        return self.last(hidden)


def exported(module, *args, decomposed=False, **options):
    program, file = torch.export.export(module, args or (X,), **options), io.BytesIO()
    torch.export.save(program.run_decompositions() if decomposed else program, file)
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@functools.cache
def plain():
    return exported(Around(lambda _, x: x * x.shape[0]), dynamic_shapes=({0: Dim.AUTO},))


@pytest.fixture
def write(tmp_path):
    torch.manual_seed(0)

    def write(members, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(tmp_path / "m.pt2", "w", compression) as archive:
            for name, content in members.items():
                archive.writestr(f"m/{name}", content)
        return tmp_path / "m.pt2"

    return write


def edited(member, path, value):
    document = whole = json.loads(plain()[member])
    *parents, last = path
    for key in parents:
        document = document[key]
    document[last] = value
    return plain() | {member: json.dumps(whole)}


def assert_like(layer, module, x=X):
    assert_allclose(layer(x).numpy(), module(x).detach(), rtol=1e-4, atol=1e-5)


# Reading as data

CODE = "__import__('os').makedirs('ran')"
NODE = ("graph_module", "graph", "nodes", 0)
SIZE = ("graph_module", "graph", "tensor_values", "x", "sizes", 0, "as_expr", "expr_str")
RESULTS = ("graph_module", "module_call_graph", 0, "signature", "out_spec")
BIAS = ("config", "first.bias")
LEAF = {"type": None, "context": None, "children_spec": []}


def structure(kind, context):
    return json.dumps([1, {"type": kind, "context": context, "children_spec": [LEAF]}])


@pytest.mark.parametrize(
    ("member", "path", "value", "message"),
    [
        (GRAPH, ["guards_code"], [CODE], "expected arithmetic on sizes"),
        (GRAPH, ["guards_code"], ["L['x'].__class__.mro()"], "expected arithmetic on sizes"),
        (GRAPH, ["guards_code"], ["9 ** 9 ** 9 ** 9 > 0"], "past the limit"),
        (GRAPH, SIZE, CODE, "expected arithmetic on sizes"),
        (GRAPH, [*NODE, "target"], "torch.os.makedirs", r"torch\.os\.makedirs"),
        (GRAPH, [*NODE, "target"], "torch.ops.load_library", "load_library"),
        (GRAPH, [*NODE, "target"], "torch.ops.debugprims.load_tensor.default", "load_tensor"),
        (GRAPH, RESULTS, structure("this.Class", "null"), r"is a this\.Class"),
        (GRAPH, RESULTS, structure("builtins.dict", '[{"__enum__": 1, "fqn": "this:d"}]'), "names"),
        (GRAPH, [*NODE, "metadata"], {"nn_module_stack": f"k,{'a.' * 999},T"}, "past the limit"),
        (GRAPH, ["schema_version", "major"], 7, "got 7"),
        (WEIGHTS, [*BIAS, "use_pickle"], True, "'first.bias' is a subclass of tensor"),
        (WEIGHTS, BIAS, {"use_pickle": True, "tensor_meta": None}, "is a custom object"),
        (WEIGHTS, [*BIAS, "path_name"], "../../models/model.json", "there is no data/"),
        (WEIGHTS, [*BIAS, "tensor_meta", "storage_offset"], {"as_int": 1}, "reaches outside"),
        (WEIGHTS, [*BIAS, "tensor_meta", "strides"], [{"as_int": -1}], "reaches outside"),
        (WEIGHTS, [*BIAS, "tensor_meta", "sizes"], [{"as_int": 2**50}], "past the limit"),
    ],
)
def test_what_is_not_data_is_refused_by_name(write, monkeypatch, member, path, value, message):
    file = write(edited(member, path, value))
    monkeypatch.chdir(file.parent)
    with pytest.raises(DistrtError, match=message):
        distrt.load(file)(X)
    assert not (file.parent / "ran").exists()
    assert "this" not in sys.modules


def test_pickles_compiled_code_and_odd_names_are_passed_over(write, monkeypatch):
    members = plain() | {
        "data/sample_inputs/model.pt": b"cos\nmakedirs\n(S'ran'\ntR.",
        "data/aotinductor/model/model.so": b"no library",
        GRAPH: plain()[GRAPH].replace(b'"linear"', json.dumps(f"y = {CODE}; y").encode()),
    }
    monkeypatch.chdir((file := write(members, zipfile.ZIP_DEFLATED)).parent)
    layer = distrt.load(file)
    assert layer(X).shape == (6, 4)
    assert not (file.parent / "ran").exists()
    with pytest.raises(ModelFileError, match=r"model\.so, which would keep the old weights"):
        layer.save(file)


def test_an_unknown_operator_is_listed_though_nothing_reads_it(write):
    document = json.loads(plain()[GRAPH])
    call = {"target": "torch.ops.mine.log_.default", "inputs": [], "outputs": [], "metadata": {}}
    document["graph_module"]["graph"]["nodes"].append(call)
    model = load_model(write(plain() | {GRAPH: json.dumps(document)}))
    assert model.functions["forward"].unsupported == ["mine.log_ (not one of torch's own)"]


def test_an_archive_that_unpacks_past_the_memory_is_refused(write, monkeypatch):
    monkeypatch.setattr("distrt.importers.torch.pt2.archive.usable_memory", lambda: 2**20)
    with pytest.raises(ModelFileError, match="unpacks to"):
        distrt.load(write(plain() | {"extra/zeros": bytes(2**21)}, zipfile.ZIP_DEFLATED))
    wide = {"sizes": [{"as_int": 2**20}], "strides": [{"as_int": 0}]}
    meta = json.loads(plain()[WEIGHTS])["config"]["first.bias"]["tensor_meta"] | wide
    with pytest.raises(ModelFileError, match="its tensors take"):
        distrt.load(write(edited(WEIGHTS, [*BIAS, "tensor_meta"], meta)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:2000]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"aten.mul", b"aten.add")),
        lambda path: path.write_bytes(b""),
        lambda path: torch.save({"weight": torch.ones(2)}, path),
        lambda path: path.unlink(),
    ],
)
def test_a_damaged_file_is_named(write, damage):
    damage(path := write(plain()))
    with pytest.raises(ModelFileError, match=r"m\.pt2"):
        distrt.load(path)


def paths_in(tree, path=()):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield (*path, key)
        yield from paths_in(tree[key], (*path, key))


def test_any_changed_field_gives_a_model_or_an_error_of_ours(write):
    chance, refusals = random.Random(0), collections.Counter()
    places = [(m, path) for m in (GRAPH, WEIGHTS) for path in paths_in(json.loads(plain()[m]))]
    for member, path in chance.sample(places, 150):
        value = chance.choice([None, -1, 2**70, 1.5, "x", [], {}, [[]], {"as_int": 3}])
        try:
            distrt.load(write(edited(member, path, value))).program(X)
        except DistrtError as error:
            refusals[type(error)] += 1
    assert refusals[ModelFileError] > 50
    assert refusals[ImporterError] < 10, (
        refusals
    )  # those that keep to the schema, but make no sense


# The usual forms

Pair = collections.namedtuple("Pair", ["low", "high"])
_pytree._register_namedtuple(Pair, serialized_type_name="elsewhere.Pair")


@dataclasses.dataclass
class Bundle:
    x: torch.Tensor
    unused: torch.Tensor | None = None


torch.export.register_dataclass(Bundle, serialized_type_name="elsewhere.Bundle")


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(8.0)[4:]
        self.register_buffer("turn", torch.tensor([1j, 2, 1 + 1j, 0]), persistent=False)

    def forward(self, given, longer, *, scale, none=None):
        x = given.x * self.table + (given.x * self.turn).real + longer[1::2][: given.x.shape[0]]
        with torch.no_grad():
            shift = x.mean()
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * scale - shift,))
        low, high = x.chunk(2, 1)
        return {"pair": Pair(low, high * x.shape[0] ** 0.5), "top": [*x.max(1)], "in": Bundle(x)}, 3


def test_structures_constants_scopes_and_derived_sizes_are_read(write):
    module, rows = Varied(), Dim("rows", max=50)
    shapes = {"given": [{0: rows}], "longer": {0: 2 * rows + 1}, "scale": None, "none": None}
    options = {"kwargs": {"scale": 2.5, "none": None}, "dynamic_shapes": shapes}
    members = exported(module, Bundle(X), torch.ones(13, 4), **options)
    layer, arguments = distrt.load(write(members)), (Bundle(X[:3]), torch.randn(7, 4))
    (actual, three), (expected, _) = (call(*arguments, scale=2.5) for call in (layer, module))
    low, _ = actual["pair"]
    assert three == 3
    assert actual["in"].unused is None
    assert_allclose(low.numpy(), expected["pair"].low, atol=1e-5)
    assert_allclose(actual["pair"].high.numpy(), expected["pair"].high, atol=1e-5)
    assert_array_equal(actual["top"][1].numpy(), expected["top"][1])
    with pytest.raises(ShapeError, match="axis 0 of 'longer' to be 7"):
        layer(Bundle(X[:3]), torch.ones(9, 4))


def test_a_strict_export_keeps_its_conditions_on_sizes(write):
    module = Around(lambda _, x: x * 2 if x.shape[0] % 2 == 0 else x)
    layer = distrt.load(write(exported(module, strict=True, dynamic_shapes=({0: Dim.AUTO},))))
    assert_like(layer, module, X[:4])
    with pytest.raises(ShapeError, match="% 2"):
        layer(X[:5])


# Saving


def test_torch_loads_a_saved_file_with_todays_weights(write):
    module = Around(lambda self, x: self.norm(x) * self.scale + self.offset, norm=nn.BatchNorm1d(4))
    module.first.weight = module.last.weight = nn.Parameter(torch.randn(4, 5)[:, 1:].T)
    module.register_buffer("scale", torch.rand(1).expand(4), persistent=False)
    module.offset = torch.rand(4, dtype=torch.bfloat16)
    layer = distrt.load(path := write(exported(module) | {"extra/note": b"kept"}))
    optimizer = distrt.optim.SGD(layer.parameters(), lr=0.1)
    (layer(X) ** 2).mean().backward()
    optimizer.step()
    layer.save(path)

    module(X).square().mean().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    program = torch.export.load(path, extra_files=(extra := {"note": ""}))
    assert extra == {"note": "kept"}
    torch.testing.assert_close(dict(program.state_dict), dict(module.state_dict()))
    torch.testing.assert_close(program.module()(X), module(X))
    assert distrt.load(path).parameters().keys() == layer.parameters().keys()
    with pytest.raises(ModelFileError, match=r"ends in \.pt2 or \.safetensors"):
        layer.save(path.with_suffix(".onnx"))


# Modes


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_starts_as_exported_and_switches_by_submodule(write, training, decomposed):
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4)).train(training)
    layer = distrt.load(write(exported(copy.deepcopy(module), decomposed=decomposed)))
    assert layer.training is training
    assert_like(layer, module)
    for path, mode in [("", not training), ("2", training), ("", training)]:
        module.get_submodule(path).train(mode)
        assert_like(layer.train(path) if mode else layer.eval(path), module)
    for name, expected in module.state_dict().items():
        assert_allclose(layer.state_dict()[name], expected, atol=1e-5, err_msg=name)


class Dropping(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5, self.training)


@pytest.mark.parametrize("module", [nn.Dropout(0.5), Dropping()], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_dropout_starts_as_exported_and_switches(write, module, training):
    x = torch.ones(20, 20)
    layer = distrt.load(write(exported(module.train(training), x)))
    assert np.unique(layer(x).numpy()).tolist() == ([0, 2] if training else [1])
    assert np.unique(layer.eval()(x).numpy()).tolist() == [1]
    assert np.unique(layer.train()(x).numpy()).tolist() == [0, 2]


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty(len(x), 1).bernoulli_(0.5) if self.training else x


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.1)
        return self.dropout(x - self.mean)


class Attention(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)


class AlwaysDropping(nn.Sequential):
    def forward(self, x):
        return functional.dropout(self[0](x), 0.5)


@pytest.mark.parametrize(
    ("part", "training", "decomposed", "reason"),
    [
        (DropPath(), True, False, "draws random numbers with aten.bernoulli"),
        (DropPath(), False, False, "does nothing in the file"),
        (Average(), True, False, "updates its buffer mean"),
        (Attention(), False, False, "has lost any rate of dropout"),
        (nn.Dropout(0.5), False, True, "has lost any rate of dropout"),
        (nn.BatchNorm1d(4, momentum=None), False, False, "has no momentum"),
        (AlwaysDropping(nn.Dropout(0.1)), True, False, "calls aten.dropout.* not be its mode"),
    ],
)
def test_a_mode_that_the_file_lacks_is_refused(write, part, training, decomposed, reason):
    module = Around(lambda self, x: self.part(x), part=part).train(training)
    layer = distrt.load(write(exported(module, decomposed=decomposed)))
    assert layer.training is training
    (layer.eval if training else layer.train)("last").program(X)
    with pytest.raises(UnsupportedOpError, match=f"since part {reason}"):
        (layer.eval if training else layer.train)()(X)


def test_attention_from_train_mode_drops_nothing_in_eval_mode(write):
    module = Around(lambda self, x: self.part(x), part=Attention())
    assert_like(distrt.load(write(exported(module))).eval(), module.eval())


def test_the_commands_take_eval_mode(write):
    module = Around(lambda self, x: self.part(x), part=DropPath())
    listing = CliRunner().invoke(main, ["inspect", str(write(exported(module)))]).output
    assert "UNSUPPORTED" in listing
    assert "cannot switch to eval mode" in listing

    folder = write(exported(nn.Dropout(0.5))).parent
    np.savez(folder / "in.npz", input=X.numpy())
    files = ["--inputs", str(folder / "in.npz"), "--outputs", str(folder / "out.npz")]
    CliRunner().invoke(main, ["run", str(folder / "m.pt2"), *files, "--cluster", "inprocess"])
    assert_array_equal(np.load(folder / "out.npz")["output"], X)


# Backward passes that an export loses


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()

    @staticmethod
    def backward(ctx, dy):
        return dy


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, dy):
        return -dy


@pytest.mark.parametrize(
    ("function", "strict", "lost"),
    [
        (lambda _, x: Rounded.apply(x), False, r"torch\.autograd\.Function at .*\.py:\d+"),
        (lambda _, x: Rounded.apply(x), True, r"torch\.autograd\.Function"),
        (lambda _, x: Reversed.apply(x), False, r"torch\.autograd\.Function"),
        (lambda self, x: checkpoint(self.first, x, use_reentrant=True), False, "use_reentrant"),
    ],
)
def test_a_lost_backward_pass_runs_but_does_not_train(write, function, strict, lost):
    module = Around(function)
    layer = distrt.load(write(exported(module, strict=strict)))
    with distrt.no_grad():
        assert_like(layer, module)
    with pytest.raises(GradientError, match=lost):
        layer(X).sum().backward()


class Doubled(nn.Linear):
    def forward(self, x):
        return nn.Tanh()(2 * super().forward(x))


def test_plain_checkpointing_and_other_calls_of_forward_still_train(write):
    module = Around(
        lambda self, x: checkpoint(self.part, x, use_reentrant=False), part=Doubled(4, 4)
    )
    layer = distrt.load(write(exported(module)))
    layer(X).sum().backward()
    module(X).sum().backward()
    gradient = layer.parameters()["first.weight"].grad.numpy()
    assert_allclose(gradient, module.first.weight.grad, atol=1e-5)
