"""Weights' gradients that are put off, and made by one product over all the micro-batches.

A thin micro-batch's own product would spend its time reading and writing the gradient.
"""

from collections import Counter
from collections.abc import Hashable

from distrt.ir.program import Operation
from distrt.ir.strides import View
from distrt.ir.types import Array
from distrt.kernels.backend import Backend, Call, Site, Workspace, bind
from distrt.plan import StageCode, WorkerPlan
from distrt.workers.scope import GRADIENT, Scope


class _Stack:
    """The operands of one product, row after row."""

    def __init__(self, backend: Backend, operation: Operation, depth: int) -> None:
        self._copy, self.filled = backend.xp.copyto, 0
        kinds = [value.type.with_axis(0, depth) for value in operation.operands]
        self.operands = [
            backend.window(backend.allocate(kind.nbytes), 0, kind.dtype, View.dense(kind.shape))
            for kind in kinds
        ]

    def push(self, *pieces: Array) -> None:
        start, self.filled = self.filled, self.filled + len(pieces[0])
        for whole, piece in zip(self.operands, pieces, strict=True):
            self._copy(whole[start : self.filled], piece)


class Merger:
    def __init__(self, plan: WorkerPlan, backend: Backend, workspace: Workspace, scope: Scope):
        depths: Counter[Hashable] = Counter()
        found: dict[Hashable, tuple[int, Operation, StageCode]] = {}
        for stage, microbatch in plan.slots:
            code = plan.code[stage, len(plan.spans[microbatch])]
            for operation in code.in_order(code.merged):
                depths[key := _key(operation, code)] += operation.operands[0].type.shape[0]
                found[key] = stage, operation, code
        self._stacks: dict[Hashable, _Stack] = {}
        self.products: dict[int, list[Call]] = {}  # by stage
        for key, (stage, operation, code) in found.items():
            stack = self._stacks[key] = _Stack(backend, operation, depths[key])
            place = code.places[operation.results[0].name]
            gradient = scope.array(str(place.key), GRADIENT, place.view)
            site = Site(backend, workspace, stack.operands, [gradient], accumulate=True)
            self.products.setdefault(stage, []).extend(bind(operation.op, site))

    def pusher(self, operation: Operation, code: StageCode) -> Call:
        return self._stacks[_key(operation, code)].push

    def empty(self) -> None:
        for stack in self._stacks.values():
            stack.filled = 0


def _key(operation: Operation, code: StageCode) -> Hashable:
    return code.places[operation.results[0].name]
