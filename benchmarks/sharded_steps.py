"""Time a step on two one-thread workers, beside torch's FSDP2 and its tensor parallelism on gloo.

Both sides compute in float32 from the same weights and batch, with AdamW, fused in torch. Their
losses must agree, and so must the first gradient's norm, since AdamW would hide a wrong scale.
"""

import numpy as np
import sharded_peers
from ours import one_cluster
from rows import row, take_turns
from sharded_llama import BATCH, open_pipeline, saved_model

TURNS, TARGET = 4, 1.2
CONTESTS = {
    "FSDP2": ("2 replicas with sharded state", {"replicas": 2, "shard_optimizer": True}),
    "tensor parallelism": ("2 shards", {"tensor_parallel": 2}),
}


def contest(folder, peer, settings):
    """Each side's seconds, and whether the peer was tuned, for the form that suits it better."""
    forms, ours = [], []
    with open_pipeline(folder, **settings) as pipeline:
        print(pipeline.plan(BATCH))
        for tuned in (False, True):
            with sharded_peers.started(peer, folder, tuned) as peer_step:
                seconds, results = take_turns(lambda: pipeline.train_step(BATCH), peer_step, TURNS)
            ours, theirs = ours or results[0], results[1]  # each form starts from the first weights
            losses = [one.loss for one in ours], [one["loss"] for one in theirs]
            np.testing.assert_allclose(*losses, rtol=0, atol=1e-3)
            np.testing.assert_allclose(ours[0].grad_norm, theirs[0]["norm"], rtol=1e-4)
            print(f"{peer}, {tuned=}: {seconds} s; losses {losses}")
            forms.append((seconds, tuned))
    return min(forms, key=lambda form: form[0][1] / form[0][0])


if __name__ == "__main__":
    with saved_model(__doc__) as (folder, model), one_cluster():
        for peer, (mesh, settings) in CONTESTS.items():
            seconds, tuned = contest(folder, peer, settings)
            note = f"peer: {'tuned' if tuned else 'default'}"
            print(row(f"{model}, {mesh}", f"torch's {peer} on gloo", seconds, TARGET, note=note))
