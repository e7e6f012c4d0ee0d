"""Lightning trains a prepared model as it trains the plain one."""

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import distrt.torch
from distrt.errors import ArgumentError, ConfigError
from peer_tests.scripts.trainer_recipes import SETTINGS, assert_ran_on_workers, assert_same_weights

FORMS = ["local", "on workers"]


class Recipe(lightning.LightningModule):
    """`form` says where the added line goes. With None there is no such line."""

    def __init__(self, model, form, lr=0.05):
        super().__init__()
        self.form, self.lr, self.seen = form, lr, []
        self.model = distrt.torch.prepare(model, **SETTINGS) if form == "local" else model

    def scores(self, x):
        return self.model(x)

    def loss_of(self, batch):
        scores = self.scores(batch[0])
        loss = torch.nn.functional.cross_entropy(getattr(scores, "logits", scores), batch[1])
        self.seen.append(loss.item())
        return loss

    def training_step(self, batch):
        return self.loss_of(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss_of(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=1e-3)
        if self.form == "on workers":
            self.model, optimizer = distrt.torch.prepare(self.model, optimizer, **SETTINGS)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def network():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))


def loader(rows, shape=(6,), batch=4):
    generator = torch.Generator().manual_seed(rows)
    inputs = torch.randn(rows, *shape, generator=generator)
    labels = torch.randint(3, (rows,), generator=generator)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), batch)


def trainer_in(folder, **changes):
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    return lightning.Trainer(default_root_dir=folder, **quiet | settings | changes)


def fitted(folder, form, resume=None, **changes):
    recipe = Recipe(network(), form)
    trainer_in(folder, **changes).fit(recipe, loader(22), loader(8), ckpt_path=resume)
    return recipe


@pytest.mark.parametrize("form", FORMS)
def test_fitting_gives_the_same_losses_and_weights(form, tmp_path):
    recipe, expected = fitted(tmp_path / "ours", form), fitted(tmp_path / "plain", None)

    assert_ran_on_workers(recipe.model)
    assert recipe.seen == pytest.approx(expected.seen, rel=1e-4)
    assert_same_weights(recipe, expected)
    recipe.model.close()
    assert_same_weights(recipe, expected)


@pytest.mark.parametrize("form", FORMS)
def test_clipping_by_value_is_the_same(form, tmp_path):
    clipping = {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.02}
    recipe = fitted(tmp_path / "ours", form, **clipping)

    assert_same_weights(recipe, fitted(tmp_path / "plain", None, **clipping))
    recipe.model.close()


@pytest.mark.parametrize(
    ("saver", "resumer"), [(form, form) for form in FORMS] + [(FORMS[1], None), (None, FORMS[1])]
)
def test_a_checkpoint_resumes_with_or_without_the_line(saver, resumer, tmp_path):
    saving = ModelCheckpoint(tmp_path / "saved")
    first = fitted(tmp_path, saver, max_epochs=1, callbacks=[saving])
    second = fitted(tmp_path / "resumed", resumer, resume=saving.best_model_path)

    assert_same_weights(second, fitted(tmp_path / "plain", None))
    for recipe in (first, second):
        if recipe.form:
            recipe.model.close()


@pytest.mark.parametrize("form", FORMS)
def test_validating_an_earlier_checkpoint_uses_its_weights(form, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    recipe, trainer = Recipe(network(), form), trainer_in(tmp_path, callbacks=[saving])
    trainer.fit(recipe, loader(22), loader(8))
    first = tmp_path / "epoch=0.ckpt"

    (found,) = trainer.validate(recipe, loader(8), ckpt_path=first, verbose=False)
    plain = Recipe(network(), None)
    (expected,) = trainer_in(tmp_path).validate(plain, loader(8), ckpt_path=first, verbose=False)
    assert found == pytest.approx(expected, rel=1e-5)
    recipe.model.close()


def test_a_whole_lightning_module_is_prepared_if_its_step_calls_it(tmp_path):
    class Calling(Recipe):
        def forward(self, x):
            return self.model(x)

        def scores(self, x):
            return self(x)

    recipe = distrt.torch.prepare(Calling(network(), None), **SETTINGS)
    trainer_in(tmp_path).fit(recipe, loader(22), loader(8))
    assert_ran_on_workers(recipe)
    assert_same_weights(recipe, fitted(tmp_path / "plain", None))
    recipe.close()

    recipe = distrt.torch.prepare(Recipe(network(), None), **SETTINGS)
    with pytest.raises(ArgumentError, match="training_step did not call"):
        trainer_in(tmp_path).fit(recipe, loader(22), loader(8))
    recipe.close()


def test_mixed_precision_needs_the_setting_for_it(tmp_path):
    with pytest.raises(ConfigError, match="precision='bfloat16'"):
        fitted(tmp_path, "on workers", precision="bf16-mixed")

    recipe = Recipe(distrt.torch.prepare(network(), precision="bfloat16", **SETTINGS), None)
    trainer_in(tmp_path, precision="bf16-mixed").fit(recipe, loader(22), loader(8))
    expected = fitted(tmp_path, None, precision="bf16-mixed")
    assert recipe.seen == pytest.approx(expected.seen, rel=0.02)
    recipe.model.close()


@pytest.mark.timeout(900)
def test_vit_is_fine_tuned_as_without_the_line(tmp_path):
    def fine_tuned(form):
        name = "google/vit-base-patch16-224"
        model = transformers.AutoModelForImageClassification.from_pretrained(name).train()
        recipe = Recipe(model, form, lr=0.01)
        settings = {"max_epochs": 1, "accumulate_grad_batches": 1, "enable_checkpointing": False}
        trainer_in(tmp_path, **settings).fit(recipe, loader(6, (3, 224, 224), batch=2))
        return recipe

    recipe, expected = fine_tuned("on workers"), fine_tuned(None)
    assert_ran_on_workers(recipe.model)
    assert recipe.seen == pytest.approx(expected.seen, rel=1e-4)
    assert_same_weights(recipe, expected, tolerance=1e-6)
    recipe.model.close()
