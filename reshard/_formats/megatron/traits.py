"""What decides which releases load a result, and with which flags: see megatron-core.toml."""

import shlex
from collections.abc import Mapping
from typing import Any

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.deferring import Regex
from reshard._formats.megatron import multi_token
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.common_state import missing_states, stage_args
from reshard._formats.megatron.dist_read import REMAINDER
from reshard._formats.megatron.hybrids import PATTERN, is_bridges_stack
from reshard._formats.megatron.key_styles import (
    FLATTENED,
    UNDISTRIBUTED,
    cuts_only_experts_otherwise,
    has_expert_optimizer,
    has_named_state,
    layout_of,
)
from reshard._formats.megatron.late_classes import late_fields
from reshard._formats.megatron.local_norms import has_indexer, layer_spec_of
from reshard._formats.megatron.mixers import has_delta_net, spelling_of
from reshard._formats.megatron.optimizer_settings import is_stand_in, schedule_in
from reshard._formats.megatron.origin import KeyStyle
from reshard._formats.megatron.plan import OTHER_HEADS, Plan, vocabulary_multiple
from reshard._formats.megatron.training import SHARDING_TYPE, optimizers_in
from reshard._models.megatron_settings import (
    ROTARY_ORDER,
    USUAL,
    interleaves_rotary,
    older_order,
    settings_to_write,
)
from reshard._models.model import model_of

_RNG_SHARD = Regex(r"rng_state/shard_[\d.]+_([\d.]+)")
_NEW_BUFFER_KEYS = 3.1
"""From this checkpoint_version on, flat buffers are keyed without the gradients' dtype."""
_LATER_LAYERS = {"E": "experts", "G": "gated_delta_net"}
"""The layers that a hybrid stack gained in later releases, in that order."""

_Traits = dict[str, Any]


def with_dist_traits(plan: Plan, common: Mapping[Any, Any], style: KeyStyle) -> Checkpoint:
    traits = _shared_traits(plan, common) | {
        "ckpt_format": "torch_dist",
        "args": "present" if "args" in common else "absent",
        "way_to_args": "state them in the config" if plan.checkpoint.config else "pass --config",
        "weight_keys": "stacked" if style.stacks_experts else "singleton",
        "layer_spec": layer_spec_of(plan.shapes, is_dist=True),
    }
    if has_named_state(plan):
        traits |= _named_state_traits(plan, style)
    elif saved := optimizers_in(common) if plan.checkpoint.of_kind(Kind.OPTIMIZER) else []:
        traits |= buffer_traits(common, str(saved[0].get(SHARDING_TYPE)))
        traits |= _layout_traits(plan) if plan.checkpoint.source.layout else {}
    if plan.keeps_layout:  # The job's own flags made it, and the files do not record the stages.
        traits["stage_flags"] = None
    return _recorded(plan, traits)


def with_legacy_traits(
    plan: Plan, common: Mapping[Any, Any], extra_state: str | None
) -> Checkpoint:
    traits = _shared_traits(plan, common) | _layout_traits(plan)
    is_grouped = plan.template is not None and plan.template.expert_style == "grouped"
    traits |= {
        "ckpt_format": "torch",
        "layer_spec": layer_spec_of(plan.shapes, is_dist=False),
        "extra_state": extra_state,
        multi_token.TRAIT: multi_token.module_in(plan.shapes),
        "convolution": spelling_of(plan.shapes),
        "hybrid_stages": _hybrid_stages(plan),
        "hybrid_norms": "apart" if _has_hybrid_norms_apart(plan) else None,
        "expert_layer": "grouped" if is_grouped else None,
        "stage_form": "layout" if stage_args(plan)["pipeline_model_parallel_layout"] else None,
    }
    if slots := {entry.slot for entry in plan.checkpoint.of_kind(Kind.OPTIMIZER)}:
        traits["optimizer_layout"] = UNDISTRIBUTED
        if "distrib_optim.pt" in slots:
            traits |= buffer_traits(common, "distrib_optim")
    return _recorded(plan, traits)


