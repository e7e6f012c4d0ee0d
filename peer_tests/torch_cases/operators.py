"""Functions of `x` and `y`, both float64 `[4, 6, 5]`, that use ATen's operators by kind."""

import torch
from torch.nn import functional as F


def _each(source, names, *arguments):
    return [getattr(source, name)(*arguments) for name in names.split()]


def _ids(x, count):
    return (x.detach().abs() * 100).long() % count


def _image(x):
    return x.reshape(2, 2, 6, 5)


def _written_through_views(x, y):
    z = x.clone()
    row, flat = z[1], z.view(-1)
    z[:, 0] += y[:, 1]
    z[..., 1:4:2] = y[..., :2]
    z.transpose(0, 1)[2].mul_(3)
    z.permute(2, 0, 1)[0, 1].zero_()
    z.diagonal(0, 1, 2).add_(1)
    z.chunk(2, 1)[1].detach().clamp_(-0.5, 0.5)
    z.unsqueeze_(0)
    return z, row, flat


def _written_only_where_memory_is_shared(x, y):
    z = x.clone()
    z.transpose(0, 1).reshape(-1).add_(1)
    z.reshape(-1).add_(2)
    z.transpose(1, 2).contiguous().add_(4)
    z.contiguous().mul_(y)
    z.to(torch.float64).add_(8)
    z.to(torch.float64, copy=True).add_(16)
    z.float().add_(32)
    return z


def _without_autograd(x, y):
    z = x * y
    with torch.no_grad():
        norm = z.norm() + x[0]
        z.clamp_(max=0.5)
    with torch.autocast("cpu", enabled=False):
        return z / norm + y.detach() * x + x.data * y


def _written_by_index(x, y):
    z, rows = x.clone(), torch.tensor([2, 0])
    z[y > 1] = 0.5
    z[rows, :, 1] = y[:2, :, 0]
    z[:, rows] *= 2
    z.index_put_((torch.tensor([1, 1]),), y[:2], accumulate=True)
    flags = x > 0
    flags &= y > 0
    return z.masked_fill_(flags, 2), x.clone().lerp_(y, 0.3).frac_()


def _control_flow(x, y):
    def turn(count, total):
        return count + 1, total * 0.5 + y

    _, total = torch.while_loop(lambda count, _: count < 3, turn, (torch.tensor(0), x))
    return torch.cond(x.sum() > y.sum(), lambda t: t.sin() * y, lambda t: t.cos(), (total,))


def _norms(x, y):
    scale, shift, channels = y[0, 0], y[1, 1], y[2, :, 0]
    mean, variance = torch.zeros(6).double() + 0.3, torch.ones(6).double() * 2
    return [
        F.layer_norm(x, (5,), scale, shift),
        F.layer_norm(x, (6, 5)),
        F.rms_norm(x, (5,), scale),
        F.group_norm(x, 3, channels, channels),
        F.instance_norm(x, weight=channels),
        F.batch_norm(x, None, None, channels, training=True),
        F.batch_norm(x, mean, variance, channels, channels),
        F.local_response_norm(x, 3),
        F.normalize(x, dim=1),
        torch._weight_norm(x, y[:, :1, :1]),
    ]


def _attention(x, y):
    q, k = x.reshape(1, 4, 6, 5), y.reshape(1, 4, 6, 5)
    mask = (x[0, :, :1] > y[0, :, 0]) & (torch.arange(6) > 0)[:, None]
    attend = F.scaled_dot_product_attention
    return [
        attend(q, k, k, is_causal=True),
        attend(q, k, k, mask, scale=0.3),
        attend(q, k[:, :2], k[:, 2:], enable_gqa=True),
        attend(x, y, y, x @ y.mT),
        attend(q, k[:, :1], k[:, :1], mask),
        attend(x[0], y[0], y[1], is_causal=True),
    ]


def _losses(x, y):
    labels, weight = _ids(y[:, 0], 6), y[0, :, 0].detach().abs()
    return [
        F.cross_entropy(x, labels, ignore_index=2),
        F.cross_entropy(x, labels, weight, ignore_index=1, label_smoothing=0.2),
        F.cross_entropy(x, y.softmax(1), weight, reduction="sum", label_smoothing=0.1),
        F.nll_loss(x, labels, weight, reduction="none"),
        F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()),
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=weight[:5]),
        F.kl_div(x, y.softmax(-1), reduction="batchmean"),
        *_each(F, "mse_loss l1_loss huber_loss smooth_l1_loss cosine_similarity", x, y),
    ]


