"""SciPy's BLAS, called from inside loops on strided matrices."""

import ctypes
from functools import cache
from typing import Any

import scipy.linalg.cython_blas
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address
from threadpoolctl import ThreadpoolController

from distrt.ir.types import FLOAT32, Array, DType
from distrt.kernels.backend import Site
from distrt.kernels.cpu.jit.compiler import intrinsic

INDEX_LIMIT = 2**31  # BLAS counts in 32 bits
_SHORT_SPIN = 20  # the logarithm of a number of cycles


@cache
def gemm_address(dtype: DType) -> int:
    """Loops take this as an argument, since code that holds an address cannot be cached."""
    name = "sgemm" if dtype == FLOAT32 else "dgemm"
    return int(get_cython_function_address(scipy.linalg.cython_blas.__name__, name))


@cache
def threads_rest() -> bool:
    """Whether the idle threads of the BLAS that loops call soon leave their cores to others."""
    library = ctypes.CDLL(scipy.linalg.cython_blas.__file__)
    timeout = getattr(library, "openblas_thread_timeout", None)
    return timeout is not None and 0 < int(timeout()) <= _SHORT_SPIN


@cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def thread_count() -> int:
    """The threads that BLAS may use at present."""
    return int(min((library.num_threads for library in _libraries()), default=1))


def is_single_threaded() -> bool:
    """Whether BLAS is at present held to one thread."""
    return all(library.num_threads == 1 for library in _libraries())


def blas_operand(site: Site, array: Array) -> Array:
    """`array` itself if BLAS can read the matrices in its last two axes, else a dense copy."""
    height, width = array.shape[-2:]
    down, across = (stride // array.itemsize for stride in array.strides[-2:])
    by_rows = (across == 1 or width == 1) and (width <= down < INDEX_LIMIT or height == 1)
    by_columns = (down == 1 or height == 1) and (height <= across < INDEX_LIMIT or width == 1)
    return array if by_rows or by_columns else site.dense(array)


@intrinsic
def multiply(typing: Any, gemm: Any, alpha: Any, a: Any, b: Any, beta: Any, c: Any) -> Any:
    """`c = alpha * a @ b + beta * c`, where `c` is not read if `beta` is zero.

    No matrix is empty, `a` and `b` are cut from a `blas_operand`, and the rows of `c` are dense.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, alpha_value, a_value, b_value, beta_value, c_value = arguments
        a_flag, a_data, a_step, height, depth = _describe(context, builder, a, a_value)
        b_flag, b_data, b_step, _, width = _describe(context, builder, b, b_value)
        _, c_data, c_step, _, _ = _describe(context, builder, c, c_value)
        # Fortran sees every matrix transposed, so it is asked for b.T @ a.T.
        values = [b_flag, a_flag, width, height, depth, alpha_value]
        values += [b_data, b_step, a_data, a_step, beta_value, c_data, c_step]
        pointers = [
            value if value.type.is_pointer else cgutils.alloca_once_value(builder, value)
            for value in values
        ]
        kind = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(builder.inttoptr(address, kind.as_pointer()), pointers)
        return context.get_dummy_value()

    return types.void(types.int64, c.dtype, a, b, c.dtype, c), emit


def _describe(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, ...]:
    """A matrix's transpose flag, data, leading dimension, height and width."""
    array = context.make_array(kind)(context, builder, value)
    height, width = cgutils.unpack_tuple(builder, array.shape)
    strides = cgutils.unpack_tuple(builder, array.strides)
    down, across = (builder.sdiv(stride, array.itemsize) for stride in strides)
    one_row, one_column, unit = (
        builder.icmp_signed("==", size, size.type(1)) for size in (height, width, across)
    )
    apart = builder.icmp_signed(">=", down, width)
    by_rows = builder.and_(builder.or_(unit, one_column), builder.or_(apart, one_row))
    step = builder.select(by_rows, builder.select(one_row, width, down), across)
    flag = builder.select(by_rows, cgutils.int8_t(ord("N")), cgutils.int8_t(ord("T")))
    sizes = (builder.trunc(size, cgutils.int32_t) for size in (step, height, width))
    return flag, array.data, *sizes