def _hybrid_traits(plan: Plan) -> _Traits:
    if is_bridges_stack(plan.shapes):
        return {"model_class": "bridge"}
    if (pattern := plan.pattern) is None:
        return {}
    latest = [name for symbol, name in _LATER_LAYERS.items() if symbol in pattern.layers]
    return {"layer_pattern": pattern.layers, "hybrid_layers": latest[-1:] or None}


def _hybrid_stages(plan: Plan) -> str | None:
    if len(set(plan.stages)) == plan.mesh.vpp == 1:
        return None
    if is_bridges_stack(plan.shapes):
        return "impossible"
    if plan.pattern is None:
        return None
    return "pattern" if PATTERN in stage_args(plan) else "counts"


def _has_hybrid_norms_apart(plan: Plan) -> bool:
    return bool(plan.pattern) and layer_spec_of(plan.shapes, is_dist=False) is None


def _recorded(plan: Plan, traits: _Traits) -> Checkpoint:
    return plan.checkpoint.with_traits(**{k: v for k, v in traits.items() if v is not None})


def _shared_traits(plan: Plan, common: Mapping[Any, Any]) -> _Traits:
    flags = [
        f"--{name.replace('_', '-')} {shlex.quote(str(value))}"
        for name, value in stage_args(plan).items()
        if value
    ]
    traits: _Traits = {
        "trainer": "megatron-lm",
        "weights": "saved" if plan.checkpoint.of_kind(Kind.WEIGHT) else "absent",
        "args_classes": [*late_fields(Args.saved_in(common).fields).values()][-1:] or None,
        "stage_flags": " ".join(flags) or None,
        "stages": plan.mesh.pp,
        **_module_traits(plan),
        "indexer": _indexer_order(plan),
        **_hybrid_traits(plan),
        "model_settings": None if plan.origin else _model_settings(plan),
        "rotary_rows": "reordered" if _reorders_rotary_rows(plan) else None,
        **_beyond_gpt_model(plan),
    }
    if plan.iteration is None:  # Megatron loads only the weights of a `release`.
        return traits
    missing = missing_states(plan.checkpoint)
    traits["rng"] = "absent" if "rng" in missing else _rng_form(plan)
    if "optim" in missing:
        return traits | {"optimizer": "absent"}
    schedule = schedule_in(common)
    rates = Args(schedule)
    traits |= {"lr": rates.number("max_lr"), "min_lr": rates.number("min_lr")}
    if is_stand_in(schedule):
        return traits | {"schedule": "stand_in", "weight_decay": rates.number("start_wd")}
    return traits | {"schedule": "own" if schedule else None}


def _module_traits(plan: Plan) -> _Traits:
    is_missing = multi_token.are_missing(plan.shapes, plan.checkpoint.config)
    return {
        "multi_token": "missing" if is_missing and not plan.origin else None,
        "linear_attention": "gated_delta_net" if has_delta_net(plan.shapes) else None,
        "softmax": "sinks" if _has(plan, ".softmax_offset") else None,
        "latent_queries": _latent_queries(plan),
        "mamba_heads": "counted" if _has_own_mamba_width(plan) else None,
        "model_type": None if plan.origin else _model_type(plan),
    }


def _has(plan: Plan, end: str) -> bool:
    return any(name.endswith(end) for name in plan.shapes)


def _model_type(plan: Plan) -> str | None:
    model = model_of(plan.checkpoint.config)
    return model.family.file.model_types[0] if model else None


def _latent_queries(plan: Plan) -> str | None:
    """Tell the layer spec of latent attention that has a norm for its keys, and no q_lora_rank."""
    if not _has(plan, ".linear_q_proj.weight") or _has(plan, ".linear_q_proj.layer_norm_weight"):
        return None
    if _has(plan, ".kv_layernorm.weight"):
        return "plain_local"
    return "plain" if _has(plan, ".linear_kv_up_proj.layer_norm_weight") else None


