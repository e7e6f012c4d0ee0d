"""Whatever a file holds, the outcome is a result or a `DistrtError`."""

import contextlib
import json
import os
import pickle
import random
import re
import shutil

import numpy as np
import pytest

import distrt
from distrt.errors import DistrtError, ModelFileError, UnsupportedOpError
from distrt.importers.paddle.pickles import read_checkpoint
from distrt.importers.paddle.schema import SCHEMA
from distrt.ir.evaluate import evaluate
from support.paddle_programs import copied, edited, operator, operators, write_program
from support.paddle_records import ZOO, inputs_of, recorded

MUTATIONS = int(os.environ.get("DISTRT_MUTATIONS", "30"))  # of each file
X = np.ones(2, np.float32)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mlp", "mlp.json"),
        ("mlp", "mlp.pdiparams"),
        ("multi", "multi.pdiparams"),
        ("multi_split", "multi_split.score.json"),
        ("legacy/mlp", "mlp.pdmodel"),
        ("legacy/mlp", "mlp.pdiparams.info"),
    ],
)
def test_a_file_that_is_cut_short_is_named(tmp_path, name, file, share):
    prefix, path = copied(name, tmp_path), tmp_path / file
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(ModelFileError, match=re.escape(f"{path}: ")):
        distrt.load(prefix)


def test_missing_or_foreign_parameters_are_named(tmp_path):
    prefix = copied("mlp", tmp_path)
    shutil.copy(ZOO / "branch.pdiparams", tmp_path / "mlp.pdiparams")
    with pytest.raises(ModelFileError, match=r"mlp.pdiparams: expected float32\[12\] for the"):
        distrt.load(prefix)
    (tmp_path / "mlp.pdiparams").write_bytes((ZOO / "mlp.pdiparams").read_bytes() * 2)
    with pytest.raises(ModelFileError, match="belongs to another program"):
        distrt.load(prefix)
    (tmp_path / "mlp.pdiparams").unlink()
    with pytest.raises(ModelFileError, match=r"mlp.pdiparams: No such file"):
        distrt.load(prefix)


def test_an_absurd_parameter_or_program_is_refused(tmp_path):
    def change(operators):
        operators[0]["O"]["TT"]["D"][1] = [1 << 30, 1 << 30]

    path = edited("mlp", tmp_path, change)
    with pytest.raises(ModelFileError, match=r"mlp.json: the shape .* is past the limit"):
        distrt.load(path)
    os.truncate(path, 1 << 29)
    with pytest.raises(ModelFileError, match=r"mlp.json: \d+ bytes is past the limit"):
        distrt.load(path)


def full(number, value, shape=(), dtype="int64"):
    return operator("1.full", [], [number], shape=list(shape), value=value, dtype=dtype)


def with_blocks(step, *blocks):
    return step | {"regions": [{"blocks": [{"args": [], "ops": ops}]} for ops in blocks]}


def nested_branches(depth):
    inner = [nested_branches(depth - 1)] if depth else []
    return with_blocks(operator("1.if", [2]), inner, [])


@pytest.mark.parametrize(
    "steps",
    [
        [full(9, 0, [1 << 40, 1 << 40])],
        [full(2, 0), full(3, 1 << 40), full(4, 1), operator("1.arange", [2, 3, 4], [9])],
        [full(2, 1, dtype="bool"), nested_branches(40)],
        [
            full(2, 1, dtype="bool"),
            with_blocks(operator("1.while", [2]), [operator("2.yield", [2])]),
        ],
    ],
    ids=["tensor", "range", "nesting", "endless loop"],
)
def test_a_program_past_a_limit_is_refused(tmp_path, steps):
    path = write_program(tmp_path / "absurd.json", [X], steps, 1)
    with pytest.raises(ModelFileError, match=r"absurd.json: .*past the limit"):
        distrt.load(path)(X)


def test_an_absurd_axis_is_refused_before_it_becomes_a_shape(tmp_path):
    steps = [full(2, 1, dtype="float32"), operator("1.add", [1, 2], [3], axis=-(2**40))]
    with pytest.raises(DistrtError, match="expected axis to be"):
        distrt.load(write_program(tmp_path / "model.json", [X], steps, 3))(X)


def test_deeply_nested_json_is_refused(tmp_path):
    (tmp_path / "deep.json").write_text('{"base_code":' + "[" * 10**6)
    with pytest.raises(ModelFileError, match="nested too deeply"):
        distrt.load(tmp_path / "deep.json")


