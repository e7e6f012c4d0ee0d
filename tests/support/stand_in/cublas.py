"""cuBLAS's strided, batched product, from its documentation: by columns, on raw addresses."""

import itertools

import ml_dtypes
import numpy as np

from support.stand_in import machine

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70
CUBLAS_DEFAULT_MATH, CUBLAS_GEMM_DEFAULT = 0, -1
DATA_TYPES = {"CUDA_R_32F": 0, "CUDA_R_64F": 1, "CUDA_R_16F": 2, "CUDA_R_16BF": 14}

_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
# The computing type, that of both operands, and that of the result.
_SUPPORTED = {(68, 0, 0), (68, 2, 2), (68, 2, 0), (68, 14, 14), (68, 14, 0), (70, 1, 1)}
_NUMBERS, _DEVICES = itertools.count(1), {}
PRODUCTS = []  # the count of matrices, and beta, of each call


def create():
    handle = next(_NUMBERS)
    _DEVICES[handle] = machine.getDevice()
    return handle


def destroy(handle):
    del _DEVICES[handle]


def setMathMode(handle, mode):
    assert handle in _DEVICES
    assert mode & 15 == CUBLAS_DEFAULT_MATH, "this mode allows TF32"


def _matrices(address, data_type, count, rows, columns, leading, stride, transposed=False):
    if transposed:
        return _matrices(address, data_type, count, columns, rows, leading, stride).swapaxes(1, 2)
    dtype = np.dtype(_DTYPES[data_type])
    assert rows <= leading < 2**31, "CUBLAS_STATUS_INVALID_VALUE"
    assert address % dtype.itemsize == 0
    span = (count - 1) * stride + (columns - 1) * leading + rows
    strides = [step * dtype.itemsize for step in (stride, 1, leading)]
    memory = machine.bytes_at(address, span * dtype.itemsize)
    return np.ndarray((count, rows, columns), dtype, memory, 0, strides)


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    machine.require_current(_DEVICES[handle])
    assert Atype == Btype
    assert (computeType, Atype, Ctype) in _SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED"
    real = np.dtype(np.float64 if computeType == CUBLAS_COMPUTE_64F else np.float32)
    alpha, beta = (machine.bytes_at(at, real.itemsize).view(real)[0] for at in (alpha, beta))
    a = _matrices(A, Atype, batchCount, m, k, lda, strideA, transa == CUBLAS_OP_T)
    b = _matrices(B, Btype, batchCount, k, n, ldb, strideB, transb == CUBLAS_OP_T)
    c = _matrices(C, Ctype, batchCount, m, n, ldc, strideC)
    with np.errstate(all="ignore"):
        product = alpha * (a.astype(real) @ b.astype(real))
        c[...] = product + beta * c.astype(real) if beta else product
    PRODUCTS.append((batchCount, float(beta)))
