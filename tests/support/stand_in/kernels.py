"""`RawModule` for the host: g++ compiles the kernels' real source against shim.h."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from support.stand_in import machine
from support.stand_in.arrays import ndarray

_HERE = Path(__file__).parent
_CACHE = Path(tempfile.gettempdir()) / f"distrt-stand-in-{os.getuid()}"
# A wide access at a misaligned address is fatal on a GPU, so it is made fatal here.
_FLAGS = "-std=c++17 -O1 -shared -fPIC -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-unknown-pragmas"
_FLAGS += " -fsanitize=alignment -fsanitize-undefined-trap-on-error -Wl,-Bsymbolic"
# Or a template's shared memory would be one array for all modules, sized for the first to load.
_FLAGS += " -fno-gnu-unique"
_LAUNCHING = threading.Lock()


@functools.cache
def compiled(source, mode=ctypes.RTLD_LOCAL):
    _CACHE.mkdir(mode=0o700, exist_ok=True)
    path = _CACHE / f"{hashlib.sha256((_FLAGS + source).encode()).hexdigest()}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = ["g++", *_FLAGS.split(), "-x", "c++", "-", "-o", draft]
        subprocess.run(command, input=source, text=True, check=True)
        draft.replace(path)
    return ctypes.CDLL(path, mode)


@functools.cache
def _launcher():
    launch = compiled((_HERE / "fibers.cpp").read_text(), ctypes.RTLD_GLOBAL).launch
    launch.restype = ctypes.c_bool
    return launch


def _packed(argument, kind, size):
    """An argument as CuPy would pass it, if that is what the kernel's parameter needs."""
    if kind == "P":
        if argument is None:
            return np.zeros(1, np.uint64)
        assert isinstance(argument, ndarray), f"expected an array, got {argument!r}"
        assert argument.itemsize == size, f"expected {size}-byte elements, got {argument.dtype}"
        machine.require_current(argument.data.device_id)
        return np.array([argument.data.ptr], np.uint64)
    assert isinstance(argument, np.generic | np.ndarray), f"{argument!r} has no fixed size"
    assert (argument.dtype.kind.replace("u", "i"), argument.nbytes) == (kind, size), argument
    return np.array(argument, ndmin=1)


def kernel_names(code):
    return re.findall(r"^\w*KERNEL (\w+)", code, re.MULTILINE)


class RawModule:
    def __init__(self, code):
        exports = "".join(f"EXPORT({name})\n" for name in kernel_names(code))
        self._source = (_HERE / "shim.h").read_text() + code + exports

    def get_function(self, name):
        launch, library = _launcher(), compiled(self._source)
        codes = (ctypes.c_int * 64)()
        count = getattr(library, f"describe_{name}")(codes)
        parameters = [(chr(codes[2 * at]), codes[2 * at + 1]) for at in range(count)]

        def kernel(grid, block, args, stream):
            (blocks,), (threads,) = grid, block
            assert 0 < blocks < 2**31
            assert threads in range(32, 513, 32)
            packed = [_packed(x, *kind) for x, kind in zip(args, parameters, strict=True)]
            stream._queue(lambda: run(blocks, threads, packed))

        def run(blocks, threads, packed):
            pointers = (ctypes.c_void_p * count)(*(x.ctypes.data for x in packed))
            machine.STATE.launched.add(name)
            with _LAUNCHING:
                ended = launch(getattr(library, f"invoke_{name}"), pointers, blocks, threads)
            assert ended, f"only some threads of {name} reach a barrier"

        return kernel
