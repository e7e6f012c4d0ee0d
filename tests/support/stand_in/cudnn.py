"""cuDNN 9's graph API for one convolution, from its header's documentation.

It is a shared library, so calls reach it through ctypes as they do the real one. Its rules offer
first the engines that must be passed over, and each of those gives a wrong result.
"""

import ctypes
import functools
import itertools
import traceback
import types

import ml_dtypes
import numpy as np

from support.stand_in import kernels, machine

BAD_PARAM, NOT_SUPPORTED, INTERNAL_ERROR, DEVICE_ALLOCATION_FAILED = 2000, 3000, 4000, 4004
_PARAMETERS = {
    "cudnnCreate": "void**",
    "cudnnDestroy": "void*",
    "cudnnSetStream": "void*, void*",
    "cudnnBackendCreateDescriptor": "int, void**",
    "cudnnBackendDestroyDescriptor": "void*",
    "cudnnBackendSetAttribute": "void*, int, int, long, void*",
    "cudnnBackendGetAttribute": "void*, int, int, long, long*, void*",
    "cudnnBackendFinalize": "void*",
    "cudnnBackendExecute": "void*, void*, void*",
}
_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 9: ml_dtypes.bfloat16}
_HANDLE, _INT64, _DESCRIPTOR, _ADDRESS, _SCALAR = 0, 3, 15, 6, "float or double"
_ELEMENTS = {_HANDLE: "u8", _INT64: "i8", 4: "f4", 5: "f8", _ADDRESS: "u8", _DESCRIPTOR: "u8"}
_FORWARD, _FILTER, _DATA = 10, 11, 12
_OPERATION = {"alpha": _SCALAR, "beta": _SCALAR, **dict.fromkeys("conv w x y".split(), _DESCRIPTOR)}  # noqa: SIM905
# By kind of descriptor and number of attribute: a name and a type. All of them are required.
_REQUIRED = {
    1: {100: ("compute", 1), 101: ("mode", 7), 106: ("rank", _INT64)}
    | {n: (name, _INT64) for n, name in enumerate(("dilation", "stride", "after", "before"), 102)},
    4: {200: ("mode", 8), 201: ("graph", _DESCRIPTOR)},
    5: {400: ("handle", _HANDLE), 401: ("configuration", _DESCRIPTOR)},
    _FORWARD: dict(enumerate(_OPERATION.items(), 700)),
    _DATA: dict(enumerate(_OPERATION.items(), 706)),
    _FILTER: dict(enumerate(_OPERATION.items(), 712)),
    15: {800: ("handle", _HANDLE), 801: ("operation", _DESCRIPTOR)},
    16: {1000: ("ids", _INT64), 1001: ("addresses", _ADDRESS), 1003: ("workspace", _ADDRESS)},
    17: {900: ("alignment", _INT64), 901: ("dtype", 1), 906: ("id", _INT64)}
    | {902: ("shape", _INT64), 903: ("strides", _INT64)},
}
_LISTS = {"dilation", "stride", "after", "before", "ids", "addresses", "shape", "strides"}
_NUMBERS, _MADE = itertools.count(1), {}
WORKSPACE_BYTES = 1000
RUNS = []  # the name of the engine of each convolution that has run


def engine(name, notes=(), workspace=WORKSPACE_BYTES, spoil=None, fails=None):
    """`spoil(result)` makes it wrong. What `fails` is "plan", "memory", "run" or "capture"."""
    return types.SimpleNamespace(**locals())


def _off_a_little(result):
    """By too little for a trial to see, so only its note can keep such an engine out."""
    result[result != np.rint(result)] *= 1.1


def _usual_engines(mode, operation):
    is_half = operation.x.dtype in (2, 9)
    if mode == 2:
        return [engine("fallback", [9])]
    if operation.conv.before != operation.conv.after or operation.x.dtype == 1:
        return []
    unwanted = [[1], [2], [3], [4], [5, 6], *([] if is_half else [[0]])]
    return [
        *(engine(f"with notes {notes}", notes, spoil=_off_a_little) for notes in unwanted),
        engine("declining", fails="plan"),
        engine("greedy", workspace=2**40),
        engine("tuned", [0] if is_half else []),
    ]


RULES = types.SimpleNamespace(engines=_usual_engines)


class _Refused(Exception):
    pass


def _require(condition, status=BAD_PARAM):
    if not condition:
        raise _Refused(status)


def _at(address, dtype, count=1):
    return machine.bytes_at(address, np.dtype(dtype).itemsize * count).view(dtype)


def _make(where, **fields):
    number = _at(where, "u8")[0] = next(_NUMBERS)
    _MADE[number] = types.SimpleNamespace(is_final=False, is_alive=True, **fields)


