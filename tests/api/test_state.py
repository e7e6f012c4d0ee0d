"""Weights into a layer and out of it: what must match, and what a file's name asks for."""

import os
import shutil

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import distrt
from distrt import mapped
from distrt.errors import ArgumentError, ModelFileError
from support.onnx_models import model, node, normal, write
from support.paddle_programs import copied

X = normal(3, 6)


def stack(depth, scale=1.0):
    weights = {f"layers.{place}": scale * normal(6, 6, seed=place) for place in range(depth)}
    return distrt.trace(lambda p, x: x @ sum(p.values()), weights)


def product():
    return model([node("MatMul", "x w", "y")], {"x": X}, stored={"w": normal(6, 6)})


@pytest.mark.parametrize(
    ("saved", "cause", "left"),
    [
        (2, r"no value is given for 'layers\.2'", (["layers.2"], [])),
        (4, r"has no parameter 'layers\.3'", ([], ["layers.3"])),
    ],
)
@pytest.mark.parametrize("as_file", [False, True])
def test_weights_of_another_depth_are_taken_only_on_request(saved, cause, left, as_file, tmp_path):
    layer, other = stack(3), stack(saved, scale=2.0)
    other.save(path := tmp_path / "weights.safetensors")
    given, before = path if as_file else other.state_dict(), layer.state_dict()
    with pytest.raises(ArgumentError, match=cause):
        layer.set_state_dict(given)
    for name, weight in layer.state_dict().items():
        assert_array_equal(weight, before[name])
    assert layer.set_state_dict(given, strict=False) == left
    for name, weight in layer.state_dict().items():
        assert_array_equal(weight, (before | other.state_dict())[name])


LAYERS = {
    "traced": lambda folder: stack(1),
    "onnx": lambda folder: distrt.load(write(product(), folder)),
    "paddle": lambda folder: distrt.load(copied("branch", folder)),
}


@pytest.mark.parametrize("source", LAYERS)
def test_saving_writes_what_the_suffix_says_or_nothing(source, tmp_path):
    layer, own = LAYERS[source](tmp_path), {"onnx": ".onnx", "paddle": ".json"}.get(source)
    layer.save(tmp_path / "weights.safetensors")
    assert load_file(tmp_path / "weights.safetensors").keys() == layer.state_dict().keys()
    before = set(tmp_path.iterdir())
    for suffix in {".onnx", ".json", ".pdmodel", ".pdparams", ".pt2"} - {own}:
        with pytest.raises(ModelFileError, match="expected"):
            layer.save(tmp_path / f"other{suffix}")
    assert set(tmp_path.iterdir()) == before


@pytest.fixture(params=["onnx", "paddle"])
def files(request, tmp_path, monkeypatch):
    """A model, the mapped file of its weights, and the same file with other weights."""
    monkeypatch.setattr(mapped, "_LEAST_MAPPED_BYTES", 1)
    if request.param == "onnx":
        path, name = tmp_path / "model.onnx", "model.onnx.data"
        onnx.save(product(), path, save_as_external_data=True, location=name, size_threshold=0)
    else:
        path, name = copied("branch", tmp_path), "branch.pdiparams"
    other = distrt.load(path)
    other.set_state_dict({key: 2 * weight for key, weight in other.state_dict().items()})
    other.save(tmp_path / "next" / path.name)
    return path, tmp_path / name, tmp_path / "next" / name


def copy_with_the_old_time(new, old):
    status = old.stat()
    times = status.st_atime_ns, status.st_mtime_ns
    shutil.copyfile(new, old)
    os.utime(old, ns=times)
    while old.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        os.utime(old, ns=times)


@pytest.mark.parametrize("change", [copy_with_the_old_time, lambda _, old: old.write_bytes(b"")])
def test_weights_that_were_written_over_are_never_used(files, change):
    path, old, new = files
    unused, used = distrt.load(path), distrt.load(path)
    expected = used(X).numpy()
    change(new, old)
    for use in (lambda: unused(X), unused.state_dict):
        with pytest.raises(ModelFileError, match=f"{old.name} has been written over"):
            use()
    with distrt.Pipeline(used, cluster="inprocess"):  # it had taken them in
        assert_allclose(used(X).numpy(), expected, atol=1e-6)


def test_a_model_outlasts_a_file_that_takes_its_name(files):
    path, old, new = files
    layer, expected = distrt.load(path), distrt.load(path)(X).numpy()
    new.replace(old)
    assert_array_equal(layer(X).numpy(), expected)


def test_constants_outlast_their_file(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_LEAST_MAPPED_BYTES", 1)
    order, path = np.arange(6)[::-1], tmp_path / "model.onnx"
    proto = model([node("Gather", "x order", "y", axis=1)], {"x": X}, stored={"order": order})
    onnx.save(proto, path, save_as_external_data=True, location="data", size_threshold=0)
    layer = distrt.load(path)
    (tmp_path / "data").write_bytes(bytes(order.nbytes))
    layer.save(tmp_path / "again.onnx")
    for one in (layer, distrt.load(tmp_path / "again.onnx")):
        assert_array_equal(one(X).numpy(), X[:, ::-1])
