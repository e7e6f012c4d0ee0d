"""What a group's ops must do on any device and link, held against NumPy."""

from functools import partial

import numpy as np

from distrt.executable import Peers
from distrt.ir.strides import View
from distrt.ir.types import BFLOAT16, is_float
from distrt.kernels.backend import Site, Workspace
from distrt.opset import collectives as ops
from distrt.opset.collectives import Across
from distrt.workers.collectives import Collectives
from distrt.workers.group_ops import GroupOps
from support.links import End, together

BUCKET_BYTES = 240  # so that the longest of the shapes goes in pieces
SHAPES = [(), (2, 0), (3, 2), (7, 10)]
DTYPES = list(map(np.dtype, ["f8", "f4", "f2", BFLOAT16, "i8", "i2", "?"]))
LAYOUTS = ["dense", "reversed", "broadcast", "overwritten"]


def cases(dtypes):
    """Each op meets every shape, layout and type, though not in all combinations."""
    for kind in (ops.AllReduce, ops.AllGather, ops.ReduceScatter, ops.GradientToTerms):
        for number, shape in enumerate(SHAPES):
            for turn, dtype in enumerate(dtypes):
                layout, adds = LAYOUTS[(number + turn) % 4], is_float(dtype) and turn % 2 == 1
                if layout == "overwritten" and (adds or not kind.overwrites):
                    layout = "dense"
                yield kind, shape, dtype, layout, adds


def operand(end, shape, dtype, layout, rank):
    """On the host and on the device. The numbers are small and whole, so that sums are exact."""
    flat = np.random.default_rng(rank).integers(9, size=int(np.prod(shape)) + 1).astype(dtype)
    view = View.dense(shape)
    if layout == "reversed" and flat.size > 1:
        view = View(shape=shape, strides=tuple(-s for s in view.strides), offset=flat.size - 2)
    if layout == "broadcast" and shape:
        view = View(shape=shape, strides=(0, *view.strides[1:]), offset=0)
    strides = [stride * dtype.itemsize for stride in view.strides]
    host = np.ndarray(shape, dtype, flat.view("u1"), view.offset * dtype.itemsize, strides)
    return host, end.backend.window(end.put(flat.view("u1")), 0, dtype, view)


def expected(kind, operands, rank):
    stacked = np.stack(operands).astype(np.float64)
    if kind is ops.AllGather:
        return stacked
    if kind is ops.GradientToTerms:
        return stacked[rank]
    return stacked.sum(0) if kind is ops.AllReduce else stacked.sum(0)[rank]


def check_member(index, ends, peers, dtypes=DTYPES):
    (end, *_), size, rank = ends.values(), len(peers.members), peers.members.index(index)
    backend, end = end.backend, End(None, end.watch, end.backend)
    backend.xp.activate()
    links = {peer: one.link for peer, one in ends.items()}
    binder = GroupOps(Collectives(index, backend, links, end.watch), {Across.SHARDS: peers})
    workspace, checks = Workspace(backend), []

    def run(kind, x, y, adds=False):
        site = Site(backend, workspace, [x], [y], adds)
        binder.bind(kind(Across.SHARDS, size), site)
        for call in backend.joined(site.calls):
            call()
        return backend.download(y)

    checks.append((run(ops.Member, None, end.empty(np.array(0))), np.array(rank), "member"))
    for case in cases(dtypes):
        kind, shape, dtype, layout, adds = case
        shape = (size, *shape) if kind is ops.ReduceScatter else shape
        operands = [operand(end, shape, dtype, layout, one) for one in range(size)]
        want, (given, x) = expected(kind, [host for host, _ in operands], rank), operands[rank]
        y = x if layout == "overwritten" else end.put(np.ones(np.shape(want), dtype))
        checks.append((run(kind, x, y, adds), np.asarray(want + adds).astype(dtype), case))
        if y is not x:
            checks.append((backend.download(x), given, case))
    backend.finish()
    for got, want, case in checks:  # only now, or the others would wait for one that has failed
        np.testing.assert_array_equal(got, want, strict=True, err_msg=str(case))


def check_group_ops(monkeypatch, workers, means, dtypes=DTYPES):
    """`workers[a][b]` is worker a's end of its link to b."""
    for name in ("_BUCKET_BYTES", "_NCCL_BUCKET_BYTES"):
        monkeypatch.setattr(f"distrt.executable.{name}", BUCKET_BYTES)
    peers = Peers(tuple(reversed(range(len(workers)))), means)

    def run(index):
        try:
            check_member(index, workers[index], peers, dtypes)
        except BaseException:
            for end in workers[index].values():  # or the others would wait for ever
                end.link.close()
            raise

    together(*(partial(run, index) for index in range(len(workers))))
