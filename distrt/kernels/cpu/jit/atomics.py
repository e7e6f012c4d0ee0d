"""What threads need inside loops to work together: counters that they share, and waiting."""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from distrt.kernels.cpu.jit.compiler import intrinsic
from distrt.kernels.cpu.jit.vectors import emit_call

give_way = types.ExternalFunction("sched_yield", types.int32())


def _counter(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def read(typing: Any, counters: Any, place: Any) -> Any:
    """The reader then also sees what a thread wrote before it set the counter to this."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load_atomic(_counter(context, builder, *call), "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def write(typing: Any, counters: Any, place: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = _counter(context, builder, signature, arguments)
        builder.store_atomic(arguments[2], counter, "release", 8)
        return context.get_dummy_value()

    return types.void(counters, types.int64, types.int64), emit


@intrinsic
def count_down(typing: Any, counters: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, *call: Any) -> Any:
        counter = _counter(context, builder, *call)
        return builder.atomic_rmw("sub", counter, cgutils.intp_t(1), "acq_rel")

    return types.int64(counters, types.int64), emit


@intrinsic
def claim(typing: Any, counters: Any, place: Any, number: Any) -> Any:
    """Whether this thread is the one that moves the counter on from `number`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter, old = _counter(context, builder, signature, arguments), arguments[2]
        outcome = builder.cmpxchg(counter, old, builder.add(old, old.type(1)), "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(counters, types.int64, types.int64), emit


@intrinsic
def nanoseconds(typing: Any) -> Any:
    """`time.monotonic_ns()`."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        now = cgutils.alloca_once(builder, ir.ArrayType(cgutils.intp_t, 2))
        clock = cgutils.int32_t(time.CLOCK_MONOTONIC)
        emit_call(builder, "clock_gettime", cgutils.int32_t, clock, now)
        seconds, rest = cgutils.unpack_tuple(builder, builder.load(now), 2)
        return builder.add(builder.mul(seconds, seconds.type(10**9)), rest)

    return types.int64(), emit
