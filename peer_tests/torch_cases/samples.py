"""torch's own samples of its operators, and how a layer is held against each."""

import contextlib
import itertools
import random
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.testing import assert_allclose
from torch.testing._internal import common_methods_invocations as invocations
from torch.utils import _pytree

import distrt
from distrt.errors import DistrtError, ImporterError
from peer_tests.torch_cases.modules import Lambda

# Those that are compiled by jiterator need a GPU.
OPERATORS = {
    op.full_name: op
    for op in invocations.op_db
    if op.supported_dtypes("cpu") and "jiterator" not in op.name
}

# One sample of each, or of the first fallback that the operator takes.
_DTYPES = (torch.float64, torch.float32, torch.float64, torch.int64)
_FALLBACKS = (torch.float64, torch.float32, torch.int64, torch.complex128)
_CANDIDATES = 300  # some operators have thousands
_MOST_ELEMENTS = 20_000
_TOLERANCES = {8: 1e-7, 4: 2e-4, 2: 2e-2}  # by the bytes of the narrowest float


@dataclass(frozen=True)
class Sample:
    name: str
    arguments: Any  # the positional ones, and the keywords

    @property
    def tensors(self):
        return [leaf for leaf in _pytree.tree_leaves(self.arguments) if torch.is_tensor(leaf)]

    @property
    def is_initialised(self):
        return "empty" not in self.name

    def function(self, *tensors):
        """The operator's tensors, given others in the place of the sample's own."""
        rest = iter(tensors)
        args, kwargs = _pytree.tree_map_only(torch.Tensor, lambda _: next(rest), self.arguments)
        with mock.patch.object(invocations, "wrapper_set_seed", _call_unseeded):
            return _pytree.tree_leaves(OPERATORS[self.name].op(*args, **kwargs))


def _call_unseeded(function, /, *args, **kwargs):
    return function(*args, **kwargs)


def samples(name):
    """Up to four of the operator's reference inputs, the same in every run."""
    op, chooser, pools = OPERATORS[name], random.Random(f"{name} 0"), {}
    supported, chosen = op.supported_dtypes("cpu"), []
    for wanted in _DTYPES:
        dtype = next((one for one in (wanted, *_FALLBACKS) if one in supported), None)
        if dtype not in pools:
            pools[dtype] = _candidates(name, dtype) if dtype else []
            chooser.shuffle(pools[dtype])
        if pools[dtype]:
            chosen.append(pools[dtype].pop())
    return chosen


def _candidates(name, dtype):
    op = OPERATORS[name]
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    inputs = op.reference_inputs("cpu", dtype, trains and dtype.is_floating_point, set_seed=False)
    found = []
    with contextlib.suppress(ValueError):  # a few go on to ask for the gradients of integers
        for one in itertools.islice(inputs, _CANDIDATES):
            found.append(Sample(name, ((one.input, *one.args), one.kwargs)))
    return [one for one in found if sum(x.numel() for x in one.tensors) <= _MOST_ELEMENTS]


def is_refused(sample):
    """Otherwise it is right. A refusal by the guard alone is a fault, and no refusal."""
    try:
        _check(sample, is_guarded=sample.is_initialised)
    except ImporterError:
        raise
    except DistrtError as refusal:
        try:
            _check(sample, is_guarded=False)
        except ImporterError:
            raise
        except DistrtError:
            return True
        raise AssertionError("only the guard refuses it") from refusal
    return False


def _check(sample, is_guarded):
    module = Lambda(lambda *tensors: sample.function(*(x.clone() for x in tensors[1:])))
    # The first input serves operators that take no tensor, and the clones those that write.
    theirs = [torch.zeros(1), *map(_fresh, sample.tensors)]
    layer = distrt.from_torch(module, tuple(theirs), check=is_guarded)
    ours = [distrt.Tensor(_array(x), stop_gradient=not x.requires_grad) for x in theirs]
    actual = layer(*ours)
    state = torch.get_rng_state()
    expected = module(*theirs)
    is_settled = torch.equal(state, torch.get_rng_state()) and sample.is_initialised
    widths = [x.itemsize for x in (*theirs[1:], *expected) if _is_float(x)]
    tolerance = _TOLERANCES[min(widths, default=8)]
    pairs = [(a, e) for a, e in zip(actual, expected, strict=True) if torch.is_tensor(e)]
    for place, (got, want) in enumerate(pairs):
        assert (got.shape, got.dtype) == (want.shape, _array(want).dtype), f"result {place}"
        if is_settled:
            _assert_close(got.numpy(), _array(want), tolerance, f"result {place}")
    if is_settled and OPERATORS[sample.name].supports_autograd:
        _check_gradients([pair for pair in pairs if pair[1].requires_grad], ours, theirs, tolerance)


def _check_gradients(results, ours, theirs, tolerance):
    if not results:
        return
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(want.shape, generator=generator).to(want.dtype) for _, want in results]
    try:
        torch.autograd.backward([want for _, want in results], seeds)
    except RuntimeError:  # torch has no gradient to agree with
        return
    total = sum((got * _array(seed)).sum() for (got, _), seed in zip(results, seeds, strict=True))
    if not total.stop_gradient:
        total.backward()
    for place, (x, reference) in enumerate(zip(ours, theirs, strict=True)):
        if reference.requires_grad:
            zeros = np.zeros(x.shape, x.dtype)
            got = zeros if x.grad is None else x.grad.numpy()
            want = zeros if reference.grad is None else _array(reference.grad.to_dense())
            # At a NaN, torch's vector and scalar loops disagree with each other.
            holes = [np.isnan(other.numpy()) for other in ours if other.shape == x.shape]
            counts = np.isfinite(want) & ~np.any(holes, 0)
            _assert_close(np.where(counts, got, want), want, tolerance, f"grad {place}")


def _assert_close(got, want, tolerance, what):
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want, what)
    else:
        assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance, err_msg=what)


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def _fresh(x):
    if x.layout != torch.strided:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)


def _array(x):
    if x.dtype == torch.bfloat16:
        return x.detach().float().numpy().astype("bfloat16")
    return x.numpy(force=True).copy()
