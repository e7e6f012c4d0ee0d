"""Whole models for text, speech, series and tables, written as their users write them."""

import math

import paddle
import paddle.nn.functional as F
from paddle import nn

from paddle_cases.case import between, floats, ids, model

TOKENS, LENGTHS = ids(20, "B", "T"), ids(8, "B", low=2)


class Llama(nn.Layer):
    """Rotary positions, grouped queries, RMS norm and a gated feed-forward layer."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(20, 16)
        self.q, self.kv, self.out = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.up, self.down, self.head = nn.Linear(16, 48), nn.Linear(24, 16), nn.Linear(16, 20)
        self.gain = self.create_parameter([16], default_initializer=nn.initializer.Constant(1.0))
        self.register_buffer("rates", 1 / 10000 ** (paddle.arange(0, 4, 2).astype("float32") / 4))

    def norm(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain

    def rotate(self, x):
        angles = paddle.einsum("i,j->ij", paddle.arange(x.shape[1]).astype("float32"), self.rates)
        angles = paddle.concat([angles, angles], -1)[None, :, None, :]
        low, high = paddle.chunk(x, 2, -1)
        return x * angles.cos() + paddle.concat([-high, low], -1) * angles.sin()

    def forward(self, tokens):
        x = self.tokens(tokens)
        batch, length = tokens.shape
        q = self.rotate(self.q(self.norm(x)).reshape([batch, length, 4, 4]))
        k, v = self.kv(self.norm(x)).reshape([batch, length, 2, 2, 4]).unbind(2)
        k = self.rotate(k).unsqueeze(3).tile([1, 1, 1, 2, 1]).reshape([batch, length, 4, 4])
        v = paddle.repeat_interleave(v, 2, 2)
        scores = paddle.einsum("bqhd,bkhd->bhqk", q, k) / 2
        seen = paddle.tril(paddle.ones([length, length], "bool"))
        scores = paddle.where(seen, scores, paddle.full_like(scores, -1e9))
        x = x + self.out(paddle.einsum("bhqk,bkhd->bqhd", F.softmax(scores), v).flatten(2))
        gate, value = paddle.split(self.up(self.norm(x)), 2, -1)
        return self.head(self.norm(x + self.down(F.silu(gate) * value)))


class Ernie(nn.Layer):
    """The mask and the positions come from the tokens, and a few positions are predicted."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8, padding_idx=0), nn.Embedding(16, 8)
        self.kinds, self.norm = nn.Embedding(2, 8), nn.LayerNorm(8)
        block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")
        self.encoder, self.pool = nn.TransformerEncoder(block, 2), nn.Linear(8, 8)

    def forward(self, tokens, picks):
        mask = paddle.unsqueeze((tokens == 0).astype("float32") * -1e4, [1, 2])
        mask.stop_gradient = True
        ones = paddle.ones_like(tokens)
        x = self.words(tokens) + self.places(paddle.cumsum(ones, 1) - ones)
        x = self.encoder(self.norm(x + self.kinds(paddle.zeros_like(tokens))), mask)
        picked = paddle.take_along_axis(x, picks.unsqueeze(-1).tile([1, 1, 8]), 1)
        return paddle.tanh(self.pool(x[:, 0])), picked.matmul(self.words.weight, transpose_y=True)


class RelativeBias(nn.Layer):
    """T5's bucketed positions, and CLIP's pooling at the largest token."""

    def __init__(self):
        super().__init__()
        self.tokens, self.bias = nn.Embedding(20, 8), nn.Embedding(16, 2)
        self.attention, self.head = nn.MultiHeadAttention(8, 2), nn.Linear(8, 4)

    def forward(self, tokens):
        places = paddle.arange(tokens.shape[1])
        gaps = places[None, :] - places[:, None]
        far = 4 + (paddle.log(gaps.abs().astype("float32") / 4 + 1e-6) / math.log(8) * 4)
        far = paddle.minimum(far.astype("int64"), paddle.full_like(gaps, 7))
        buckets = (gaps > 0).astype("int64") * 8 + paddle.where(gaps.abs() < 4, gaps.abs(), far)
        bias = self.bias(buckets).transpose([2, 0, 1]).unsqueeze(0)
        x = self.attention(self.tokens(tokens), attn_mask=bias)
        last = paddle.stack([paddle.arange(x.shape[0]), tokens.argmax(-1)], -1)
        return F.normalize(self.head(x.gather_nd(last)), axis=-1)


