"""TRL's SFTTrainer, which replaces the model's forward, trains a prepared model as any other."""

import datasets
import huggingface_hub
import pytest
import tokenizers
import transformers
import trl
import trl.kernels.chunked_logprob
import trl.trainer.utils

import distrt.torch
from distrt.errors import ConfigError
from peer_tests.scripts import trainer_recipes as recipes
from peer_tests.scripts.trainer_recipes import (
    SETTINGS,
    adamw,
    assert_ran_on_workers,
    assert_same_logs,
    assert_same_weights,
)


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)


def tokenizer():
    numbers = {f"w{number}": number for number in range(recipes.VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")


def dataset(rows, seed=0):
    """Sentences of unequal length."""
    kept = (one["input_ids"][one["attention_mask"] == 1] for one in recipes.texts(rows, seed))
    return datasets.Dataset.from_dict({"text": ["".join(f"w{n} " for n in ids) for ids in kept]})


def trained(model, folder, changes=(), kind=trl.SFTTrainer, **keywords):
    changes = {"bf16": False, "eval_strategy": "steps", "eval_steps": 2, **dict(changes)}
    data = {"train_dataset": dataset(32), "eval_dataset": dataset(4, seed=1)}
    args = recipes.arguments(folder, trl.SFTConfig, **changes)
    trainer = kind(model, args, processing_class=tokenizer(), **data | keywords)
    trainer.train()
    return trainer


def assert_same_run(trainer, model, expected):
    assert_ran_on_workers(model)
    assert_same_logs(trainer, expected)
    assert_same_weights(trainer.model, expected.model)
    model.close()


@pytest.mark.parametrize("make", [recipes.llama, recipes.adapted_llama])
def test_local_parameters(make, tmp_path):
    model = distrt.torch.prepare(make(), **SETTINGS)
    assert_same_run(trained(model, tmp_path), model, trained(make(), tmp_path))


@pytest.mark.parametrize("make", [recipes.llama, recipes.adapted_llama])
def test_an_optimizer_on_the_workers(make, tmp_path):
    plain, model = make(), make()
    model, optimizer = distrt.torch.prepare(model, adamw(model), **SETTINGS)
    trainer = trained(model, tmp_path, optimizers=(optimizer, None))
    assert_same_run(trainer, model, trained(plain, tmp_path, optimizers=(adamw(plain), None)))


@pytest.mark.parametrize(
    "changes", [{"loss_type": "dft"}, {"packing": True, "max_length": 16}], ids=["dft", "packing"]
)
def test_other_losses_and_packed_rows(changes, tmp_path):
    model = distrt.torch.prepare(recipes.llama(), **SETTINGS)
    expected = trained(recipes.llama(), tmp_path, changes)
    assert_same_run(trained(model, tmp_path, changes), model, expected)


@pytest.mark.parametrize("chunk", [4096, 64])
def test_new_lengths_share_an_export_while_they_make_as_many_chunks(
    chunk, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(trl.kernels.chunked_logprob, "TOKEN_CHUNK_SIZE", chunk)
    monkeypatch.setattr(trl.trainer.utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", 32)  # of the vocabulary
    lengths = [20, 27, 33, 34, 18, 41, 45, 30]  # two rows of 33 have 64 labels
    rows = [
        [3 + (n * length) % 41 for n in range(length - k)] for length in lengths for k in (0, 5)
    ]
    data = {"train_dataset": datasets.Dataset.from_dict({"input_ids": rows})}
    changes = {
        "per_device_train_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "eval_strategy": "no",
    }
    model = distrt.torch.prepare(recipes.llama(), **SETTINGS | {"microbatches": "auto"})
    with caplog.at_level("INFO", "distrt"):
        trainer = trained(model, tmp_path, changes, **data)
    assert caplog.text.count("exporting LlamaForCausalLM") == (2 if chunk == 64 else 1)
    assert_same_run(trainer, model, trained(recipes.llama(), tmp_path, changes, **data))


def test_an_adapter_that_the_trainer_adds(tmp_path):
    model = distrt.torch.prepare(recipes.llama(), **SETTINGS)
    expected = trained(recipes.llama(), tmp_path, peft_config=recipes.lora())
    assert_same_run(trained(model, tmp_path, peft_config=recipes.lora()), model, expected)


def test_bf16_is_on_by_default_and_needs_the_setting_for_it(tmp_path):
    model = distrt.torch.prepare(recipes.llama(), **SETTINGS)
    with pytest.raises(ConfigError, match="precision='bfloat16'"):
        trained(model, tmp_path, {"bf16": None})
    model.close()

    model = distrt.torch.prepare(recipes.llama(), precision="bfloat16", **SETTINGS)
    trainer, expected = (trained(one, tmp_path, {"bf16": None}) for one in (model, recipes.llama()))
    assert_ran_on_workers(model)
    for name in ("loss", "grad_norm", "eval_loss"):  # rounding may turn a tie in the accuracy
        ours, theirs = (
            [x.get(name, 0) for x in one.state.log_history] for one in (trainer, expected)
        )
        assert ours == pytest.approx(theirs, rel=0.02)
    model.close()


def test_combined_with_distrts_trainer(tmp_path):
    class Combined(distrt.torch.Trainer, trl.SFTTrainer):
        def training_step(self, model, *arguments):
            loss = super().training_step(model, *arguments)
            assert_ran_on_workers(model)
            return loss

    expected = trained(recipes.llama(), tmp_path, peft_config=recipes.lora())
    keywords = {"peft_config": recipes.lora(), "pipeline": SETTINGS}
    trainer = trained(recipes.llama(), tmp_path, kind=Combined, **keywords)
    assert_same_logs(trainer, expected)
    assert_same_weights(trainer.model, expected.model)
