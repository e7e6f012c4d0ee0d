"""Tracing, printing and verifying."""

from dataclasses import replace

import numpy as np
import pytest

from distrt import ops
from distrt.errors import ProgramError
from distrt.ir.program import Value
from distrt.ir.verify import verify
from distrt.tracing.tensor import Tensor
from support.splitting import traced

X = np.ones((2, 3), np.float32)


def small_program():
    def function(x, w):
        ops.exp(x)  # unused
        return ops.softmax(x @ w * ops.sqrt(4.0).astype(x.dtype))

    return traced(function, [X], [X.T])[0]


def test_a_trace_folds_constants_drops_dead_code_and_prints():
    assert str(small_program()).splitlines() == [
        "input x0: float32[2, 3]",
        "parameter p0: float32[3, 2]",
        "%1: float32[2, 2] = matmul(x0, p0)",
        "%4: float32[] = constant{2.0}()",
        "%5: float32[2, 2] = multiply(%1, %4)",
        "y0: float32[2, 2] = softmax{axis=1}(%5)",
        "return y0",
    ]


def test_an_op_prints_the_programs_that_it_holds():
    program, _ = traced(lambda x, flag: ops.cond(flag, lambda: -x, lambda: x), [X[0], True])
    assert str(program.block().front()).splitlines() == [
        "y0: float32[3] = cond{",
        "    input in0: float32[3]",
        "    out0: float32[3] = negative(in0)",
        "    return out0",
        "} else {",
        "    input in0: float32[3]",
        "    out0: float32[3] = identity(in0)",
        "    return out0",
        "}(x1, x0)",
    ]


def retyped(value):
    return Value(value.name, value.type.with_shape([9]))


def wrong_result(program):
    first, *rest = program.operations
    return {"operations": (replace(first, results=(retyped(*first.results),)), *rest)}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: {"operations": p.operations[::-1]}, "used before it is defined"),
        (lambda p: {"operations": p.operations * 2}, "given to two values"),
        (lambda p: {"inputs": (retyped(*p.inputs),)}, r"defined as float32\[9\] but used as"),
        (wrong_result, r"should give float32\[2, 2\]"),
        (lambda p: {"updates": ((*p.parameters, *p.outputs),)}, "not a parameter of type"),
    ],
)
def test_the_verifier_names_each_fault(spoil, message):
    program = small_program()
    with pytest.raises(ProgramError, match=message):
        verify(replace(program, **spoil(program)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "ops.where"),
        (lambda x: np.exp(x), "no elements yet"),
        (lambda x: x * Tensor(1.0, stop_gradient=False), "needs a gradient"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, message):
    with pytest.raises(ProgramError, match=message):
        traced(function, [X])
