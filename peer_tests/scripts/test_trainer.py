"""distrt's Trainer gives the stock Trainer's logs and weights, by the fast path where it can."""

import math
import subprocess
import sys

import pytest
import torch
import transformers

import distrt.torch
from distrt.errors import ArgumentError, ConfigError
from peer_tests.scripts import trainer_recipes as recipes
from peer_tests.scripts.trainer_recipes import (
    SETTINGS,
    assert_same_logs,
    assert_same_weights,
    both_trainers,
    our_trainer,
)


class Watch(transformers.TrainerCallback):
    """Notes what the pipeline did, since it is closed by the time that `train` returns."""

    def on_train_end(self, args, state, control, model, **others):
        if pipeline := getattr(model, "pipeline", None):
            self.config, self.updates = pipeline.config, pipeline.step
            self.passes = pipeline._session.backward_passes


def assert_same_training(make, folder, changes=(), tolerance=1e-4, **keywords):
    watch = Watch()
    trainer, expected = both_trainers(make, folder, changes, callbacks=[watch], **keywords)
    trainer.train()
    expected.train()
    assert watch.passes >= trainer.state.global_step
    assert_same_logs(trainer, expected, tolerance)
    assert_same_weights(trainer.model, expected.model, tolerance)
    return watch


@pytest.mark.parametrize("make", [recipes.llama, recipes.adapted_llama])
def test_a_language_model_trains_under_a_schedule_that_no_eager_loop_has(make, tmp_path):
    changes = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    settings = SETTINGS | {"schedule": "zero_bubble"}
    watch = assert_same_training(
        make, tmp_path, changes | {"max_grad_norm": 0.1}, pipeline=settings
    )
    assert watch.updates == 4


def test_no_logits_reach_the_driver_unless_metrics_need_them(tmp_path, monkeypatch):
    trainer = our_trainer(recipes.llama(), tmp_path, {"eval_strategy": "epoch"})
    monkeypatch.delattr(distrt.torch.prepared.Prepared, "call")
    trainer.train()
    assert "eval_loss" in trainer.evaluate()


def test_a_mean_loss_with_a_short_last_step_and_no_clipping(tmp_path):
    changes = {"max_steps": -1, "num_train_epochs": 2, "max_grad_norm": 0, "eval_strategy": "epoch"}
    data = {
        "train_dataset": recipes.labelled_texts(19),
        "eval_dataset": recipes.labelled_texts(8, seed=1),
        "compute_metrics": recipes.accuracy,
    }
    assert_same_training(recipes.classifier, tmp_path, changes, **data)


