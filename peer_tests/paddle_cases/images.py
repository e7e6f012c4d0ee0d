"""Whole models for images and points, written as their users write them."""

import math

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.vision.ops import DeformConv2D

from paddle_cases.case import floats, ids, model

IMAGE, ANY_SIZE = floats("B", 3, 8, 8), floats("B", 3, "H", "W")


class VisionTransformer(nn.Layer):
    """A class token, and positions that are resized to fit the image."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2D(3, 8, 2, 2), nn.Linear(8, 4)
        self.token = self.create_parameter([1, 1, 8])
        self.places = self.create_parameter([1, 8, 3, 3])
        self.block = nn.TransformerEncoderLayer(8, 2, 16, normalize_before=True)

    def forward(self, image):
        x = self.patches(image)
        x = x + F.interpolate(self.places, paddle.shape(x)[2:], mode="bicubic")
        token = self.token.expand([paddle.shape(x)[0], -1, -1])
        x = self.block(paddle.concat([token, x.flatten(2).transpose([0, 2, 1])], 1))
        return self.head(x[:, 0])


class Swin(nn.Layer):
    """Attention in shifted windows, then merged patches."""

    def __init__(self):
        super().__init__()
        self.stem, self.qkv, self.merge = nn.Linear(3, 4), nn.Linear(4, 12), nn.Linear(16, 4)
        self.table = self.create_parameter([49, 2])
        grid = paddle.stack(paddle.meshgrid(paddle.arange(4), paddle.arange(4))).flatten(1)
        gaps = grid[:, :, None] - grid[:, None, :] + 3
        self.register_buffer("index", gaps[0] * 7 + gaps[1])

    def windows(self, x):
        x = x.reshape([-1, 2, 4, 2, 4, x.shape[-1]]).transpose([0, 1, 3, 2, 4, 5])
        return x.reshape([-1, 16, x.shape[-1]])

    def forward(self, image):
        x = paddle.roll(self.stem(image.transpose([0, 2, 3, 1])), (-2, -2), (1, 2))
        regions = paddle.zeros([1, 8, 8, 1])
        regions[:, 6:, :, :] = 1
        regions[:, :, 6:, :] += 2
        regions = self.windows(regions).squeeze(-1)
        mask = (regions.unsqueeze(1) != regions.unsqueeze(2)).astype("float32") * -100
        qkv = self.qkv(self.windows(x)).reshape([-1, 16, 3, 2, 2]).transpose([2, 0, 3, 1, 4])
        bias = paddle.index_select(self.table, self.index.flatten()).reshape([16, 16, 2])
        scores = qkv[0] @ qkv[1].transpose([0, 1, 3, 2]) + bias.transpose([2, 0, 1])
        scores = scores.reshape([-1, 4, 2, 16, 16]) + mask.unsqueeze(1).unsqueeze(0)
        x = (F.softmax(scores.reshape([-1, 2, 16, 16])) @ qkv[2]).transpose([0, 2, 1, 3])
        x = x.reshape([-1, 2, 2, 4, 4, 4]).transpose([0, 1, 3, 2, 4, 5]).reshape([-1, 8, 8, 4])
        x = paddle.roll(x, (2, 2), (1, 2))
        return self.merge(paddle.concat([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], -1))


class Diffusion(nn.Layer):
    """A U-Net that is told the time step."""

    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(8, 8), nn.Silu(), nn.Linear(8, 16))
        self.stem, self.down = nn.Conv2D(3, 8, 3, padding=1), nn.Conv2D(8, 8, 3, 2)
        self.norm, self.up = nn.GroupNorm(2, 8), nn.Upsample(scale_factor=2)
        self.head = nn.Conv2D(16, 3, 3, padding="same")

    def forward(self, image, steps):
        rates = paddle.exp(-math.log(100) * paddle.arange(4, dtype="float32") / 4)
        angles = steps[:, None].astype("float32") * rates[None]
        time = self.time(paddle.concat([angles.sin(), angles.cos()], -1))
        scale, shift = time[:, :, None, None].chunk(2, 1)
        skip = self.stem(image)
        x = F.silu(self.norm(self.down(F.pad(skip, [0, 1, 0, 1]))) * (1 + scale) + shift)
        return self.head(paddle.concat([self.up(x), skip], 1))


class Detector(nn.Layer):
    """Boxes from distributions over distances on a grid of anchors, and the best three of them."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2D(3, 4, 3, 2, 1), nn.Conv2D(12, 18, 1)

    def forward(self, image):
        x = F.hardswish(self.stem(image))
        x = paddle.concat([x, F.max_pool2d(x, 3, 1, 1), F.max_pool2d(x, 5, 1, 2)], 1)
        _, _, height, width = x.shape
        ys, xs = paddle.meshgrid(paddle.arange(height) + 0.5, paddle.arange(width) + 0.5)
        anchors = paddle.stack([xs, ys], -1).astype("float32").reshape([-1, 2])
        sides, classes = self.head(x).flatten(2).transpose([0, 2, 1]).split([16, 2], -1)
        sides = F.softmax(sides.reshape([0, 0, 4, 4])).matmul(paddle.linspace(0, 3, 4))
        boxes = paddle.concat([anchors - sides[..., :2], anchors + sides[..., 2:]], -1)
        scores, best = F.sigmoid(classes).max(-1).topk(3, 1)
        rows = paddle.arange(boxes.shape[0]).unsqueeze(-1).tile([1, 3])
        return paddle.gather_nd(boxes, paddle.stack([rows, best], -1)), scores


