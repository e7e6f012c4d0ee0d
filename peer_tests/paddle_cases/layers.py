"""The layers and losses of paddle.nn and paddle.nn.functional."""

from functools import partial

import paddle
import paddle.incubate.nn.functional as fused
import paddle.nn.functional as F
from paddle import nn
from paddle.vision.ops import deform_conv2d

from paddle_cases.case import between, call, floats, ids, layer

X, MATRIX, UNIT = floats("B", 4, 6), floats("B", 6), between(0.1, 0.9, "B", 6)
LINE, IMAGE, VOLUME = floats("B", 4, 9), floats("B", 4, 7, 9), floats("B", 2, 4, 5, 6)
LAST, EVEN, ANY_SIZE = floats("B", 7, 9, 4), floats("B", 8, 4, 6), floats("B", 2, "H", "W")
STEPS, LABELS, LENGTHS = floats("B", "T", 6), ids(6, "B"), ids(8, "B", low=1)
ACTIVATIONS = """relu relu6 elu celu selu gelu silu swish mish sigmoid log_sigmoid hardsigmoid
    hardswish hardtanh hardshrink softshrink tanhshrink softplus softsign leaky_relu
    thresholded_relu softmax log_softmax glu"""


def of(kind, *arguments, **options):
    return partial(kind, *arguments, **options)


def resized(mode, x, sizes, scale):
    corners = [{}] if mode in ("nearest", "area") else [{"align_corners": True}, {}]
    corners += [{"align_mode": 1}] if "linear" in mode else []
    layout = {3: "NCW", 4: "NCHW", 5: "NCDHW"}[x.ndim]
    return [
        F.interpolate(x, mode=mode, data_format=layout, **target, **corner)
        for target in ({"size": sizes}, {"scale_factor": scale})
        for corner in corners
    ]


def padded(x, widths, layout):
    modes = ("constant", "reflect", "replicate", "circular")
    return [F.pad(x, widths, mode, 1.5, data_format=layout) for mode in modes]


def reduced(loss, *operands, **options):
    return [loss(*operands, reduction=how, **options) for how in ("none", "mean", "sum")]


def signs(x):
    return paddle.sign(x).detach()


def shares(x):
    return F.softmax(x).detach()


def class_weights():
    return paddle.arange(1, 7, dtype="float32")


def for_gpu(exported, plain):
    return lambda x, y: plain(x, y) if paddle.in_dynamic_mode() else exported(x, y)


class Recurrent(nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, lengths=None):
        steps, state = self.inner(x, sequence_length=lengths)
        return [steps, *paddle.utils.flatten(state)]


def recurrent(build, *inputs, **options):
    return layer(lambda: Recurrent(build()), *inputs, **options)