def test_a_plain_module_that_returns_a_tuple(tmp_path):
    class Regression(torch.nn.Sequential):
        def forward(self, x, labels):
            guess = super().forward(x)[:, 0]
            return torch.nn.functional.mse_loss(guess, labels), guess

    def make():
        torch.manual_seed(0)
        return Regression(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    rows = [{"x": x, "labels": x.sum()} for x in torch.randn(32, 3)]
    assert_same_training(make, tmp_path, {"optim": "sgd"}, train_dataset=rows)


def test_evaluation_and_prediction_before_between_and_after_training(tmp_path):
    found = []
    for trainer in both_trainers(recipes.llama, tmp_path):
        losses = [trainer.evaluate()["eval_loss"]]
        for _ in range(2):  # the second run has the first one's moments
            losses += [trainer.train().training_loss, trainer.evaluate()["eval_loss"]]
        found.append((losses, trainer.predict(recipes.texts(4, seed=2)).predictions))
        assert type(trainer.model) is transformers.LlamaForCausalLM
        assert type(trainer.optimizer.optimizer) is torch.optim.AdamW
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


def doubled(outputs, labels, num_items_in_batch):
    scores = outputs.logits[:, :-1].flatten(0, 1)
    total = torch.nn.functional.cross_entropy(scores, labels[:, 1:].flatten(), reduction="sum")
    return 2 * total / num_items_in_batch


class WithPenalty(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


class WithHalvedGradients(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, inputs, 2 * num_items_in_batch)


def hooked():
    model = recipes.llama()
    model.register_forward_hook(lambda module, inputs, out: {"loss": 3 * out.loss})
    return model


@pytest.mark.parametrize(
    ("make", "changes", "keywords"),
    [
        (recipes.llama, {"label_smoothing_factor": 0.2}, {}),
        (recipes.llama, {}, {"compute_loss_func": doubled}),
        (recipes.llama, {}, {"base": WithPenalty}),
        (recipes.llama, {}, {"base": WithHalvedGradients}),
        (hooked, {}, {}),
    ],
    ids=["label smoothing", "compute_loss_func", "compute_loss", "training_step", "a hook"],
)
def test_another_loss_counts_in_training_and_evaluation(make, changes, keywords, tmp_path):
    assert_same_training(make, tmp_path, changes | {"eval_strategy": "epoch"}, **keywords)


def test_an_optimizer_that_cannot_move_stays_in_this_process(tmp_path, caplog):
    keywords = {"optimizer_cls_and_kwargs": (torch.optim.RMSprop, {"lr": 1e-3, "eps": 1e-4})}
    assert assert_same_training(recipes.llama, tmp_path, **keywords).updates == 0
    assert "RMSprop cannot run on the workers" in caplog.text

    with pytest.raises(ConfigError, match=r"fp16.*RMSprop"):
        our_trainer(recipes.llama(), tmp_path, {"fp16": True}, **keywords).train()


def test_a_batch_without_labels_adds_nothing_to_its_step(tmp_path):
    def make():
        return transformers.DistilBertForTokenClassification(recipes.classifier().config)

    rows = [one | {"labels": one["input_ids"] % recipes.CLASSES} for one in recipes.texts(32)]
    for one in rows[8:12]:
        one["labels"][:] = -100
    assert_same_training(
        make, tmp_path, {"train_sampling_strategy": "sequential"}, train_dataset=rows
    )


def test_generation_for_metrics_under_the_seq2seq_trainer(tmp_path):
    def make():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(
            vocab_size=recipes.VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes
        )
        return transformers.T5ForConditionalGeneration(config)

    changes = {"kind": transformers.Seq2SeqTrainingArguments, "eval_strategy": "epoch"}
    changes |= {"predict_with_generate": True, "generation_max_length": 6}
    keywords = {"compute_metrics": lambda found: {"sum": found.predictions.sum()}}
    assert_same_training(make, tmp_path, changes, base=transformers.Seq2SeqTrainer, **keywords)


def test_a_scheduler_that_follows_the_evaluation(tmp_path):
    changes = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}
    changes |= {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
    assert_same_training(recipes.llama, tmp_path, changes)


def test_bf16_and_the_seed_become_settings(tmp_path):
    changes = {"bf16": True, "seed": 7}
    config = assert_same_training(recipes.llama, tmp_path, changes, tolerance=0.05).config
    assert (config.precision, config.seed) == ("bfloat16", 7)


def test_an_overflow_in_fp16_skips_the_step_and_holds_the_rate(tmp_path):
    changes = {"fp16": True, "max_steps": 8, "warmup_steps": 0}
    trainer = our_trainer(recipes.overflowing_llama(), tmp_path, changes)
    trainer.train()
    steps = recipes.logs_of(trainer)[:-1]
    skipped = sum(math.isnan(one["grad_norm"]) for one in steps)
    assert 0 < skipped < len(steps)
    assert steps[0]["learning_rate"] == steps[1]["learning_rate"]
    assert {int(one["step"]) for one in trainer.optimizer.state.values()} == {8 - skipped}


def test_noise_on_the_embeddings_is_added_in_training_alone(tmp_path):
    changes = {"neftune_noise_alpha": 50, "learning_rate": 0, "eval_strategy": "epoch"}
    trainer = our_trainer(recipes.llama(), tmp_path, changes)
    _, quiet = both_trainers(recipes.llama, tmp_path, changes | {"neftune_noise_alpha": None})
    assert trainer.train().training_loss != pytest.approx(quiet.train().training_loss, rel=1e-3)
    assert recipes.logs_of(trainer)[-2] == pytest.approx(recipes.logs_of(quiet)[-2], rel=1e-5)


def test_an_error_in_training_leaves_a_plain_model_with_what_it_had_learned(tmp_path):
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 3:
                raise KeyboardInterrupt

    trainers = both_trainers(recipes.llama, tmp_path, callbacks=[Failing()])
    for trainer in trainers:
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
    assert type(trainers[0].model) is transformers.LlamaForCausalLM
    assert_same_weights(*(one.model for one in trainers))


def test_a_driver_with_gpus_keeps_the_model_and_the_batch_size(tmp_path, monkeypatch):
    with monkeypatch.context() as pretend:
        pretend.setattr(torch.cuda, "is_available", lambda: True)
        pretend.setattr(torch.cuda, "device_count", lambda: 4)
        pretend.setattr(torch.cuda, "set_device", lambda device: None)
        args = recipes.arguments(tmp_path, use_cpu=False)
        assert (args.device.type, args.train_batch_size) == ("cuda", 16)
        trainer = distrt.torch.Trainer(
            recipes.llama(), args, train_dataset=recipes.texts(32), pipeline=SETTINGS
        )
    trainer.train()
    assert trainer.model_wrapped is trainer.model
    assert args.device.type == "cuda"  # the script's own are left for other trainers

    _, expected = both_trainers(recipes.llama, tmp_path)
    expected.train()
    assert_same_logs(trainer, expected)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"bf16_full_eval": True}, {}, "bf16_full_eval"),
        ({"use_liger_kernel": True}, {}, "use_liger_kernel"),
        ({}, {"clip_norm": 1.0}, "max_grad_norm"),
        ({}, {"checkpoint_dir": "run"}, "output_dir"),
        ({}, {"stage": 2}, "stages"),
    ],
)
def test_what_cannot_work_is_refused_at_once(changes, settings, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        our_trainer(recipes.llama(), tmp_path, changes, pipeline=settings)


def test_a_data_set_without_labels_is_refused(tmp_path):
    rows = [{"input_ids": one["input_ids"]} for one in recipes.texts(8)]
    with pytest.raises(ArgumentError, match="no loss, but only logits"):
        our_trainer(recipes.llama(), tmp_path, train_dataset=rows).train()


def test_only_the_trainer_needs_transformers():
    code = "import sys; sys.modules['transformers'] = None; from distrt.torch import *; prepare"
    subprocess.run([sys.executable, "-c", code], check=True)
