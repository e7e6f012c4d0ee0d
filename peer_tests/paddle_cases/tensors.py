"""Everyday tensor functions and indexing."""

import numpy as np
import paddle
from paddle import geometric

from paddle_cases.case import Input, between, call, floats, ids

X, MATRIX = floats("B", 4, 6), floats("B", 6)
UNIT, POSITIVE = between(0.1, 0.9, "B", 6), between(1.2, 3, "B", 6)
WHOLE = ids(9, "B", 6, low=-9)


def const(values, dtype="int64"):
    return paddle.assign(np.array(values, dtype))


def each(names, *arguments):
    return paddle.stack([getattr(paddle, name)(*arguments) for name in names.split()], 1)


def assign_slices(x):
    y = x * 1
    y[:, 1:3, ::2] = x[:, :2, 1::2] * 2
    y[:, 0] = 3.0
    y[..., -1] = x[..., 0]
    return y


def assign_with_new_axis(x):
    y = paddle.zeros_like(x)
    y[:, None, 2] = x[:, :1] * 3
    y[:, 0, ::-1] = x[:, 1]
    return y


def assign_by_mask(x):
    y = x * 2
    y[x > 0.5] = 0.0
    return y


def assign_by_indices(x):
    y = x * 2
    y[:, const([2, 0])] = x[:, :2] * 5
    return y


def assign_by_row(x, columns):
    y = x * 2
    y[paddle.arange(x.shape[0]), columns] = 7.0
    return y


def add_to_slice(x):
    y = x * 1
    y[:, 1:] += x[:, :-1]
    return y


def stop_by_flag(x):
    y = x * 3
    y.stop_gradient = True
    return x * y


def stop_by_context(x):
    with paddle.no_grad():
        y = paddle.tanh(x) + 1
    return x * y


def shape_arithmetic(x):
    batch, length, width = x.shape
    half = length // 2
    y = x[:, : 2 * half].reshape([batch * half, 2 * width])
    return y.reshape([batch, -1, width]) / length