class Deformable(nn.Layer):
    def __init__(self):
        super().__init__()
        self.offsets, self.conv = nn.Conv2D(3, 27, 3, padding=1), DeformConv2D(3, 4, 3, padding=1)

    def forward(self, image):
        offsets, mask = self.offsets(image).split([18, 9], 1)
        return self.conv(image, offsets, F.sigmoid(mask))


class Quantiser(nn.Layer):
    """An autoencoder with a code book and a straight-through gradient."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Conv2D(3, 4, 4, 2, 1), nn.Conv2DTranspose(4, 3, 4, 2, 1)
        self.codes = nn.Embedding(6, 4)

    def forward(self, image):
        z = self.encode(image).transpose([0, 2, 3, 1])
        flat, book = z.reshape([-1, 4]), self.codes.weight
        gaps = (flat**2).sum(1, keepdim=True) + (book**2).sum(1) - 2 * flat @ book.t()
        near = self.codes(gaps.argmin(1)).reshape(paddle.shape(z))
        loss = F.mse_loss(near, z.detach()) + 0.25 * F.mse_loss(near.detach(), z)
        return self.decode((z + (near - z).detach()).transpose([0, 3, 1, 2])), loss


class Modulated(nn.Layer):
    """StyleGAN's convolution, whose weights each image scales."""

    def __init__(self):
        super().__init__()
        self.style, self.weight = nn.Linear(6, 3), self.create_parameter([4, 3, 3, 3])
        self.colours = nn.Sequential(nn.Conv2D(4, 12, 1), nn.PixelShuffle(2), nn.Tanh())

    def forward(self, image, code):
        style = self.style(code * paddle.rsqrt(paddle.mean(code * code, 1, keepdim=True) + 1e-8))
        sizes = (self.weight.unsqueeze(0) * style.reshape([-1, 1, 3, 1, 1])).pow(2).sum([2, 3, 4])
        x = F.conv2d(image * style.unsqueeze([2, 3]), self.weight, padding=1)
        return self.colours(F.leaky_relu(x * paddle.rsqrt(sizes + 1e-8).unsqueeze([2, 3]), 0.2))


class PointCloud(nn.Layer):
    """Convolution over the edges to each point's nearest neighbours."""

    def __init__(self):
        super().__init__()
        self.edges, self.head = nn.Sequential(nn.Conv2D(6, 8, 1), nn.ELU()), nn.Linear(16, 4)

    def forward(self, points):
        gaps = ((points.unsqueeze(2) - points.unsqueeze(1)) ** 2).sum(-1)
        near = gaps.topk(3, largest=False)[1]
        rows = paddle.arange(points.shape[0]).reshape([-1, 1, 1])
        centres = points.unsqueeze(2).expand([-1, -1, 3, -1])
        x = paddle.concat([points[rows, near] - centres, centres], -1).transpose([0, 3, 1, 2])
        x = self.edges(x).max(-1)
        return self.head(paddle.concat([x.max(-1), x.mean(-1)], 1))


CASES = {
    "vision_transformer": model(VisionTransformer, ANY_SIZE),
    "swin": model(Swin, IMAGE),
    "diffusion": model(Diffusion, ANY_SIZE, ids(50, "B")),
    "detector": model(Detector, ANY_SIZE),
    "deformable": model(Deformable, IMAGE),
    "quantiser": model(Quantiser, IMAGE),
    "modulated": model(Modulated, IMAGE, floats("B", 6)),
    "point_cloud": model(PointCloud, floats("B", 9, 3)),
}
