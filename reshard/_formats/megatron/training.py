"""The step and the hyperparameters of Megatron's optimizer, which are in the common state."""

from collections.abc import Mapping
from typing import Any

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import WEIGHTS_ALONE, ConversionError
from reshard._core.optimizer import Group, OptimizerInfo
from reshard._formats.common.scalars import is_step, plain
from reshard._formats.megatron.common_state import profile_table
from reshard._formats.megatron.keys import parse
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.plan import Plan
from reshard._storage.reader import Reader

_SETTINGS = ("lr", "betas", "eps", "weight_decay")


def read_optimizer(checkpoint: Checkpoint, reader: Reader) -> OptimizerInfo:
    """Read the step and the groups from the common state."""
    origin = checkpoint.native(Origin)
    common = origin.common if origin else {}
    optimizers = _optimizers(common.get("optimizer"))
    saved = [
        {key: plain(value, reader) for key, value in group.items()}
        for optimizer in optimizers
        for group in _groups(optimizer)
    ]
    steps: list[Any] = [group.get("step") for group in saved]
    for optimizer in optimizers:
        if isinstance(state := optimizer.get("optimizer", {}).get("state"), dict):
            steps.append(plain(state.get("common_step"), reader))
    steps.append(common.get("iteration"))
    groups = _assign_members(saved, checkpoint) if saved else ()
    return OptimizerInfo(next(map(int, filter(is_step, steps)), None), groups)


def _assign_members(saved: list[dict[str, Any]], checkpoint: Checkpoint) -> tuple[Group, ...]:
    """Put each weight in its group, which lists none. Biases and vectors have no weight decay."""
    by_kind = {
        (bool(group.get("wd_mult", 1)), bool(group.get("is_expert_parallel"))): group
        for group in reversed(saved)
    }
    members: dict[int, tuple[dict[str, Any], list[str]]] = {}
    for name, decays in _decays_by_weight(checkpoint).items():
        dense = by_kind.get((decays, False)) or saved[0]
        group = by_kind.get((decays, bool(parse(name).experts))) or dense
        members.setdefault(id(group), (group, []))[1].append(name)
    return tuple(
        Group({key: group[key] for key in _SETTINGS if key in group}, tuple(names))
        for group, names in sorted(members.values(), key=lambda pair: not pair[0].get("wd_mult", 1))
    )


def add_optimizer_settings(common: dict[Any, Any], plan: Plan) -> dict[Any, Any]:
    """Return `common` with what Megatron's optimizer loads beside its tensors."""
    if plan.checkpoint.optimizer is None:
        return common
    if plan.origin and "optimizer" in common:
        if (plan.origin.mesh.ep > 1) == (plan.mesh.ep > 1):
            return common
        first = _optimizers(common["optimizer"])[0]
        first = {key: value for key, value in first.items() if key != "param_state"}
        groups = _groups(first)
    else:
        first = profile_table("optimizer")
        groups = _new_groups(plan.checkpoint, plan.checkpoint.optimizer)
        lr, wd = groups[0]["lr"], groups[0]["weight_decay"]
        schedule = profile_table("scheduler", max_lr=lr, min_lr=lr, start_wd=wd, end_wd=wd)
        common = common | {"content_metadata": profile_table("content_metadata")}
        common["opt_param_scheduler"] = schedule

    def optimizer(is_expert: bool) -> dict[Any, Any]:
        own = [{**group, "is_expert_parallel": is_expert} for group in groups]
        return {**first, "optimizer": {**first.get("optimizer", {}), "param_groups": own}}

    dense = optimizer(is_expert=False)
    return common | {"optimizer": {0: dense, 1: optimizer(True)} if plan.mesh.ep > 1 else dense}


def _new_groups(checkpoint: Checkpoint, info: OptimizerInfo) -> list[dict[str, Any]]:
    """Regroup another framework's weights into those that decay and those that do not."""
    decays = _decays_by_weight(checkpoint)
    groups = []
    for decaying in (True, False):
        own = [g for g in info.groups if decaying in map(decays.get, g.parameters or ())]
        settings = [{key: g.settings[key] for key in _SETTINGS} for g in own or info.groups[:1]]
        if differing := [k for k in _SETTINGS[:3] if any(s[k] != settings[0][k] for s in settings)]:
            raise ConversionError(
                f"The optimizer's groups differ in {differing[0]}, but Megatron groups weights "
                f"only by whether they decay. {WEIGHTS_ALONE}"
            )
        decay = max(s["weight_decay"] for s in settings) if decaying else 0.0
        values = {**settings[0], "weight_decay": decay, "wd_mult": float(decaying)}
        groups.append(profile_table("param_group", **values, step=info.step))
    return groups


def _decays_by_weight(checkpoint: Checkpoint) -> dict[str, bool]:
    """Whether Megatron decays each weight that has optimizer state."""
    return {
        entry.parameter: len(entry.tensor.shape) > 1 and not entry.parameter.endswith(".bias")
        for entry in checkpoint.of_kind(Kind.OPTIMIZER)
        if entry.parameter and entry.is_tensor and entry.tensor.shape
    }


def _optimizers(saved: Any) -> list[dict[Any, Any]]:
    """Return the saved optimizers, of which expert parallelism has two."""
    found = saved if isinstance(saved, list) else [saved]
    if isinstance(saved, dict) and 0 in saved:
        found = list(saved.values())
    return [o for o in found if isinstance(o, dict) and isinstance(o.get("optimizer", {}), dict)]


def _groups(optimizer: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    groups = optimizer.get("optimizer", {}).get("param_groups")
    return [one for one in groups if isinstance(one, dict)] if isinstance(groups, list) else []