CASES = {
    "trigonometry": call(lambda x: each("sin cos tan asin acos atan sinh cosh atanh", x), UNIT),
    "logarithms": call(lambda x: each("log log2 log10 log1p exp expm1 acosh asinh", x), POSITIVE),
    "roots": call(lambda x: each("sqrt rsqrt square reciprocal erf neg abs", x), POSITIVE),
    "rounding": call(lambda x: each("floor ceil round trunc sign frac", x * 3) + x[:, None]),
    "gamma": call(
        lambda x: (paddle.lgamma(x * 3), paddle.digamma(x.exp()), paddle.digamma(x.detach() * 3))
    ),
    "logit": call(lambda x: paddle.logit(x, 0.2), UNIT),
    "stanh": call(lambda x: paddle.stanh(x, 0.5, 2.0)),
    "binary": call(lambda x, y: each("maximum minimum fmax fmin atan2 subtract", x, y), X, X),
    "divide_pow": call(lambda x, y: x / y + y**x + 2**x + y**1.5 + 1 / y - x**3, MATRIX, POSITIVE),
    "remainder": call(lambda x, y: (x.detach() * 4) % y.detach() + x, MATRIX, POSITIVE),
    "heaviside": call(lambda x, y: paddle.heaviside(x.detach(), y.detach()) * x, X, X),
    "logaddexp": call(paddle.logaddexp, X, X),
    "integer_arithmetic": call(lambda i: (i * 3 + 1, abs(i) // 4, i % 4, i / 2, -i, i**2), WHOLE),
    "integer_floor_divide": call(lambda i: i // 4, WHOLE),
    "integer_clip": call(lambda i: (i.clip(min=0), i.clip(max=2), i.cumsum(1), i.sum(1)), WHOLE),
    "int32": call(
        lambda i: (i.sum(1), i.max(1), i.cumsum(1), i * 2), ids(9, "B", 6, dtype="int32")
    ),
    "bitwise": call(lambda i, j: (i & j, i | j, i ^ j, ~i), WHOLE, WHOLE),
    "comparisons": call(lambda i, j: (i < j, i <= j, i > j, i >= j, i == j, i != j), WHOLE, WHOLE),
    "logic": call(
        lambda x: (
            paddle.logical_and(x > 0, x < 1),
            paddle.logical_or(x < 0, x > 1),
            paddle.logical_xor(x > 0, x > 1),
            paddle.logical_not(x > 0),
            (x > 1).any(-1),
            (x > -1).all(1, keepdim=True),
            (x > 0).sum(1),
        )
    ),
    "finite": call(lambda x: [f(x.log()) for f in (paddle.isnan, paddle.isinf, paddle.isfinite)]),
    "isclose": call(lambda x, y: paddle.isclose(x, y, 0.3, 0.2), X, X),
    "nan_to_num": call(lambda x: paddle.nan_to_num(x.detach().log(), 2.0) * x),
    "scale": call(lambda x: paddle.scale(x, 2.0, 1.0, False) + paddle.scale(x, 3.0, -1.0)),
    "clip": call(lambda x: x.clip(-0.5, 0.7) + x.clip(min=0.1) + x.clip(max=0.3)),
    "lerp": call(lambda x, y: paddle.lerp(x, y, 0.3) + paddle.lerp(x, y, y.detach()), X, X),
    "add_n": call(lambda x: paddle.add_n([x, x * x, x.exp()])),
    "cast": call(lambda x: (x.astype("float64").exp(), (x * 3).astype("int32"), x.astype("bool"))),
    "where": call(lambda x: paddle.where(x > 0, x, x[:, :1] * 2) + paddle.where(x > 1, 1.0, x)),
    "masked_fill": call(lambda x: paddle.masked_fill(x, x[:, :1] > 0, -2.0)),
    "detach": call(lambda x: x * x.detach() + x.clone()),
    "stop_by_flag": call(stop_by_flag),
    "stop_by_context": call(stop_by_context),
    # Reductions
    "sum_mean": call(lambda x: (x.sum([1, 2]), x.mean(-1, keepdim=True), x.sum(1, "float64"))),
    "whole_sum": call(lambda x: (x.sum(), x.mean())),
    "whole_max": call(lambda x: (x.max(), x.argmax(), x - x.mean(0)), coupled=True),
    "extremes": call(lambda x: each("max min amax amin prod logsumexp", x, 1)),
    "spread": call(lambda x: (x.var(1), x.std([1, 2], keepdim=True), x.var(-1, unbiased=False))),
    "nan_reductions": call(lambda x: (paddle.nansum(x, 1), paddle.nanmean(x, 2))),
    "count_nonzero": call(lambda i: paddle.count_nonzero(i, 1), WHOLE),
    "median": call(lambda x: (paddle.median(x, 1), paddle.median(x[..., :5], 2, keepdim=True))),
    "norms": call(lambda x: [paddle.norm(x, p, 2) for p in (2, 1, 3, float("inf"))]),
    "frobenius": call(lambda x: paddle.norm(x, "fro", [1, 2], keepdim=True)),
    "dist": call(lambda x, y: paddle.dist(x, y, 2), X, X, coupled=True),
    "cdist": call(paddle.cdist, X, floats("B", 3, 6)),
    "arg_extremes": call(lambda x: (x.argmax(1), x.argmin(-1, True), x.argmax(2, dtype="int32"))),
    "sort": call(lambda x: (x.sort(1), x.sort(descending=True), x.argsort(-1, descending=True))),
    "topk": call(lambda x: (*x.topk(3), *x.topk(2, 1, largest=False))),
    "kthvalue": call(lambda x: paddle.kthvalue(x, 2, 1)),
    "cumulative": call(lambda x: (x.cumsum(1), x.cumprod(-1), paddle.logcumsumexp(x, 2))),
    "cumsum_flat": call(paddle.cumsum, coupled=True),
    "cummax": call(lambda x: (*paddle.cummax(x, 1), *paddle.cummin(x, 2))),
    "diff": call(lambda x: paddle.diff(x, axis=1)),
    # Products
    "matmul": call(lambda x: (paddle.matmul(x, x, True), paddle.bmm(x, x.transpose([0, 2, 1])))),
    "matrix_vector": call(lambda x, v: (paddle.mv(x[:, 0], v), x @ v), X, floats(6)),
    "dot": call(lambda x, y: paddle.dot(x, y), MATRIX, MATRIX),
    "inner_outer": call(lambda x, v: (paddle.outer(x[:, 0], v), x.inner(v)), MATRIX, floats(6)),
    "addmm": call(lambda x, w: paddle.addmm(x, x, w, 0.5, 2.0), MATRIX, floats(6, 6)),
    "multi_dot": call(lambda x, w: paddle.linalg.multi_dot([x, w, w]), MATRIX, floats(6, 6)),
    "tensordot": call(lambda x, w: paddle.tensordot(x, w, 2), X, floats(4, 6, 3)),
    "einsum": call(lambda x, y: paddle.einsum("bij,bkj->bik", x, y), X, X),
    "einsum_three": call(lambda x, w: paddle.einsum("...i,ij,...j->...", x, w, x), X, floats(6, 6)),
    "cross": call(lambda x: paddle.cross(x[..., :3], x[..., 3:], axis=2)),
    "kron": call(paddle.kron, MATRIX, floats(2, 3)),
    "inverse": call(lambda x: paddle.inverse(x[..., :4] * 0.2 + paddle.eye(4))),
    "determinants": call(
        lambda x: (paddle.linalg.det(x), paddle.linalg.slogdet(x)[1]), floats("B", 3, 3)
    ),
    "solve": call(lambda x: paddle.linalg.solve(x[..., :4] * 0.2 + paddle.eye(4), x[..., 4:])),
    "renorm": call(lambda x: paddle.renorm(x, 2.0, 0, 4.5)),
    "trace": call(lambda x: paddle.trace(x, 1, 1, 2)),
    # New tensors
    "likes": call(lambda x: x + paddle.ones_like(x) + paddle.full_like(x, 2.5) * x),
    "full_dynamic": call(lambda x: paddle.concat([paddle.ones([paddle.shape(x)[0], 1, 6]), x], 1)),
    "ranges": call(lambda x: x * paddle.arange(1, 4, 0.5, "float32") + paddle.linspace(0, 1, 6)),
    "logspace": call(lambda x: x * paddle.logspace(0, 2, 6, 3.0)),
    "triangle_indices": call(
        lambda x: x[:, paddle.tril_indices(4, 4, -1)[0], paddle.triu_indices(3, 4, 1)[1]]
    ),
    "eye": call(lambda x: x * paddle.eye(4, 6) + const(np.arange(6) / 3, "float32")),
    "to_tensor": call(lambda x: x * paddle.to_tensor([1.0, 2, 3, 4, 5, 6]) / paddle.numel(x[0])),
    "meshgrid": call(
        lambda x: x * paddle.add(*paddle.meshgrid(paddle.ones([4]), paddle.ones([6])))
    ),
    "infinite_mask": call(lambda x: (x + paddle.triu(paddle.full([4, 6], -np.inf), 1)).exp()),
    # Shapes
    "reshape": call(lambda x: x.reshape([0, 2, -1]).flatten(1).unsqueeze([1, -1]).squeeze(1)),
    "merged_batch": call(lambda x: x.transpose([1, 0, 2]).reshape([-1, 6]).tanh()),
    "shape_arithmetic": call(shape_arithmetic, floats("B", "T", 6)),
    "moveaxis": call(lambda x: (paddle.moveaxis(x, 1, 2), x[:, 0].t(), x.T)),
    "unflatten": call(lambda x: paddle.unflatten(x, 2, [2, 3])),
    "expand": call(lambda x: x[:, :1].expand([-1, 4, -1]) * x[..., :1].expand_as(x)),
    "broadcast_tensors": call(lambda x: paddle.broadcast_tensors([x[:, :1], x[..., :1]])),
    "tile": call(lambda x: x.tile([1, 2, 3])),
    "tile_to_batch": call(lambda x, w: w.tile([paddle.shape(x)[0], 1]) * x, MATRIX, floats(1, 6)),
    "repeat_interleave": call(lambda x: x.repeat_interleave(2, 1)),
    "repeat_counts": call(lambda x: x.repeat_interleave(const([1, 0, 3, 2]), 1)),
    "split": call(lambda x: (*x.split([1, -1, 2], 2), *x.chunk(2, 1))),
    "unbind": call(lambda x: (*x.unbind(1), *paddle.unstack(x, -1))),
    "flip_roll": call(lambda x: x.flip([1, 2]) * x.roll([1, -2], [1, 2])),
    "roll_flat": call(lambda x: x.roll(5), coupled=True),
    "rot90": call(lambda x: paddle.rot90(x, 1, [1, 2])),
    "triangles": call(lambda x: paddle.tril(x, -1) * 2 + paddle.triu(x, 1)),
    "diagonals": call(lambda x: (paddle.diagonal(x, -1, 1, 2), paddle.diag_embed(x, 1))),
    "diag": call(lambda x, v: x @ paddle.diag(v[1:], 1) + paddle.diag(v.diag()), X, floats(6)),
    "fill_diagonal_tensor": call(
        lambda x: paddle.diagonal_scatter(x, x[..., 0].detach(), 1, 1, 2), floats(5, 4, 6)
    ),
    "crop": call(lambda x: paddle.crop(x, [-1, 2, 3], [0, 1, 2])),
    # Indexing
    "slices": call(lambda x: (x[:, 1], x[:, -1, 1:-1], x[..., None, :2], x[:, 2:99, -3:])),
    "strides": call(lambda x: (x[:, ::2, 1::3], x[:, ::-1], x[:, -1, 4:1:-2])),
    "last_step": call(lambda x: x[:, -1] * x[:, paddle.shape(x)[1] - 2], floats("B", "T", 6)),
    "index_by_list": call(lambda x: (x[:, [2, 0, 2]], x[..., const([[1, -1], [0, 3]])])),
    "index_pairs": call(lambda x: x[:, const([1, 3]), const([0, 5])]),
    "index_by_row": call(lambda x, i: x[paddle.arange(paddle.shape(x)[0]), i], X, ids(4, "B")),
    "index_by_rows": call(
        lambda x, i: x[paddle.arange(paddle.shape(x)[0])[:, None], i], X, ids(4, "B", 3)
    ),
    "index_table": call(lambda i, table: table[i], ids(4, "B", 3), floats(4, 6)),
    "gather": call(lambda x: (x.gather(const([3, 0, 2]), 1), x.index_select(const([1, 1]), 2))),
    "gather_nd": call(lambda i, table: table.gather_nd(i), ids(4, "B", 3, 2), floats(4, 4, 6)),
    "index_sample": call(paddle.index_sample, MATRIX, ids(6, "B", 3)),
    "take_along_axis": call(lambda x, i: x.take_along_axis(i, 1), X, ids(4, "B", 2, 1)),
    "take": call(lambda i, table: paddle.take(table, i), ids(24, "B", 3), floats(4, 6)),
    "put_along_axis": call(
        lambda x, i: [x.put_along_axis(i, x[:, :1] * 2, 1, how) for how in ("assign", "add")],
        X,
        ids(4, "B", 1, 6),
    ),
    "put_scalar": call(lambda x, i: x.put_along_axis(i, 1.5, 1), MATRIX, ids(6, "B", 1)),
    "scatter": call(lambda x: paddle.scatter(x, const([2, 0]), x[:2] * 3)),
    "scatter_sum": call(lambda x: paddle.scatter(x.detach(), const([2, 0, 2]), x[:3], False)),
    "scatter_nd": call(lambda x, i: paddle.scatter_nd(i, x, [3, 6]), MATRIX, ids(3, "B", 1)),
    "index_add": call(lambda x: paddle.index_add(x, const([1, 3, 1]), 1, x[:, :3] ** 2)),
    "index_fill": call(lambda x: paddle.index_fill(x, const([1, 3]), 1, 2.0)),
    "index_put": call(
        lambda x: paddle.index_put(x, (const([0, 0, 2]), const([1, 1, 4])), x[1, :3], True),
        MATRIX,
        coupled=True,
    ),
    "multiplex": call(
        lambda x, i: paddle.multiplex([x, x * x], i), MATRIX, ids(2, "B", 1, dtype="int32")
    ),
    "gather_tree": call(
        lambda i, parents: paddle.nn.functional.gather_tree(i, parents),
        *(ids(9, 6, 2, 3), ids(3, 6, 2, 3)),
    ),
    "edge_messages": call(
        lambda x, edges: [
            *(geometric.send_u_recv(x, edges[0], edges[1], how, 7) for how in ("max", "min")),
            geometric.send_ue_recv(x, x.gather(edges[1])[:, :1], edges[0], edges[1], "mul", "mean"),
            geometric.send_uv(x, x * x, edges[0], edges[1], "sub"),
        ],
        MATRIX,
        Input((2, 5), "int64", lambda *_: [[0, 1, 2, 2, 4], [1, 1, 0, 3, 3]]),
        coupled=True,
    ),
    "segments": call(
        lambda x: [
            f(x, const([0, 0, 1, 3, 3])) for f in (geometric.segment_mean, geometric.segment_max)
        ],
    ),
    "bucketize": call(lambda x: paddle.bucketize(x, const([-1, 0, 0.5], "float32"))),
    "assign_slices": call(assign_slices),
    "assign_with_new_axis": call(assign_with_new_axis),
    "assign_by_mask": call(assign_by_mask),
    "assign_by_indices": call(assign_by_indices),
    "assign_by_row": call(assign_by_row, MATRIX, ids(6, "B")),
    "add_to_slice": call(add_to_slice),
}
