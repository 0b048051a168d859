"""Small models that torchtitan has, in the sizes that tests/oracles/titan_resume.py can build."""

import pickle

from tests.support import releases

RECORDED = releases.RECORDED / "torchtitan"

_COMMON = {
    "hidden_size": 256,
    "vocab_size": 2048,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
_LLAMA = {**_COMMON, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}
_QWEN3 = {**_COMMON, "intermediate_size": 48, "head_dim": 8}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_DEEPSEEK = {
    **_COMMON,
    **_EXPERTS,
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 64,
    "v_head_dim": 8,
    "num_nextn_predict_layers": 0,
}
CONFIGS = {
    "llama": _LLAMA,
    "tied-llama": {**_LLAMA, "tie_word_embeddings": True},
    "qwen3": {
        **_QWEN3,
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "tie_word_embeddings": True,
    },
    "qwen3-moe": {
        **_QWEN3,
        **_EXPERTS,
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": 4,
    },
    "deepseek": _DEEPSEEK,
    "deepseek-mtp": {**_DEEPSEEK, "q_lora_rank": None, "num_nextn_predict_layers": 1},
}
_SINCE_0_2 = ("llama", "qwen3", "qwen3-moe", "deepseek")
MODELS = {
    "0.1.0": ("llama",),
    "0.2.2": _SINCE_0_2,
    "0.3.0": tuple(CONFIGS),
    "0.4.0": tuple(CONFIGS),
}
"""The models that each release has."""


def keys_in(folder):
    """The keys of a DCP folder, with those that repeat for each parameter given once."""
    index = pickle.loads((folder / ".metadata").read_bytes()).state_dict_metadata
    found = {"weights": {}, "parameters": {}, "slots": set(), "settings": set(), "values": set()}
    grouped = set()
    for key, stored in sorted(index.items()):
        start, _, last = key.rpartition(".")
        if key.startswith("optimizer.state."):
            found["slots"].add(last)
            if last == "exp_avg":
                found["parameters"][start.removeprefix("optimizer.state.")] = list(stored.size)
        elif key.startswith("optimizer.param_groups."):
            found["settings"].add(last)
            grouped.add(start.removeprefix("optimizer.param_groups."))
        elif hasattr(stored, "size"):
            found["weights"][key] = list(stored.size)
        else:
            found["values"].add(key)
    assert grouped == found["parameters"].keys()
    return {part: sorted(own) if type(own) is set else own for part, own in found.items()}