def test_a_shape_that_depends_on_data_is_refused_by_operator(tmp_path):
    steps = [operator("1.nonzero", [1], [2])]
    with pytest.raises(UnsupportedOpError, match=r"depends on data(.|\n)*pd_op.nonzero"):
        distrt.load(write_program(tmp_path / "model.json", [X], steps, 2))(X)


NUMBERS = [0, 1, -1, 2, 3, -7, 40, 2**31 - 1, -(2**31)]
ODDITIES = [*NUMBERS, 1e300, 0.5, None, True, "", "1.add", "float64", [], {}, [[]], [2**40] * 3]


def mutated_bytes(data, rng):
    start = rng.randrange(len(data))
    noise = rng.choice([b"", rng.randbytes(1), rng.randbytes(4), b"\xff" * 9, data[:20]])
    return data[:start] + noise + data[start + rng.choice([len(noise), 0, 1]) :]


def mutated_json(data, rng):
    """Still JSON, so that the damage gets past the parser."""
    document = json.loads(data)
    holder, key = operators(document), None
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(holder[key], dict | list) or not holder[key] or rng.random() < 0.1:
            break
        holder = holder[key]
    if rng.random() < 0.1:
        del holder[key]
    else:
        holder[key] = rng.choice(NUMBERS if rng.random() < 0.6 else ODDITIES)
    return json.dumps(document).encode()


def mutated_protobuf(data, rng):
    """Still a valid message."""
    program = SCHEMA.parse("Program", data)
    block = rng.choice(program.blocks)
    op, other = rng.choice(block.ops), rng.choice(block.ops)
    lists = [attribute.ints for attribute in op.attributes if attribute.ints]
    choice = rng.randrange(5)
    if choice == 0:
        op.type = other.type
    elif choice == 1:
        block.ops.remove(op)
    elif choice == 2:
        rng.choice([*op.inputs, *op.outputs]).variables[:] = [rng.choice(block.variables).name]
    elif choice == 3 and lists:
        sizes = rng.choice(lists)
        sizes[rng.randrange(len(sizes))] = rng.choice(NUMBERS)
    elif op.attributes:
        attribute = rng.choice(op.attributes)
        attribute.int = attribute.block = rng.choice(NUMBERS)
    return program.SerializeToString()


def load_and_run(prefix, inputs):
    """By the ops' plain definitions, and only what is small and surely ends."""
    layer = distrt.load(prefix)
    program = layer.program(*inputs)
    steps = program.block().get_op_list()
    if all(step.name() != "while" and step.results[0].type.size < 10**6 for step in steps):
        names = layer.function_info("forward").input_names()
        evaluate(program, layer.state_dict() | dict(zip(names, inputs, strict=False)))


MODELS = ["lenet", "gpt", "gru", "branch", "loop"]


@pytest.mark.parametrize(
    ("name", "ending", "mutate"),
    [
        *((name, ".json", mutated_json) for name in MODELS),
        *((f"legacy/{name}", ".pdmodel", mutated_protobuf) for name in MODELS),
        *(("multi", end, mutated_bytes) for end in (".json", ".pdiparams", ".meta")),
        *(("legacy/loop", end, mutated_bytes) for end in (".pdmodel", ".pdiparams.info")),
    ],
)
def test_a_mutated_model_gives_a_result_or_an_error_of_ours(tmp_path, name, ending, mutate):
    prefix, inputs = copied(name, tmp_path), inputs_of(recorded(name))
    path, refused = prefix.with_name(prefix.name + ending), 0
    original = path.read_bytes()
    for seed in range(MUTATIONS):
        path.unlink()  # the last model may still have it mapped
        path.write_bytes(mutate(original, random.Random(seed)))
        try:
            load_and_run(prefix, inputs)
        except DistrtError:
            refused += 1
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert 0 < refused < MUTATIONS


def test_a_mutated_checkpoint_gives_arrays_or_an_error_of_ours(tmp_path):
    path, readable = tmp_path / "weights.pdparams", 0
    original = pickle.dumps({"a": X, "b": ("b_0", X), "StructuredToParameterName@@": {}}, 4)
    for seed in range(10 * MUTATIONS):
        path.write_bytes(mutated_bytes(original, random.Random(seed)))
        with contextlib.suppress(DistrtError):
            readable += all(
                isinstance(array, np.ndarray) for array in read_checkpoint(path, True).values()
            )
    assert 0 < readable < 10 * MUTATIONS