def _destroy(number):
    _MADE.pop(number).is_alive = False


def _set_stream(handle, stream):
    _MADE[handle].stream = stream or 0


def _set(number, attribute, element, count, address):
    made = _MADE[number]
    _require(not made.is_final and attribute in _REQUIRED[made.kind])
    name, expected = _REQUIRED[made.kind][attribute]
    _require(element in ((4, 5) if expected == _SCALAR else (expected,)))
    _require(count == 1 or name in _LISTS)
    values = _at(address, _ELEMENTS.get(element, "i4"), count).tolist()
    if element in (_HANDLE, _DESCRIPTOR):
        values = [_MADE[value] for value in values]
        _require(element == _HANDLE or values[0].is_final)
    setattr(made, name, values if name in _LISTS else values[0])


def _finalize(number):
    made = _MADE[number]
    _require(all(hasattr(made, name) for name, _ in _REQUIRED[made.kind].values()))
    if made.kind == 17:
        _require(len(made.shape) == len(made.strides) and min(made.shape + made.strides) > 0)
        _require(made.alignment % np.dtype(_DTYPES[made.dtype]).itemsize == 0)
    elif made.kind == 1:
        lists = made.dilation, made.stride, made.before, made.after
        _require({len(one) for one in lists} == {made.rank})
        _require(min(made.before + made.after) >= 0 and min(made.dilation + made.stride) > 0)
    elif made.kind in (_FORWARD, _FILTER, _DATA):
        _check_operation(made.conv, made.x, made.w, made.y)
    elif made.kind == 4:
        made.engines = RULES.engines(made.mode, made.graph.operation)
    elif made.kind == 5:
        _require(made.configuration.engine.fails != "plan", NOT_SUPPORTED)
        _require(made.configuration.engine.fails != "memory", DEVICE_ALLOCATION_FAILED)
    made.is_final = True


def _check_operation(conv, x, w, y):
    _require(len({x.id, w.id, y.id}) == 3)
    _require({len(one.shape) for one in (x, w, y)} == {conv.rank + 2})
    _require(conv.rank in (2, 3) and x.dtype == w.dtype == y.dtype, NOT_SUPPORTED)
    _require(conv.compute == (x.dtype == 1), NOT_SUPPORTED)
    groups, rest = divmod(x.shape[1], w.shape[1])
    _require(not rest and w.shape[0] % groups == 0)
    reach = np.multiply(np.subtract(w.shape[2:], 1), conv.dilation) + 1
    places = (np.add(x.shape[2:], conv.before) + conv.after - reach) // conv.stride + 1
    _require(y.shape == [x.shape[0], w.shape[0], *places])


def _get(number, attribute, element, room, count, address):
    made = _MADE[number]
    _require(made.is_final)
    match made.kind, attribute, element:
        case 4, 202, 15:
            found = [{"kind": 3, "engine": one, "graph": made.graph} for one in made.engines]
        case 3, 300, 15:
            found = [{"kind": 2, "engine": made.engine}]
        case 2, 1303, 11:
            found = made.engine.notes
        case 5, 402, 3:
            found = [made.configuration.engine.workspace]
        case _:
            raise _Refused(BAD_PARAM)
    _at(count, "i8")[0] = min(room or len(found), len(found))
    for index, value in enumerate(found[:room]):
        given = _at(address, _ELEMENTS.get(element, "i4"), room)
        if element == _DESCRIPTOR:  # which the caller has created
            _require(_MADE[given[index]].kind == value["kind"])
            vars(_MADE[given[index]]).update(value, is_final=True)
        else:
            given[index] = value


def _array(tensor, address):
    dtype = np.dtype(_DTYPES[tensor.dtype])
    assert address % tensor.alignment == 0, "CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER"
    strides = np.multiply(tensor.strides, dtype.itemsize)
    nbytes = int(strides @ np.subtract(tensor.shape, 1)) + dtype.itemsize
    return np.ndarray(tensor.shape, dtype, machine.bytes_at(address, nbytes), 0, strides)


