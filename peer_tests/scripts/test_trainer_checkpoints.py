"""distrt's Trainer writes ordinary checkpoints, and goes on from them exactly."""

import numpy as np
import peft
import pytest
import torch
import transformers

from distrt.errors import DamagedCheckpointError
from peer_tests.scripts import trainer_recipes as recipes
from peer_tests.scripts.trainer_recipes import (
    SETTINGS,
    assert_same_weights,
    both_trainers,
    logs_of,
    our_trainer,
)

SAVING = {"save_strategy": "steps", "save_steps": 2}
both_models = pytest.mark.parametrize("make", [recipes.llama, recipes.adapted_llama])


def with_dropout():
    return recipes.llama(attention_dropout=0.3)


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (with_dropout, {}),
        (lambda: with_dropout().bfloat16(), {}),
        (lambda: peft.get_peft_model(with_dropout(), recipes.lora()), {}),
        (lambda: recipes.overflowing_llama(attention_dropout=0.3), {"fp16": True, "max_steps": 8}),
        (with_dropout, {"label_smoothing_factor": 0.1}),
        (with_dropout, {"optim": "adafactor"}),
    ],
    ids=["float32", "bfloat16 weights", "peft", "fp16", "eager", "an optimizer that stays"],
)
def test_a_resumed_run_has_the_same_bits_with_dropout(make, changes, tmp_path):
    whole = our_trainer(make(), tmp_path / "whole", SAVING | changes)
    whole.train()
    resumed = our_trainer(make(), tmp_path / "resumed", SAVING | changes)
    resumed.train(str(tmp_path / "whole/checkpoint-2"))

    np.testing.assert_equal(logs_of(resumed)[:-1], logs_of(whole)[:-1])
    assert_same_weights(resumed.model, whole.model, tolerance=0)


def test_the_seed_chooses_the_masks_and_a_second_run_draws_new_ones(tmp_path):
    def losses(seed):
        changes = {"seed": seed, "max_steps": 1, "learning_rate": 0}
        trainer = our_trainer(with_dropout(), tmp_path, changes, train_dataset=recipes.texts(1) * 8)
        return [trainer.train().training_loss for _ in range(2)]

    first = losses(1)
    assert losses(1) == first
    assert len({*first, *losses(2)}) == 4


@both_models
def test_each_trainer_resumes_the_others_checkpoint(make, tmp_path):
    ours, stock = both_trainers(make, tmp_path, SAVING)
    ours.train()
    stock.train()

    other_cut = SETTINGS | {"stages": 3, "microbatches": 1}
    resumers = both_trainers(make, tmp_path / "resumed", pipeline=other_cut)
    for resumer, saver in zip(resumers, (stock, ours), strict=True):
        resumer.train(f"{saver.args.output_dir}/checkpoint-2")
        assert_same_weights(resumer.model, stock.model)

    last = f"{ours.args.output_dir}/checkpoint-4"
    if make is recipes.llama:
        assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(last), ours.model, 0)
    else:
        assert_same_weights(peft.PeftModel.from_pretrained(recipes.llama(), last), ours.model, 0)


@both_models
def test_the_best_model_is_loaded_at_the_end(make, tmp_path):
    ours, stock = both_trainers(make, tmp_path, recipes.BEST | {"save_total_limit": 1})
    ours.train()
    stock.train()
    assert ours.state.best_global_step == stock.state.best_global_step < 4
    assert_same_weights(ours.model, stock.model)


def test_bfloat16_weights_are_saved_as_such(tmp_path):
    trainer = our_trainer(recipes.llama().bfloat16(), tmp_path, SAVING)
    trainer.train()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert loaded.dtype == torch.bfloat16
    assert_same_weights(loaded, trainer.model, tolerance=0)


def test_a_checkpoint_that_was_written_over_resumes_the_later_run(tmp_path):
    def narrow():
        return recipes.llama().bfloat16()

    saving = SAVING | {"max_steps": 2}
    for rate in (0.1, 0.2):
        our_trainer(narrow(), tmp_path / "stock", saving | {"learning_rate": rate}).train()
    resumed, stock = both_trainers(narrow, tmp_path, saving)
    stock.train()
    resumed.train(str(tmp_path / "stock/checkpoint-2"))  # which has no step left to take
    assert_same_weights(resumed.model, stock.model, tolerance=0)


def test_runs_from_model_init_are_alike(tmp_path):
    trainer = our_trainer(None, tmp_path, {"max_steps": 2}, model_init=lambda: with_dropout())
    assert trainer.train().training_loss == trainer.train().training_loss


def test_a_damaged_state_is_refused(tmp_path):
    our_trainer(recipes.llama(), tmp_path, SAVING | {"max_steps": 2}).train()
    (tmp_path / "checkpoint-2/distrt_state.json").write_text('{"seed": 4')
    with pytest.raises(DamagedCheckpointError, match=r"distrt_state\.json"):
        our_trainer(recipes.llama(), tmp_path).train(resume_from_checkpoint=True)
