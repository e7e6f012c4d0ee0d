"""What training a Llama with Adam takes on a mesh, from its sizes alone. Nothing here uses distrt.

The counts are Megatron's (Shoeybi et al. 2019) and ZeRO's (Rajbhandari et al. 2020). Figures are in
bytes of float32, for one shard of one replica, summed over its stages unless their names say less.
"""

from typing import NamedTuple

_BYTES = 4
_WEIGHTS_IN_A_LAYER = 9


class Llama(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int

    @property
    def key_width(self):
        return self.width // self.heads * self.key_heads


class Run(NamedTuple):
    """A step of 1F1B with the optimizer's state sharded, and no fewer micro-batches than stages."""

    layers: tuple[float, ...]  # of each stage
    recompute: tuple[bool, ...]
    replicas: int
    shards: int
    microbatches: int  # of each replica
    tokens: int  # of each micro-batch


def expected(model, run):
    weights, hidden = _BYTES * _weights(model, run), _BYTES * run.tokens * model.width
    stages = len(run.layers)
    # Two in each layer and one after the embedding, in each direction, and again to recompute.
    repeated = sum(count for count, again in zip(run.layers, run.recompute, strict=True) if again)
    sums = 2 * (2 * model.layers + 1) + 2 * repeated
    in_flight = 1 if run.recompute[0] else stages
    kept = run.layers[0] * _kept_by_a_layer(model, run) + 2 * hidden  # its output, both ways
    return {
        "weights": weights,
        "gradients": weights,
        "moments": 2 * weights / run.replicas,
        "the first stage's activations": in_flight * kept,
        "all-reduced inside passes": sums * hidden * run.microbatches,
        "sent between stages": 2 * (stages - 1) * hidden * run.microbatches,
        "gradients summed": weights,
        "weights gathered": weights,
    }


def _weights(model, run):
    """The elements. Matrices and both tables are divided, and each shard has every norm."""
    layer = model.width * (2 * model.width + 2 * model.key_width + 3 * model.inner)
    divided = model.layers * layer + 2 * model.vocabulary * model.width
    return divided / run.shards + (2 * model.layers + 1) * model.width


def _kept_by_a_layer(model, run):
    """What goes into each norm and what comes out is whole.

    The queries, keys, values and heads' outputs are divided, and so are the gate, its activation,
    the other projection and their product.
    """
    divided = 2 * model.width + 2 * model.key_width + 4 * model.inner
    return _BYTES * run.tokens * (4 * model.width + divided / run.shards)


def compare(model, plan, length):
    """By name, the plan's figure and the expected one. Only its choices go into the latter."""
    stages = plan.stage_summaries
    layers = (sum("layers." in n for n in one.parameters) / _WEIGHTS_IN_A_LAYER for one in stages)
    run = Run(
        tuple(layers),
        tuple(one.recompute for one in stages),
        plan.replicas,
        plan.tensor_parallel,
        plan.microbatches,
        plan.rows // plan.replicas // plan.microbatches * length,
    )
    planned = _planned(plan)
    return {name: (planned[name], nbytes) for name, nbytes in expected(model, run).items()}


def _planned(plan):
    workers = {stage.worker for stage in plan.stage_summaries}

    def held(name):
        return sum(plan.buffers[worker][name] for worker in workers)

    def exchanged(in_passes, *exchanges):
        return sum(
            one.nbytes * len(workers.intersection(one.workers))
            for one in plan.collectives
            if one.in_passes == in_passes and one.exchange in exchanges
        )

    kept_in = "scratch" if plan.stage_summaries[0].recompute else "activations"
    return {
        "weights": held("weights"),
        "gradients": held("gradients"),
        "moments": held("moments"),
        "the first stage's activations": plan.buffers[0][kept_in],
        "all-reduced inside passes": exchanged(True, "all-reduce"),
        "sent between stages": sum(stage.sent_bytes for stage in plan.stage_summaries),
        "gradients summed": exchanged(False, "all-reduce", "reduce-scatter"),
        "weights gathered": exchanged(False, "all-gather"),
    }
