"""Loading, planning and saving never bring a model's weights into the driver's memory."""

import errno
import itertools
import pickle
import re
import resource
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distrt
from distrt import tensor_files
from distrt.errors import ModelFileError
from distrt.importers import shelf
from distrt.importers.model import Stream
from distrt.importers.paddle.pickles import read_checkpoint
from distrt.importers.paddle.tensors import Declared, write_tensors
from support.onnx_models import constant, model, node, normal, write
from support.paddle_programs import operator, write_program

WIDTH = 256
X = normal(2, WIDTH)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(tensor_files, "PIECE_BYTES", 1 << 16)
    monkeypatch.setattr(shelf, "_HEAP_BYTES", 0)
    monkeypatch.setattr(shelf, "_FILE_BYTES", 3 << 20)


def chain(count):
    """Weights that bfloat16 holds exactly."""
    drawn = {f"w{n:02}": normal(WIDTH, WIDTH, seed=n) / 16 for n in range(count)}
    return {name: w.astype(ml_dtypes.bfloat16).astype(np.float32) for name, w in drawn.items()}


def write_onnx(folder, weights, form):
    nodes = [node("MatMul", f"h{n} {name}", f"h{n + 1}") for n, name in enumerate(weights)]
    proto = model(nodes, {"h0": X}, f"h{len(nodes)}", weights)
    for tensor in proto.graph.initializer if form != "inline" else ():
        if form == "lists":
            tensor.float_data.extend(weights[tensor.name].ravel().tolist())
        else:
            location = tensor.name if form == "files" else "data"
            with (folder / location).open("ab") as file:
                file.write(b"?")  # so that the offsets are odd
                onnx.external_data_helper.set_external_data(tensor, location, file.tell())
                file.write(tensor.raw_data)
        tensor.ClearField("raw_data")
    return write(proto, folder)


def write_paddle(folder, weights, dtype):
    steps, last = [], 1
    for number, name in zip(itertools.count(2, 2), weights):
        kind = [{"#": {"float32": "0.t_f32", "bfloat16": "0.t_bf16"}[dtype]}, [WIDTH, WIDTH]]
        result = {"%": number, "TT": {"#": "0.t_dtensor", "D": kind}}
        steps.append({"#": "p", "A": [0, 1, 1, name], "O": result, "OA": [1, 0, 1]})
        steps.append(operator("1.matmul", [last, number], [last := number + 1]))
    with (folder / "model.pdiparams").open("wb") as file:
        declared = dict.fromkeys(weights, Declared((WIDTH, WIDTH), dtype, True))
        write_tensors(file, declared, {name: Stream.of(w) for name, w in weights.items()})
    return write_program(folder / "model.json", [X], steps, last)


def written(form, folder, weights):
    """A model's path, and that of a state to give it."""
    folder.mkdir()
    if form.startswith("protocol"):
        (folder / "state.pdparams").write_bytes(pickle.dumps(weights, int(form[-1])))
        zeros = {name: 0 * w for name, w in weights.items()}
        return write_paddle(folder, zeros, "float32"), folder / "state.pdparams"
    return (write_paddle if "float" in form else write_onnx)(folder, weights, form), None


def load_and_save(path, state):
    layer = distrt.load(path)
    if state:
        layer.set_state_dict(state)
    with distrt.Pipeline(layer, stages=2, microbatches=1, cluster="inprocess") as pipeline:
        pipeline.plan(X)
        layer.save(path.with_stem("saved"))
    layer.save(path.with_name("saved.safetensors"))
    return layer


def resident_peak():
    """Which counts the pages of mapped files too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "form", ["inline", "lists", "file", "files", "float32", "bfloat16", "protocol 2", "protocol 4"]
)
def test_the_weights_go_from_file_to_file(form, tmp_path):
    load_and_save(*written(form, tmp_path / "first", chain(2)))  # which imports all that it needs
    weights = chain(32)
    nbytes = sum(one.nbytes for one in weights.values())
    path, state = written(form, tmp_path / "model", weights)
    tracemalloc.start()
    try:
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_peak()
        layer = load_and_save(path, state)
        assert resident_peak() - before < nbytes * 3 / 4
        assert tracemalloc.get_traced_memory()[1] < nbytes / 3
    finally:
        tracemalloc.stop()
    layer.set_state_dict(path.with_name("saved.safetensors"))
    for one in (layer, distrt.load(path.with_stem("saved"))):
        for name, array in one.state_dict().items():
            assert_array_equal(array, weights[name])


@pytest.mark.parametrize("disk", ["roomy", "full"])
def test_a_model_with_its_weights_inside_may_be_written_over(disk, tmp_path, monkeypatch):
    def refuse(folder, nbytes):
        raise OSError(errno.ENOSPC, "No space left on device")

    if disk == "full":
        monkeypatch.setattr(shelf, "_new_file", refuse)
    w, picks = normal(WIDTH, WIDTH), np.arange(WIDTH)[::-1]
    nodes = [constant("w", w), node("MatMul", "x w", "h"), node("Gather", "h picks", "y", axis=1)]
    proto = model(nodes, {"x": X}, stored={"picks": picks})
    layer = distrt.load(path := write(proto, tmp_path))
    path.write_bytes(b"something else")
    assert_allclose(layer(X).numpy(), (X @ w)[:, picks], atol=1e-4)
    layer.save(path)
    assert path.read_bytes() == proto.SerializeToString()


def test_more_large_files_than_may_be_open_are_copied(tmp_path, monkeypatch):
    monkeypatch.setattr("distrt.mapped._LEAST_MAPPED_BYTES", 1)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8, 8))
    weights, before = chain(12), psutil.Process().num_fds()
    layer = distrt.load(write_onnx(tmp_path, weights, "files"))
    assert psutil.Process().num_fds() <= before + 3
    for name, array in layer.state_dict().items():
        assert_array_equal(array, weights[name])


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_long_arrays_of_every_form_are_read_from_a_pickle(protocol, tmp_path):
    w, path = chain(1)["w00"][:, :200], tmp_path / "state.pdparams"
    state = {
        "by columns": np.asfortranarray(w),
        "big-endian": w.astype(">f8"),
        "bfloat16": w.astype(ml_dtypes.bfloat16).view(np.uint16),
        "sliced@@.0": w.ravel()[:30001],
        "sliced@@.1": w.ravel()[30001:],
    }
    slices = {"sliced": {"OriginShape": w.shape, "slices": ["sliced@@.0", "sliced@@.1"]}}
    saved = {"model": state | {"UnpackBigParamInfor@@": slices}, "notes": "\u03b1" * 9000}
    path.write_bytes(data := pickle.dumps(saved, protocol))
    arrays = read_checkpoint(path, use_structured_name=True)
    assert arrays.keys() == {"by columns", "big-endian", "bfloat16", "sliced"}
    for array in arrays.values():
        assert_array_equal(array, w)
    for damaged in (data[:100_000], data.replace(b"K\xc8\x86", b"K\xc7\x86")):
        path.write_bytes(damaged)
        with pytest.raises(ModelFileError, match=r"cut short|expected the elements"):
            read_checkpoint(path, use_structured_name=True)
