"""Models of transformers and peft, each against the same script without `prepare`."""

import copy
import functools

import accelerate
import peft
import pytest
import torch
import transformers

from distrt.errors import ArgumentError, ConfigError, ProgramError
from peer_tests.scripts.prepare_recipes import both_forms, check, llama, prepared, train

adamw = functools.partial(torch.optim.AdamW, lr=1e-3, eps=1e-5)


def text(length=7):
    ids = torch.randint(50, (4, length))
    mask = (torch.arange(length) < torch.tensor([[length], [3], [5], [length]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def text_loss(model):
    return model(**text()).loss


def with_lora():
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


@both_forms
def test_a_language_model_with_tied_weights_trains_and_saves(moves, tmp_path):
    def script(model, optimizer):
        assert isinstance(model, transformers.PreTrainedModel)
        results = []
        for step in range(3):
            if step == 2:
                model.config.use_cache = False
                model.gradient_checkpointing_enable()
            out = model(**text(7 + step), num_items_in_batch=torch.tensor(20 + step))
            assert type(out) is transformers.modeling_outputs.CausalLMOutputWithPast
            assert (out.hidden_states, out[0] is out["loss"] is out.loss) == (None, True)
            out.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            results += [out.loss, out.logits, len(out)]
        model.save_pretrained(tmp_path)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert loaded.config.architectures == ["LlamaForCausalLM"]
        return results, loaded.state_dict()

    check(script, moves, functools.partial(llama, tie_word_embeddings=True), adamw)


@both_forms
def test_preferences_against_the_model_without_its_adapter(moves, tmp_path):
    def preference(model):
        chosen, rejected = text(), text()
        margin = model(**rejected).loss - model(**chosen).loss
        with torch.no_grad(), model.disable_adapter():
            reference = model(**rejected).loss - model(**chosen).loss
        return -torch.nn.functional.logsigmoid(margin - reference)

    def script(model, optimizer):
        losses = train(model, optimizer, 3, preference)
        model.save_pretrained(tmp_path)
        model.merge_adapter()  # which writes to frozen weights through `.data`
        return losses, peft.load_peft_weights(str(tmp_path)), text_loss(model)

    check(script, moves, with_lora, adamw)


@both_forms
def test_generate_sees_the_trained_weights(moves):
    def script(model, optimizer):
        train(model, optimizer, 2, text_loss)
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        made = model.generate(torch.tensor([[3, 4, 5]]), do_sample=False, **options)
        return made.sequences, made.logits, train(model, optimizer, 1, text_loss)

    check(script, moves, llama, adamw)


def test_peft_can_wrap_a_prepared_model():
    def script(model, _):
        text_loss(model)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
        return train(adapted, adamw(adapted.parameters()), 2, text_loss)

    check(script, False, llama)


def test_hidden_states_and_tuples_are_returned():
    def script(model, _):
        ids = text()["input_ids"]
        states = model(ids, output_hidden_states=True).hidden_states
        states[1].sum().backward()
        return states, model(ids, return_dict=False, use_cache=False)

    check(script, False, llama)


def test_a_loop_that_carries_a_cache_is_refused():
    ids = text()["input_ids"]
    with prepared(llama()) as model:
        cache = model(ids).past_key_values
        with pytest.raises(ProgramError, match="cannot return a DynamicCache"):
            cache.get_seq_length()
        for one in (cache, transformers.DynamicCache()):
            with pytest.raises(ArgumentError, match="cache"):
                model(ids[:, -1:], past_key_values=one)


def test_accelerates_mixed_precision_needs_the_same_precision():
    ids, model = text()["input_ids"], llama()
    expected = model(ids).logits
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        with prepared(copy.deepcopy(model)) as one, pytest.raises(ConfigError, match="precision"):
            accelerator.prepare(one)(ids)
        with prepared(model, precision="bfloat16"):
            logits = accelerator.prepare(model)(ids).logits
            assert model.pipeline._session.recent_plan
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    torch.testing.assert_close(logits, expected, atol=0.1, rtol=0.05)


def test_a_loaded_model_leaves_no_weight_in_the_driver(tmp_path):
    llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with prepared(model, optimizer := adamw(model.parameters())):
        model.save_pretrained(tmp_path / "again")
        train(model, optimizer, 1, text_loss)
        with torch._C.DisableTorchFunctionSubclass():
            assert {one.untyped_storage().nbytes() for one in model.parameters()} == {4}


def test_text_of_many_lengths_with_the_logits_left_out(monkeypatch):
    monkeypatch.setattr("distrt.torch.withheld.LEAST_BYTES", 1024)

    def script(model, optimizer):
        lengths = iter([17, 19, 21, 22, 23])
        losses = train(model, optimizer, 5, lambda model: model(**text(next(lengths))).loss)
        return losses, model(**text(20)).logits

    check(script, True, llama, adamw)