def _convolved(operation, *arrays):
    """By one contraction for each tap, over a padded copy of the input."""
    conv, (x, w, y) = operation.conv, (array.astype(np.float64) for array in arrays)
    groups, inner = (
        x.shape[1] // w.shape[1],
        tuple(map(slice, conv.before, np.add(conv.before, x.shape[2:]))),
    )
    x = np.pad(x, [(0, 0), (0, 0), *zip(conv.before, conv.after, strict=True)])
    x, y = (a.reshape(len(a), groups, -1, *a.shape[2:]) for a in (x, y))
    w = w.reshape(groups, -1, *w.shape[1:])
    result = {_FORWARD: y, _FILTER: w, _DATA: x}[operation.kind]
    result[...] = 0
    for tap in np.ndindex(w.shape[3:]):
        starts = np.multiply(tap, conv.dilation)
        seen = x[
            (..., *map(slice, starts, starts + np.multiply(y.shape[3:], conv.stride), conv.stride))
        ]
        filters = (w if conv.mode == 1 else np.flip(w, range(3, w.ndim)))[(..., *tap)]
        places = "dhw"[: conv.rank]
        if operation.kind == _FORWARD:
            y += np.einsum(f"ngc{places},gkc->ngk{places}", seen, filters)
        elif operation.kind == _DATA:
            seen += np.einsum(f"ngk{places},gkc->ngc{places}", y, filters)
        else:
            filters += np.einsum(f"ngk{places},ngc{places}->gkc", y, seen)
    return result[(..., *inner)] if result is x else result


def _execute(handle, plan, pack):
    handle, plan, pack = _MADE[handle], _MADE[plan], _MADE[pack]
    machine.require_current(handle.device)
    chosen, operation = plan.configuration.engine, plan.configuration.graph.operation
    stream = machine.stream_at(handle.stream)
    _require(plan.is_final and pack.is_final and plan.handle is handle)
    _require(chosen.fails != "run", NOT_SUPPORTED)
    if chosen.fails == "capture" and stream._captured is not None:
        stream._captured.append(None)
        raise _Refused(INTERNAL_ERROR)
    addresses = dict(zip(pack.ids, pack.addresses, strict=True))
    arrays = [_array(one, addresses[one.id]) for one in (operation.x, operation.w, operation.y)]
    target = arrays[{_DATA: 0, _FILTER: 1, _FORWARD: 2}[operation.kind]]
    workspace = machine.bytes_at(pack.workspace, chosen.workspace)
    assert pack.workspace % 128 == 0
    assert sum(np.shares_memory(target, one) for one in (*arrays, workspace)) == 1

    def convolve():
        assert plan.is_alive, "a graph has outlived its plan"
        workspace[:] = 0xFF
        with np.errstate(all="ignore"):
            result = operation.alpha * _convolved(operation, *arrays).reshape(target.shape)
            if chosen.spoil:
                chosen.spoil(result)
            target[...] = result + operation.beta * target if operation.beta else result
        RUNS.append(chosen.name)

    stream._queue(convolve)


_FUNCTIONS = {
    "cudnnCreate": lambda where: _make(where, device=machine.getDevice(), stream=0),
    "cudnnDestroy": _destroy,
    "cudnnSetStream": _set_stream,
    "cudnnBackendCreateDescriptor": lambda kind, where: _make(where, kind=kind),
    "cudnnBackendDestroyDescriptor": _destroy,
    "cudnnBackendSetAttribute": _set,
    "cudnnBackendGetAttribute": _get,
    "cudnnBackendFinalize": _finalize,
    "cudnnBackendExecute": _execute,
}


def _with_status(function, *arguments):
    try:
        function(*arguments)
    except _Refused as refusal:
        return refusal.args[0]
    except Exception:  # which cannot pass through C
        machine.STATE.faults.append(traceback.format_exc())
        return INTERNAL_ERROR
    return 0


@functools.cache
def _library():
    """Each of its functions calls the Python one above, through a pointer."""
    source, kinds = "", {"int": ctypes.c_int, "long": ctypes.c_long}
    lists = {name: text.split(", ") for name, text in _PARAMETERS.items()}
    for name, each in lists.items():
        declared = ", ".join(f"{kind} a{n}" for n, kind in enumerate(each))
        passed = ", ".join(f"a{n}" for n in range(len(each)))
        source += f"int (*to_{name})({declared});\n"
        source += f"int {name}({declared}) {{ return to_{name}({passed}); }}\n"
    library = kernels.compiled(f'extern "C" {{\n{source}}}')
    library.callbacks = []
    for name, each in lists.items():
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *(kinds.get(k, ctypes.c_void_p) for k in each))
        library.callbacks.append(prototype(functools.partial(_with_status, _FUNCTIONS[name])))
        pointer = ctypes.cast(library.callbacks[-1], ctypes.c_void_p)
        ctypes.c_void_p.in_dll(library, f"to_{name}").value = pointer.value
    return library


def _load(libname):
    assert libname == "cudnn"
    return types.SimpleNamespace(abs_path=str(_library()._name))


PATHFINDER = {"load_nvidia_dynamic_lib": _load}
