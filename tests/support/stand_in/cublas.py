"""cuBLASLt's product as nvmath binds it, from its documentation: by columns, on raw addresses."""

import enum
import itertools
import types

import ml_dtypes
import numpy as np

from support.stand_in import machine

_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
# The computing type, that of both operands, and that of the result. None of them allows TF32.
_SUPPORTED = {(68, 0, 0), (68, 2, 2), (68, 2, 0), (68, 14, 14), (68, 14, 0), (70, 1, 1)}
_ALIGNMENTS = [f"MIN_ALIGNMENT_{letter}_BYTES" for letter in "ABCD"]
_NUMBERS, _MADE = itertools.count(1), {}
PRODUCTS = []  # the count of matrices, and beta, of each call


def _make(**fields):
    number = next(_NUMBERS)
    _MADE[number] = types.SimpleNamespace(**fields)
    return number


def _destroy(number):
    del _MADE[number]


def _read(address, dtype):
    return machine.bytes_at(address, np.dtype(dtype).itemsize).view(dtype)[0].item()


def _structure(kind, create, **dtypes):
    def set_attribute(number, key, address, size):
        assert size == np.dtype(dtypes[key.name]).itemsize
        setattr(_MADE[number], key.name, _read(address, dtypes[key.name]))

    return {
        f"{kind}_create": create,
        f"{kind}_destroy": _destroy,
        f"{kind}_set_attribute": set_attribute,
        f"get_{kind}_attribute_dtype": lambda key: dtypes[key.name],
        f"{kind.title().replace('_', '')}Attribute": enum.Enum(kind, list(dtypes)),
    }


def _choose(handle, operation, a, b, c, d, preference, wanted, found, count):
    machine.require_current(_MADE[handle].device)
    assert _MADE[preference].REDUCTION_SCHEME_MASK == 2, "the others add in the result's type"
    machine.bytes_at(found, 32).view(np.int64)[:] = [
        getattr(_MADE[preference], name, 256) for name in _ALIGNMENTS
    ]
    machine.bytes_at(count, 4).view(np.int32)[0] = 1


def _matrices(address, layout, alignment, transposed=False):
    dtype = np.dtype(_DTYPES[layout.data_type])
    shape = layout.BATCH_COUNT, layout.rows, layout.columns
    assert layout.rows <= layout.leading, "CUBLAS_STATUS_INVALID_VALUE"
    assert address % alignment == 0, "the algorithm was chosen for a better aligned matrix"
    strides = np.array([layout.STRIDED_BATCH_OFFSET, 1, layout.leading]) * dtype.itemsize
    memory = machine.bytes_at(address, int(strides @ np.subtract(shape, 1)) + dtype.itemsize)
    matrices = np.ndarray(shape, dtype, memory, 0, strides)
    return matrices.swapaxes(1, 2) if transposed else matrices


def _matmul(handle, operation, alpha, A, Adesc, B, Bdesc, beta, C, Cdesc, D, Ddesc, algo, *rest):
    (_, _, stream), operation = rest, _MADE[operation]
    machine.require_current(_MADE[handle].device)
    layouts = [_MADE[number] for number in (Adesc, Bdesc, Cdesc, Ddesc)]
    a_type, b_type, c_type, d_type = (layout.data_type for layout in layouts)
    assert (a_type, c_type) == (b_type, d_type)
    assert (operation.compute_type, a_type, d_type) in _SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED"
    assert len({layout.BATCH_COUNT for layout in layouts}) == 1, "CUBLAS_STATUS_INVALID_VALUE"
    real = _DTYPES[operation.scale_type]
    alpha, beta = _read(alpha, real), _read(beta, real)
    alignments = machine.bytes_at(algo, 32).view(np.int64).tolist()
    flags = operation.TRANSA, operation.TRANSB, False, False
    a, b, c, d = map(_matrices, (A, B, C, D), layouts, alignments, flags)

    def multiply():
        with np.errstate(all="ignore"):
            product = alpha * (a.astype(real) @ b.astype(real))
            d[...] = product + beta * c.astype(real) if beta else product
        PRODUCTS.append((len(d), beta))

    machine.stream_at(stream)._queue(multiply)


NAMESPACE = {
    "create": lambda: _make(device=machine.getDevice()),
    "destroy": _destroy,
    "matmul": _matmul,
    "matmul_algo_get_heuristic": _choose,
    "matmul_heuristic_result_dtype": np.dtype("V96"),
    "ReductionScheme": enum.IntEnum("ReductionScheme", {"COMPUTE_TYPE": 2}),
    **_structure(
        "matmul_desc",
        lambda compute_type, scale_type: _make(compute_type=compute_type, scale_type=scale_type),
        TRANSA=np.int32,
        TRANSB=np.int32,
    ),
    **_structure(
        "matrix_layout",
        lambda t, rows, columns, ld: _make(data_type=t, rows=rows, columns=columns, leading=ld),
        BATCH_COUNT=np.int32,
        STRIDED_BATCH_OFFSET=np.int64,
    ),
    **_structure(
        "matmul_preference",
        _make,
        MAX_WORKSPACE_BYTES=np.uint64,
        REDUCTION_SCHEME_MASK=np.uint32,
        **dict.fromkeys(_ALIGNMENTS, np.uint32),
    ),
}
