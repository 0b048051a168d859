"""Writing the optimizer's groups and its schedule, which are in the common state."""

from collections.abc import Mapping
from typing import Any

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import WEIGHTS_ALONE, ConversionError
from reshard._core.optimizer import OptimizerInfo
from reshard._formats.megatron.key_styles import UNDISTRIBUTED, has_expert_optimizer, layout_of
from reshard._formats.megatron.keys import parse
from reshard._formats.megatron.origin import KeyStyle
from reshard._formats.megatron.plan import Plan
from reshard._formats.megatron.tables import profile_table
from reshard._formats.megatron.training import (
    SETTINGS,
    SHARDING_TYPE,
    decays_by_weight,
    groups_of,
    has_decay,
    optimizers_in,
    with_groups,
)

SCHEDULE = "opt_param_scheduler"
_RATES = ("max_lr", "min_lr")

_Groups = list[dict[Any, Any]]


def add_optimizer_settings(
    common: dict[Any, Any], style: KeyStyle, plan: Plan
) -> tuple[dict[Any, Any], Checkpoint]:
    """Return `common` with what Megatron's optimizer loads beside its tensors, and the result."""
    checkpoint, info = plan.checkpoint, plan.checkpoint.optimizer
    if info is None:
        return common, checkpoint
    if not (optimizers := optimizers_in(common)):
        groups, checkpoint = _new_groups(checkpoint, info)
        optimizers = [{"optimizer": {"param_groups": groups}}]
        common = common | {SCHEDULE: _stand_in(groups[0])}
    elif plan.origin and plan.template is not plan.origin and not schedule_in(common):
        # The trainer of --like has another name for the schedule, or the source's keeps none here.
        group = max(groups_of(optimizers[0]), key=has_decay, default=None)
        if schedule := schedule_in(plan.origin.common) or (group and _stand_in(group)):
            common = common | {SCHEDULE: schedule}
    optimizers = [_in_layout(one, layout_of(style, plan), common, plan) for one in optimizers]
    if (len(optimizers) > 1) != has_expert_optimizer(plan):
        optimizers = _regrouped(optimizers[0], plan)
    if form := _decoupled_form(optimizers, plan):
        checkpoint = checkpoint.with_traits(decoupled_group=form)
    if isinstance(common.get("optimizer"), list):
        return common | {"optimizer": optimizers}, checkpoint
    chained = dict(enumerate(optimizers)) if len(optimizers) > 1 else optimizers[0]
    return common | {"optimizer": chained}, checkpoint


def _stand_in(group: Mapping[Any, Any]) -> dict[str, Any]:
    """Make a schedule that holds a group's rate and weight decay constant."""
    rate, decay = group.get("max_lr", group.get("lr")), group.get("weight_decay")
    return profile_table("scheduler", max_lr=rate, start_wd=decay, end_wd=decay)


def schedule_in(common: Mapping[Any, Any]) -> Mapping[str, Any]:
    found = common.get(SCHEDULE, common.get("lr_scheduler"))
    return found if isinstance(found, dict) else {}


def is_stand_in(schedule: Mapping[str, Any]) -> bool:
    """Whether reshard made this schedule up, for state that came from another framework."""
    fixed = profile_table("scheduler", min_lr=None)
    return all(schedule.get(key) == value for key, value in fixed.items() if value is not None)


def _in_layout(
    optimizer: dict[Any, Any], layout: str, common: Mapping[Any, Any], plan: Plan
) -> dict[Any, Any]:
    if layout != UNDISTRIBUTED and optimizer.get(SHARDING_TYPE) != layout:
        optimizer = {**_without_rank_state(optimizer), SHARDING_TYPE: layout}
    if not (groups := groups_of(optimizer)):
        return optimizer
    schedule = schedule_in(common)
    rates = {key: schedule[key] for key in _RATES if key in schedule}
    groups = [group | {k: v for k, v in rates.items() if k not in group} for group in groups]
    return with_groups(optimizer, _with_decoupled_form(groups, plan))


def _without_rank_state(optimizer: Mapping[Any, Any]) -> dict[Any, Any]:
    """Leave out the copies of the step that torch's Adam has for each parameter of one rank."""
    return {key: value for key, value in optimizer.items() if key != "param_state"}


