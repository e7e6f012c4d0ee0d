"""The two sides of `gpu.py --generate`: greedy generation by a random Llama in bfloat16.

A step is a whole call, from the prompts on the host to the new tokens there. Its loss is that of
the first new tokens, since later ones may part at a near tie.
"""

import ml_dtypes
import numpy as np

EPSILON, THETA = 1e-5, 10_000.0


def add_arguments(parser):
    parser.add_argument("--generate", action="store_true", help="generate with a Llama instead")
    parser.add_argument("--new-tokens", type=int, default=128, help="for each of its prompts")


def key_heads(size):
    return max(1, size.heads // 4)


def initial_weights(size):
    """Under transformers' names. The output layer is the embedding."""
    random, width = np.random.default_rng(0), size.width
    keys = width // size.heads * key_heads(size)
    matrices = {"self_attn.q": (width, width), "self_attn.o": (width, width)}
    matrices |= {"self_attn.k": (keys, width), "self_attn.v": (keys, width)}
    matrices |= {"mlp.gate": (4 * width, width), "mlp.up": (4 * width, width)}
    matrices |= {"mlp.down": (width, 4 * width)}
    shapes = {"embed_tokens": (size.vocabulary, width), "norm": (width,)}
    for layer in range(size.layers):
        shapes |= {f"layers.{layer}.{name}_proj": shape for name, shape in matrices.items()}
        shapes |= {f"layers.{layer}.{n}_layernorm": (width,) for n in ("input", "post_attention")}

    def weight(shape):
        values = 0.02 * random.standard_normal(shape, np.float32) + (len(shape) == 1)
        return values.astype(ml_dtypes.bfloat16)

    return {f"{name}.weight": weight(shape) for name, shape in shapes.items()}


def prompts(size):
    return np.random.default_rng(1).integers(size.vocabulary, size=(size.batch, size.length))


def llama(size, weights, ids):
    from distrt import ops

    (batch, length), dim = ids.shape, size.width // size.heads
    angles = np.tile(np.outer(np.arange(length), THETA ** -(np.arange(0, dim, 2) / dim)), 2)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def wide(name):
        return weights[f"{name}.weight"].astype(np.float32)

    def linear(name, x):
        return x @ wide(f"{name}_proj").T

    def heads(name, x):
        return linear(name, x).reshape(batch, length, -1, dim).swapaxes(1, 2)

    def rotated(x):
        return x * cos + ops.concat([-x[..., dim // 2 :], x[..., : dim // 2]], -1) * sin

    x = ops.embedding(ids, wide("embed_tokens"))
    for layer in (f"layers.{number}" for number in range(size.layers)):
        h = ops.rms_norm(x, wide(f"{layer}.input_layernorm"), EPSILON)
        q, k, v = (heads(f"{layer}.self_attn.{name}", h) for name in "qkv")
        k, v = (ops.repeat(one, size.heads // key_heads(size), 1) for one in (rotated(k), v))
        mixed = ops.attention(rotated(q), k, v, causal=True).swapaxes(1, 2).reshape(x.shape)
        x = x + linear(f"{layer}.self_attn.o", mixed)
        h = ops.rms_norm(x, wide(f"{layer}.post_attention_layernorm"), EPSILON)
        gated = ops.silu(linear(f"{layer}.mlp.gate", h)) * linear(f"{layer}.mlp.up", h)
        x = x + linear(f"{layer}.mlp.down", gated)
    return ops.rms_norm(x, wide("norm"), EPSILON) @ wide("embed_tokens").T


def time_distrt(size, timed):
    import distrt

    layer = distrt.trace(lambda weights, ids: llama(size, weights, ids), initial_weights(size))
    ids = prompts(size).tolist()

    def step():
        completions = pipeline.generate(ids, max_new_tokens=size.new_tokens, stop=[])
        return -float(np.mean([one.logprobs[0] for one in completions]))

    settings = {"stages": 1, "cluster": "inprocess", "precision": "bfloat16"}
    with distrt.Pipeline(layer, device=size.device, **settings) as pipeline:
        return {**timed(size, step), "bytes": pipeline.workers[0].peak_bytes}


def time_torch(size, timed):
    import torch
    import transformers

    device = "cuda" if size.device == "gpu" else "cpu"
    config = transformers.LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=4 * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=key_heads(size),
        rms_norm_eps=EPSILON,
        rope_theta=THETA,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    arrays = initial_weights(size).items()
    model.model.load_state_dict(
        {n: torch.tensor(w.view("i2")).view(model.dtype) for n, w in arrays}
    )
    ids = torch.from_numpy(prompts(size))

    def step():
        result = model.generate(
            ids.to(device),
            attention_mask=torch.ones_like(ids, device=device),
            max_new_tokens=size.new_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert result.sequences.cpu().shape[1] == size.length + size.new_tokens
        return -result.logits[0].log_softmax(1).amax(1).mean().item()

    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    return {**timed(size, step), "device": card, "bytes": torch.cuda.max_memory_allocated()}
