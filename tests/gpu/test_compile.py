"""Every kernel compiles for real GPUs, by the compiler that CuPy uses. That needs no device."""

import itertools
from pathlib import Path

import pytest

from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32
from distrt.kernels import cuda
from distrt.kernels.cuda.device import FLOATS, WORDS, Module
from distrt.opset.paged import PAGE
from support.stand_in.kernels import kernel_names

CUPY_OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]
FILES = sorted(path.stem for path in (Path(cuda.__file__).parent / "source").glob("*.cu"))
LISTED = ("copy", "flash", "paged")
MODULES = [
    *(Module(file, dtype) for file in FILES if file not in LISTED for dtype in FLOATS),
    *(Module("paged", dtype, dim=PAGE) for dtype in FLOATS),
    Module("flash", BFLOAT16, dim=64),
    Module("flash", FLOAT16, dim=128),
    Module("flash", BFLOAT16, dim=64, option=True),
    Module("flash", FLOAT16, dim=256, option=True),
    *(
        Module(file, dtype, scales, bits)
        for file in ("packed", "packed_squares")
        for dtype, scales, bits in [(BFLOAT16, BFLOAT16, 4), (FLOAT16, FLOAT32, 8)]
    ),
    *(Module("packed", FLOAT32, BFLOAT16, bits) for bits in (0, 4, 8)),
    *(Module("copy", dtype) for dtype in WORDS),
    *(Module("copy", *pair) for pair in itertools.permutations(FLOATS, 2)),
]


@pytest.mark.parametrize("module", MODULES, ids=lambda m: f"{m.file}-{m.dtype}-{m.target}-{m.dim}")
def test_nvrtc_compiles_every_kernel_without_a_warning(module):
    # Each kernel meets both targets, each with one half type and one wide type.
    arch = "sm_90" if module.dtype.name in ("bfloat16", "float32", "uint16", "uint32") else "sm_80"
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(module.source(), f"{module.file}.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={arch}", *CUPY_OPTIONS])
    finally:
        assert nvrtc.getProgramLog(program) == ""
    cubin = nvrtc.getCUBIN(program)
    nvrtc.destroyProgram(program)

    names = kernel_names(module.source())
    assert names
    assert all(f".text.{name}\0".encode() in cubin for name in names)
