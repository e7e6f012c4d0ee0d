"""Arrays that compute as NumPy's do, and refuse what CuPy's refuse."""

import operator
from types import SimpleNamespace

import numpy as np
import scipy.special

from support.stand_in import machine

UFUNCS = """absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or
    bitwise_xor ceil cos cosh equal exp expm1 floor floor_divide greater greater_equal invert
    isfinite isinf isnan less less_equal log log1p logaddexp logical_and logical_not logical_or
    maximum minimum multiply negative not_equal power remainder rint sign sin sinh sqrt square
    subtract tan tanh true_divide trunc""".split()  # noqa: SIM905

# Each function and method, with the keywords that it takes here.
FUNCTIONS = {
    "arange": "dtype",
    "argsort": "axis kind",
    "ascontiguousarray": "dtype",
    "broadcast_to": "",
    "concatenate": "axis",
    "cumprod": "axis dtype",
    "cumsum": "axis dtype",
    "flip": "axis",
    "full": "dtype",
    "matmul": "",
    "moveaxis": "",
    "ones": "dtype",
    "ones_like": "dtype",
    "searchsorted": "side",
    "sort": "axis",
    "split": "axis",
    "stack": "axis",
    "take": "axis",
    "take_along_axis": "axis",
    "where": "",
    "zeros": "dtype",
    "zeros_like": "dtype",
}
METHODS = {
    "all": "axis keepdims",
    "any": "axis keepdims",
    "argmax": "axis keepdims",
    "argmin": "axis keepdims",
    "astype": "copy",
    "copy": "",
    "fill": "",
    "max": "axis keepdims",
    "mean": "axis dtype keepdims",
    "min": "axis keepdims",
    "ravel": "",
    "reshape": "",
    "squeeze": "axis",
    "sum": "axis dtype keepdims",
    "swapaxes": "",
    "transpose": "",
    "view": "dtype",
}
_VIEWS = {"reshape", "squeeze", "swapaxes", "transpose", "view", "broadcast_to", "flip", "moveaxis"}
_ATOMIC = {"add": "e f d i l I L", "maximum": "f d i l I L", "minimum": "f d i l I L"}
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"


class ndarray:
    __slots__ = ("__weakref__", "_device", "_host", "_memory")
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        memory = memptr.mem
        whole = machine.bytes_at(memory.ptr, memory.size)
        self._host = np.ndarray(shape, dtype, whole, memptr.ptr - memory.ptr, strides)
        self._device, self._memory = memory.device_id, memory

    shape = property(lambda self: self._host.shape)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    nbytes = property(lambda self: self._host.nbytes)
    itemsize = property(lambda self: self._host.itemsize)
    strides = property(lambda self: self._host.strides)
    flags = property(lambda self: SimpleNamespace(c_contiguous=self._host.flags.c_contiguous))
    device = property(lambda self: SimpleNamespace(id=self._device))
    T = property(lambda self: self.transpose())

    @property
    def data(self):
        return machine.MemoryPointer(self._memory, self._host.ctypes.data - self._memory.ptr)

    def get(self):
        machine.host_waits()
        return self._host.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.item())

    def __int__(self):
        return int(self.item())

    def __float__(self):
        return float(self.item())

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __reduce__(self):
        raise TypeError("an array on the device must be downloaded before it is sent")

    def __getitem__(self, key):
        key = _key(key)
        if all(isinstance(part, int | np.integer) for part in key):
            key = (*key, ...)  # one element is a view too
        return _wrap(self._host[key], [self])

    def __setitem__(self, key, value):
        _unwrap(self)[_key(key)] = _unwrap(value)


def _key(key):
    parts = tuple(map(_unwrap, key if isinstance(key, tuple) else (key,)))
    if any(isinstance(part, np.ndarray) and part.dtype == bool for part in parts):
        machine.host_waits()  # for the number of elements chosen
    return parts


