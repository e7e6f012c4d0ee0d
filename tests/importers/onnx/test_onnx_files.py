"""External data, saving, and files that are damaged."""

import mmap
import os

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import distrt
from distrt.errors import ModelFileError
from distrt.importers.load import load_model
from support.onnx_models import (
    assert_outputs,
    classifier,
    encoder,
    model,
    node,
    normal,
    padded_tokens,
    reference,
    write,
)

TOKENS = padded_tokens([4, 2])


def write_external(proto, folder):
    folder.mkdir(exist_ok=True)
    copy = onnx.load_from_string(proto.SerializeToString())
    settings = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(copy, folder / "model.onnx", save_as_external_data=True, **settings)
    return folder / "model.onnx"


def edit_external(path, **entries):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    write(proto, path.parent)


def test_a_save_without_training_changes_no_byte(tmp_path):
    for proto in (encoder(), classifier()):
        distrt.load(write(proto, tmp_path, "MODEL.ONNX")).save(tmp_path / "again.onnx")
        assert (tmp_path / "again.onnx").read_bytes() == proto.SerializeToString()


@pytest.mark.parametrize("target", ["source/model.onnx", "other/trained.onnx"])
def test_external_data_is_read_and_saved_beside_the_model(target, tmp_path):
    layer = distrt.load(write_external(encoder(), tmp_path / "source"))
    assert_outputs(layer, TOKENS, reference(encoder(), TOKENS), 1e-4)
    layer.set_state_dict({name: weight / 2 for name, weight in layer.state_dict().items()})
    for _ in range(2):  # the second time, over what it has written
        layer.save(tmp_path / target)
    assert (tmp_path / f"{target}.data").stat().st_size > 0
    assert_outputs(layer, TOKENS, reference(onnx.load(tmp_path / target), TOKENS), 1e-4)


def test_large_external_weights_are_mapped_and_each_stage_holds_its_own(tmp_path):
    weights = {f"w{number}": normal(512, 512, seed=number) / 23 for number in range(4)}
    nodes = [node("MatMul", f"h{number} w{number}", f"h{number + 1}") for number in range(4)]
    inputs = {"h0": normal(6, 512)}
    proto = model(nodes, inputs, "h4", weights)
    path = write_external(proto, tmp_path)
    for array in load_model(path).parameters.values():
        while isinstance(array, np.ndarray):
            array = array.base
        assert isinstance(array.obj, mmap.mmap)
    layer = distrt.load(path)
    with distrt.Pipeline(layer, stages=2, memory_limit="3MiB", cluster="inprocess") as pipeline:
        with distrt.no_grad():
            assert_outputs(layer, inputs, reference(proto, inputs), 1e-4)
        assert max(worker.peak_bytes for worker in pipeline.workers) < 3 << 20  # the file has 4
        held = [stage.parameters for stage in pipeline.plan(inputs).stage_summaries]
    assert held == [("w0", "w1"), ("w2", "w3")]


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "linked folder"])
def test_external_data_is_never_read_from_outside_the_folder(way, tmp_path):
    path = write_external(encoder(), tmp_path / "inside")
    outside = tmp_path / "outside.bin"
    outside.write_bytes((path.parent / "weights.bin").read_bytes())
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    locations = {"relative": "../outside.bin", "absolute": str(outside), "link": "link.bin"}
    edit_external(path, location=locations.get(way, "up/outside.bin"))
    with pytest.raises(ModelFileError, match="inside the model's folder"):
        distrt.load(path)


def test_a_hubs_cache_of_links_is_followed(tmp_path):
    blobs = write_external(encoder(), tmp_path / "blobs").parent
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(blobs / name)
    words = distrt.load(tmp_path / "snapshot" / "model.onnx").state_dict()["words"]
    assert_array_equal(words, normal(20, 8))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.bin"}, "'gone.bin', which holds its weights, is missing"),
        ({"location": "pipe"}, "is missing"),
        ({"offset": "999999"}, "cut short"),
        ({"offset": "-8"}, "bytes at -8"),
        ({"length": "8"}, "expected 640 bytes for the tensor 'words'"),
    ],
)
def test_bad_external_data_names_the_model_and_the_cause(entries, cause, tmp_path):
    path = write_external(encoder(), tmp_path)
    os.mkfifo(tmp_path / "pipe")
    edit_external(path, **entries)
    with pytest.raises(ModelFileError, match=rf"model\.onnx: .*{cause}"):
        distrt.load(path)


@pytest.mark.parametrize("data", [None, b"", b"version https://git-lfs", b"\x08\x07"])
def test_what_is_not_a_model_is_refused_by_name(data, tmp_path):
    if data is not None:
        (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ModelFileError, match=r"model\.onnx"):
        distrt.load(tmp_path / "model.onnx")


def test_a_save_that_fails_leaves_nothing_behind(tmp_path):
    layer = distrt.load(write_external(encoder(), tmp_path))
    (tmp_path / "taken.onnx").mkdir()
    before = set(tmp_path.iterdir())
    for name in ("taken.onnx", "other.json"):
        with pytest.raises(ModelFileError, match=name):
            layer.save(tmp_path / name)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("proto", "inputs"), [(encoder(1, 4), TOKENS), (classifier(), {"x": normal(2, 3, 4, 4)})]
)
def test_a_damaged_file_runs_or_gives_one_of_our_errors(proto, inputs, tmp_path):
    rng, whole, refused = np.random.default_rng(0), proto.SerializeToString(), 0
    for _ in range(200):
        data = bytearray(whole[: rng.integers(len(whole))] if rng.random() < 0.1 else whole)
        for place in rng.integers(len(data), size=rng.integers(1, 3)) if data else ():
            data[place] = rng.choice([0, 1, 127, 255, data[place] ^ 1 << rng.integers(8)])
        (tmp_path / "model.onnx").write_bytes(data)
        try:
            layer = distrt.load(tmp_path / "model.onnx")
            operations = layer.program(*inputs.values()).block().get_op_list()
            if all(value.type.size < 1e6 for o in operations for value in o.results):
                layer(*inputs.values())
        except distrt.DistrtError:
            refused += 1
    assert 50 < refused < 200
