"""Fine-tune SmolLM2-135M on real text of varying length: distrt's Trainer beside the stock one.

The text is the paragraphs of Python's language reference, shuffled, and each batch is padded to its
longest row. Both sides train all weights in float32 on the same batches, with the Trainer's default
AdamW and clipping, and their losses must agree.

The figure is the mean of whole steps, each on a new batch, with collating and logging. Whatever a
new length costs in those steps is in it. Loading the model and the first steps are not in it. In
those, distrt imports the model and starts its workers, and the row's note says how long they took.
"""

import argparse
import random
import statistics
from pydoc_data.topics import topics

import numpy as np
import peers
import torch
import transformers
from distilgpt2 import use_onednn
from rows import THREADS, row, timed_turns
from smollm import NAME
from stepped import stepped

import distrt.torch

ROWS, SHORTEST, LONGEST = 4, 24, 192  # the rows of a batch, and the tokens of a paragraph


def paragraphs(tokenizer):
    found = dict.fromkeys(" ".join(one.split()) for t in topics.values() for one in t.split("\n\n"))
    encoded = tokenizer(list(found), verbose=False)["input_ids"]
    rows = [{"input_ids": ids} for ids in encoded if SHORTEST <= len(ids) <= LONGEST]
    random.Random(0).shuffle(rows)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"steps": 80, "warm-up": 4, "layers": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()

    torch.set_num_threads(THREADS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    rows = paragraphs(tokenizer)[: ROWS * (options.warm_up + options.steps)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    arguments = {"num_train_epochs": 1, "per_device_train_batch_size": ROWS}

    def side(kind, is_tuned=False):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            NAME, dtype=torch.float32, num_hidden_layers=options.layers
        )
        if is_tuned:
            use_onednn(model)
        return stepped(kind, model, arguments, train_dataset=rows, data_collator=collator)

    with side(distrt.torch.Trainer) as ours, side(transformers.Trainer, peers.is_tuned()) as peer:
        seconds, losses = timed_turns((ours, peer), options.warm_up + options.steps)
    np.testing.assert_allclose(*losses, atol=1e-2)

    starts = range(ROWS * options.warm_up, len(rows), ROWS)
    lengths = [max(len(one["input_ids"]) for one in rows[at : at + ROWS]) for at in starts]
    first = [sum(times[: options.warm_up]) for times in seconds]
    halves = np.array_split(np.array(seconds)[:, options.warm_up :], 2, axis=1)
    early, late = (peer.sum() / ours.sum() for ours, peer in halves)
    note = (
        f"{options.steps} steps of {len(set(lengths))} lengths, {early:.2f} in the first half and "
        f"{late:.2f} in the second; the {options.warm_up} before them took {first[0]:.0f} s, and "
        f"the peer's {first[1]:.0f} s"
    )
    work = f"SmolLM2-135M, `distrt.torch.Trainer`, {ROWS} x {min(lengths)} to {max(lengths)}"
    against = "the stock Trainer" + ", tuned" * peers.is_tuned()
    means = [statistics.mean(times[options.warm_up :]) for times in seconds]
    print(row(work, against, means, 1.25, note=note))


if __name__ == "__main__":
    main()
