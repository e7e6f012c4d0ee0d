"""Downloaded models fine-tune on two stages as they do in torch."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import distrt
from peer_tests.torch_cases.compare import arrays

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[1]
SENTENCES = [
    "The ferry leaves at dawn, and it waits for nobody.",
    "Bread rises slowly in a cold kitchen.",
    "She counted the lamps along the pier twice before she went home.",
    "Rain again.",
    "A map is of little use in fog.",
]


def texts(name, step):
    """Each step has another number of rows, padded to another length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES[step : 2 * step + 3], padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}


def images(name, step):
    return {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.randint(1000, (4,))}


CASES = {
    "distilbert/distilgpt2": ("CausalLM", texts, ["embd_pdrop", "attn_pdrop", "resid_pdrop"]),
    "google-t5/t5-small": ("Seq2SeqLM", texts, ["dropout_rate"]),
    "distilbert/distilbert-base-uncased": ("MaskedLM", texts, ["dropout", "attention_dropout"]),
    "microsoft/resnet-50": ("ImageClassification", images, []),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("CausalLM", texts, []),
}


@pytest.mark.parametrize("name", CASES)
def test_three_steps_on_two_stages_give_torchs_losses(name):
    task, make_batch, dropouts = CASES[name]
    torch.manual_seed(0)
    # Dropout is off, since the two would draw different masks.
    module = getattr(transformers, f"AutoModelFor{task}").from_pretrained(
        name, dtype=torch.float32, **dict.fromkeys(dropouts, 0.0)
    )
    batches = [make_batch(name, step) for step in range(3)]
    layer = distrt.from_torch(module, batches[0]).train()
    with distrt.Pipeline(
        layer,
        optimizer=distrt.optim.AdamW(layer.parameters(), lr=1e-5),
        stages=2,
        microbatches=1 if make_batch is images else 2,  # batch norm couples the rows
    ) as pipeline:
        losses = [pipeline.train_step(arrays(batch)).loss for batch in batches]

    if make_batch is images:
        # torch's own float32 losses stray 1e-3 from its float64 ones here, as ReLUs flip.
        module = module.double()
        batches = [batch | {"pixel_values": batch["pixel_values"].double()} for batch in batches]
    optimizer, expected = torch.optim.AdamW(module.train().parameters(), lr=1e-5), []
    for batch in batches:
        loss = module(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    print(
        f"{name}: largest gap {max(abs(a - b) for a, b in zip(losses, expected, strict=True)):.1e}"
    )
    assert_allclose(losses, expected, rtol=0, atol=1e-3)

    with torch.no_grad():
        tuned = module.eval()(**batches[0]).loss
        module.load_state_dict({key: torch.from_numpy(w) for key, w in layer.state_dict().items()})
        assert_allclose(module(**batches[0]).loss, tuned, rtol=0, atol=1e-3)


def test_the_page_on_large_models_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, scope = (ROOT / "docs/large-models.md").read_text(), {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), scope)
    assert scope["losses"][-1] < scope["losses"][0]
    assert any(x.any() for name, x in scope["tuned"].named_parameters() if "lora_B" in name)


def test_the_page_on_generation_runs():
    page, scope = (ROOT / "docs/generation.md").read_text(), {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), scope)
    assert len(scope["story"].tokens) == 40
