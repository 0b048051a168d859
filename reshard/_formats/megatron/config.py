"""A Hugging Face config from Megatron's `args`, and the settings that none can express."""

from collections.abc import Mapping
from typing import Any, TypeVar

from reshard._formats.folders.configs import llama3_rope_scaling
from reshard._formats.megatron.args import Args

T = TypeVar("T")

GLU_INTERLEAVING = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
_ZERO_CENTRED = "stores each norm's weight minus 1"
FOREIGN_FLAGS = {
    "apply_layernorm_1p": _ZERO_CENTRED,
    "layernorm_zero_centered_gamma": _ZERO_CENTRED,
    "attention_output_gate": "puts gate rows among those of linear_qkv",
    "qk_l2_norm": "normalizes queries and keys without a weight",
    "apply_residual_connection_post_layernorm": "takes the residual after the norm",
    "moe_apply_probs_on_input": "weighs an expert's input, not its output",
}
_ARCHITECTURES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
    "glm4_moe": "Glm4Moe",
    "deepseek_v3": "DeepseekV3",
}
_MOST_LAYERS = 100_000


class Undetermined(Exception):
    """The message completes "Megatron's args"."""


def foreign_setting(args: Args) -> str | None:
    """Why the rows would mean something else to another framework, if they would."""
    found = [f"{name}, which {what}" for name, what in FOREIGN_FLAGS.items() if args.flag(name)]
    found += [
        f"{name}, which mixes gate and up rows" for name in GLU_INTERLEAVING if args.size(name)
    ]
    if args.fields.get("swiglu") is False:
        found.append("an activation other than swiglu")
    if args.text("normalization") not in (None, "RMSNorm"):
        found.append(f"normalization {args.text('normalization')}")
    if args.text("position_embedding_type") not in (None, "rope", "yarn", "mrope"):
        found.append(f"position_embedding_type {args.text('position_embedding_type')}")
    if args.flag("rotary_interleaved") and args.number("rotary_percent") not in (None, 1):
        found.append("rotary_interleaved on a part of each head")
    return found[0] if found else None


def contradiction(args: Args, config: Mapping[str, Any]) -> str | None:
    """Other head counts can give the same shapes, with the rows in another order."""
    sizes = {
        "num_hidden_layers": args.size("num_layers"),
        "hidden_size": args.size("hidden_size"),
        "num_attention_heads": args.size("num_attention_heads"),
    }
    if not args.flag("multi_latent_attention"):
        sizes |= {"num_key_value_heads": args.kv_heads, "head_dim": args.head_dim}
    for name, size in sizes.items():
        if size and type(config.get(name)) is int and config[name] != size:
            return f"{name} is {config[name]} there, but {size} in Megatron's args"
    return None


def derived_config(args: Args) -> dict[str, Any]:
    if args.saved is None:
        raise Undetermined("are not in this checkpoint")
    if setting := foreign_setting(args):
        raise Undetermined(f"have {setting}, and no known family does")
    family = _family(args)
    config = {
        "architectures": [f"{_ARCHITECTURES[family]}ForCausalLM"],
        "model_type": family,
        "hidden_size": _count(args, "hidden_size"),
        "intermediate_size": _count(args, "ffn_hidden_size"),
        "num_hidden_layers": _count(args, "num_layers"),
        "num_attention_heads": _count(args, "num_attention_heads"),
        "num_key_value_heads": _known(args.kv_heads, "num_query_groups"),
        "hidden_act": "silu",
        "max_position_embeddings": _count(args, "max_position_embeddings"),
        "rms_norm_eps": _known(args.number("layernorm_epsilon", "norm_epsilon"), "norm_epsilon"),
        "rope_theta": _known(args.number("rotary_base"), "rotary_base"),
        "tie_word_embeddings": _known(args.is_tied, "untie_embeddings_and_output_weights"),
        "torch_dtype": "bfloat16"
        if args.flag("bf16")
        else "float16"
        if args.flag("fp16")
        else "float32",
        **(_latent_attention(args) if family == "deepseek_v3" else _attention(args, family)),
        **(_experts(args, family) if args.size("num_experts") else {}),
    }
    return config | {"vocab_size": _known(args.vocab, "vocab_size")}


def _family(args: Args) -> str:
    has_norms, has_qkv_bias = args.flag("qk_layernorm"), args.flag("add_qkv_bias")
    is_sigmoid = args.text("moe_router_score_function") == "sigmoid"
    if args.flag("multi_latent_attention"):
        family = "deepseek_v3"
    elif args.size("num_experts"):
        family = "glm4_moe" if is_sigmoid else "qwen3_moe" if has_norms else "mixtral"
    elif has_norms:
        family = "qwen3"
    elif has_qkv_bias and not args.flag("add_bias_linear"):
        family = "qwen2"
    else:
        family = "mistral" if args.fields.get("window_size") else "llama"
    is_deepseek_like = family in ("deepseek_v3", "glm4_moe")
    unfitting = {
        "add_bias_linear": args.flag("add_bias_linear") and family != "llama",
        "add_qkv_bias": has_qkv_bias and family not in ("llama", "qwen2", "glm4_moe"),
        "qk_layernorm": family == "deepseek_v3" and not has_norms,
        "window_size": args.fields.get("window_size") and family not in ("mistral", "mixtral"),
        "rotary_percent": args.number("rotary_percent") not in (None, 1) and family != "glm4_moe",
        "position_embedding_type": args.text("position_embedding_type") != "rope",
        "softmax_type": args.text("softmax_type") not in (None, "vanilla"),
        "moe_router_score_function": is_sigmoid != is_deepseek_like,
        "moe_router_enable_expert_bias": args.flag("moe_router_enable_expert_bias")
        != is_deepseek_like,
        "moe_router_pre_softmax": args.flag("moe_router_pre_softmax") and family == "mixtral",
        **{
            name: args.fields.get(name) and not is_deepseek_like
            for name in (
                *("moe_shared_expert_intermediate_size", "moe_router_topk_scaling_factor"),
                *("moe_router_group_topk", "mtp_num_layers"),
            )
        },
        **{
            name: args.fields.get(name)
            for name in (
                *("no_rope_freq", "window_attn_skip_freq", "rotary_seq_len_interpolation_factor"),
                *("experimental_attention_variant", "hybrid_override_pattern", "moe_latent_size"),
                *("moe_shared_expert_gate", "glu_linear_offset", "activation_func_clamp_value"),
                *("softmax_scale", "use_mup", "spec"),
            )
        },
    }
    for name, is_unfitting in unfitting.items():
        if is_unfitting:
            raise Undetermined(f"describe a model like {family}, but with another {name}")
    return family


