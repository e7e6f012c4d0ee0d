"""The losses of real language models run in chunks, and train as in their own framework."""

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn import functional

import distrt
from distrt import ops
from distrt.transforms.heads import chunks

CLASSES = 1031
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(3, CLASSES, size=(4, 12))
LABELS = np.where(RANDOM.random(IDS.shape) < 0.3, -100, IDS)
SIZES = {"vocab_size": CLASSES, "hidden_size": 16, "num_hidden_layers": 1}
LAYERS = {**SIZES, "num_attention_heads": 2, "intermediate_size": 24}
DECODER = {**LAYERS, "num_key_value_heads": 2, "head_dim": 8}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))


def adapted():
    config = peft.LoraConfig(r=2, target_modules=["lm_head", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def seq2seq(kind, **sizes):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=CLASSES, d_model=16, decoder_start_token_id=0, **sizes
    )
    return transformers.AutoModelForSeq2SeqLM.from_config(config)


MODELS = {
    "llama": llama,
    "adapted": adapted,
    "gemma2": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**DECODER, final_logit_softcapping=0.5)
    ),
    "cohere": lambda: transformers.CohereForCausalLM(
        transformers.CohereConfig(**DECODER, eos_token_id=2)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**SIZES, num_attention_heads=2)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**LAYERS)),
    "bart": lambda: seq2seq("bart", encoder_layers=1, decoder_layers=1),
    "t5": lambda: seq2seq("t5", num_layers=1, d_ff=24, d_kv=4),
}


def smoothed(out, labels):
    logits = out.logits[:, :-1].float().transpose(1, 2)
    return functional.cross_entropy(logits, labels[:, 1:], label_smoothing=0.1)


def shifted(out, labels):
    return functional.cross_entropy(out.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.fixture(autouse=True)
def _runs_in_chunks(monkeypatch):
    divisions = []

    def spans(rows, _, divide=chunks._spans):
        divisions.append(divide(rows, 16))
        return divisions[-1]

    monkeypatch.setattr(chunks, "_spans", spans)
    torch.manual_seed(0)
    yield
    assert len(divisions[-1]) == 2


def assert_alike(layer, inputs, targets, loss, expected, gradients):
    settings = {"stages": 2, "microbatches": 2, "cluster": "inprocess"}
    with distrt.Pipeline(layer, loss=loss, **settings) as pipeline:
        np.testing.assert_allclose(pipeline.forward_backward(inputs, targets).loss, expected, 1e-5)
        for name, gradient in gradients.items():
            actual = layer.parameters()[name].grad.numpy()
            np.testing.assert_allclose(actual, gradient.numpy(), 1e-3, 1e-5, err_msg=name)


def assert_as_in_torch(module, batch, loss=None, torch_loss=None):
    layer = distrt.from_torch(module.eval(), batch)
    out = module(**{name: torch.from_numpy(one) for name, one in batch.items()})
    expected = torch_loss(out, torch.from_numpy(LABELS)) if loss else out.loss
    expected.backward()
    gradients = {n: one.grad for n, one in module.named_parameters() if one.grad is not None}
    assert_alike(layer, batch, LABELS if loss else (), loss, expected.item(), gradients)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_s_own_loss(name):
    assert_as_in_torch(MODELS[name](), {"input_ids": IDS, "labels": LABELS})


def test_a_loss_that_is_divided_by_a_given_count():
    batch = {"input_ids": IDS, "labels": LABELS, "num_items_in_batch": np.array(70)}
    assert_as_in_torch(llama(), batch)


@pytest.mark.parametrize(
    ("loss", "torch_loss"),
    [
        (lambda out, labels: ops.cross_entropy(out.logits[:, :-1], labels[:, 1:]), shifted),
        (shifted, shifted),
        (smoothed, smoothed),
    ],
    ids=["distrt", "torch", "smoothed"],
)
def test_a_user_s_loss(loss, torch_loss):
    assert_as_in_torch(llama(), {"input_ids": IDS}, loss, torch_loss)


def test_a_paddle_model_s_own_loss(tmp_path):
    import paddle

    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.table, self.head = paddle.nn.Embedding(CLASSES, 8), paddle.nn.Linear(8, CLASSES)

        def forward(self, ids, labels):
            logits = self.head(paddle.tanh(self.table(ids)))
            return paddle.nn.functional.cross_entropy(logits[:, :-1], labels[:, 1:])

    model, spec = Model(), [paddle.static.InputSpec([None, 12], "int64") for _ in range(2)]
    expected = model(paddle.to_tensor(IDS), paddle.to_tensor(LABELS))
    expected.backward()
    gradients = {one.name: one.grad for one in model.parameters()}
    paddle.jit.save(model, str(tmp_path / "model"), spec)
    layer = distrt.load(tmp_path / "model")
    assert_alike(layer, (IDS, LABELS), (), None, expected.item(), gradients)
