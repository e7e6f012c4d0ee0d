"""Models of transformers need no wrapper: outputs and gradients are torch's, on two stages."""

import pytest

import distrt
from peer_tests.torch_cases.architectures import ARCHITECTURES, build
from peer_tests.torch_cases.compare import assert_same_gradients, assert_same_outputs

# Batch norm in train mode.
COUPLED = {"resnet", "regnet", "mobilenet_v2"}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_runs_and_trains_at_other_sizes_than_the_example(name):
    module, inputs = build(name)
    layer = distrt.from_torch(module, inputs(rows=2, length=8))
    assert_same_outputs(layer, module, inputs(rows=3, length=11))
    assert_same_gradients(
        layer.train(),
        module.train(),
        inputs(rows=4, length=9),
        stages=2,
        microbatches=1 if name in COUPLED else 3,
    )
