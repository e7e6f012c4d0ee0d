"""An identity op that calls back, to watch or disturb a step from inside."""

import itertools

import distrt
from distrt import ops

_NUMBERS = itertools.count()


def hook(forward=None, backward=None, differentiable=True):
    """Returns a function of a traced value. The callbacks get the rows that pass."""
    name = f"hook{next(_NUMBERS)}"

    def passing(callback):
        def kernel(x):
            if callback:
                callback(x)
            return [x.copy()]

        return kernel

    builder = distrt.OpMetaInfoBuilder(name).inputs(["X"]).outputs(["Y"])
    builder.set_kernel_fn(passing(forward)).set_rowwise()
    if differentiable:
        gradient = builder.set_backward_op(f"{name}_grad").inputs(["Y@GRAD"]).outputs(["X@GRAD"])
        gradient.set_kernel_fn(passing(backward))
    distrt.register_all_custom_operator()
    return lambda x: ops.custom(name, x)