def _regrouped(first: dict[Any, Any], plan: Plan) -> list[dict[Any, Any]]:
    """Give the experts an optimizer of their own, or take it away."""
    first = _without_rank_state(first)
    dense = [{**group, "is_expert_parallel": False} for group in groups_of(first)]
    if not has_expert_optimizer(plan):
        return [with_groups(first, dense)]
    # Before 0.14 a job takes the groups by position, and fails on one that it does not have.
    kinds = {
        decays for name, decays in decays_by_weight(plan.checkpoint).items() if parse(name).experts
    }
    experts = [
        {**group, "is_expert_parallel": True}
        for group in dense
        if has_decay(group) in kinds and not _is_decoupled(group, plan)
    ]
    return [with_groups(first, dense), with_groups(_copied(first), experts)]


def _copied(value: Any) -> Any:
    """Copy nested dicts. A job fills those of each optimizer in place, so two cannot share one."""
    return {key: _copied(own) for key, own in value.items()} if type(value) is dict else value


def _is_decoupled(group: Mapping[Any, Any], plan: Plan) -> bool:
    """Whether it is the group of --decoupled-lr, which has the embedding and the output layer."""
    rate = plan.args.number("decoupled_lr")
    has_own_rate = group.get("default_config") is False and group.get("max_lr") == rate
    return group.get("is_decoupled_lr") is True or has_own_rate


def _decoupled_form(optimizers: list[dict[Any, Any]], plan: Plan) -> str | None:
    """Say how the group of --decoupled-lr is marked, if there is one."""
    for group in (group for optimizer in optimizers for group in groups_of(optimizer)):
        if _is_decoupled(group, plan):
            return "flagged" if group.get("is_decoupled_lr") else "by_rate"
    return None


def _with_decoupled_form(groups: _Groups, plan: Plan) -> _Groups:
    form = _decoupled_form([{"param_groups": groups}], plan)
    if form is None or plan.choose("decoupled_group", form) == form:
        return groups
    marks = {"is_decoupled_lr": form != "flagged", "default_config": False}
    own = [group | marks for group in groups if _is_decoupled(group, plan)]
    return own + [group for group in groups if not _is_decoupled(group, plan)]


def _new_groups(checkpoint: Checkpoint, info: OptimizerInfo) -> tuple[_Groups, Checkpoint]:
    """Regroup another framework's weights into those that decay and those that do not."""
    decays = decays_by_weight(checkpoint)
    groups = []
    for decaying in (True, False):
        own = [g for g in info.groups if decaying in map(decays.get, g.parameters or ())]
        settings = [{key: g.settings[key] for key in SETTINGS} for g in own or info.groups[:1]]
        if differing := [k for k in SETTINGS[:3] if any(s[k] != settings[0][k] for s in settings)]:
            raise ConversionError(
                f"The optimizer's groups differ in {differing[0]}, but Megatron groups weights "
                f"only by whether they decay. {WEIGHTS_ALONE}"
            )
        decay = max(s["weight_decay"] for s in settings) if decaying else 0.0
        values = {**settings[0], "weight_decay": decay, "wd_mult": float(decaying)}
        groups.append(profile_table("param_group", **values, step=info.step))
    rate, checkpoint = _one_rate(groups, checkpoint, info)
    return [group | {"max_lr": rate} for group in groups], checkpoint


def _one_rate(
    groups: _Groups, checkpoint: Checkpoint, info: OptimizerInfo
) -> tuple[float, Checkpoint]:
    """Choose the job's --lr. A group's `max_lr` overrules that flag, or must be equal to it."""
    rate, other = (group["lr"] for group in groups)
    if other != rate:
        checkpoint = checkpoint.warn(
            f"Megatron's schedule has one learning rate, so biases and norms go from {other} to "
            f"the other weights' {rate}."
        )
    first = info.groups[0].settings.get("initial_lr")
    if rate == 0 and isinstance(first, float) and first > 0:
        note = f"Taking the source's initial learning rate, {first}, since its schedule is at 0"
        return first, checkpoint.note(note)
    return rate, checkpoint
