"""Shrink any configuration of transformers, keeping one layer of each kind and no randomness."""

import copy
import dataclasses
import re

import transformers

WIDTH, VOCABULARY = 32, 99
IMAGE_TOKEN = VOCABULARY - 1  # the ids above `PLAIN_TOKENS` are kept for such markers
PLAIN_TOKENS = 90

_SIZES = {
    WIDTH: """hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size
        emb_dim embedding_dim hidden_size_global input_embedding_size output_embedding_size
        lru_width out_hidden_size projector_input_dim projector_output_dim vision_output_dim
        adapter_out_dim backbone_hidden_size projection_dim attention_hidden_size embed_dim
        encoder_hidden_size output_channels adapter_in_dim adapter_input_size""",
    48: """intermediate_size d_ff hidden_dim ffn_dim d_inner encoder_ffn_dim decoder_ffn_dim dff
        dim_ff ffn_hidden_size feed_forward_size dense_intermediate_size intermediate_size_mlp
        first_dense_intermediate_size mlp_only_intermediate_size mlp_dim""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank
        expert_ffn_hidden_size q_lora_rank o_lora_rank router_hidden_size mamba_d_head
        mamba_head_dim hidden_size_per_layer_input ple_embed_dim prompt_mid_dim
        pronunciation_embed_dim shape_embed_dim num_position_embeddings""",
    # An indexer sums rectified scores, and with few heads many tie at zero for its choice of keys.
    24: "index_n_heads indexer_n_heads index_num_heads",
    8: """head_dim d_kv d_head rotary_dim dim_head kv_channels attention_head_size v_head_dim
        qk_nope_head_dim qk_rope_head_dim linear_head_dim linear_key_head_dim swa_head_dim
        linear_value_head_dim index_head_dim indexer_head_dim mamba_d_state ssm_state_size
        state_size adapter_rank laurel_rank hc_lowrank loop_gate_rank global_head_dim patch_size
        ffn_round_up_to_multiple_of block_multiple_of make_ngram_vocab_size_divisible_by
        chunk_size mamba_chunk_size""",
    5: "sliding_window sliding_window_size attention_window_size attention_chunk_size",
    4: """num_attention_heads encoder_attention_heads decoder_attention_heads n_head n_heads
        num_heads attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        num_encoder_attention_heads num_decoder_attention_heads linear_num_value_heads
        linear_num_heads mamba_n_heads mamba_num_heads swa_num_attention_heads index_topk
        mamba_dt_rank time_step_rank zero_expert_num prompt_length""",
    2: """num_hidden_layers num_layers n_layer n_layers num_decoder_layers num_encoder_layers depth
        encoder_layers decoder_layers num_key_value_heads swa_num_key_value_heads num_blocks
        num_experts_per_tok num_experts_per_token moe_k moe_topk linear_num_key_heads n_group
        num_expert_group n_groups o_groups
        hc_sinkhorn_iters heads_per_ngram split_ngram_parts eos_token_id""",
    1: "topk_group bos_token_id first_k_dense_replace num_dense_layers",
    0: "pad_token_id decoder_start_token_id num_kv_shared_layers",
    64: "max_position_embeddings n_positions n_ctx max_seq_len",
    VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size
        ngram_vocab_size_base encoder_hash_byte_group_vocab shape_vocab_size
        pronunciation_vocab_size""",
    IMAGE_TOKEN: "image_token_id image_token_index",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()} | {"image_size": 32}
# These matter even where the default leaves them to be derived, or turns a feature off.
_ALWAYS = """num_experts num_local_experts n_routed_experts num_experts_per_tok num_key_value_heads
    pad_token_id intermediate_size"""
_RANDOM = re.compile("drop|jitter|noise")
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_HALVES = ("num_encoder_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")


def tiny_config(model_type, repeats=1, **settings):
    """The layers come `repeats` times. A nested configuration has a dict of its own settings."""
    try:
        default = transformers.AutoConfig.for_model(model_type)
    except Exception:  # some defaults contradict each other
        default = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    return _shrunk(default, copy.deepcopy(settings), repeats)


def _shrunk(config, settings, repeats):
    stored, chosen = vars(config), {}
    for field in dataclasses.fields(config):
        key, value = field.name, stored.get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            chosen[key] = _shrunk(value, settings.pop(key, {}), repeats)
        elif field.default is None and key not in _ALWAYS.split():
            continue
        elif key in _SMALL:
            chosen[key] = _SMALL[key] * (repeats if key in (*_DEPTHS, *_HALVES) else 1)
        elif _RANDOM.search(key) and isinstance(value, float):
            chosen[key] = 0.0
        elif re.search("_token_(id|index)$", key) and isinstance(value, int):
            chosen[key] = min(value, PLAIN_TOKENS + len(key) % 8)
        elif key in stored:
            chosen[key] = value
    if "kv_lora_rank" in stored:  # latent attention has as many keys as queries
        chosen |= {key: 4 for key in chosen if key.endswith("num_key_value_heads")}
    return type(config)(**chosen | _few_layers(config, repeats) | settings)


def _few_layers(config, repeats):
    """The depth, and every list that has an item for each layer."""
    key = next((key for key in _DEPTHS if key in vars(config)), None)
    lists = {
        field.name: value
        for field in dataclasses.fields(config)
        if isinstance(value := vars(config).get(field.name), list)
        and len(value) == getattr(config, key or "num_hidden_layers", None)
    }
    kinds = [value for name, value in lists.items() if re.search("type|rope", name)]
    if not kinds:
        return {}
    kept = sorted({value.index(kind) for value in kinds for kind in value} | {0})
    kept = (kept if len(kept) > 1 else [0, 1]) * repeats
    cut = {name: [value[at] for at in kept] for name, value in lists.items()}
    cut |= {name: [_SMALL[name]] * len(kept) for name in cut if name in _SMALL}
    return cut | ({key: len(kept)} if key else {})