def _has_own_mamba_width(plan: Plan) -> bool:
    """Whether it is other than twice the hidden size, which only mamba_num_heads can say."""
    ends = (shape for name, shape in plan.shapes.items() if name.endswith("mixer.out_proj.weight"))
    return any(len(shape) == 2 and shape[1] != 2 * shape[0] for shape in ends)


def _indexer_order(plan: Plan) -> str | None:
    if not has_indexer(plan.shapes):
        return None
    return "rotary_last" if older_order(plan.checkpoint.model.trained_with) else "rotary_first"


def _model_settings(plan: Plan) -> str | None:
    """List the family's settings, without which a job would load the weights and misread them."""
    model = model_of(plan.checkpoint.config)
    own = settings_to_write(model)
    if ROTARY_ORDER in own and plan.template:
        own[ROTARY_ORDER] = interleaves_rotary(plan.template.args.fields, model)
    older = USUAL.older_names.values()
    return ", ".join(f"{name}={value}" for name, value in own.items() if name not in older) or None


def _reorders_rotary_rows(plan: Plan) -> bool:
    """Whether a model of neighbouring rotary pairs got the order of jobs without that setting."""
    model = model_of(plan.checkpoint.config)
    if plan.origin or plan.template or model is None or "k" not in model.modules:
        return False
    return model.rotates_neighbours and not interleaves_rotary({}, model)


def _beyond_gpt_model(plan: Plan) -> _Traits:
    head = next((name for name in plan.shapes if name.startswith(OTHER_HEADS)), None)
    return {"language_root": plan.language.root or None, "own_head": head}


def _rng_form(plan: Plan) -> str | None:
    """Say which ranks have a state of their own, as a key shows. Rank files serve any release."""
    for found in filter(None, map(_RNG_SHARD.fullmatch, plan.checkpoint.entries)):
        ranks = "every_rank" if found[1].count(".") > 1 else "model_ranks"
        return f"{ranks}_with_ep" if plan.mesh.ep > 1 else ranks
    return None


def _named_state_traits(plan: Plan, style: KeyStyle) -> _Traits:
    layout, has_two = layout_of(style, plan), has_expert_optimizer(plan)
    traits: _Traits = {"optimizer_layout": layout, "ep": plan.mesh.ep if plan.experts else None}
    if has_two:
        traits["optimizer_keys"] = "numbered" if style.is_chained else "shared"
    if cuts_only_experts_otherwise(plan):
        traits |= _layout_traits(plan) | {"expert_optimizer": "own" if has_two else "shared"}
    if any(entry.slot == REMAINDER for entry in plan.checkpoint.of_kind(Kind.OPTIMIZER)):
        traits["masters"] = "remainders"
    if layout == FLATTENED and plan.vocabulary_rows:
        traits["vocab_multiple"] = vocabulary_multiple(plan)
        traits["most_rows"] = plan.vocabulary_rows
    return traits


def buffer_traits(common: Mapping[Any, Any], layout: str) -> _Traits:
    is_new = (Args(common).number("checkpoint_version") or 0) >= _NEW_BUFFER_KEYS
    return {"optimizer_layout": layout, "buffer_keys": "param_dtype" if is_new else "dtype_pair"}


def _layout_traits(plan: Plan) -> _Traits:
    """Give the sizes for a result that serves only its own layout."""
    has_experts = bool(plan.experts)
    return {
        "tp": plan.mesh.tp,
        "pp": plan.mesh.pp,
        "ep": plan.mesh.ep if has_experts else None,
        "expert_tp": plan.expert_tp if has_experts and plan.expert_tp != plan.mesh.tp else None,
        "vocab_multiple": vocabulary_multiple(plan),
    }
