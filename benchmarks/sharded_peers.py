"""Train the Llama of sharded_llama.py on two one-thread torch processes that gloo joins.

Each process takes a step for every line that it reads, and prints the loss as JSON.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import peers
import torch
import torch.distributed as dist
from distilgpt2 import use_onednn
from sharded_llama import IDS, LEARNING_RATE
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel
from transformers import AutoModelForCausalLM

RANKS = 2


def with_fsdp(module, mesh):
    """Gives this rank's rows. The weights stay whole from the forward pass to the backward one."""
    if peers.is_tuned():
        use_onednn(module)
    for part in (*module.model.layers, module):
        fully_shard(part, mesh=mesh, reshard_after_forward=False)
        part.set_force_sum_reduction_for_comms(True)  # gloo cannot be trusted to average
    return torch.from_numpy(IDS).chunk(RANKS)[mesh.get_rank()]


def with_tensor_parallel(module, mesh):
    """Megatron's plan, with two all-reduces for a block in each direction. Gives all the rows."""
    # Without these, each projection would sum its input's gradient by an all-reduce of its own.
    whole = {"hidden_states": Replicate()}
    plan = {
        "model.layers.*.self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole
        ),
        "model.layers.*.mlp": parallel.PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Replicate()
        ),
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate()),
        "lm_head": parallel.ColwiseParallel(use_local_output=False),
    }
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
        plan[f"model.layers.*.{name}_proj"] = parallel.ColwiseParallel()
    for name in ("self_attn.o", "mlp.down"):
        plan[f"model.layers.*.{name}_proj"] = parallel.RowwiseParallel()
    parallel.parallelize_module(module, mesh, plan)
    module.lm_head.weight = module.model.embed_tokens.weight
    if peers.is_tuned():
        for one in module.modules():
            if isinstance(one, torch.nn.Linear):
                one.forward = partial(local_product, peers.onednn_linear(), one.weight)
    return torch.from_numpy(IDS)


def local_product(linear, weight, x):
    """oneDNN's product knows nothing of distributed tensors."""
    by_columns = weight.placements == (Shard(0),)
    own = x.to_local(grad_placements=[Partial()] if by_columns else None)
    layout = Shard(x.ndim - 1) if by_columns else Partial()
    return DTensor.from_local(linear(own, weight.to_local(), None), x.device_mesh, [layout])


def whole_norm(gradient):
    norm = gradient.double().norm()
    return (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()


def serve(kind, folder, rendezvous, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=int(rank), world_size=RANKS)
    module = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    divide, context = KINDS[kind]
    ids = divide(module, init_device_mesh("cpu", (RANKS,)))
    labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()
    # One fused update cannot take both distributed tensors and plain ones.
    groups = {}
    for weight in module.parameters():
        groups.setdefault(type(weight), []).append(weight)
    groups = [{"params": group} for group in groups.values()]
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE, fused=True)
    for step, _ in enumerate(sys.stdin):
        with context():
            logits = module(input_ids=ids, use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels)
            del logits
            loss.backward()
        result = {"loss": loss.item()}
        if step == 0:  # which is never timed
            result["norm"] = sum(whole_norm(one.grad) ** 2 for one in module.parameters()) ** 0.5
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps(result), flush=True)
    dist.destroy_process_group()


@contextlib.contextmanager
def started(kind, folder, tuned):
    """A function that takes one step, and gives the mean of the ranks' results."""
    plain = {name: value for name, value in os.environ.items() if name not in peers.TUNED}
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options["env"] = plain | variables | (peers.TUNED if tuned else {})

    def step():
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        lines = [rank.stdout.readline() for rank in ranks]
        if not all(lines):
            raise SystemExit(f"a rank of {kind} failed; its traceback is above")
        results = list(map(json.loads, lines))
        return {key: sum(one[key] for one in results) / RANKS for key in results[0]}

    with tempfile.TemporaryDirectory() as meeting, contextlib.ExitStack() as stack:
        command = [sys.executable, __file__, kind, folder, Path(meeting, "store").as_uri()]
        ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(RANKS)]
        for rank in ranks:
            stack.enter_context(rank)
            stack.callback(rank.kill)
        yield step


KINDS = {
    "FSDP2": (with_fsdp, contextlib.nullcontext),
    "tensor parallelism": (with_tensor_parallel, parallel.loss_parallel),
}

if __name__ == "__main__":
    serve(*sys.argv[1:])
