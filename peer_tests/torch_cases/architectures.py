"""Tiny models of transformers' architectures, with random weights and no dropout.

A causal language model goes by its type, and any other by its type and its task.
"""

import functools

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from peer_tests.torch_cases.tiny import IMAGE_TOKEN, PLAIN_TOKENS, WIDTH, tiny_config
from peer_tests.torch_cases.tiny_settings import SETTINGS


def _text(rows, length):
    """Rows of unequal length, padded at the end."""
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 3
    ids = torch.randint(3, PLAIN_TOKENS, (rows, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def _pairs(rows, length):
    return _text(rows, length) | {"labels": _text(rows, length - 2)["labels"]}


def _pixels(rows, length):
    return {"pixel_values": torch.randn(rows, 3, 32, 32)}


def _images(rows, length):
    return _pixels(rows, length) | {"labels": torch.arange(rows) % 2}


def _marked(rows, length, tokens):
    """Text in which each row has a run of markers, to keep the place of an image or a sound."""
    text = _text(rows, length + tokens)
    places = torch.arange(length + tokens) - 1 - torch.arange(rows)[:, None] % 2
    is_marker = (places >= 0) & (places < tokens)
    text["input_ids"][is_marker], text["labels"][is_marker] = IMAGE_TOKEN, -100
    return text


def _captions(rows, length, tokens=16):
    return _marked(rows, length, tokens) | _pixels(rows, length)


def _typed_captions(rows, length, tokens):
    inputs = _captions(rows, length, tokens)
    return inputs | {"token_type_ids": (inputs["input_ids"] == IMAGE_TOKEN).long()}


def _sized_captions(rows, length):
    return _captions(rows, length, 4) | {"image_sizes": torch.full((rows, 2), 32)}


def _tiled_captions(rows, length):
    tiles = {"pixel_values": torch.randn(rows, 2, 3, 32, 32)}
    return _marked(rows, length, 16 + 20) | tiles | {"image_sizes": torch.full((rows, 2), 32)}


def _patch_captions(rows, length):
    text = _marked(rows, length, 4)
    return text | {
        "pixel_values": torch.randn(rows * 16, 3 * 2 * 8 * 8),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * rows),
        "mm_token_type_ids": (text["input_ids"] == IMAGE_TOKEN).long(),
    }


def _matches(rows, length):
    return {"input_ids": _text(rows, length)["input_ids"], **_pixels(rows, length)}


def _waves(rows, length):
    return {"input_values": torch.randn(rows, 20 * length)}


def _speech(rows, length):
    return {"input_features": torch.randn(rows, 6, 20), "labels": _text(rows, length)["labels"]}


def _codes(rows, length):
    return {"input_ids": torch.randint(3, PLAIN_TOKENS, (rows * 2, length))}


def _draft(rows, length):
    """An assistant goes on from the keys and values of a larger model."""
    states = {
        kind: (torch.randn(rows, 2, length, 8), torch.randn(rows, 2, length, 8))
        for kind in ("full_attention", "sliding_attention")
    }
    return {
        "inputs_embeds": torch.randn(rows, 1, 2 * WIDTH),
        "position_ids": torch.full((rows, 1), length),
        "shared_kv_states": states,
    }


_TASKS = {
    "MaskedLM": (
        _text,
        """distilbert bert roberta albert electra deberta deberta-v2 mpnet modernbert mobilebert
        roformer convbert longformer""",
    ),
    "Seq2SeqLM": (_pairs, "t5 mt5 bart mbart marian pegasus m2m_100"),
    "ImageClassification": (
        _images,
        """resnet vit beit dinov2 swin swinv2 convnext convnextv2 poolformer regnet segformer
        mobilenet_v2""",
    ),
    "MaskedImageModeling": (_pixels, "deit"),
    "ObjectDetection": (_pixels, "yolos"),
    "AudioFrameClassification": (_waves, "wav2vec2 wavlm"),
    "AudioClassification": (_waves, "hubert"),
    "SpeechSeq2Seq": (_speech, "whisper"),
    "ZeroShotImageClassification": (_matches, "clip siglip"),
    "ImageTextToText": (
        _captions,
        "llava llava_next gemma3 llama4 paligemma mistral3 qwen2_vl idefics3 aya_vision",
    ),
}
_INPUTS = {
    "git": lambda rows, length: _text(rows, length) | _pixels(rows, length),
    **dict.fromkeys(["musicgen", "musicgen_melody"], _codes),
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], _draft),
    "gemma3/ImageTextToText": functools.partial(_typed_captions, tokens=4),
    "paligemma/ImageTextToText": functools.partial(_typed_captions, tokens=16),
    "llama4/ImageTextToText": functools.partial(_captions, tokens=4),
    "aya_vision/ImageTextToText": functools.partial(_captions, tokens=4),
    "idefics3/ImageTextToText": lambda rows, length: (
        _marked(rows, length, 4) | {"pixel_values": torch.randn(rows, 1, 3, 32, 32)}
    ),
    "llava_next/ImageTextToText": _tiled_captions,
    "mistral3/ImageTextToText": _sized_captions,
    "qwen2_vl/ImageTextToText": _patch_captions,
}
CAUSAL = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
OTHERS = [f"{name}/{task}" for task, (_, names) in _TASKS.items() for name in names.split()]


def build(name, **settings):
    """The module, and a function of rows and length that makes its keyword inputs."""
    model_type, _, task = name.partition("/")
    torch.manual_seed(0)
    config = tiny_config(model_type, **SETTINGS.get(model_type, {}) | settings)
    if model_type == "gemma3n":  # whose own vision tower needs timm, and is not run on text
        markers = {"vocab_size": 2, "vocab_offset": PLAIN_TOKENS, "rms_norm_eps": 1e-6}
        vars(config)["vision_config"] = tiny_config("siglip_vision_model", **markers)
    if model_type.startswith("musicgen"):  # whose causal model is only a part of the whole
        config = config.decoder
        kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])._from_config
    else:
        kind = getattr(transformers, f"AutoModelFor{task or 'CausalLM'}").from_config
    module = kind(config, dtype=torch.float32).eval()
    with torch.no_grad():  # the first weights are too small, or zero, for a mistake to show
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return module, _INPUTS.get(name, _TASKS[task][0] if task else _text)
