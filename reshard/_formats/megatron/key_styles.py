"""Choosing among the ways in which releases key and shape what they store in torch_dist."""

from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

from reshard._core.checkpoint import Kind
from reshard._core.errors import WEIGHTS_ALONE, ConversionError
from reshard._formats.megatron.cuts import LINEAR_MODULES
from reshard._formats.megatron.hybrids import is_hybrid
from reshard._formats.megatron.keys import parse
from reshard._formats.megatron.origin import KeyStyle
from reshard._formats.megatron.plan import Plan, is_named
from reshard._formats.megatron.tables import profile_table
from reshard._formats.megatron.training import RESHARDABLE, SHARDING_TYPE, optimizers_in
from reshard._models.model import model_of

FLATTENED, UNDISTRIBUTED = "fully_sharded_model_space", "plain"
_METADATA = "content_metadata"
_AVOIDS_PREFIX = "chained_optim_avoid_prefix"


def choose_key_style(plan: Plan) -> KeyStyle:
    """Take the template's style or else the usual one, and change what --for could not load."""
    template = plan.template if plan.template and plan.template.dist else None
    template = None if template and template.is_fsdp else template
    style = template.dist if template and template.dist else _stacked_style(plan)
    if has_named_state(plan):
        if template and len(optimizers_in(template.common)) < 2:  # Its keys could not show it.
            style = style._replace(is_chained=not _metadata_in(template.common).get(_AVOIDS_PREFIX))
        style = _with_state_layout(style, plan)
    # Megatron cannot flatten the state of a gate and an up that have keys of their own.
    must_stack = style.is_flattened or plan.choose("weight_keys", "singleton") != "singleton"
    if must_stack and not style.stacks_experts:
        blocks = _stacked_style(plan).stacked_blocks
        return style._replace(stacks_experts=True, stacked_blocks=blocks, empty_states=())
    return style


def _stacked_style(plan: Plan) -> KeyStyle:
    """Stack the layers, unless they are a hybrid stack's, or a list says which have experts."""
    model = model_of(plan.checkpoint.config)
    blocks = _stacked_in_towers(plan)
    if is_hybrid(plan.shapes) or (model and model.evaluate(model.family.file.numbered_layers)):
        return KeyStyle(stacked_blocks=frozenset(blocks))
    layers: dict[int | None, set[str]] = {}
    for key in map(parse, plan.shapes):
        if key.block == plan.language.decoder:
            layers.setdefault(key.layer, set()).add(key.rest)
    kinds = set(map(frozenset, layers.values()))
    pattern = plan.args.fields.get("moe_layer_freq")
    config = plan.checkpoint.config.values if plan.checkpoint.config else {}
    is_listed = pattern != 1 if pattern is not None else "first_k_dense_replace" in config
    is_stacked = len(kinds) == 1 and not is_listed and set(layers) == set(range(len(layers)))
    if is_stacked:
        blocks.append(plan.language.decoder)
    return KeyStyle(stacked_blocks=frozenset(blocks))


def _stacked_in_towers(plan: Plan) -> list[str]:
    """List the blocks of towers that are Megatron's own modules, and have all layers alike."""
    blocks: dict[str, dict[int | None, set[str]]] = {}
    for name in filterfalse(plan.cuts.is_borrowed, plan.shapes):
        if (key := parse(name)).block and plan.language.is_in_tower(key):
            blocks.setdefault(key.block, {}).setdefault(key.layer, set()).add(key.rest)
    return [
        block
        for block, layers in blocks.items()
        if all(layers.get(layer) == layers.get(0) for layer in range(len(layers)))
        if any(parse(rest).module in LINEAR_MODULES for rest in layers.get(0, ()))
    ]


def _with_state_layout(style: KeyStyle, plan: Plan) -> KeyStyle:
    if (layout := layout_of(style, plan)) == UNDISTRIBUTED:
        style = style._replace(master="fp32_param", is_flattened=False)
    else:
        is_flattened = plan.choose("optimizer_layout", layout) == FLATTENED
        if is_flattened != style.is_flattened:
            _require_weights_shapes(plan)
            style = style._replace(is_flattened=is_flattened, is_chained=is_flattened)
        style = style._replace(master="fp32_param" if is_flattened else "param")
    keys = plan.choose("optimizer_keys", "numbered" if style.is_chained else "shared")
    is_chained = keys == "numbered" if has_expert_optimizer(plan) else style.is_chained
    return style._replace(is_chained=is_chained)


def _require_weights_shapes(plan: Plan) -> None:
    """Refuse to move the old grouped GEMM's flattened state, which is stored transposed."""
    for entry in filter(is_named, plan.checkpoint.of_kind(Kind.OPTIMIZER)):
        shape = plan.shapes.get(entry.parameter or "", ())
        if entry.tensor.shape not in ((), shape):
            raise ConversionError(
                f"{entry.name} is {list(entry.tensor.shape)} beside a weight of shape "
                f"{list(shape)}, so it cannot take another release's layout. {WEIGHTS_ALONE}"
            )


def has_named_state(plan: Plan) -> bool:
    return any(map(is_named, plan.checkpoint.of_kind(Kind.OPTIMIZER)))


def layout_of(style: KeyStyle, plan: Plan) -> str:
    """Name the layout of optimizer state that knows its weights."""
    saved = optimizers_in(plan.origin.common) if plan.origin else []
    was_flattened = bool(plan.origin and plan.origin.dist and plan.origin.dist.is_flattened)
    if saved and not was_flattened and not any(SHARDING_TYPE in one for one in saved):
        return UNDISTRIBUTED
    return FLATTENED if style.is_flattened else RESHARDABLE


def cuts_only_experts_otherwise(plan: Plan) -> bool:
    """Whether all ranks have all experts, but at another TP. Releases differ on that case."""
    return bool(plan.experts) and plan.mesh.ep == 1 and plan.expert_tp != plan.mesh.tp


def has_expert_optimizer(plan: Plan) -> bool:
    """Whether a job at this layout keeps a second optimizer, for its routed experts."""
    if not cuts_only_experts_otherwise(plan):
        return plan.mesh.ep > 1
    template = plan.template
    was_so = template and template.expert_tp != template.mesh.tp
    had_none = template and was_so and len(optimizers_in(template.common)) < 2
    return plan.choose("expert_optimizer", "shared" if had_none else "own") == "own"


def with_content_metadata(common: dict[Any, Any], style: KeyStyle, plan: Plan) -> dict[Any, Any]:
    """Return `common` with the fields from which a job of 0.13 or later learns the style."""
    said, needed = _metadata_in(common), dict[str, Any]()
    is_as_saved = plan.origin is not None and plan.origin.dist is not None
    if has_named_state(plan):
        layout = layout_of(style, plan)
        is_as_saved = is_as_saved and layout != RESHARDABLE and style.is_chained
        if layout != UNDISTRIBUTED and said.get("distrib_optim_sharding_type") != layout:
            needed |= profile_table(layout)
        needed[_AVOIDS_PREFIX] = not style.is_chained
    # Without the fields, a job takes the style to be that of the oldest releases.
    # Megatron-Bridge 0.3 fails without them, unless it loads an optimizer.
    has_state = bool(plan.checkpoint.of_kind(Kind.OPTIMIZER))
    if has_state and not said and style.stacks_experts and (is_as_saved or not needed):
        return common
    return common | {
        _METADATA: said | needed | {"singleton_local_shards": not style.stacks_experts}
    }


def _metadata_in(common: Mapping[Any, Any]) -> dict[str, Any]:
    found = common.get(_METADATA)
    return found if isinstance(found, dict) else {}
