"""The `args` for a checkpoint that has none. Releases before 0.16 load nothing without them.

A job compares some of the fields with its own, and with --use-checkpoint-args it takes many of
them over its command line. So each is either known for certain or left out.
"""

from collections.abc import Mapping
from typing import Any

from reshard._formats.megatron import multi_token
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.hybrids import OLD_PATTERN, PATTERN, mamba_sizes
from reshard._formats.megatron.keys import Key, parse
from reshard._formats.megatron.plan import Plan
from reshard._formats.megatron.tables import profile_table
from reshard._models.megatron_settings import foreign_setting, settings_to_write
from reshard._models.model import model_of, settings_of

_COMPARED = ("num_layers", "hidden_size", "num_attention_heads")


def model_args(plan: Plan, numbers_layers: bool) -> dict[str, Any] | None:
    """Describe the model, or return None if a size that every job compares is unknown."""
    fields = {**_by_shapes(plan, numbers_layers), **_by_config(plan), **_of_hybrid(plan)}
    known = {name: value for name, value in fields.items() if value is not None}
    # An earlier job may have had a config that this one lacks.
    earlier = Args.saved_in(plan.origin.common).fields if plan.origin else {}
    fields = {**profile_table("new_args"), **earlier, **known}
    return fields if all(fields.get(name) for name in _COMPARED) else None


def _by_shapes(plan: Plan, numbers_layers: bool) -> dict[str, Any]:
    decoder = plan.language.decoder
    shapes = {parse(name): shape for name, shape in plan.shapes.items()}
    shapes = {key: shape for key, shape in shapes.items() if key.block == decoder and shape}
    dense = {key.rest: shape for key, shape in shapes.items() if not key.experts}
    routed = {key.rest: shape for key, shape in shapes.items() if key.experts}
    width = _columns(dense.get("mlp.linear_fc2.weight"))
    config = Args(settings_of(plan.checkpoint.config))
    has_biases = "self_attention.linear_proj.bias" in dense
    fields = {
        "num_layers": sum(plan.stages) or None,
        "hidden_size": _columns(plan.shapes.get(plan.language.embedding)),
        "mtp_num_layers": multi_token.count_in(plan.shapes),
        "ffn_hidden_size": width or config.size("intermediate_size"),
    }
    if "self_attention.linear_proj.weight" in dense:
        fields["add_bias_linear"] = has_biases
        fields["add_qkv_bias"] = "self_attention.linear_qkv.bias" in dense
    if not routed:
        return fields
    return fields | {
        "num_experts": plan.experts,
        "moe_ffn_hidden_size": _columns(routed.get("linear_fc2.weight")),
        "moe_shared_expert_intermediate_size": _columns(
            dense.get("mlp.shared_experts.linear_fc2.weight")
        ),
        "moe_latent_size": _columns(dense.get("mlp.fc2_latent_proj.weight")),
        "moe_layer_freq": _sparse_layers(shapes, plan) if numbers_layers else 1,
    }


def _of_hybrid(plan: Plan) -> dict[str, Any]:
    """From 0.21 on, a job takes args without a pattern for those of a GPT model."""
    fields: dict[str, Any] = {**mamba_sizes(plan.checkpoint.config)}
    if pattern := plan.pattern:
        fields |= {PATTERN: str(pattern), OLD_PATTERN: pattern.layers, "is_hybrid_model": True}
        fields["moe_layer_freq"] = 1
    return fields


def _columns(shape: tuple[int, ...] | None) -> Any:
    return shape[-1] if shape else None


def _sparse_layers(shapes: Mapping[Key, Any], plan: Plan) -> list[int]:
    sparse = {key.layer for key in shapes if key.experts}
    return [int(layer in sparse) for layer in range(sum(plan.stages))]


def _by_config(plan: Plan) -> dict[str, Any]:
    checkpoint = plan.checkpoint
    config, model = Args(settings_of(checkpoint.config)), model_of(checkpoint.config)
    if model is None:
        return {"num_attention_heads": config.size("num_attention_heads")}
    fields = {
        "hidden_size": config.size("hidden_size"),
        "num_attention_heads": model.size("heads"),
        "max_position_embeddings": config.size("max_position_embeddings"),
        "moe_router_topk": config.size("num_experts_per_tok") if plan.experts else None,
    }
    if "k" in model.modules:
        fields["group_query_attention"] = True
        fields["num_query_groups"] = model.size("kv_heads")
        fields["kv_channels"] = model.size("head")
    if checkpoint.model.keeps_names or foreign_setting(checkpoint.model.trained_with, model):
        return fields
    fields |= _layer_kinds(config)
    if "k" in model.modules and model.size("rotary_rows") != model.size("head"):
        turned, head = model.size("rotary_rows"), model.size("head")
        fields["rotary_percent"] = fields["rotary_percent"] or turned / head
    return fields | settings_to_write(model)


def _layer_kinds(config: Args) -> dict[str, Any]:
    rope = config.fields.get("rope_parameters")
    rope = Args({**config.fields, **rope}) if isinstance(rope, dict) else config
    base = rope.number("rope_theta")
    epsilon = config.number("rms_norm_eps", "norm_eps", "layer_norm_epsilon")
    return {
        "swiglu": config.text("hidden_act") == "silu" or None,
        "normalization": "RMSNorm" if epsilon else None,
        "norm_epsilon": epsilon,
        "layernorm_epsilon": epsilon,
        "position_embedding_type": "rope" if base else None,
        "rotary_base": int(base) if base and not base % 1 else base,
        "rotary_percent": rope.number("partial_rotary_factor"),
    }