class Experts(nn.Layer):
    """Each token goes to the best two of four experts."""

    def __init__(self):
        super().__init__()
        self.stem, self.router = nn.Linear(6, 8), nn.Linear(8, 4)
        self.experts = nn.LayerList([nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(4)])

    def forward(self, x):
        h = self.stem(x).reshape([-1, 8])
        scores, chosen = paddle.topk(self.router(h), 2)
        shares = (F.one_hot(chosen, 4) * F.softmax(scores).unsqueeze(-1)).sum(1)
        mixed = sum(shares[:, n : n + 1] * expert(h) for n, expert in enumerate(self.experts))
        return mixed.reshape([x.shape[0], x.shape[1], 8]), shares.mean(0)


class Translator(nn.Layer):
    """A recurrent decoder that attends to its encoder, one step at a time."""

    def __init__(self):
        super().__init__()
        self.tokens, self.encoder = nn.Embedding(20, 6), nn.GRU(6, 6)
        self.cell, self.key, self.head = nn.LSTMCell(12, 6), nn.Linear(6, 6), nn.Linear(6, 20)

    def forward(self, source, target):
        memory, last = self.encoder(self.tokens(source))
        h, c, logits = last[0], paddle.zeros_like(last[0]), []
        for step in range(target.shape[1]):
            weights = F.softmax(paddle.bmm(memory, self.key(h).unsqueeze(2)), 1)
            given = paddle.concat([self.tokens(target[:, step]), (weights * memory).sum(1)], 1)
            _, (h, c) = self.cell(given, (h, c))
            logits.append(self.head(h))
        return paddle.stack(logits, 1)


class Tagger(nn.Layer):
    """The log partition of a conditional random field, over sequences of several lengths."""

    def __init__(self):
        super().__init__()
        self.tokens, self.rnn = nn.Embedding(20, 6), nn.LSTM(6, 4, direction="bidirect")
        self.emit, self.moves = nn.Linear(8, 3), self.create_parameter([3, 3])

    def forward(self, tokens, lengths):
        scores = self.emit(self.rnn(self.tokens(tokens), sequence_length=lengths)[0])
        total = scores[:, 0]
        for step in range(1, tokens.shape[1]):
            moved = paddle.logsumexp(total.unsqueeze(2) + self.moves, 1) + scores[:, step]
            total = paddle.where((lengths > step).unsqueeze(1), moved, total)
        return paddle.logsumexp(total, 1)


class Conformer(nn.Layer):
    """Subsampled speech features, a convolution module and the CTC loss."""

    def __init__(self):
        super().__init__()
        self.subsample, self.stem = nn.Conv2D(1, 4, 3, (1, 2), 1), nn.Linear(16, 8)
        self.module = nn.Sequential(
            *(nn.Conv1D(8, 16, 1), nn.GLU(1), nn.Conv1D(8, 8, 3, padding=1, groups=8)),
            *(nn.BatchNorm1D(8), nn.Swish()),
        )
        self.head = nn.Linear(8, 5)

    def forward(self, features, labels, lengths, label_lengths):
        x = self.stem(F.relu(self.subsample(features.unsqueeze(1))).moveaxis(1, 2).flatten(2))
        x = x + self.module(x.transpose([0, 2, 1])).transpose([0, 2, 1])
        return F.ctc_loss(self.head(x).transpose([1, 0, 2]), labels, lengths, label_lengths)


class WaveNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv1DTranspose(2, 4, 4, 2, 1), nn.Conv1D(4, 3, 1)
        self.layers = nn.LayerList([nn.Conv1D(4, 8, 2, dilation=2**n) for n in range(3)])

    def forward(self, x):
        x, skips = self.stem(x), 0
        for n, conv in enumerate(self.layers):
            a, b = conv(F.pad(x, [2**n, 0], data_format="NCL")).chunk(2, 1)
            gated = paddle.tanh(a) * F.sigmoid(b)
            x, skips = (x + gated) * math.sqrt(0.5), skips + gated
        return F.log_softmax(self.head(skips), 1)


