"""Reading the step and the hyperparameters of Megatron's optimizer from the common state."""

from collections.abc import Mapping, Sequence
from typing import Any

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.optimizer import Group, OptimizerInfo
from reshard._formats.common.scalars import is_step, plain
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.keys import is_at_an_end, parse
from reshard._formats.megatron.origin import Origin
from reshard._storage.reader import Reader

SETTINGS = ("lr", "betas", "eps", "weight_decay")
_READ_SETTINGS = (*SETTINGS, "momentum", "dampening", "nesterov")
_QK_NORMS = ("q_layernorm", "k_layernorm")
SHARDING_TYPE = "param_state_sharding_type"
"""Where a distributed optimizer names its layout. No other optimizer has this key."""
RESHARDABLE = "fully_reshardable"


def read_optimizer(checkpoint: Checkpoint, reader: Reader) -> OptimizerInfo:
    """Read the step and the groups from the common state."""
    origin = checkpoint.native(Origin)
    common = origin.common if origin else {}
    optimizers = optimizers_in(common)
    saved = [
        {key: plain(value, reader) for key, value in group.items()}
        for optimizer in optimizers
        for group in groups_of(optimizer)
    ]
    steps: list[Any] = [group.get("step") for group in saved]
    for optimizer in optimizers:
        if isinstance(state := inner_state(optimizer).get("state"), dict):
            steps.append(plain(state.get("common_step"), reader))
    steps.append(common.get("iteration"))
    groups = _assign_members(saved, checkpoint) if saved else ()
    step = next(map(int, filter(is_step, steps)), None)
    holders = (own for own in (*saved, common.get("opt_param_scheduler")) if isinstance(own, dict))
    peaks = (own["max_lr"] for own in holders if isinstance(own.get("max_lr"), float))
    return OptimizerInfo(step, groups, peak_rate=next(peaks, None))


def _assign_members(saved: list[dict[str, Any]], checkpoint: Checkpoint) -> tuple[Group, ...]:
    """Put each weight in its group, which lists none."""
    members: dict[int, list[str]] = {}
    for name, is_decayed in decays_by_weight(checkpoint).items():
        members.setdefault(group_of(name, is_decayed, saved), []).append(name)
    in_order = sorted(members, key=lambda number: not has_decay(saved[number]))
    return tuple(
        Group({key: saved[n][key] for key in _READ_SETTINGS if key in saved[n]}, tuple(members[n]))
        for n in in_order
    )


def group_of(name: str, is_decayed: bool, groups: Sequence[Mapping[str, Any]]) -> int:
    """Find a weight's group: by weight decay, then by --decoupled-lr, then by being an expert."""
    is_end, is_expert = is_at_an_end(name), bool(parse(name).experts)

    def fit(number: int) -> tuple[bool, bool, bool]:
        group = groups[number]
        is_decoupled = bool(group.get("is_decoupled_lr")) or group.get("default_config") is False
        is_for_experts = bool(group.get("is_expert_parallel"))
        return (
            has_decay(group) == is_decayed,
            is_decoupled == is_end,
            is_for_experts == is_expert,
        )

    return max(range(len(groups)), key=fit)


def has_decay(group: Mapping[str, Any]) -> bool:
    """Whether it is a group of decayed weights. NeMo saves the multiplier under another name."""
    return bool(group.get("wd_mult", group.get("pre_wd_mult", 1)))


def decays(name: str, shape: Shape, args: Args) -> bool:
    """Whether Megatron decays a weight: not a bias or a vector, unless a flag says so."""
    if args.flag("apply_wd_to_qk_layernorm") and parse(name).module in _QK_NORMS:
        return True
    return len(shape) > 1 and not name.endswith(".bias")


def decays_by_weight(checkpoint: Checkpoint) -> dict[str, bool]:
    """Whether Megatron decays each weight that has optimizer state."""
    args = origin.args if (origin := checkpoint.native(Origin)) else Args()
    return {
        entry.parameter: decays(entry.parameter, entry.tensor.shape, args)
        for entry in checkpoint.of_kind(Kind.OPTIMIZER)
        if entry.parameter and entry.is_tensor and entry.tensor.shape
    }


def optimizers_in(common: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    """Return the saved optimizers, of which expert parallelism has two."""
    saved = common.get("optimizer")
    found = saved if isinstance(saved, list) else [saved]
    if isinstance(saved, dict) and 0 in saved:
        found = list(saved.values())
    return [one for one in found if isinstance(one, dict) and isinstance(inner_state(one), dict)]


def groups_of(optimizer: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    groups = inner_state(optimizer).get("param_groups")
    return [one for one in groups if isinstance(one, dict)] if isinstance(groups, list) else []


def with_groups(optimizer: Mapping[Any, Any], groups: list[dict[Any, Any]]) -> dict[Any, Any]:
    inner = {**inner_state(optimizer), "param_groups": groups}
    return {**optimizer, "optimizer": inner} if "optimizer" in optimizer else inner


def inner_state(optimizer: Mapping[Any, Any]) -> Any:
    """Return torch's own state dict, which only the plain float32 optimizer does not wrap."""
    return optimizer.get("optimizer", optimizer)
