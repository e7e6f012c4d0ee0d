"""Bind the steps of a branch or a loop to a device. The host reads each predicate."""

from collections.abc import Sequence
from functools import partial

from distrt.ir.op import Op
from distrt.ir.stopping import STOP_CHECK
from distrt.ir.types import Array, TensorType
from distrt.kernels.backend import Call, Kernel, Site, Workspace, bind
from distrt.kernels.blocks.checkpoints import states_in_reverse
from distrt.kernels.blocks.lowering import BLOCKS, BYTE, lower_block
from distrt.kernels.blocks.steps import WORKSPACE, Branch, Copy, Place, Repeat, Reverse, Run, Step
from distrt.opset.index import Take
from distrt.opset.shape import Constant


def bind_block(op: Op, site: Site) -> bool:
    steps, nbytes = lower_block(op, [TensorType.of(array) for array in site.operands])
    workspace = site.scratch((nbytes,), BYTE)
    arrays = [*map(site.dense, site.operands), *site.results]
    buffers = {position: x.reshape(-1).view(BYTE) for position, x in enumerate(arrays)}
    site.calls += _Binder(site, {**buffers, WORKSPACE: workspace}).calls(steps)
    return True


KERNELS: dict[type[Op], Kernel] = dict.fromkeys(BLOCKS, bind_block)


class _Binder:
    def __init__(self, site: Site, buffers: dict[int, Array]) -> None:
        self._backend = site.backend
        self._buffers: dict[int | Constant, Array] = dict(buffers.items())
        self._workspace = Workspace(site.backend)  # the site's own holds the block's values

    def calls(self, steps: Sequence[Step]) -> list[Call]:
        return [call for step in steps for call in self._bind(step)]

    def _bind(self, step: Step) -> list[Call]:
        match step:
            case Run():
                return self._run(step)
            case Copy(source, target):
                xp, into = self._backend.xp, self._array(target)
                if target.adds:
                    return [partial(xp.add, into, self._array(source), out=into)]
                return [partial(xp.copyto, into, self._array(source))]
            case Branch(predicate, if_true, if_false):
                sides = self._joined(if_true), self._joined(if_false)
                return [partial(_branch, self._array(predicate), *sides)]
            case Repeat(predicate, _, turn):
                return [partial(_repeat, self._array(predicate), self._joined(turn))]
            case Reverse():
                return [self._reverse(step)]

    def _run(self, step: Run) -> list[Call]:
        op, xp, adds = step.op, self._backend.xp, step.results[0].adds
        operands, results = ([*map(self._array, some)] for some in (step.operands, step.results))
        if adds and op.add_to is not None:
            return [partial(op.add_to, xp, *results, *operands)]
        if isinstance(op, Take) and not adds and not operands[0].flags.c_contiguous:
            # A kernel would copy the whole table in every turn.
            return [lambda: xp.copyto(results[0], op.compute(xp, *operands))]
        return bind(op, Site(self._backend, self._workspace, operands, results, adds))

    def _reverse(self, step: Reverse) -> Call:
        copy, loop = self._backend.xp.copyto, step.loop
        predicate, state, saved = map(self._array, (loop.predicate, loop.state, step.checkpoints))
        turn, backward = self._joined(loop.turn), self._joined(step.backward)

        def reverse() -> None:
            for _ in states_in_reverse(
                goes_on=lambda: predicate,
                turn=lambda: _take_turn(turn),
                save=lambda number: copy(saved[number], state),
                load=lambda number: copy(state, saved[number]),
                count=saved.shape[0],
            ):
                _take_turn(backward)

        return reverse

    def _joined(self, steps: Sequence[Step]) -> list[Call]:
        return self._backend.joined(self.calls(steps))

    def _array(self, place: Place) -> Array:
        backend, key = self._backend, place.buffer
        if isinstance(key, Constant) and key not in self._buffers:
            self._buffers[key] = backend.allocate(key.array.nbytes)
            backend.upload(self._array(Place.dense(key, key.infer())), key.array)
        return backend.window(self._buffers[key], place.start, place.dtype, place.view)


def _branch(predicate: Array, if_true: Sequence[Call], if_false: Sequence[Call]) -> None:
    for call in if_true if predicate else if_false:
        call()


def _repeat(predicate: Array, turn: Sequence[Call]) -> None:
    while predicate:
        _take_turn(turn)


def _take_turn(calls: Sequence[Call]) -> None:
    STOP_CHECK.get()()
    for call in calls:
        call()
