"""What some model types need, beyond the general shrinking, to make sense at a tiny size."""

from peer_tests.torch_cases.tiny import WIDTH

_STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
_SPEECH = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [6, 3]}
_SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_SPEECH |= {"apply_spec_augment": False}
_WINDOWS = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
_WINDOWS |= {"patch_size": 4}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXER = {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_SECTIONS = _ROPE | {"mrope_section": [2, 1, 1]}
_DRAFT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "global_head_dim": 8}
_LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 16, "head_dim": 16}
_LATENT |= {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
_SLIDING = {f"swa_{key}": size for key, size in _LATENT.items()}

SETTINGS = {
    "aya_vision": {"alignment_intermediate_size": 16},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "convnext": _STAGES | {"num_stages": 4, "patch_size": 4},
    "convnextv2": _STAGES | {"num_stages": 4, "patch_size": 4},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"text_config": _SLIDING},
    "dots3_note_text": _SLIDING,
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4_assistant": {"text_config": _DRAFT},
    "gemma4_unified_assistant": {"text_config": _DRAFT},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "granitemoehybrid": _HYBRID,
    "hubert": _SPEECH,
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "head_dim": 16,
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
        "index_compression": 2,
        "index_num_heads": 2,
        "index_pool_size": 8,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"vision_config": {"intermediate_size": 4 * WIDTH}},
    "llava_next": {"image_grid_pinpoints": [[32, 32]]},
    "longformer": {"attention_window": 4},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "mobilenet_v2": {"depth_multiplier": 0.25, "output_stride": 8, "hidden_act": "silu"},
    "musicgen": {"decoder": {"num_codebooks": 2}},
    "musicgen_melody": {"decoder": {"num_codebooks": 2}},
    "phi4_multimodal": {
        "audio_config": dict.fromkeys(
            ["nemo_conv_channels", "ext_pw_out_channel", "depthwise_separable_out_channel"], WIDTH
        )
    },
    "poolformer": _STAGES,
    "qwen2_vl": {"text_config": {"rope_parameters": _SECTIONS}},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "is_decoder": True,
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
        "local_attn_chunk_length": 16,
    },
    "regnet": _STAGES | {"groups_width": 8},
    "resnet": _STAGES,
    "segformer": _STAGES | {"num_attention_heads": [1, 2, 2, 4]},
    "swin": _WINDOWS,
    "swinv2": _WINDOWS,
    "t5": {"decoder_start_token_id": 0},
    "wav2vec2": _SPEECH,
    "wavlm": _SPEECH,
    "whisper": {"max_source_positions": 10, "num_mel_bins": 6, "begin_suppress_tokens": None},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "yolos": {"image_size": [32, 32], "num_detection_tokens": 3},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zaya": {"num_experts_per_tok": 1},
}
