"""One member of each family in paddle.vision.models, on small images."""

from dataclasses import replace

from paddle.vision import models

from paddle_cases.case import floats, model

SIDES = {
    "alexnet": 224,
    "densenet121": 64,
    "googlenet": 224,
    "inception_v3": 96,
    "mobilenet_v1": 64,
    "mobilenet_v2": 64,
    "mobilenet_v3_large": 64,
    "mobilenet_v3_small": 64,
    "resnet18": 64,
    "resnet50": 64,
    "resnext50_32x4d": 64,
    "shufflenet_v2_swish": 64,
    "shufflenet_v2_x0_5": 64,
    "squeezenet1_0": 64,
    "squeezenet1_1": 64,
    "vgg11": 32,
    "wide_resnet50_2": 32,
}


def family(name, dtype, tolerance):
    def build():
        network = getattr(models, name)(num_classes=10)
        network.to(dtype=dtype)
        return network

    image = replace(floats("B", 3, SIDES[name], SIDES[name]), dtype=dtype)
    return model(build, image, tolerance=tolerance)


# In float32, rounding puts a few of a deep network's activations on the other side of a ReLU or a
# maximum, which moves the gradients by a percent. In float64 it does not.
CASES = {
    "lenet": model(models.LeNet, floats("B", 1, 28, 28)),
    **{name: family(name, "float32", 0.1) for name in SIDES},
    **{f"{name}_float64": family(name, "float64", 1e-5) for name in SIDES},
}
