"""Tiny Hugging Face folders in each of the forms that change a server's keys."""

import functools
import json
import re
import tempfile
from collections import ChainMap
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import FAMILIES, build

_SCRATCH = tempfile.TemporaryDirectory(prefix="served-models-")
_BLOCK = 128
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
# As in the published configs.
_PUBLISHED = {
    "deepseek_v3": {
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
        "rope_parameters": {**_YARN, "rope_theta": 10000.0},
    },
    "mistral": {"head_dim": 8},
}
_WHOLE_BLOCKS = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
}
_LATENT_BLOCKS = {
    "head_dim": 64,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


class Variant(NamedTuple):
    family: str
    changes: dict = {}  # noqa: RUF012
    quantization: str | None = None
    kind: str = "AutoModelForCausalLM"
    added: tuple = ()
    """Further heads, each with one row."""


def _quantized(family, quantization):
    sizes = _WHOLE_BLOCKS | (_LATENT_BLOCKS if family == "deepseek_v3" else {})
    if family in ("phi3", "qwen2", "mixtral"):  # Some servers take no head_dim for these.
        sizes |= {"hidden_size": 256}
    return Variant(family, sizes if quantization == "fp8-block" else {}, quantization)


def _scoring(family, is_tied):
    changes = {"num_labels": 1, "tie_word_embeddings": is_tied}
    return Variant(family, changes, kind="AutoModelForSequenceClassification")


VARIANTS = {
    **{family: Variant(family) for family in FAMILIES},
    **{f"{family}.tied": Variant(family, {"tie_word_embeddings": True}) for family in FAMILIES
       if family not in ("qwen2", "ernie4_5", "ernie4_5_moe")},
    **{f"{family}.untied": Variant(family, {"tie_word_embeddings": False})
       for family in ("qwen2", "ernie4_5", "ernie4_5_moe")},
    "llama.biased": Variant("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama.valued": Variant("llama", added=("value_head", "v_head.summary")),
    "qwen2.wide-heads": Variant("qwen2", {"head_dim": 8}),
    "qwen3.biased": Variant("qwen3", {"attention_bias": True}),
    "qwen3.scoring": _scoring("qwen3", False),
    "qwen3_moe.biased": Variant("qwen3_moe", {"attention_bias": True}),
    "qwen3_moe.dense-first": Variant("qwen3_moe", {"mlp_only_layers": [0]}),
    "deepseek_v3.full-q": Variant("deepseek_v3", {"q_lora_rank": None}),
    "deepseek_v3.unshared": Variant("deepseek_v3", {"n_shared_experts": 0}),
    "glm4_moe.plain": Variant("glm4_moe", {"attention_bias": False, "use_qk_norm": False}),
    "glm4_moe.unshared": Variant("glm4_moe", {"n_shared_experts": 0}),
    "ernie4_5.biased": Variant("ernie4_5", {"use_bias": True}),
    "ernie4_5_moe.biased": Variant("ernie4_5_moe", {"use_bias": True}),
    "ernie4_5_moe.unshared": Variant("ernie4_5_moe", {"moe_num_shared_experts": 0}),
    **{f"{name}.fp8": _quantized(name, "fp8-block") for name in FAMILIES},
    **{f"{name}.channels": _quantized(name, "compressed-tensors-channel") for name in FAMILIES},
}  # fmt: skip
_OWN_VARIANTS = {
    "sglang": {
        "mixtral.wide-heads": Variant("mixtral", {"head_dim": 8}),
        "ernie4_5.first-class": Variant("ernie4_5", {"architectures": ["Ernie4_5_ForCausalLM"]}),
    },
    "vllm": {
        **{f"{name}.tied-scoring": _scoring(name, True) for name in ("llama", "qwen2", "qwen3")},
        "qwen2.scoring": _scoring("qwen2", False),
        "qwen3.biased-score": Variant(
            "qwen3",
            {"num_labels": 1, "architectures": ["Qwen3ForSequenceClassification"]},
            kind="AutoModelForTokenClassification",
        ),
    },
}


def variants_of(consumer):
    """The variants of all servers, and those that make a difference only to this one."""
    return VARIANTS | _OWN_VARIANTS.get(consumer, {})


def save(name, folder, **more):
    """Writes a variant in bfloat16, with two layers and any further settings."""
    family, changes, quantization, kind, added = ChainMap(VARIANTS, *_OWN_VARIANTS.values())[name]
    settings = {"num_hidden_layers": 2, **_PUBLISHED.get(family, {}), **changes, **more}
    build(family, kind, **settings).bfloat16().save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = changes.get("architectures", config["architectures"])
    weights |= {f"{head}.weight": weights["model.norm.weight"][None].clone() for head in added}
    if quantization:
        config["quantization_config"] = quantize(weights, quantization)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def served(name):
    """A folder that no test may change."""
    return save(name, Path(_SCRATCH.name) / name)


def quantize(weights, quantization, plain=r"\.gate\.weight"):
    """Puts each linear layer but the `plain` ones and the head in FP8, and returns the settings."""
    random, whole = torch.Generator().manual_seed(0), ["lm_head"]
    for key in [key for key in weights if key.endswith(".weight") and weights[key].ndim > 1]:
        if re.search(plain, key):
            whole.append(key.removesuffix(".weight"))
        elif ".layers." in key and weights[key].ndim == 2:
            name, shape = f"{key}_scale", [weights[key].shape[0], 1]
            if quantization == "fp8-block":
                name, shape = f"{name}_inv", [-(-size // _BLOCK) for size in weights[key].shape]
            weights[name] = torch.rand(shape, generator=random) + 0.5
            weights[key] = weights[key].to(torch.float8_e4m3fn)
    if quantization == "fp8-block":
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [_BLOCK, _BLOCK],
            "modules_to_not_convert": whole,
            "ignored_layers": whole,
        }
    scheme = {
        "targets": ["Linear"],
        "weights": {**_FP8, "strategy": "channel", "dynamic": False},
        "input_activations": {**_FP8, "strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": scheme},
        "ignore": whole,
    }