def _resampled(x, y):
    image = _image(x)
    return [
        *(F.interpolate(image, (9, 4), mode=m) for m in ("nearest", "nearest-exact", "area")),
        *(F.interpolate(image, scale_factor=1.7, mode=m) for m in ("nearest", "bicubic")),
        *(F.interpolate(image, (4, 7), mode=m, antialias=True) for m in ("bilinear", "bicubic")),
        F.interpolate(image, (7, 8), mode="bilinear", align_corners=True),
        F.interpolate(x, 8, mode="linear"),
        F.grid_sample(image, y.reshape(2, 6, 5, 2), align_corners=False),
        F.affine_grid(y[:2, :2, :3], [2, 1, 3, 4], align_corners=True),
        F.fold(F.unfold(image, 2, padding=1), (6, 5), 2, padding=1),
        F.pixel_unshuffle(F.pixel_shuffle(x[None], 2), 2),
    ]


def _shape_as_numbers(x, y):
    rows = x.shape[0]
    return x[: max(rows // 2, 1)] * rows**-0.5, x.reshape(rows * 2, -1), y * x.detach().max().item()


CASES = {
    "unary": lambda x, y: [
        *_each(x, "exp expm1 sin cos tan sinh cosh tanh atan asinh erf erfc exp2 sigmoid neg abs"),
        *_each(x, "sign floor ceil round trunc square reciprocal"),
        *_each(x.abs() + 1, "log log2 log10 log1p sqrt rsqrt acosh"),
        *_each(x.tanh(), "asin acos atanh"),
        x.log().detach().nan_to_num(1.5),
    ],
    "binary": lambda x, y: [
        *_each(x, "add sub mul div maximum minimum max fmax fmin atan2 logaddexp fmod", y),
        *_each(x, "remainder copysign hypot", y),
        *(x.div(y, rounding_mode=mode) for mode in ("floor", "trunc")),
        *(1 - x, 2**x, x**3, x.abs() ** y, x.abs() ** 0.5, torch.add(x, y, alpha=2)),
        *(x.addcmul(x, y, value=2), x.addcdiv(x, y), x.clamp(y, y + 1), x.clamp_min(0.1)),
    ],
    "logic": lambda x, y: [
        *_each(x.round(), "eq ne lt le gt ge logical_and logical_or logical_xor", y.round()),
        *_each(x.log(), "isnan isinf isfinite logical_not"),
        *(~(x > 0) | (y > 0) ^ (x > y), torch.where(x > 0, y, 2), torch.isclose(x, y, atol=1)),
    ],
    "promotion": lambda x, y: [
        *(_ids(x, 9) / 2, _ids(x, 9) * 0.5, _ids(x, 9).sqrt(), (x > 0) + 1, (x > 0) * y),
        *(_ids(x, 9).int() + _ids(y, 9).sum(), x.float() * y.sum(), torch.where(x > 0, 1.0, 0.0)),
        *((_ids(x, 9) - 4) // 3, (_ids(x, 9) - 4).div(3, rounding_mode="trunc")),
        *(_ids(x, 9) << 2, _ids(x, 9) >> 1, _ids(x, 9).int().sum(1), (x > 0).cumsum(1)),
    ],
    "activations": lambda x, y: [
        *_each(F, "relu relu6 leaky_relu elu celu selu gelu silu mish softplus softsign", 4 * x),
        *_each(F, "hardtanh hardsigmoid hardswish hardshrink softshrink logsigmoid", 4 * x),
        *(F.gelu(x, approximate="tanh"), F.prelu(x, y[0, :, 0]), F.glu(x, 1)),
        *(F.threshold(x, 0.2, 3), x.softmax(1), x.log_softmax(-1)),
    ],
    "creation": lambda x, y: [
        *(x.new_zeros(2, 3), x.new_ones(2), x.new_full((2,), 1.5), torch.full_like(x, 2)),
        *(torch.arange(1, 9, 3), torch.arange(0, 1, 0.3), torch.linspace(0, 1, 7)),
        *(torch.eye(3, 4), F.one_hot(_ids(x, 7), 7), torch.ones(3, dtype=torch.bool)),
        *torch.meshgrid(x[0, 0], y[0, :, 0], indexing="xy"),
    ],
    "shapes": lambda x, y: [
        *(x.flatten(1), x.unflatten(1, (-1, 2)), x[:, :1].squeeze((0, 1)), x.movedim(0, 2)),
        *(x[:, :1].expand(2, -1, 3, -1), x.repeat(2, 1, 2), x.repeat_interleave(2, 1)),
        *(torch.cat([x.new_zeros(0), x, y], 1), torch.stack([x, y], -1), x.narrow(1, -2, 2)),
        *(*x.split(4, 1), *x.split([1, 3]), *x.chunk(3, -1), *x.unbind(), *x.tensor_split(4, 1)),
        *(x.flip(0, 2), x.roll(2, 1), x.tril(1), x.triu(), x.diagonal(1, 1, 2), x.unfold(1, 3, 2)),
        *(x.as_strided((3, 4), (7, 2), 1), x.diff(2, 1, prepend=y), x.diff(0, 1, prepend=y)),
        *(F.pad(x, (1, 2), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (1, -1, 0, 2), value=3),
    ],
    "lookups": lambda x, y: [
        *(x[_ids(y[0, 0], 4), :, _ids(y[1, 0], 5)], x[:, -1, ::2], x.gather(1, _ids(y[:3], 6))),
        *(x.index_select(2, _ids(y[0, 0], 5)), x.take_along_dim(_ids(y, 5), 2)),
        *(x.scatter(1, y.argsort(1)[:, :2], y[:, :2]), x.scatter_add(1, _ids(y, 6), y)),
        x.scatter_reduce(2, _ids(y, 5), y, "mean", include_self=False),
        _ids(x, 9).neg().scatter_reduce(2, _ids(y, 5), _ids(y, 3), "mean"),
        *(x.index_add(0, _ids(y[:, 0, 0], 4), y), x.index_fill(1, torch.tensor([1]), 2)),
        *(x.masked_scatter(y > 0, y), torch.bucketize(x, torch.tensor([-1.0, 0, 1]))),
        *(F.embedding(_ids(y, 6), x[0], padding_idx=2), x.detach().histc(4, -1, 1)),
    ],
    "bags": lambda x, y: [
        F.embedding_bag(ids, x[0], offsets, mode=mode, padding_idx=2)
        for mode in ("sum", "mean", "max")
        for ids, offsets in [(_ids(y[0], 6), None), (_ids(y[1, :, 0], 6), torch.tensor([0, 1, 1]))]
    ],
    "products": lambda x, y: [
        *(x @ y.mT, F.linear(x, y[0], y[1, :, 0]), x[0] @ y[0, 0], x[0, 0].outer(y[0, 0])),
        *(x[0, :, :1].addmm(x[1], y[0].T, beta=0.5, alpha=2), x[..., :1].baddbmm(x, y.mT)),
        *(torch.einsum("bij,bkj->ikb", x, y), F.bilinear(x[0], y[0], y[:, :5])),
        *(torch.linalg.cross(x[..., :3], y[..., :3]), torch.cdist(x, y), torch.tensordot(x, y, 3)),
    ],
    "reductions": lambda x, y: [
        *_each(x, "sum mean prod max min var std median norm argmax"),
        *_each(x, "sum mean amax logsumexp var cumsum cumprod logcumsumexp argsort argmin", 1),
        *_each(x, "max min sort median cummax topk kthvalue", 2),
        *(torch.var_mean(x, (0, 2), correction=0), x.norm(1, -1, True), x.aminmax(dim=1)),
        *_each(x > 1, "any all", 1),
    ],
    "convolutions": lambda x, y: [
        F.conv1d(x, y[:, :3, :2], y[:, 0, 0], stride=2, padding=1, groups=2),
        F.conv2d(_image(x), _image(y)[..., :2, :3], padding="same", dilation=(1, 2)),
        F.conv2d(x[:2], _image(y)[..., :2, :2]),
        F.conv_transpose2d(_image(x), _image(y)[..., :3, :3], None, 2, 1, output_padding=1),
    ],
    "pooling": lambda x, y: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(_image(x), 3, 2, 1, ceil_mode=True, count_include_pad=False),
        *_each(F, "max_pool1d avg_pool1d adaptive_avg_pool1d adaptive_max_pool2d", x, 2),
        *(F.adaptive_avg_pool2d(_image(x), (4, 3)), F.avg_pool3d(x[None], 2)),
    ],
    "resampling": _resampled,
    "norms": _norms,
    "attention": _attention,
    "losses": _losses,
    "numbers": _shape_as_numbers,
    "writes_through_views": _written_through_views,
    "writes_to_copies": _written_only_where_memory_is_shared,
    "writes_by_index": _written_by_index,
    "no_grad": _without_autograd,
    "control_flow": _control_flow,
}
