"""A strict stand-in for CuPy, on which the GPU code runs without a GPU.

It offers only the names below, which tests/gpu/test_stand_in.py holds against the real CuPy.
"""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from support.stand_in import arrays, cublas, cudnn, kernels, machine, nccl

_CUDA = "Event Memory MemoryPointer Stream UnownedMemory alloc_pinned_memory get_current_stream"
_RUNTIME = """CUDARuntimeError deviceGetPCIBusId eventDestroy eventRecord getDevice getDeviceCount
    getDeviceProperties
    ipcCloseMemHandle ipcGetEventHandle ipcGetMemHandle ipcOpenEventHandle ipcOpenMemHandle
    memGetInfo memcpyAsync memcpyDeviceToDevice memcpyDeviceToHost memcpyHostToDevice memsetAsync
    setDevice streamWaitEvent"""
_NCCL = """NCCL_BFLOAT16 NCCL_FLOAT16 NCCL_FLOAT32 NCCL_FLOAT64 NCCL_SUM NCCL_UINT8
    NCCL_INT32 NCCL_INT64 NCCL_UINT32 NCCL_UINT64
    NcclCommunicator NcclError available get_unique_id"""


def _chosen(source, names):
    return {name: getattr(source, name) for name in names.split()}


SURFACE = {
    "cupy": {
        **arrays.NAMESPACE,
        **_chosen(kernels, "RawModule"),
        **_chosen(machine, "get_default_memory_pool"),
    },
    "cupy.linalg": arrays.LINALG,
    "cupy.cuda": _chosen(machine, _CUDA),
    "cupy.cuda.runtime": _chosen(machine, _RUNTIME),
    "cupy.cuda.nccl": _chosen(nccl, _NCCL),
    "cupyx": {},
    "cupyx.scipy": {},
    "cupyx.scipy.special": arrays.SPECIAL,
    "nvmath": {},
    "nvmath.bindings": {},
    "nvmath.bindings.cublasLt": cublas.NAMESPACE,
}


def modules():
    """What to put in `sys.modules`."""
    made = {}
    # Any other package of the namespace `cuda` stays as it is.
    for name, members in {**SURFACE, "cuda.pathfinder": cudnn.PATHFINDER}.items():
        made[name] = ModuleType(name)
        vars(made[name]).update(members, __spec__=ModuleSpec(name, None))
        parent, _, child = name.rpartition(".")
        if parent in made:
            setattr(made[parent], child, made[name])
    return made


def install():
    sys.modules.update(modules())


def search_path(folder):
    """A PYTHONPATH with which other processes, such as actors, import the stand-in as `cupy`."""
    (folder / "cupy.py").write_text("import support.stand_in\n\nsupport.stand_in.install()\n")
    return f"{folder}:{Path(__file__).parents[2]}"
