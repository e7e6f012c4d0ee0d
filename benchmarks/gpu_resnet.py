"""The two sides of `gpu.py --resnet`: a ResNet-50 training step in bfloat16.

Both use SGD with momentum. PyTorch gets autocast, channels last, its fused SGD, and cuDNN's timed
choice of algorithms, which need not be repeatable as distrt's are.
"""

import numpy as np

SETTINGS = {"lr": 1e-3, "momentum": 0.9}
CLASSES = 1000
STATISTICS = "mean", "variance"


def add_arguments(parser):
    parser.add_argument("--resnet", action="store_true", help="train ResNet-50 instead")
    parser.add_argument("--image", type=int, default=224, help="the side of ResNet's images")
    parser.add_argument("--channels", type=int, default=64, help="of ResNet's first layer")
    parser.add_argument("--blocks", type=int, nargs="+", default=[3, 4, 6, 3], help="of ResNet")


def blocks(size):
    """The name, input channels, inner channels and stride of each (He et al. 2016, table 1)."""
    inputs = size.channels
    for stage, count in enumerate(size.blocks):
        inner = size.channels * 2**stage
        for block in range(count):
            yield f"{stage}.{block}", inputs, inner, 2 if stage and not block else 1
            inputs = 4 * inner


def initial_weights(size):
    random, weights = np.random.default_rng(0), {}

    def layer(name, inputs, outputs, kernel, gain=1):
        filters = random.standard_normal((outputs, inputs, kernel, kernel), np.float32)
        weights[f"{name}.filters"] = filters * (2 / inputs) ** 0.5 / kernel
        for part, value in {"weight": gain, "bias": 0, "mean": 0, "variance": 1}.items():
            weights[f"{name}.{part}"] = np.full(outputs, value, np.float32)

    layer("stem", 3, size.channels, 7)
    for name, inputs, inner, _ in blocks(size):
        layer(f"{name}.down", inputs, inner, 1)
        layer(f"{name}.mix", inner, inner, 3)
        layer(f"{name}.up", inner, 4 * inner, 1, gain=0.25)  # or rounding would part the two sides
        if inputs != 4 * inner:
            layer(f"{name}.skip", inputs, 4 * inner, 1)
    weights["head.weight"] = 0.01 * random.standard_normal((4 * inner, CLASSES), np.float32)
    weights["head.bias"] = np.zeros(CLASSES, np.float32)
    return weights


def resnet(size, weights, x, *, conv, norm, relu, pool):
    """In whichever framework the keywords come from."""

    def layer(name, x, stride=1):
        filters = weights[f"{name}.filters"]
        y = conv(x, filters, None, stride, filters.shape[-1] // 2)
        return norm(y, *(weights[f"{name}.{part}"] for part in (*STATISTICS, "weight", "bias")))

    x = pool(relu(layer("stem", x, 2)), 3, 2, 1)
    for name, inputs, inner, stride in blocks(size):
        y = relu(layer(f"{name}.mix", relu(layer(f"{name}.down", x)), stride))
        skipped = x if inputs == 4 * inner else layer(f"{name}.skip", x, stride)
        x = relu(layer(f"{name}.up", y) + skipped)
    return x.mean((2, 3)) @ weights["head.weight"] + weights["head.bias"]


def batch(size):
    random = np.random.default_rng(1)
    images = random.standard_normal((size.batch, 3, size.image, size.image), np.float32)
    return images, random.integers(CLASSES, size=size.batch)


def time_distrt(size, timed):
    import distrt
    from distrt import ops

    functions = {
        "conv": ops.conv2d,
        "norm": lambda *operands: ops.batch_norm(*operands, unbiased=True),
        "relu": ops.relu,
        "pool": ops.max_pool2d,
    }
    layer = distrt.trace(lambda w, x: resnet(size, w, x, **functions), initial_weights(size))
    images, labels = batch(size)
    with distrt.Pipeline(
        layer,
        loss=ops.cross_entropy,
        optimizer=distrt.optim.SGD(layer.parameters(), **SETTINGS),
        stages=1,
        microbatches=1,
        cluster="inprocess",
        device=size.device,
        precision="bfloat16",
    ) as pipeline:
        result = timed(size, lambda: pipeline.train_step(images, labels).loss)
        return {**result, "bytes": pipeline.workers[0].peak_bytes}


def time_torch(size, timed):
    import torch
    from torch.nn import functional

    device = "cuda" if size.device == "gpu" else "cpu"
    torch.backends.cudnn.benchmark = True

    def placed(array):
        tensor = torch.from_numpy(array).to(device)
        return tensor.contiguous(memory_format=torch.channels_last) if array.ndim == 4 else tensor

    arrays = initial_weights(size)
    weights = {n: placed(w).requires_grad_(not n.endswith(STATISTICS)) for n, w in arrays.items()}
    trained = [w for w in weights.values() if w.requires_grad]
    optimizer = torch.optim.SGD(trained, fused=True, **SETTINGS)
    functions = {
        "conv": functional.conv2d,
        "norm": lambda *operands: functional.batch_norm(*operands, training=True),
        "relu": functional.relu_,
        "pool": functional.max_pool2d,
    }
    on_host = batch(size)

    def step():
        images, labels = map(placed, on_host)
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(resnet(size, weights, images, **functions), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    return {**timed(size, step), "device": card, "bytes": torch.cuda.max_memory_allocated()}
