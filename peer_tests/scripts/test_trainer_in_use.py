"""The trainers as scripts use them: with a real model, on Ray, and as the docs show them."""

import os
import re
import signal
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import transformers

import distrt.torch
from peer_tests.scripts import trainer_recipes as recipes
from peer_tests.scripts.trainer_recipes import (
    SETTINGS,
    assert_ran_on_workers,
    assert_same_logs,
    assert_same_weights,
    our_trainer,
)


@pytest.mark.timeout(900)
def test_distilgpt2_learns_text_of_varying_length_as_in_torch(tmp_path):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    sentences = " ".join(topics["assignment"].split()).split(". ")[:12]
    data = {
        "train_dataset": [tokenizer(one, truncation=True, max_length=40) for one in sentences],
        "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    }
    changes = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-4}

    def model():
        rates = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.0)
        return transformers.AutoModelForCausalLM.from_pretrained(name, **rates)

    def trained(kind, model, **keywords):
        trainer = kind(model, recipes.arguments(tmp_path, **changes), **data, **keywords)
        trainer.train()
        return trainer

    expected = trained(transformers.Trainer, model())
    fast = trained(distrt.torch.Trainer, model(), pipeline=SETTINGS)
    assert_same_logs(fast, expected)
    assert_same_weights(fast.model, expected.model, tolerance=1e-5)
    del fast

    stock = trained(transformers.Trainer, distrt.torch.prepare(model(), **SETTINGS))
    assert_ran_on_workers(stock.model)
    stock.model.close()
    assert_same_logs(stock, expected)
    assert_same_weights(stock.model, expected.model, tolerance=1e-5)


@pytest.mark.ray
def test_a_trainer_on_ray_goes_on_through_killed_workers(tmp_path):
    class Killing(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **others):
            if state.global_step == 1:
                os.kill(model.pipeline.workers[0].pid, signal.SIGKILL)

        def on_pre_optimizer_step(self, args, state, control, model, **others):
            if state.global_step == 2:
                os.kill(model.pipeline.workers[1].pid, signal.SIGKILL)

    on_ray = SETTINGS | {"cluster": "local"}
    trainer = our_trainer(recipes.llama(), tmp_path, pipeline=on_ray, callbacks=[Killing()])
    trainer.train()
    _, expected = recipes.both_trainers(recipes.llama, tmp_path)
    expected.train()
    assert_same_logs(trainer, expected)
    assert_same_weights(trainer.model, expected.model)


@pytest.mark.ray
@pytest.mark.timeout(600)
def test_the_code_in_the_docs_trains_as_torch_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    page, scope = (Path(__file__).parents[2] / "docs/trainers.md").read_text(), {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), scope)

    plain = transformers.Trainer(scope["tiny_model"](), scope["args"], train_dataset=scope["rows"])
    expected = plain.train().training_loss
    for name in ("fast", "stock", "moved"):
        assert scope[name].training_loss == pytest.approx(expected, rel=1e-4)
    batch = transformers.default_data_collator(scope["rows"])
    for model in transformers.LlamaForCausalLM.from_pretrained("tuned"), scope["tuning"].model:
        assert model(**batch).loss < expected
