"""The stock Trainer gives the same logs, files and weights with and without the added line."""

import peft
import pytest
import torch
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

import distrt.torch
from distrt.errors import ArgumentError, ConfigError
from peer_tests.scripts import trainer_recipes as recipes
from peer_tests.scripts.trainer_recipes import (
    SETTINGS,
    adamw,
    assert_ran_on_workers,
    assert_same_logs,
    assert_same_weights,
)

FORMS = ["local", "on workers"]
both_forms = pytest.mark.parametrize("form", FORMS)
both_models = pytest.mark.parametrize("make", [recipes.llama, recipes.adapted_llama])


def trainer_of(make, form, folder, rows=recipes.texts, metrics=None, **changes):
    """With the form None, the script lacks the added line."""
    model = make()
    optimizer = adamw(model)
    if form == "local":
        model = distrt.torch.prepare(model, **SETTINGS)
    elif form:
        model, optimizer = distrt.torch.prepare(model, optimizer, **SETTINGS)
    return transformers.Trainer(
        model,
        recipes.arguments(folder / str(form), **changes),
        train_dataset=rows(32),
        eval_dataset=rows(8, seed=1),
        optimizers=(optimizer, None),
        compute_metrics=metrics,
    )


def assert_same_training(make, form, folder, **changes):
    trainer, expected = (trainer_of(make, one, folder, **changes) for one in (form, None))
    trainer.train()
    expected.train()
    assert_ran_on_workers(trainer.model)
    assert_same_logs(trainer, expected)
    assert_same_weights(trainer.model, expected.model)
    trainer.model.close()
    assert_same_weights(trainer.model, expected.model)
    return trainer


@both_forms
@both_models
def test_accumulation_clipping_and_evaluation(make, form, tmp_path):
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "metrics": recipes.accuracy}
    trainer = assert_same_training(make, form, tmp_path, max_grad_norm=0.1, **evaluation)
    assert trainer.state.log_history[0]["grad_norm"] > 0.1


@both_forms
def test_a_mean_loss_without_clipping(form, tmp_path):
    rows = recipes.labelled_texts
    assert_same_training(recipes.classifier, form, tmp_path, rows=rows, max_grad_norm=0)


@both_forms
def test_label_smoothing_and_checkpointed_activations(form, tmp_path):
    changes = {"label_smoothing_factor": 0.2, "activation_checkpointing": True}
    assert_same_training(recipes.llama, form, tmp_path, **changes)


@both_forms
def test_the_trainers_own_optimizer_trains_the_model_too(form, tmp_path):
    """Also when the script has forgotten to pass the one that it prepared."""
    model = recipes.llama()
    distrt.torch.prepare(model, *[adamw(model)][: form != "local"], **SETTINGS)
    trainer, expected = (
        transformers.Trainer(one, recipes.arguments(tmp_path), train_dataset=recipes.texts(32))
        for one in (model, recipes.llama())
    )
    trainer.train()
    expected.train()
    assert_ran_on_workers(model)
    assert_same_logs(trainer, expected)
    assert_same_weights(model, expected.model)
    model.close()


@both_forms
@both_models
def test_checkpoints_open_without_distrt_and_resume(make, form, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    whole = assert_same_training(make, form, tmp_path, **saving)

    last = tmp_path / form / "checkpoint-4"
    if make is recipes.llama:
        assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(last), whole.model, 0)
    else:
        assert_same_weights(peft.PeftModel.from_pretrained(recipes.llama(), last), whole.model, 0)

    for saver, resumer in (form, form), (form, None), (None, form):
        resumed = trainer_of(make, resumer, tmp_path / "resumed")
        resumed.train(str(tmp_path / str(saver) / "checkpoint-2"))
        assert_same_weights(resumed.model, whole.model)
        if resumer:
            resumed.model.close()


@both_forms
@both_models
def test_the_best_model_is_what_the_workers_have_at_the_end(make, form, tmp_path):
    trainer, expected = (trainer_of(make, one, tmp_path, **recipes.BEST) for one in (form, None))
    trainer.train()
    expected.train()
    assert trainer.state.best_global_step == expected.state.best_global_step < 4
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.state.best_metric, rel=1e-5)
    assert_same_weights(trainer.model, expected.model)
    trainer.model.close()


@both_forms
def test_bf16_needs_the_setting_for_it(form, tmp_path):
    trainer = trainer_of(recipes.llama, form, tmp_path, bf16=True)
    with pytest.raises(ConfigError, match="precision='bfloat16'"):
        trainer.train()
    trainer.model.close()

    model = distrt.torch.prepare(recipes.llama(), precision="bfloat16", **SETTINGS)
    trainer, expected = (
        trainer_of(make, None, tmp_path, bf16=True) for make in (lambda: model, recipes.llama)
    )
    trainer.train()
    expected.train()
    assert_ran_on_workers(model)
    assert_same_logs(trainer, expected, tolerance=0.05)
    model.close()
    assert all(one.dtype == torch.float32 for one in model.parameters())


def test_the_wrappers_that_trainers_add_for_several_devices_are_refused():
    model = torch.nn.Linear(3, 2)
    distrt.torch.prepare(model, adamw(model), **SETTINGS)
    with pytest.raises(ArgumentError, match="use_cpu=True"):
        model._replicate_for_data_parallel()  # DataParallel itself does so only with two GPUs

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
        with pytest.raises(ArgumentError, match="replicas"):
            wrapped(torch.ones(4, 3))
    finally:
        torch.distributed.destroy_process_group()
    model.close()
