"""The folders that Megatron-Bridge, NeMo and verl saved, at TP 2, after one step of one model."""

import torch

from tests.support.releases import RECORDED

FOLDERS = RECORDED / "trainers"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "vocab_size": 52,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}


def assert_same_weights(found, expected):
    assert expected and found.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(found[name], expected[name])]
