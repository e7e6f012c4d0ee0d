"""What a mesh has trained is saved as a model that transformers would have trained itself."""

import numpy as np
import pytest
import torch
import transformers

import distrt
from peer_tests.torch_cases.pretrained import assert_same_state, loaded, run

CAUSAL = "AutoModelForCausalLM"
SHARDED = {"stages": 1, "shard_optimizer": True}
MESHES = [
    {**SHARDED, "replicas": 2, "tensor_parallel": 2},
    {**SHARDED, "tensor_parallel": 3},
    {**SHARDED, "replicas": 3, "stages": 2},
]


@pytest.fixture
def phi(tmp_path):
    """With tied embeddings, and joint projections that each shard has several blocks of."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    tokens = {"pad_token_id": None, "eos_token_id": 1, "tie_word_embeddings": True}
    config = transformers.Phi3Config(**sizes, **heads, **tokens, initializer_range=0.1)
    transformers.Phi3ForCausalLM(config).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def test_each_mesh_resumes_from_the_last_and_saves_the_model(phi, tmp_path):
    ids = np.random.default_rng(0).integers(2, 50, (6, 7))
    batch, module = {"input_ids": ids, "labels": ids}, loaded(CAUSAL, phi).train()
    theirs = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    for mesh in MESHES:
        layer = distrt.from_pretrained(phi).train()
        optimizer = distrt.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        settings = {"cluster": "inprocess", "checkpoint_dir": tmp_path / "run", **mesh}
        with distrt.Pipeline(layer, optimizer=optimizer, **settings) as pipeline:
            for _ in range(2):
                pipeline.train_step(batch)
                run(module, batch).loss.backward()
                theirs.step()
                theirs.zero_grad()
            layer.save_pretrained(tmp_path / "saved")
        saved = loaded(CAUSAL, tmp_path / "saved").state_dict()
        assert_same_state(saved, module, 1e-5)
