"""Chat with a language model in the terminal.

python examples/chat.py HuggingFaceTB/SmolLM2-135M-Instruct

Ctrl-C cuts an answer short. At the prompt, Ctrl-C or Ctrl-D ends the chat.
"""

import argparse
import contextlib
import sys

import distrt


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or folder")
    add("--quantize", choices=["int8", "int4"])
    add("--stages", type=int, default=1, help="more, if the model does not fit one device")
    add("--max-new-tokens", type=int, default=256, help="of an answer; default: %(default)s")
    add("--context", type=int, default=2048, help="tokens to remember; default: %(default)s")
    add("--temperature", type=float, default=0.5, help="default: %(default)s")
    add("--seed", type=int, default=0, help="another gives other answers")
    add("--cluster", help='a Ray address, or "inprocess"')
    return parser.parse_args()


def fit(history, tokenizer, room):
    """The latest part of the history that fits, from one of the user's messages on."""
    for start in range(0, len(history), 2):
        chat = history[start:]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        if len(tokens) <= room:
            return chat
    return []


def show_answer(stream, tokenizer):
    """Print the text as it comes, and return as much as was printed."""
    tokens, shown = [], ""
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(stream):
        for _, token in stream:
            tokens.append(token)
            text = tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # or the next token completes it
                shown, new = text, text[len(shown) :]
                print(new, end="", flush=True)
    print()
    return shown


def main(options):
    layer = distrt.from_pretrained(options.model, quantize=options.quantize, frozen=True)
    if not (tokenizer := layer.tokenizer) or not tokenizer.chat_template:
        raise SystemExit(f"{options.model} has no chat template; choose a model tuned for chat")
    limit = getattr(layer.config.get_text_config(), "max_position_embeddings", None)
    context = min(options.context, limit or options.context)
    if not 0 < options.max_new_tokens < context:
        raise SystemExit(f"expected --max-new-tokens from 1 to {context - 1}")
    settings = {name: vars(options)[name] for name in ("max_new_tokens", "temperature", "seed")}
    history = []
    with distrt.Pipeline(layer, stages=options.stages, cluster=options.cluster) as pipeline:
        pipeline.generate(["Hello"], **settings | {"max_new_tokens": 1})  # loads the weights now
        while True:
            if not (line := input("> ").strip()):
                continue
            question = {"role": "user", "content": line}
            if not (chat := fit([*history, question], tokenizer, context - options.max_new_tokens)):
                print("That is too long for the model's context.")
                continue
            answer = show_answer(pipeline.stream([chat], **settings), tokenizer)
            history = [*chat, {"role": "assistant", "content": answer}]


if __name__ == "__main__":
    sys.stdin.reconfigure(errors="replace")  # a terminal may erase only part of a character
    try:
        main(parse_options())
    except (EOFError, KeyboardInterrupt):
        print()
    except distrt.DistrtError as error:
        raise SystemExit(f"error: {error}") from None
