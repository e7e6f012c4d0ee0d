import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from distrt.errors import ArgumentError
from distrt.importers.model import InputSpec
from distrt.importers.npz import read_inputs, write_arrays
from distrt.ir.types import FLOAT32

SPECS = {"x": InputSpec("x", (None, 4), FLOAT32), "file": InputSpec("file")}
BIG = 8 << 20


def npy(shape, nbytes, dtype="<f4"):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue() + bytes(nbytes)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_what_numpy_saves_is_read(tmp_path, save):
    x = np.arange(12, dtype=">f4").reshape(4, 3).T
    save(tmp_path / "in.npz", x=x)
    assert read_inputs(tmp_path / "in.npz", SPECS)["x"].tolist() == x.tolist()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x", lambda: npy((10**16, 4), 0), "past the limit"),
        ("x", lambda: npy((10**9, 4), 16), "holds 16 bytes"),
        ("x", lambda: npy((1, 4), BIG), f"holds {BIG} bytes"),
        ("x", lambda: npy((BIG // 32, 8), BIG), r"expected float32\[\?, 4\]"),
        ("x", lambda: npy((BIG // 16, 4), BIG), "half of the memory"),
        ("x", lambda: npy((1, 4), BIG, f"|S{BIG // 4}"), "not real numbers"),
        ("x", lambda: npy((1, 4), 32, "|O"), "not real numbers"),
        ("x", lambda: b"\x93NUMPY\2\0" + BIG.to_bytes(4, "little") + bytes(BIG), "np.savez"),
        ("x", lambda: bytes(BIG), "np.savez"),
        ("y", lambda: npy((BIG // 16, 4), BIG), "no input 'y'"),
    ],
)
def test_a_bad_array_is_refused_without_being_unpacked(tmp_path, monkeypatch, name, data, message):
    monkeypatch.setattr("distrt.importers.npz.usable_memory", lambda: BIG)
    with zipfile.ZipFile(tmp_path / "in.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{name}.npy", data())
    tracemalloc.start()
    try:
        with pytest.raises(ArgumentError, match=f"in.npz: .*{message}"):
            read_inputs(tmp_path / "in.npz", SPECS)
        assert tracemalloc.get_traced_memory()[1] < BIG // 8
    finally:
        tracemalloc.stop()


def test_a_compression_that_numpy_never_uses_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", npy((1, 4), 16))
    with pytest.raises(ArgumentError, match="compressed in another way"):
        read_inputs(tmp_path / "in.npz", SPECS)


def test_a_write_that_fails_leaves_the_old_outputs(tmp_path):
    write_arrays(path := tmp_path / "out.npz", {"file": [1, 2]})
    with pytest.raises(ValueError, match="inhomogeneous"):
        write_arrays(path, {"file": [3, 4], "ragged": [[1], []]})
    with np.load(path) as arrays:
        assert arrays["file"].tolist() == [1, 2]
