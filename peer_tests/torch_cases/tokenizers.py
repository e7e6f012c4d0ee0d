"""Tokenizers for the tiny models, so that nothing has to be downloaded."""

import tokenizers
import transformers

BEGIN, END, USER, ANSWER = 1, 2, 3, 4
_SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<assistant>"]
_TEMPLATE = (
    "<s>{% for m in messages %}"
    "{% if m.role == 'cook' %}{{ raise_exception('no such role') }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def word_tokenizer(letter="w", template=_TEMPLATE):
    """It has 96 tokens, and "w10" is token 10."""
    words = [*_SPECIAL, *(f"{letter}{number}" for number in range(len(_SPECIAL), 96))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(_numbered(words), "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return _finished(inner, template)


def byte_tokenizer():
    """It has a token for each byte, so that one character may take several."""
    words = [*_SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(_numbered(words), []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return _finished(inner, _TEMPLATE)


def _numbered(words):
    return {word: number for number, word in enumerate(words)}


def _finished(inner, template):
    inner.add_special_tokens(_SPECIAL)
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BEGIN)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )
