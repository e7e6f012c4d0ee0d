"""Whole models that decode step by step, render or estimate, as their users write them."""

import math

import paddle
import paddle.nn.functional as F
from paddle import nn

from paddle_cases.case import between, floats, ids, model

TOKENS, STEPS, IMAGE = ids(20, "B", "T"), floats("B", "T", 6), floats("B", 3, 8, 8)


class GreedyReader(nn.Layer):
    """An attention head for text recognition, which feeds its best guess back."""

    def __init__(self):
        super().__init__()
        self.keys, self.query, self.score = nn.Linear(6, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.cell, self.head = nn.GRUCell(11, 4), nn.Linear(4, 5)

    def forward(self, x):
        batch = paddle.shape(x)[0]
        hidden, guess = paddle.zeros([batch, 4]), paddle.zeros([batch], "int32")
        every = paddle.zeros([batch, 4, 5])
        for step in range(paddle.to_tensor(4)):
            scores = self.score(paddle.tanh(self.keys(x) + self.query(hidden).unsqueeze(1)))
            context = paddle.mm(F.softmax(scores, 1).transpose([0, 2, 1]), x).squeeze(1)
            hidden, _ = self.cell(paddle.concat([context, F.one_hot(guess, 5)], 1), hidden)
            logits = self.head(hidden)
            every[:, step, :] = logits
            guess = logits.argmax(1, dtype="int32")
        return F.softmax(every, 2)


class CachedDecoder(nn.Layer):
    """paddle.nn's decoder, a token at a time with its cache of keys and values."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(20, 6), nn.Linear(6, 20)
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(6, 2, 8), 2)

    def forward(self, memory):
        cache, made = self.decoder.gen_cache(memory), []
        token = paddle.full([memory.shape[0], 1], 1, "int64")
        for _ in range(3):
            x, cache = self.decoder(self.tokens(token), memory, cache=cache)
            made.append(self.head(x))
            token = made[-1].argmax(-1)
        return paddle.concat(made, 1)


class Halting(nn.Layer):
    """Adaptive computation time: the loop goes on while any row is unsure."""

    def __init__(self):
        super().__init__()
        self.stem, self.step, self.halt = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1)

    def forward(self, x):
        h = self.stem(x)
        total, spent = paddle.zeros_like(h), paddle.zeros_like(h[:, :1])
        while paddle.any(spent < 0.99):
            h = paddle.tanh(self.step(h))
            share = paddle.minimum(F.sigmoid(self.halt(h)) * 0.5 + 0.1, 1 - spent)
            total, spent = total + share * h, spent + share
        return total


class StateSpace(nn.Layer):
    """Mamba's selective scan."""

    def __init__(self):
        super().__init__()
        self.conv, self.select = nn.Conv1D(6, 6, 3, padding=2, groups=6), nn.Linear(6, 12)
        self.decay, self.head = self.create_parameter([6, 3]), nn.Linear(6, 6)

    def forward(self, x):
        length = x.shape[1]
        u = F.silu(self.conv(x.transpose([0, 2, 1]))[:, :, :length].transpose([0, 2, 1]))
        delta, b, c = self.select(u).split([6, 3, 3], -1)
        keep = paddle.exp(paddle.einsum("bld,dn->bldn", F.softplus(delta), -self.decay.exp()))
        state, ys = paddle.zeros([x.shape[0], 6, 3]), []
        for step in range(length):
            state = keep[:, step] * state + u[:, step, :, None] * b[:, step, None, :]
            ys.append((state @ c[:, step].unsqueeze(-1)).squeeze(-1))
        return self.head(paddle.stack(ys, 1) * F.silu(x))


class Speaker(nn.Layer):
    """A learned filter bank, attentive statistics and an angular margin."""

    def __init__(self):
        super().__init__()
        self.bank, self.attend = nn.Conv1D(1, 8, 8, 4), nn.Conv1D(4, 4, 1)
        self.centres = self.create_parameter([8, 5])

    def forward(self, wave, labels):
        real, imaginary = self.bank(F.pad(wave[:, None], [4, 4], "reflect", 0, "NCL")).chunk(2, 1)
        x = 10 * paddle.log10(paddle.clip(real**2 + imaginary**2, min=1e-2))
        weights = F.softmax(self.attend(paddle.tanh(x / 10)), 2)
        mean = (weights * x).sum(2)
        spread = ((weights * (x - mean.unsqueeze(2)).pow(2)).sum(2)).clip(1e-6).sqrt()
        cosine = F.normalize(paddle.concat([mean, spread], 1)) @ F.normalize(self.centres, axis=0)
        moved = paddle.cos(paddle.acos(cosine.clip(-0.999, 0.999)) + 0.2)
        return F.cross_entropy(8 * paddle.where(F.one_hot(labels, 5) > 0, moved, cosine), labels)


class Synthesiser(nn.Layer):
    """FastSpeech: durations stretch the tokens, and pitch is looked up by bucket."""

    def __init__(self):
        super().__init__()
        self.tokens, self.pitches = nn.Embedding(20, 6, padding_idx=0), nn.Embedding(4, 6)
        self.pitch, self.head = nn.Linear(6, 1), nn.Conv1D(6, 3, 3, padding=1, data_format="NLC")

    def forward(self, tokens, durations):
        x = self.tokens(tokens)
        pitch = self.pitch(x).squeeze(-1)
        x = x + self.pitches(paddle.bucketize(pitch, paddle.linspace(-0.4, 0.5, 3)))
        reached = F.sequence_mask(paddle.cumsum(durations, 1), 16, "float32")
        path = reached - F.pad(reached, [0, 0, 1, 0, 0, 0])[:, :-1]
        return self.head(paddle.matmul(path, x, transpose_x=True)), pitch


class Flow(nn.Layer):
    """A normalising flow with an invertible mixing matrix, and its log determinant."""

    def __init__(self):
        super().__init__()
        self.mix, self.net = self.create_parameter([6, 6]), nn.Linear(3, 6)

    def forward(self, x):
        mix = self.mix + 2 * paddle.eye(6)
        kept, moved = (x @ mix).chunk(2, 1)
        scale, shift = self.net(kept).chunk(2, 1)
        z = paddle.concat([kept.flip(1), moved * paddle.exp(scale.tanh()) + shift], 1)
        return z, scale.tanh().sum(1) + paddle.linalg.det(mix).abs().log()


class Radiance(nn.Layer):
    """Colours along rays, blended by the light that gets through."""

    def __init__(self):
        super().__init__()
        self.field = nn.Sequential(nn.Linear(18, 8), nn.Softplus(), nn.Linear(8, 4))

    def forward(self, origins, directions):
        depths = paddle.linspace(0.1, 1.0, 5)
        directions = directions / paddle.linalg.norm(directions, axis=-1, keepdim=True)
        points = origins[:, None] + directions[:, None] * depths[:, None]
        waves = (points[..., None] * 2.0 ** paddle.arange(3, dtype="float32") * math.pi).flatten(2)
        raw = self.field(paddle.concat([waves.sin(), waves.cos()], -1))
        opacity = 1 - paddle.exp(-F.softplus(raw[..., 3]) * 0.2)
        clear = paddle.concat([paddle.ones_like(opacity[:, :1]), 1 - opacity + 1e-10], -1)
        weights = opacity * paddle.cumprod(clear, -1)[:, :-1]
        return (weights[..., None] * F.sigmoid(raw[..., :3])).sum(-2), (weights * depths).sum(-1)


class Warper(nn.Layer):
    """Optical flow from a correlation volume, used to warp the second image."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2D(3, 4, 3, 1, 1), nn.InstanceNorm2D(4), nn.PReLU())
        self.flow = nn.Conv2D(9, 2, 3, padding=1)

    def forward(self, first, second):
        a, b = paddle.split(self.features(paddle.concat([first, second])), 2)
        b = F.pad(b, [1, 1, 1, 1])
        costs = [(a * b[:, :, i : i + 8, j : j + 8]).mean(1) for i in range(3) for j in range(3)]
        line = paddle.linspace(-1, 1, 8)
        grid = paddle.stack(paddle.meshgrid(line, line)[::-1], -1)
        flow = self.flow(paddle.stack(costs, 1)).transpose([0, 2, 3, 1])
        return F.grid_sample(second, grid + 0.1 * flow, padding_mode="border")


class Video(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv3D(3, 4, (1, 3, 3), 1, (0, 1, 1)), nn.BatchNorm3D(4))
        self.mix, self.head = nn.Conv2D(4, 4, 1), nn.Linear(4, 3)

    def forward(self, clips):
        x = F.max_pool3d(F.relu6(self.stem(clips)), (1, 2, 2)).transpose([0, 2, 1, 3, 4])
        x = self.mix(F.temporal_shift(x.reshape([-1, 4, 3, 3]), 4))
        return self.head(F.adaptive_avg_pool2d(x, 1).reshape([-1, 4, 4]).mean(1))


class Segmenter(nn.Layer):
    """Pyramid pooling, channel gates, and a loss over the hardest pixels."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 4, 3, 2, 2, 2), nn.BatchNorm2D(4), nn.Hardswish())
        self.gate, self.head = nn.Conv1D(1, 1, 3, padding=1), nn.Conv2D(12, 3, 1)

    def forward(self, image, labels):
        x = self.stem(image)
        x = x * F.hardsigmoid(self.gate(x.mean([2, 3]).unsqueeze(1))).reshape([-1, 4, 1, 1])
        levels = [F.adaptive_avg_pool2d(x, size) for size in (1, 3)]
        levels = [
            F.interpolate(y, x.shape[2:], mode="bilinear", align_corners=True) for y in levels
        ]
        logits = F.interpolate(
            self.head(paddle.concat([x, *levels], 1)), image.shape[2:], mode="bilinear"
        )
        losses = F.cross_entropy(logits, labels, ignore_index=2, reduction="none", axis=1)
        return losses.flatten(1).sort(1, descending=True)[:, :9].mean(), logits.argmax(1)


class Evidence(nn.Layer):
    """A Beta distribution's likelihood, and mixture weights."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 2)

    def forward(self, x, share):
        alpha, beta = (F.softplus(self.head(F.mish(self.body(x)))) + 1).unbind(1)
        normaliser = paddle.lgamma(alpha) + paddle.lgamma(beta) - paddle.lgamma(alpha + beta)
        return (alpha - 1) * share.log() + (beta - 1) * paddle.log1p(-share) - normaliser


CASES = {
    "greedy_reader": model(GreedyReader, STEPS),
    "cached_decoder": model(CachedDecoder, STEPS),
    "halting": model(Halting, floats("B", 6), coupled=True),
    "state_space": model(StateSpace, STEPS),
    "speaker": model(Speaker, floats("B", 32), ids(5, "B")),
    "synthesiser": model(Synthesiser, TOKENS, ids(4, "B", "T")),
    "flow": model(Flow, floats("B", 6)),
    "radiance": model(Radiance, floats("B", 3), floats("B", 3)),
    "warper": model(Warper, IMAGE, IMAGE),
    "video": model(Video, floats("B", 3, 4, 6, 6)),
    "segmenter": model(Segmenter, floats("B", 3, "H", "W"), ids(3, "B", "H", "W")),
    "evidence": model(Evidence, floats("B", 6), between(0.1, 0.9, "B")),
}