def _attention(args: Args, family: str) -> dict[str, Any]:
    config: dict[str, Any] = {"head_dim": _known(args.head_dim, "kv_channels")}
    if args.flag("use_rope_scaling"):  # Megatron has only Llama 3's.
        config["rope_scaling"] = llama3_rope_scaling(args.number("rope_scaling_factor") or 8.0)
    if family == "llama":
        config |= dict.fromkeys(("attention_bias", "mlp_bias"), args.flag("add_bias_linear"))
    if family in ("mistral", "mixtral"):
        config["sliding_window"] = _window(args.fields.get("window_size"))
    if family == "glm4_moe":
        config |= {
            "attention_bias": args.flag("add_qkv_bias"),
            "use_qk_norm": args.flag("qk_layernorm"),
            "partial_rotary_factor": args.number("rotary_percent") or 1.0,
        }
    return config


def _window(size: Any) -> int | None:
    """Megatron counts the tokens before the present one; transformers counts that one too."""
    if size is None:
        return None
    before = size[0] if isinstance(size, tuple | list) and size else None
    return _known(before + 1 if type(before) is int else None, "window_size")


def _latent_attention(args: Args) -> dict[str, Any]:
    config: dict[str, Any] = {
        "num_key_value_heads": _count(args, "num_attention_heads"),
        "q_lora_rank": args.size("q_lora_rank"),
        "kv_lora_rank": _count(args, "kv_lora_rank"),
        "qk_nope_head_dim": _count(args, "qk_head_dim"),
        "qk_rope_head_dim": _count(args, "qk_pos_emb_head_dim"),
        "v_head_dim": _count(args, "v_head_dim"),
        "n_routed_experts": _count(args, "num_experts"),
    }
    factor = args.number("rotary_scaling_factor") or 1
    if args.text("rope_type") != "rope" and factor != 1:
        config["rope_scaling"] = {
            "rope_type": "yarn",
            "factor": float(factor),
            "original_max_position_embeddings": args.size("original_max_position_embeddings")
            or 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": _known(args.number("mscale"), "mscale"),
            "mscale_all_dim": _known(args.number("mscale_all_dim"), "mscale_all_dim"),
        }
    return config


def _experts(args: Args, family: str) -> dict[str, Any]:
    experts = _count(args, "num_experts")
    width = args.size("moe_ffn_hidden_size") or _count(args, "ffn_hidden_size")
    dense = _dense_layers(args)
    config: dict[str, Any] = {"num_experts_per_tok": _count(args, "moe_router_topk")}
    if family == "qwen3_moe":
        return config | {
            "num_experts": experts,
            "moe_intermediate_size": width,
            "mlp_only_layers": dense,
            "norm_topk_prob": not args.flag("moe_router_pre_softmax"),
        }
    if dense != list(range(len(dense))) or (dense and family == "mixtral"):
        raise Undetermined(f"describe a model like {family}, but with another moe_layer_freq")
    if family == "mixtral":
        return config | {"num_local_experts": experts, "intermediate_size": width}
    shared = args.size("moe_shared_expert_intermediate_size") or 0
    if not shared or shared % width:
        raise Undetermined(f"describe a model like {family}, but with other shared experts")
    return config | {
        "n_routed_experts": experts,
        "moe_intermediate_size": width,
        "n_shared_experts": shared // width,
        "first_k_dense_replace": len(dense),
        "n_group": args.size("moe_router_num_groups") or 1,
        "topk_group": args.size("moe_router_group_topk") or 1,
        "routed_scaling_factor": float(args.number("moe_router_topk_scaling_factor") or 1),
        "norm_topk_prob": config["num_experts_per_tok"] > 1,
        "num_nextn_predict_layers": args.size("mtp_num_layers") or 0,
    }


def _dense_layers(args: Args) -> list[int]:
    pattern, step = args.fields.get("moe_layer_freq"), args.size("moe_layer_freq") or 1
    if isinstance(pattern, list):
        return [layer for layer, is_sparse in enumerate(pattern) if not is_sparse]
    return [n for n in range(min(_count(args, "num_layers"), _MOST_LAYERS)) if n % step]


def _count(args: Args, name: str) -> int:
    return _known(args.size(name), name)


def _known(value: T | None, name: str) -> T:
    if value is None:
        raise Undetermined(f"do not record {name}")
    return value