class Forecaster(nn.Layer):
    """Reversible normalisation, a moving-average trend and overlapping patches."""

    def __init__(self):
        super().__init__()
        self.trend, self.patch, self.head = nn.Linear(16, 4), nn.Linear(4, 3), nn.Linear(21, 4)

    def forward(self, x):
        mean, spread = x.mean(1, keepdim=True).detach(), x.std(1, keepdim=True) + 1e-5
        x = ((x - mean) / spread).transpose([0, 2, 1])
        trend = F.avg_pool1d(F.pad(x, [2, 2], "replicate", data_format="NCL"), 5, 1)
        windows = F.unfold((x - trend).unsqueeze(2), [1, 4], [1, 2]).reshape([0, 3, 4, 7])
        patches = self.patch(windows.transpose([0, 1, 3, 2])).flatten(2)
        return (self.trend(trend) + self.head(patches)).transpose([0, 2, 1]) * spread + mean


class Recommender(nn.Layer):
    """A factorisation machine, cross layers and attention over a history."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(30, 1), nn.Embedding(30, 4, sparse=False)
        self.cross, self.score, self.head = nn.Linear(15, 15), nn.Linear(12, 1), nn.Linear(19, 1)

    def forward(self, fields, dense, history):
        fields = fields + paddle.to_tensor([0, 10, 20])
        vectors = self.second(fields)
        pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1, keepdim=True)
        x0 = paddle.concat([vectors.flatten(1), paddle.log1p(dense)], 1)
        past = self.second(history)
        target = vectors[:, :1].expand_as(past)
        scores = self.score(paddle.concat([past, target, past * target], -1)).squeeze(-1)
        weights = F.softmax(scores.masked_fill(history == 0, -1e9))
        x = paddle.concat([x0 * self.cross(x0) + x0, (weights.unsqueeze(1) @ past)[:, 0]], 1)
        return F.sigmoid(self.first(fields).sum(1) + pairs + self.head(x))


class GraphNetwork(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 4), nn.Linear(4, 3)

    def forward(self, x, sources, targets):
        h = F.relu(paddle.geometric.send_u_recv(self.first(x), sources, targets, "mean") + 0.1)
        return paddle.geometric.send_u_recv(self.second(h), sources, targets, "sum")


class Policy(nn.Layer):
    """An actor and a critic, with paddle.distribution."""

    def __init__(self):
        super().__init__()
        self.body, self.actor, self.critic = nn.Linear(6, 8), nn.Linear(8, 4), nn.Linear(8, 1)

    def forward(self, state, action):
        h = paddle.tanh(self.body(state))
        mean, log_std = self.actor(h).chunk(2, -1)
        normal = paddle.distribution.Normal(mean, log_std.clip(-2, 2).exp())
        return normal.log_prob(action).sum(-1), normal.entropy(), self.critic(h).squeeze(-1)


CASES = {
    "llama": model(Llama, TOKENS),
    "ernie": model(Ernie, TOKENS, ids(7, "B", 2)),
    "relative_bias": model(RelativeBias, TOKENS),
    "experts": model(Experts, floats("B", "T", 6)),
    "translator": model(Translator, TOKENS, TOKENS),
    "tagger": model(Tagger, TOKENS, LENGTHS),
    "conformer": model(
        Conformer,
        floats("B", "T", 8),
        ids(5, "B", 3, low=1, dtype="int32"),
        ids(8, "B", low=5),
        ids(4, "B", low=1),
    ),
    "wavenet": model(WaveNet, floats("B", 2, "T")),
    "forecaster": model(Forecaster, floats("B", 16, 3)),
    "recommender": model(Recommender, ids(10, "B", 3), between(0, 5, "B", 3), ids(30, "B", "T")),
    "graph": model(GraphNetwork, floats("B", 6), ids(5, 12), ids(5, 12), coupled=True),
    "policy": model(Policy, floats("B", 6), floats("B", 2)),
}
