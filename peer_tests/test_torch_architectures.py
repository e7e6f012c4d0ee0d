"""Models of transformers need no wrapper: outputs and gradients are torch's, on two stages."""

import pytest

import distrt
from distrt.errors import BatchCoupledError
from peer_tests.torch_cases.architectures import CAUSAL, OTHERS, build
from peer_tests.torch_cases.compare import assert_same_gradients


@pytest.mark.parametrize("name", [*CAUSAL, *OTHERS])
def test_an_architecture_trains_at_other_sizes_than_the_example(name):
    module, inputs = build(name)
    layer = distrt.from_torch(module.train(), inputs(rows=2, length=8))
    batch = inputs(rows=4, length=9)
    try:
        assert_same_gradients(layer, module, batch, stages=2, microbatches=3)
    except BatchCoupledError:
        assert_same_gradients(layer, module, batch, stages=2, microbatches=1)
