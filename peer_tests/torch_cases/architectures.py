"""Small models of transformers' architectures, with random weights and no dropout."""

import torch
import transformers

WIDTH, VOCABULARY = 32, 99
_SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size"], WIDTH),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size", "emb_dim"], WIDTH),
    **dict.fromkeys(["intermediate_size", "d_ff", "hidden_dim", "ffn_dim", "d_inner"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_key_value_heads"], 2),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["decoder_attention_heads", "num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "rotary_dim"], 8),
    **dict.fromkeys(["pad_token_id", "decoder_start_token_id"], 0),
    "bos_token_id": 1,
    "eos_token_id": 2,
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
    "sliding_window": 5,
    "image_size": 32,
}
_STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
_SPEECH = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [6, 3]}
_SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_SPEECH |= {"apply_spec_augment": False}
_WINDOWS = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
_SETTINGS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "t5": {"decoder_start_token_id": 0},
    "resnet": _STAGES,
    "convnext": _STAGES | {"num_stages": 4},
    "convnextv2": _STAGES | {"num_stages": 4},
    "poolformer": _STAGES,
    "regnet": _STAGES | {"groups_width": 8},
    "segformer": _STAGES | {"num_attention_heads": [1, 2, 2, 4]},
    "swin": _WINDOWS,
    "swinv2": _WINDOWS,
    "mobilenet_v2": {"depth_multiplier": 0.25, "image_size": 64},
    "wav2vec2": _SPEECH,
    "hubert": _SPEECH,
    "whisper": {"max_source_positions": 10, "num_mel_bins": 6, "begin_suppress_tokens": None},
}


def _text(rows, length):
    """Rows of unequal length, padded at the end."""
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 3
    ids = torch.randint(3, VOCABULARY, (rows, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def _pairs(rows, length):
    return _text(rows, length) | {"labels": _text(rows, length - 2)["labels"]}


def _images(rows, length, size=32):
    return {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.arange(rows) % 2}


KINDS = {
    "AutoModelForCausalLM": (
        _text,
        """gpt2 llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 opt gpt_neo gpt_neox
        gptj bloom falcon gpt_bigcode olmo2 stablelm starcoder2 granite cohere mpt mixtral mamba""",
    ),
    "AutoModelForMaskedLM": (
        _text,
        """distilbert bert roberta albert electra deberta deberta-v2 mpnet modernbert mobilebert
        roformer convbert""",
    ),
    "AutoModelForSeq2SeqLM": (_pairs, "t5 mt5 bart mbart marian pegasus m2m_100"),
    "AutoModelForImageClassification": (
        _images,
        """resnet vit beit dinov2 swin swinv2 convnext convnextv2 poolformer regnet segformer
        mobilenet_v2""",
    ),
    "AutoModelForMaskedImageModeling": (
        lambda rows, length: {"pixel_values": torch.randn(rows, 3, 32, 32)},
        "deit",
    ),
    "AutoModel": (
        lambda rows, length: {"input_values": torch.randn(rows, 20 * length)},
        "wav2vec2 hubert",
    ),
    "AutoModelForSpeechSeq2Seq": (
        lambda rows, length: {
            "input_features": torch.randn(rows, 6, 20),
            "labels": _text(rows, length)["labels"],
        },
        "whisper",
    ),
}
ARCHITECTURES = {name: kind for kind, (_, names) in KINDS.items() for name in names.split()}


def build(name):
    """The module, and a function of rows and length that makes its keyword inputs."""
    torch.manual_seed(0)
    default = transformers.AutoConfig.for_model(name)
    stored = default.to_dict()
    settings = {
        field: value
        for key, value in _SMALL.items()
        if (field := default.attribute_map.get(key, key)) in stored
    }
    settings |= {
        key: 0.0 for key, value in stored.items() if "drop" in key and isinstance(value, float)
    }
    config = transformers.AutoConfig.for_model(name, **settings | _SETTINGS.get(name, {}))
    module = getattr(transformers, ARCHITECTURES[name]).from_config(config).eval()
    return module, KINDS[ARCHITECTURES[name]][0]
