"""Tiny models of each family, as the real transformers builds and saves them."""

import functools
import tempfile
from pathlib import Path

import torch

TOKENS = torch.arange(16)[None]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 101,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_COMMON = {**SIZES, "rms_norm_eps": 1e-5}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GROUPED = {
    **_EXPERTS,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
FAMILIES = {
    "llama": {},
    "mistral": {"head_dim": 6, "sliding_window": None},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 8},
    "phi3": {},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {**_EXPERTS, "num_experts": 8, "head_dim": 8, "norm_topk_prob": True},
    "deepseek_v3": {
        **_GROUPED,
        "num_key_value_heads": 8,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
    },
    "glm4_moe": {**_GROUPED, "head_dim": 8, "attention_bias": True, "use_qk_norm": True},
    "ernie4_5": {"head_dim": 8},
    "ernie4_5_moe": {
        "moe_num_experts": 8,
        "moe_k": 2,
        "moe_intermediate_size": 16,
        "moe_num_shared_experts": 1,
        "moe_layer_start_index": 1,
    },
}
_SCRATCH = tempfile.TemporaryDirectory(prefix="tiny-models-")


def build(family, kind="AutoModelForCausalLM", **changes):
    """No two parameters are alike, and attention is sharp enough to feel the rotary order."""
    import transformers

    settings = {**_COMMON, **FAMILIES.get(family, {}), **changes}
    model = getattr(transformers, kind).from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            values = torch.randn(tensor.shape, generator=random) / 4 + ("norm" in name)
            tensor.copy_(values.bfloat16())
    return model.eval()


@functools.cache
def saved(family, **changes):
    """A folder that no test may change."""
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name)) / family
    build(family, **changes).save_pretrained(folder)
    return folder


def logits_of(model):
    with torch.no_grad():
        return model(TOKENS).logits[0]


def loaded(folder, kind="AutoModelForCausalLM"):
    import transformers

    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model
