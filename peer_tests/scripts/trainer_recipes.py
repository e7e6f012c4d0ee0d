"""Recipes for transformers' Trainer, and what a run of one must share with a run in plain torch."""

import numpy as np
import peft
import pytest
import torch
import transformers

import distrt.torch

SETTINGS = {"cluster": "inprocess", "stages": 2, "microbatches": 2}
VOCABULARY, LENGTH, CLASSES = 48, 10, 3
# The highest loss counts as the best, so that an early checkpoint is loaded at the end.
BEST = {
    "load_best_model_at_end": True,
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_strategy": "steps",
    "save_steps": 1,
    "greater_is_better": True,
}
_TIMES = ("runtime", "per_second", "preparation_time")


def llama(**changes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
        **changes,
    )
    return transformers.LlamaForCausalLM(config)


def overflowing_llama(**changes):
    """In float16, its gradients are too large for the first loss scales."""
    model = llama(**changes)
    model.model.norm.weight.data *= 30
    return model


def lora():
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")


def adapted_llama():
    return peft.get_peft_model(llama(), lora())


def classifier():
    """Its loss is a mean over rows, so that the Trainer itself scales it for accumulation."""
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=VOCABULARY,
        dim=16,
        hidden_dim=24,
        n_layers=2,
        n_heads=2,
        num_labels=CLASSES,
        dropout=0,
        attention_dropout=0,
        seq_classif_dropout=0,
        initializer_range=0.2,
    )
    return transformers.DistilBertForSequenceClassification(config)


def texts(rows, seed=0):
    """Padded rows with unequal counts of labels, and a column that the model does not take."""
    random = np.random.default_rng(seed)
    ids = random.integers(3, VOCABULARY, (rows, LENGTH))
    masks = np.arange(LENGTH) < random.integers(3, LENGTH + 1, (rows, 1))
    return [
        {"input_ids": row, "attention_mask": mask * 1, "labels": np.where(mask, row, -100), "id": 7}
        for row, mask in zip(ids, masks, strict=True)
    ]


def labelled_texts(rows, seed=0):
    return [one | {"labels": int(one["input_ids"][0] % CLASSES)} for one in texts(rows, seed)]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # or Adam makes whole steps of gradients that are only rounding
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(str(folder), **defaults | changes)


def adamw(model):
    trained = [one for one in model.parameters() if one.requires_grad]
    return torch.optim.AdamW(trained, lr=1e-2, eps=1e-4, weight_decay=0.1)


def _trainer(kind, model, folder, changes, keywords):
    data = {"train_dataset": texts(32), "eval_dataset": texts(8, seed=1)}
    return kind(model, arguments(folder, **dict(changes)), **data | keywords)


def our_trainer(model, folder, changes=(), base=None, **keywords):
    """`base` is a subclass of the stock Trainer, with which ours is combined."""
    kind = type("Both", (distrt.torch.Trainer, base), {}) if base else distrt.torch.Trainer
    return _trainer(kind, model, folder, changes, {"pipeline": SETTINGS} | keywords)


def both_trainers(make, folder, changes=(), base=None, pipeline=SETTINGS, **keywords):
    """Ours and the stock one, each with a model of its own."""
    return (
        our_trainer(make(), folder / "ours", changes, base, pipeline=pipeline, **keywords),
        _trainer(base or transformers.Trainer, make(), folder / "stock", changes, keywords),
    )


def logs_of(trainer):
    return [
        {name: value for name, value in entry.items() if not name.endswith(_TIMES)}
        for entry in trainer.state.log_history
    ]


def assert_same_logs(trainer, expected, tolerance=1e-4):
    assert any("grad_norm" in entry for entry in logs_of(expected))
    assert logs_of(trainer) == [pytest.approx(one, rel=tolerance) for one in logs_of(expected)]


def assert_same_weights(model, expected, tolerance=1e-4):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


def assert_ran_on_workers(model):
    """Equal results alone would also come from a trainer that went around the pipeline."""
    assert model.pipeline._session.backward_passes > 0