CASES = {
    **{name: call(lambda x, name=name: getattr(F, name)(x * 4)) for name in ACTIVATIONS.split()},
    "activation_options": call(
        lambda x: (
            *(F.elu(x, 0.3), F.celu(x, 2.0), F.leaky_relu(x, 0.2), F.gelu(x, True)),
            *(F.softplus(x, 3, 2), F.hardtanh(x, -0.2, 0.4), F.softshrink(x, 0.1), F.softmax(x, 1)),
        )
    ),
    "prelu": layer(lambda: nn.Sequential(nn.PReLU(4), nn.PReLU()), IMAGE),
    "prelu_last": layer(of(nn.PReLU, 4, data_format="NHWC"), LAST),
    "rrelu": layer(nn.RReLU),
    "maxout": layer(of(nn.Maxout, 2), IMAGE),
    "dropouts": layer(
        lambda: nn.Sequential(
            nn.Dropout(0.3, mode="downscale_in_infer"), nn.Dropout2D(), nn.AlphaDropout()
        ),
        IMAGE,
    ),
    "linear": layer(lambda: nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3, bias_attr=False))),
    "bilinear": layer(of(nn.Bilinear, 6, 6, 3), MATRIX, MATRIX),
    "embedding": layer(of(nn.Embedding, 6, 4, padding_idx=-1), ids(6, "B", "T")),
    "one_hot": call(lambda i: F.label_smooth(F.one_hot(i, 6)), LABELS),
    "sequence_mask": call(lambda n: F.sequence_mask(n, 8), LENGTHS),
    "similarity": call(lambda x, y: (F.cosine_similarity(x, y), F.normalize(x, axis=-1)), X, X),
    "pairwise_distance": call(F.pairwise_distance, MATRIX, MATRIX),
    # Norms
    "batch_norm_1d": layer(of(nn.BatchNorm1D, 6), MATRIX),
    "batch_norm_nlc": layer(of(nn.BatchNorm1D, 6, data_format="NLC")),
    "batch_norm_last": layer(of(nn.BatchNorm2D, 4, data_format="NHWC"), LAST),
    "batch_norm_3d": layer(of(nn.BatchNorm3D, 2), VOLUME),
    "batch_norm_old": layer(of(nn.BatchNorm, 4, act="relu"), IMAGE),
    "layer_norm": layer(of(nn.LayerNorm, [4, 6])),
    "layer_norm_plain": call(lambda x: F.layer_norm(x, 6)),
    "group_norm": layer(of(nn.GroupNorm, 2, 4), IMAGE),
    "group_norm_last": layer(of(nn.GroupNorm, 2, 4, data_format="NHWC"), LAST),
    "instance_norm_1d": layer(of(nn.InstanceNorm1D, 4), LINE),
    "instance_norm_2d": layer(of(nn.InstanceNorm2D, 4), IMAGE),
    "local_response_norm": layer(of(nn.LocalResponseNorm, 3, 0.5), IMAGE),
    "spectral_norm": layer(of(nn.SpectralNorm, [5, 4, 6], 1, 2), floats(5, 4, 6), coupled=True),
    # Convolution
    "conv1d": layer(of(nn.Conv1D, 4, 6, 3, 2, 2, 2, 2), LINE),
    "conv1d_causal": layer(of(nn.Conv1D, 6, 3, 3, padding=[2, 0], data_format="NLC")),
    "conv2d": layer(of(nn.Conv2D, 4, 6, (3, 2), (2, 1), [1, 0, 2, 1], (1, 2), 2), IMAGE),
    "conv2d_same": layer(of(nn.Conv2D, 4, 3, 4, 2, "SAME"), IMAGE),
    "conv2d_last": layer(of(nn.Conv2D, 4, 3, 3, padding="VALID", data_format="NHWC"), LAST),
    "conv2d_reflect": layer(of(nn.Conv2D, 4, 3, 3, padding=1, padding_mode="reflect"), IMAGE),
    "conv2d_depthwise": layer(of(nn.Conv2D, 4, 8, 3, padding=1, groups=4), IMAGE),
    "conv3d": layer(of(nn.Conv3D, 2, 3, 3, (1, 2, 1), 1), VOLUME),
    "conv1d_transpose": layer(of(nn.Conv1DTranspose, 4, 3, 4, 2, 1), LINE),
    "conv2d_transpose": layer(of(nn.Conv2DTranspose, 4, 6, 3, 2, 1, 1, groups=2), IMAGE),
    "conv2d_transpose_same": layer(of(nn.Conv2DTranspose, 4, 3, 3, 2, "SAME"), IMAGE),
    "conv2d_transpose_depthwise": layer(of(nn.Conv2DTranspose, 4, 4, 2, 2, groups=4), IMAGE),
    "conv2d_transpose_sized": call(
        lambda x, w: F.conv2d_transpose(x, w, stride=2, output_size=[16, 19]),
        IMAGE,
        floats(4, 2, 3, 3),
    ),
    "conv3d_transpose": layer(of(nn.Conv3DTranspose, 2, 3, 2, 2), VOLUME),
    "deformable_groups": call(
        lambda x, w: deform_conv2d(
            x, x[:, :, 1::2, :7].tile([1, 4, 1, 1]), w, None, (2, 1), 0, (1, 2), 2, 2
        ),
        IMAGE,
        floats(6, 2, 2, 2),
    ),
    # Pooling
    "pool1d": call(lambda x: (F.max_pool1d(x, 3, 2, 1), F.avg_pool1d(x, 2, ceil_mode=True)), LINE),
    "max_pool2d": call(
        lambda x: (F.max_pool2d(x, 2, ceil_mode=True), F.max_pool2d(x, 3, 2, "SAME")), IMAGE
    ),
    "avg_pool2d": call(
        lambda x: [
            F.avg_pool2d(x, (3, 4), 2, 1, ceil, exclusive)
            for ceil in (False, True)
            for exclusive in (False, True)
        ],
        IMAGE,
    ),
    "pool2d_last": call(lambda x: F.max_pool2d(x, 2, data_format="NHWC"), LAST),
    "pool3d": call(lambda x: (F.max_pool3d(x, 2), F.avg_pool3d(x, 3, 2, 1)), VOLUME),
    "lp_pool": call(lambda x: F.lp_pool2d(x, 2, 2, ceil_mode=True), IMAGE),
    "adaptive_1d": call(lambda x: (F.adaptive_avg_pool1d(x, 4), F.adaptive_max_pool1d(x, 2)), LINE),
    "adaptive_2d": call(
        lambda x: (F.adaptive_avg_pool2d(x, (3, None)), *F.adaptive_max_pool2d(x, 4, True)), IMAGE
    ),
    "adaptive_3d": call(
        lambda x: (F.adaptive_avg_pool3d(x, 2), F.adaptive_max_pool3d(x, 3)), VOLUME
    ),
    "pool_indices": call(lambda x: F.max_pool2d(x, 3, 2, 1, return_mask=True), IMAGE),
    "unpool": call(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2), EVEN),
    # Resampling
    "resize_nearest": call(lambda x: resized("nearest", x, [23, 5], 2), IMAGE),
    "resize_linear": call(lambda x: resized("linear", x, [14], 1.5), LINE),
    "resize_bilinear": call(lambda x: resized("bilinear", x, [10, 4], [1.5, 0.7]), IMAGE),
    "resize_bicubic": call(lambda x: resized("bicubic", x, [10, 4], 2), IMAGE),
    "resize_trilinear": call(lambda x: resized("trilinear", x, [3, 7, 9], 2), VOLUME),
    "resize_area": call(lambda x: F.interpolate(x, [3, 4], mode="area"), IMAGE),
    "resize_to_one": call(
        lambda x: (
            F.interpolate(x, [1, 4], mode="bilinear"),
            F.interpolate(x, [3, 1], mode="bicubic"),
            F.interpolate(x[:, 0], [1], mode="linear", data_format="NCW"),
        ),
        IMAGE,
    ),
    "resize_last": call(
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", data_format="NHWC"), LAST
    ),
    "resize_back": call(
        lambda x: F.interpolate(F.avg_pool2d(x, 4), paddle.shape(x)[2:], mode="bilinear"), ANY_SIZE
    ),
    "pad1d": call(lambda x: padded(x, [1, 2], "NCL"), LINE),
    "pad2d": call(lambda x: padded(x, [1, 2, 0, 3], "NCHW"), IMAGE),
    "pad2d_last": call(lambda x: padded(x, [1, 2, 0, 3], "NHWC"), LAST),
    "pad3d": call(lambda x: padded(x, [1, 2, 0, 3, 2, 1], "NCDHW"), VOLUME),
    "pad_every_axis": call(lambda x: F.pad(x, [0, 0, 1, 2, 3, 0], value=2.0)),
    "shuffles": call(
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)), EVEN
    ),
    "shuffle_last": call(lambda x: F.pixel_shuffle(x, 2, "NHWC"), LAST),
    "unfold": call(lambda x: F.unfold(x, [3, 2], [2, 1], [1, 0], [1, 2]), IMAGE),
    "fold": call(lambda x: F.fold(F.unfold(x, 3, 2, 1), [7, 9], 3, 2, 1), floats(5, 4, 7, 9)),
    "grid_sample": call(
        lambda x, grid: [
            F.grid_sample(x, grid, mode, padding, corners)
            for mode in ("bilinear", "nearest")
            for padding in ("zeros", "border", "reflection")
            for corners in (False, True)
        ],
        IMAGE,
        floats("B", 3, 2, 2),
    ),
    "affine_grid": call(
        lambda theta: [F.affine_grid(theta, [5, 1, 3, 4], corners) for corners in (False, True)],
        floats(5, 2, 3),
    ),
    "temporal_shift": call(lambda x: F.temporal_shift(x, 5), EVEN),
    # Attention and recurrence
    "attention": layer(of(nn.MultiHeadAttention, 6, 2), STEPS),
    "scaled_dot_product": call(
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True),
        *[floats("B", 4, 2, 8)] * 2,
    ),
    "transformer": layer(of(nn.Transformer, 6, 2, 1, 1, 8), STEPS, X),
    "lstm_lengths": recurrent(of(nn.LSTM, 6, 3, 2, "bidirect"), STEPS, LENGTHS),
    "gru_lengths": recurrent(of(nn.GRU, 6, 3, 1, "bidirect"), STEPS, LENGTHS),
    "rnn_lengths": recurrent(of(nn.SimpleRNN, 6, 3, 2), STEPS, LENGTHS),
    "rnn_relu": recurrent(of(nn.SimpleRNN, 6, 3, activation="relu"), STEPS),
    "lstm_time_major": recurrent(of(nn.LSTM, 6, 3, time_major=True), floats(5, 5, 6)),
    "lstm_cell": recurrent(lambda: nn.RNN(nn.LSTMCell(6, 3)), STEPS),
    "gru_cell_lengths": recurrent(lambda: nn.RNN(nn.GRUCell(6, 3), True), STEPS, LENGTHS),
    "birnn": recurrent(lambda: nn.BiRNN(nn.SimpleRNNCell(6, 3), nn.SimpleRNNCell(6, 3)), STEPS),
    # Operators that Paddle can export on a CPU, but run only on a GPU
    "fused_linear": call(
        for_gpu(lambda x, w: fused.fused_linear(x, w, w[0]), lambda x, w: x @ w + w[0]),
        X,
        floats(6, 3),
    ),
    "fused_dropout_add": call(
        for_gpu(
            lambda x, y: fused.fused_dropout_add(x, y, 0.25, False, "downscale_in_infer"),
            lambda x, y: 0.75 * x + y,
        ),
        X,
        X,
    ),
    "swiglu": call(lambda x: (fused.swiglu(x), fused.swiglu(x, x * x))),
    # Losses
    "cross_entropy": call(lambda x, i: reduced(F.cross_entropy, x, i), MATRIX, LABELS),
    "cross_entropy_weighted": call(
        lambda x, i: reduced(F.cross_entropy, x, i, class_weights(), ignore_index=2), MATRIX, LABELS
    ),
    "cross_entropy_ignoring": call(
        lambda x, i: F.cross_entropy(x, i, ignore_index=1, axis=1), IMAGE, ids(4, "B", 7, 9)
    ),
    "cross_entropy_soft": call(lambda x, y: F.cross_entropy(x, shares(y), soft_label=True), X, X),
    "cross_entropy_smoothed": call(
        lambda x, i: F.cross_entropy(x, i, label_smoothing=0.1), MATRIX, LABELS
    ),
    "nll": call(lambda x, i: reduced(F.nll_loss, x, i, class_weights(), 2), MATRIX, LABELS),
    "bce": call(lambda x, y: reduced(F.binary_cross_entropy, x, y.detach()), UNIT, UNIT),
    "bce_logits": call(
        lambda x, y: reduced(F.binary_cross_entropy_with_logits, x, y.detach()), MATRIX, UNIT
    ),
    "bce_positive_weight": call(
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach(), pos_weight=class_weights()),
        MATRIX,
        UNIT,
    ),
    "regression": call(
        lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y, delta=0.5)), X, X
    ),
    "kl_div": call(
        lambda x, y: [F.kl_div(x, shares(y), how) for how in ("mean", "batchmean")],
        *[floats(5, 6)] * 2,
    ),
    "log_loss": call(lambda x: F.log_loss(x[:, :1], x[:, 1:2].detach()), UNIT),
    "focal": call(lambda x, y: F.sigmoid_focal_loss(x, y.detach()), MATRIX, UNIT),
    "ctc": call(
        lambda x, i: F.ctc_loss(
            x.transpose([1, 0, 2]),
            i,
            paddle.to_tensor([4, 4, 3, 2, 4]),
            paddle.to_tensor([2, 1, 2, 1, 0]),
            5,
            "none",
            True,
        ),
        floats(5, 4, 6),
        ids(2, 5, 3, dtype="int32"),
    ),
    "dice": call(lambda x, i: F.dice_loss(x, i), UNIT, ids(6, "B", 1)),
    "margins": call(
        lambda x, y: (
            F.margin_ranking_loss(x, y, signs(y)),
            F.hinge_embedding_loss(x, signs(y)),
            F.soft_margin_loss(x, signs(y)),
            F.cosine_embedding_loss(x, y, signs(y[:, 0])),
            F.triplet_margin_loss(x, y, x * y),
        ),
        MATRIX,
        MATRIX,
    ),
    "likelihoods": call(
        lambda x, y: (F.poisson_nll_loss(x, y), F.multi_label_soft_margin_loss(x, y)), MATRIX, UNIT
    ),
}
