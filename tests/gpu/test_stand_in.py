"""The stand-in offers no more than CuPy does, and catches the mistakes that it is there for."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from support.stand_in import SURFACE, arrays, kernels, machine

# NCCL's bindings load only beside NVIDIA's library, so their names are looked up in the compiled
# module's text instead.
COMPARE = """
import importlib, inspect, json, pathlib, sys
import cupy, cupy.cuda.nccl, cupy_backends

def takes(function, keyword):
    try:
        return keyword in inspect.signature(function).parameters
    except ValueError:
        return keyword + "=" in function.__doc__

def offers(module, name):
    if hasattr(importlib.import_module(module), name):
        return True
    (path,) = pathlib.Path(cupy_backends.__file__).parent.glob("cuda/libs/nccl.*so")
    return module == "cupy.cuda.nccl" and name.encode() in path.read_bytes()

names, members, keywords = json.load(sys.stdin)
extra = [f"{module}.{name}" for module, name in names if not offers(module, name)]
extra += [f"{kind}.{name}" for kind, name in members if not hasattr(eval(kind), name)]
extra += [f"{call}({name}=)" for call, name in keywords if not takes(eval(call), name)]
print(json.dumps(extra))
"""
SHARED_ADDRESS = """
#define KERNEL extern "C" void
template <int> void* shared() { __shared__ char bytes[%d]; return bytes; }
KERNEL where(unsigned long* address) { *address = (unsigned long)shared<0>(); }
"""


def test_the_installed_cupy_has_all_that_the_stand_in_offers():
    if not all(map(importlib.util.find_spec, ("cupy_backends", "nvmath"))):
        pytest.skip("needs CuPy and nvmath, which `make test-cuda` installs")
    names = [(module, name) for module, members in SURFACE.items() for name in members]
    classes = {"cupy.ndarray": arrays.ndarray, "cupy.RawModule": kernels.RawModule}
    classes |= {"cupy.cuda.Stream": machine.Stream, "cupy.cuda.Event": machine.Event}
    classes |= {"cupy.cuda.Graph": machine.Graph}
    members = [(path, m) for path, kind in classes.items() for m in vars(kind) if m[0] != "_"]
    calls = {f"cupy.{name}": taken for name, taken in arrays.FUNCTIONS.items()}
    calls |= {f"cupy.ndarray.{name}": taken for name, taken in arrays.METHODS.items()}
    keywords = [(call, name) for call, taken in calls.items() for name in taken.split()]
    names.append(("cupy", "no_such_function"))

    request = json.dumps([names, members, keywords])
    answer = subprocess.check_output([sys.executable, "-c", COMPARE], input=request, text=True)
    assert json.loads(answer) == ["cupy.no_such_function"]


@pytest.mark.parametrize(
    "mixing",
    [
        lambda x: x + np.ones(3),
        lambda x: np.ones(3) * x,
        lambda x: np.asarray(x),
        lambda x: np.exp(x),
        lambda x: x[np.arange(2)],
        lambda x: arrays.copyto(x, np.ones(3)),
        lambda x: arrays.NAMESPACE["concatenate"]([x, np.ones(3)]),
    ],
)
def test_its_arrays_do_not_mix_with_numpys(stand_in, mixing):
    with pytest.raises(TypeError):
        mixing(arrays.asarray([1.0, 2, 3]))


def test_it_counts_each_look_at_a_value_as_a_wait(stand_in):
    x = arrays.asarray([1.0, 2, 3])
    assert (bool(x.any()), float(x[0]), x[x > 1].shape) == (True, 1, (2,))
    assert len(stand_in.waits) == 3


def test_it_refuses_memory_of_a_device_that_is_not_current(stand_in):
    x = arrays.asarray([1.0])
    machine.setDevice(1)
    with pytest.raises(machine.RaceError, match="device 0 while device 1"):
        x + 1


def test_it_refuses_a_copy_that_does_not_wait_for_its_source(stand_in):
    first, second, stream = machine.Memory(8), machine.Memory(8), machine.Stream(non_blocking=True)
    machine.memcpyAsync(second.ptr, first.ptr, 8, machine.memcpyDeviceToDevice, 0)
    with pytest.raises(machine.RaceError, match="without waiting"):
        machine.memcpyAsync(first.ptr, second.ptr, 8, machine.memcpyDeviceToDevice, stream.ptr)


def test_each_module_has_shared_memory_of_its_own(stand_in):
    addresses = arrays.empty(2, np.uint64)
    for at, size in enumerate((16, 4096)):
        kernel = kernels.RawModule(SHARED_ADDRESS % size).get_function("where")
        kernel((1,), (32,), (addresses[at:],), machine.Stream.null)
    small, large = addresses.tolist()
    assert small != large
