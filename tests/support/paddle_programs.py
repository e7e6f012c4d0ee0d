"""Copy saved Paddle models, and write or alter their JSON programs."""

import json
import shutil

import numpy as np

from distrt.importers.paddle.schema import SCHEMA
from support.paddle_records import ZOO

_ELEMENTS = {"float32": "f32", "float64": "f64", "int32": "i32", "int64": "i64"}


def copied(name, folder):
    """The prefix of a copy of a zoo model."""
    source = ZOO / name
    folder.mkdir(exist_ok=True)
    for path in source.parent.glob(f"{source.name}.*"):
        if path.suffix != ".npz":
            shutil.copy(path, folder)
    return folder / source.name


def operators(document):
    return document["program"]["regions"][0]["blocks"][0]["ops"]


def edited(name, folder, change):
    """A copy of a zoo model, on whose list of operators `change` has been called."""
    path = copied(name, folder).with_suffix(".json")
    document = json.loads(path.read_text())
    change(operators(document))
    path.write_text(json.dumps(document))
    return path


def operator(name, operands, results=(), /, **attributes):
    return {
        "#": name,
        "I": [{"%": number} for number in operands],
        "O": [{"%": number, "TT": {"#": "NULL"}} for number in results],
        "A": [{"N": key, "AT": {"#": "", "D": value}} for key, value in attributes.items()],
    }


def write_program(path, arrays, steps, output, version=4):
    """A program whose inputs, shaped like `arrays`, are the values 1, 2 and so on."""
    inputs = []
    for number, array in enumerate(map(np.asarray, arrays), 1):
        inputs.append(operator("1.data", [], [number], name=f"x{number}"))
        kind = [{"#": f"0.t_{_ELEMENTS[array.dtype.name]}"}, list(array.shape)]
        inputs[-1]["O"][0]["TT"] = {"#": "0.t_dtensor", "D": kind}
    fetch = operator("1.fetch", [output], [10**6], name="out", col=0)
    block = {"args": [], "ops": [*inputs, *steps, fetch]}
    document = {"base_code": {"version": version}, "program": {"regions": [{"blocks": [block]}]}}
    path.write_text(json.dumps(document))
    return path


def write_legacy(path, kind, x, release, declared=(), /, **attributes):
    """A `.pdmodel` of one operator. `declared` is the shape that it records for the result."""
    fields = {int: (0, "int"), float: (1, "float"), str: (2, "string"), list: (3, "ints")}
    fields[bool] = (6, "bool")

    def step(kind, source, target, **attributes):
        return {
            "type": kind,
            "inputs": [{"name": "X", "variables": [source]}],
            "outputs": [{"name": "Out", "variables": [target]}],
            "attributes": [
                {"name": name, "type": fields[type(value)][0], fields[type(value)][1]: value}
                for name, value in attributes.items()
            ],
        }

    variables = [
        {"name": name, "type": {"kind": 7, "dense": {"tensor": {"dtype": 5, "dims": shape}}}}
        for name, shape in (("x", x.shape), ("y", declared))
    ]
    steps = [step("feed", "feed", "x", col=0), step(kind, "x", "y", **attributes)]
    block = {"variables": variables, "ops": [*steps, step("fetch", "y", "fetch", col=0)]}
    program = SCHEMA.new("Program", blocks=[block], version={"number": release})
    path.write_bytes(program.SerializeToString())
    return path
