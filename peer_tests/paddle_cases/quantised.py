"""Quantisation after training and during it, before and after conversion."""

import paddle
from paddle import nn
from paddle.nn.quant.format import LinearDequanter, LinearQuanter
from paddle.nn.quant.quant_layers import MovingAverageAbsMaxScale, QuantizedConv2D, QuantizedLinear
from paddle.quantization import PTQ, QAT, QuantConfig
from paddle.quantization.observers import AbsmaxObserver
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

from paddle_cases.case import floats, layer

IMAGE = floats(5, 4, 8, 9)  # Paddle 3 exports a converted model only at fixed sizes


def calibrated(network):
    for _ in range(3):
        network(paddle.randn([5, 4, 8, 9]))
    return network


def quantised(method, quanter, converted=True):
    network = nn.Sequential(nn.Conv2D(4, 3, 3), nn.ReLU(), nn.Linear(7, 2))
    if method is PTQ:
        network.eval()
    scheme = method(QuantConfig(activation=quanter, weight=quanter))
    network = calibrated(scheme.quantize(network))
    for part in network.sublayers():
        if hasattr(part, "zero_points") and part.zero_points() is None:
            part.zero_points = lambda: 0.0  # Paddle 3.3.1 cannot convert its own quanters otherwise
    return scheme.convert(network) if converted else network


def quantised_layers():
    options = {"activation_quantize_type": "moving_average_abs_max"}
    conv = QuantizedConv2D(
        nn.Conv2D(4, 3, 3), weight_quantize_type="channel_wise_abs_max", **options
    )
    return calibrated(
        nn.Sequential(conv, MovingAverageAbsMaxScale(), QuantizedLinear(nn.Linear(7, 2), **options))
    )


def round_trip(scales, **options):
    parts = (kind(scales, 0.0, **options) for kind in (LinearQuanter, LinearDequanter))
    return nn.Sequential(*parts)


CASES = {
    "aware": layer(lambda: quantised(QAT, FakeQuanterWithAbsMaxObserver(), False), IMAGE),
    "aware_converted": layer(lambda: quantised(QAT, FakeQuanterWithAbsMaxObserver()), IMAGE),
    "after_training": layer(lambda: quantised(PTQ, AbsmaxObserver()), IMAGE),
    "four_bits": layer(lambda: quantised(PTQ, AbsmaxObserver(quant_bits=4)), IMAGE),
    "by_channel": layer(lambda: round_trip([1.0, 2.0, 0.5, 3.0], quant_axis=1), IMAGE),
    "float8": layer(lambda: round_trip(2.0, bit_length=(4, 3)), IMAGE),
    "quantised_layers": layer(quantised_layers, IMAGE),
}
