"""The binding agrees with NVIDIA's header, and the real library makes plans from it.

Neither needs a GPU: cuDNN can plan for a card that is only described to it.
"""

import ctypes
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from distrt.kernels.cuda import cudnn
from distrt.kernels.cuda.cudnn import Convolution, Cudnn, Kind, Type
from distrt.kernels.cuda.engines import RESULTS
from distrt.opset.window import Window

PREFIXES = {
    cudnn.Status: "STATUS_{}",
    cudnn.Data: "DATA_{}",
    cudnn.Mode: "{}",
    cudnn.Heuristic: "HEUR_MODE_{}",
    cudnn.Note: "NUMERICAL_NOTE_{}",
    Type: "TYPE_{}",
    Kind: "BACKEND_{}_DESCRIPTOR",
}
# A parameter's letter says how it is passed: as a pointer, an int or enumeration, or 64 bits.
PARAMETERS = """
#include <cudnn_graph.h>
#include <string_view>
#include <type_traits>
template <class A> constexpr char letter =
    std::is_pointer_v<A> ? 'P' : std::is_enum_v<A> && sizeof(A) == 4 ? 'i'
    : std::is_same_v<A, int64_t> ? 'l' : '?';
template <class... A> constexpr bool takes(cudnnStatus_t (*)(A...), std::string_view expected) {
    const char letters[] = {letter<A>..., 0};
    return expected == letters;
}
"""
H100 = {
    "deviceName": "NVIDIA H100",
    "deviceVer": 900,
    "driverVer": 13000,
    "warpSize": 32,
    "multiProcessorCount": 132,
    "maxCtasPerSM": 32,
    "maxThreadsPerSM": 2048,
    "regsPerBlock": 2**16,
    "maxRegistersPerSM": 2**16,
    "maxThreadsPerBlock": 1024,
    "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024,
    "oversizedSharedMemoryPerBlock": 0,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "totalGlobalMem": 80 * 2**30,
    "l2CacheSize": 50 * 2**20,
    "memoryBusWidth": 5120,
    "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000,
    "supportCoopLaunch": 1,
    "pciDeviceId": 0,
    "cudaDeviceId": 0,
    "isTccDriver": 0,
}


@pytest.fixture(scope="module")
def library():
    return cudnn.load() or pytest.skip("needs cuDNN 9, which is too large for `make test-cuda`")


def test_every_number_and_signature_is_the_headers(library, tmp_path):
    folder = Path(library._name).parents[1] / "include"
    if not (folder / "cudnn_graph.h").exists():
        pytest.skip("needs cuDNN's headers")
    facts = [
        f"CUDNN_{pattern.format(name)} == {number:d}"
        for enumeration, pattern in PREFIXES.items()
        for name, number in enumeration.__members__.items()
    ]
    for prefix, first, names in cudnn.ATTRIBUTES.values():
        facts += [f"CUDNN_ATTR_{prefix}_{x} == {n}" for n, x in enumerate(names.split(), first)]
    for name, parameters in cudnn.SIGNATURES.items():
        facts.append(f'takes({name}, "{"".join(kind._type_ for kind in parameters)}")')
    # All that the header needs of CUDA's own.
    (tmp_path / "cuda_runtime_api.h").write_text(
        "#include <stddef.h>\ntypedef struct Stream* cudaStream_t;\n"
        "typedef struct Graph* cudaGraph_t;\n"
    )
    (tmp_path / "library_types.h").write_text("enum libraryPropertyType {};\n")
    source = PARAMETERS + "".join(f"static_assert({fact});\n" for fact in facts)
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{folder}", f"-I{tmp_path}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


class WithoutCard:
    """The library, with the description of a card wherever a handle would go."""

    def __init__(self, library):
        self._library, self._card = library, ctypes.c_void_p()
        text = json.dumps(H100).encode()
        if (
            library.cudnnBackendCreateDescriptor(38, ctypes.byref(self._card))
            or library.cudnnBackendSetAttribute(self._card, 2702, 24, len(text) + 1, text)
            or library.cudnnBackendFinalize(self._card)
        ):
            pytest.skip("this cuDNN does not take the description of a card")
        self.cudnnCreate = self.cudnnDestroy = lambda handle: 0

    def __getattr__(self, name):
        return getattr(self._library, name)

    def cudnnBackendSetAttribute(self, descriptor, attribute, element, *values):
        set_attribute = self._library.cudnnBackendSetAttribute
        if for_card := {200: 204, 400: 407}.get(attribute):  # of the rules, and of a plan
            card = Type.BACKEND_DESCRIPTOR, 1, ctypes.byref(self._card)
            assert not set_attribute(descriptor, for_card, *card)
        return element != Type.HANDLE and set_attribute(descriptor, attribute, element, *values)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize(
    ("x", "weight", "stride", "padding", "dilation"),
    [
        ((128, 3, 224, 224), (64, 3, 7, 7), 2, (3, 3), 1),
        ((128, 64, 56, 56), (64, 64, 3, 3), 1, (1, 1), 1),
        ((128, 1024, 14, 14), (2048, 1024, 1, 1), 2, (0, 0), 1),
        ((8, 32, 20, 20), (32, 1, 3, 3), 1, (2, 2), 2),
        ((8, 32, 20, 20), (64, 8, 3, 3), 2, (0, 1), 1),
        ((8, 80, 1, 300), (64, 80, 1, 3), 1, (0, 0), 1),
        ((2, 16, 8, 8, 8), (16, 16, 3, 3, 3), 1, (1, 1), 1),
    ],
)
def test_it_has_a_repeatable_engine_for_an_h100(
    library, dtype, x, weight, stride, padding, dilation
):
    handle, rank = Cudnn(WithoutCard(library)), len(x) - 2
    window = Window(weight[2:], (stride,) * rank, (padding,) * rank, (dilation,) * rank)
    shapes = x, weight, (x[0], weight[0], *window.places(x[2:]))
    for kind in RESULTS:
        engine = next(handle.engines(Convolution(kind, dtype, shapes, window)))
        assert engine.workspace_bytes >= 0
        assert engine.at(np.arange(1, 4) * 2**32, 2**35)