def _unwrap(value, computing=True):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list | tuple):
        return type(value)(_unwrap(item, computing) for item in value)
    if not isinstance(value, ndarray):
        return value
    if computing:
        machine.require_current(value._device)
    return value._host


def _wrap(result, sources=()):
    if isinstance(result, list | tuple):
        return [_wrap(item, sources) for item in result]
    if result is None:
        return None
    array = object.__new__(ndarray)
    array._host = np.asarray(result)
    start, end = np.lib.array_utils.byte_bounds(array._host)
    for source in sources:
        memory = source._memory if isinstance(source, ndarray) else None
        if memory and memory.ptr <= start < memory.ptr + memory.size:
            array._memory, array._device = memory, memory.device_id
            return array
    array._memory = machine.BaseMemory(start, end - start, array._host, machine.getDevice())
    array._device = machine.getDevice()
    return array


def _lifted(name, function, keywords=""):
    def call(*arguments, **settings):
        if not set(settings) <= set(keywords.split()):
            raise TypeError(f"{name} takes only the keywords: {keywords}")
        plain = {key: _unwrap(value) for key, value in settings.items()}
        with np.errstate(all="ignore"):
            result = function(*_unwrap(arguments, name not in _VIEWS), **plain)
        return _wrap(result, [*arguments, settings.get("out")])

    return call


def _ufunc(name):
    call = _lifted(name, getattr(np, name), "out dtype casting")

    def at(target, index, values):
        if target.dtype.char not in _ATOMIC[name].split():
            raise TypeError(f"cupy.{name}.at does not support {target.dtype}")
        with np.errstate(all="ignore"):
            getattr(np, name).at(_unwrap(target), _key(index), _unwrap(values))

    if name in _ATOMIC:
        call.at = at
    return call


def empty(shape, dtype=float):
    """Every float in it is NaN, and it is aligned as the pool's memory is."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    machine.require_room(nbytes)
    padded = np.full(nbytes + 512, 0xFF, np.uint8)
    return _wrap(np.ndarray(shape, dtype, padded, -padded.ctypes.data % 512))


def array(obj, dtype=None, order="K"):
    return _wrap(np.array(_unwrap(obj) if isinstance(obj, ndarray) else obj, dtype, order=order))


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        return _wrap(np.asarray(_unwrap(a), dtype, order), [a])
    return array(a, dtype, order or "K")


def copyto(dst, src, casting="same_kind"):
    with np.errstate(all="ignore"):
        np.copyto(_unwrap(dst), _unwrap(src), casting)


def flatnonzero(a):
    machine.host_waits()  # for the number of elements chosen
    return _wrap(np.flatnonzero(_unwrap(a)))


def _reflected(function):
    return lambda self, other: function(other, self)


def _add_operators():
    for name in _BINARY.split():
        forward = _lifted(name, getattr(operator, f"__{name}__"))
        setattr(ndarray, f"__{name}__", forward)
        setattr(ndarray, f"__r{name}__", _reflected(forward))
        setattr(ndarray, f"__i{name}__", _lifted(name, getattr(operator, f"__i{name}__")))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
        setattr(ndarray, f"__{name}__", _lifted(name, getattr(operator, name)))
    for name, keywords in METHODS.items():
        setattr(ndarray, name, _lifted(name, getattr(np.ndarray, name), keywords))


_add_operators()
_SPECIAL = "erf erfc erfcx erfinv ndtri log_ndtr gammaln digamma zeta i0 i1 i0e i1e"
SPECIAL = {name: _lifted(name, getattr(scipy.special, name)) for name in _SPECIAL.split()}
LINALG = {name: _lifted(name, getattr(np.linalg, name)) for name in ("det", "inv")}
NAMESPACE = {
    **{name: _ufunc(name) for name in UFUNCS},
    **{name: _lifted(name, getattr(np, name), keywords) for name, keywords in FUNCTIONS.items()},
    **{item.__name__: item for item in (ndarray, empty, array, asarray, copyto, flatnonzero)},
}
