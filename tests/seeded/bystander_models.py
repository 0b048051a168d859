"""A tiny Llama in every form that a destination may hold or get."""

import json
import shutil

import torch
from safetensors.torch import save_file

import reshard
from tests.support.corpus import checkpoint

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 16,
    "max_position_embeddings": 32,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_LAYER = {
    "input_layernorm": (8,),
    "post_attention_layernorm": (8,),
    **{f"self_attn.{part}_proj": (8, 8) for part in "qkvo"},
    "mlp.gate_proj": (12, 8),
    "mlp.up_proj": (12, 8),
    "mlp.down_proj": (8, 12),
}
_SHAPES = {
    "model.embed_tokens": (16, 8),
    **{f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in _LAYER.items()},
    "model.norm": (8,),
    "lm_head": (16, 8),
}
WRITTEN = {
    "hf": {"to": "hf"},
    "hf-in-2": {"to": "hf", "max_shard_size": 3500},
    "hf-in-3": {"to": "hf", "max_shard_size": 2200},
    "dcp-2": {"to": "dcp", "fsdp": 2},
    "dcp-3": {"to": "dcp", "fsdp": 3},
    "paddle": {"to": "paddle", "fsdp": 2},
    "torch": {"to": "torch"},
    "torch-ranks": {"to": "torch", "fsdp": 2},
    "verl": {"to": "verl", "fsdp": 2},
    "vllm": {"to": "vllm", "tp": 2},
    "megatron": {"to": "megatron", "tp": 2},
    "legacy-stages": {"to": "megatron-legacy", "pp": 2},
    "legacy-halves": {"to": "megatron-legacy", "tp": 2},
    "universal": {"to": "deepspeed-universal", "include": ["model.norm.*", "lm_head.*"]},
}
"""The options that make each form."""
REAL = [
    "deepspeed-zero1-bf16",
    "megatron-legacy-llama-tp2pp2",
    "megatron-dist-qwen3-v019",
    "dcp-accelerate",
    "hf-bin-tied",
]


def weights(seed):
    random = torch.Generator().manual_seed(seed)
    return {
        f"{name}.weight": torch.randn(shape, generator=random) for name, shape in _SHAPES.items()
    }


def save_model(tensors, folder):
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


class Shelf:
    """Makes each model once. No test may change one."""

    def __init__(self, folder):
        self._folder = folder

    def source(self, seed):
        folder = self._folder / str(seed)
        return folder if folder.exists() else save_model(weights(seed), folder)

    def get(self, form, seed):
        if form in REAL:
            return checkpoint(form)
        folder = self._folder / f"{form}-{seed}"
        if not folder.exists():
            reshard.convert(self.source(seed), folder, **WRITTEN[form])
        return folder

    def copy(self, form, seed, folder):
        return shutil.copytree(self.get(form, seed), folder, dirs_exist_ok=True)
