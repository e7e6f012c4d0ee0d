"""Calls in one form that machine code can make: a function of a table of 64-bit words."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core.registry import cpu_target

from distrt.ir.types import INT64
from distrt.kernels.backend import Call
from distrt.kernels.cpu.jit.compiler import Direct, address_of, direct

WORD = ir.IntType(64)
ENTRY = ir.FunctionType(WORD, [WORD.as_pointer()])  # it returns whether it failed


class Code(NamedTuple):
    address: int
    run: Callable[[int], int]  # which releases the GIL
    engine: object  # owns the code. Of two threads that compile at once, a cache keeps only one's


def generate(emit: Callable[[Any, Callable[[int], Any]], Any]) -> Code:
    """Compile `emit(builder, pointer_to_word)`, which gives an `ENTRY`'s result.

    That takes a few milliseconds, which is less than numba takes to find a loop on disk.
    """
    module = ir.Module()
    function = ir.Function(module, ENTRY, "run")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit(builder, lambda place: builder.gep(function.args[0], [WORD(place)])))
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
    )
    parsed = binding.parse_assembly(str(module), binding.create_context())
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    address = engine.get_function_address("run")
    return Code(address, ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address), engine)


class Native:
    """`kept` owns the memory that `words` point to."""

    def __init__(self, code: Code, words: Sequence[int], kept: object) -> None:
        self.code, self.words, self._kept = code, np.array(words, INT64), kept
        self._table = self.words.ctypes.data

    def __call__(self) -> None:
        self.code.run(self._table)


@dataclass(frozen=True)
class Checked:
    """A call of a loop that returns whether its operands were valid. If not, it may run again."""

    call: Call
    error: Callable[[], Exception]

    def __call__(self) -> None:
        if not self.call():
            raise self.error()


def native_loop(call: Call) -> Native | None:
    """`call`, if it is of a loop with nothing but numbers, arrays and tuples as its arguments."""
    inner = direct(call.call if isinstance(call, Checked) else call)
    if not isinstance(inner, Direct):
        return None
    (signature,) = inner.loop.nopython_signatures
    try:
        words = [address_of(inner.loop), *_words(signature.args, inner.args)]
    except _UnknownKindError:
        return None
    return Native(_caller(signature, isinstance(call, Checked)), words, inner)


class _UnknownKindError(Exception):
    pass


def _words(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[int]:
    """The arguments as numba passes them, with a word for each number and pointer."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, types.Array):
            yield from (0, 0, value.size, value.itemsize, value.ctypes.data)  # it has no owners
            yield from (*value.shape, *value.strides)
        elif isinstance(kind, types.BaseTuple):
            yield from _words(tuple(kind), value)
        elif isinstance(kind, types.Float):
            stored = np.array(value, kind.name).tobytes()
            yield from struct.unpack("q", stored.ljust(8, b"\0"))
        elif isinstance(kind, types.Boolean):
            yield int(bool(value))
        elif isinstance(kind, types.Integer):
            yield ctypes.c_int64(int(value)).value
        else:
            raise _UnknownKindError


@cache
def _caller(signature: Any, is_checked: bool) -> Code:
    """Calls the loop whose address is the first word, with the others as its arguments."""
    convention = cpu_target.target_context.call_conv
    kind = convention.get_function_type(signature.return_type, signature.args)

    def emit(builder: Any, word: Callable[[int], Any]) -> Any:
        def read(place: int, as_kind: Any) -> Any:
            if isinstance(as_kind, ir.IntType):
                return builder.trunc(builder.load(word(place)), as_kind)
            return builder.load(builder.bitcast(word(place), as_kind.as_pointer()))

        result, exception = (builder.alloca(pointer.pointee) for pointer in kind.args[:2])
        arguments = [read(place, one) for place, one in enumerate(kind.args[2:], 1)]
        status = builder.call(read(0, kind.as_pointer()), [result, exception, *arguments])
        failed = builder.icmp_signed(">", status, status.type(0))  # it raised
        if is_checked:
            is_valid = builder.load(result)
            failed = builder.or_(failed, builder.icmp_signed("==", is_valid, is_valid.type(0)))
        return builder.zext(failed, WORD)

    return generate(emit)
