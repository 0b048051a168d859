"""The step and the hyperparameters of Megatron's optimizer, which are in the common state."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import WEIGHTS_ALONE, ConversionError
from reshard._core.optimizer import Group, OptimizerInfo
from reshard._formats.common.scalars import is_step, plain
from reshard._formats.megatron.keys import parse
from reshard._formats.megatron.origin import origin_of
from reshard._formats.megatron.plan import Plan
from reshard._storage.reader import Reader

_SETTINGS = ("lr", "betas", "eps", "weight_decay")
_LAYOUT = "fully_reshardable"
_CONTENT = {
    "distrib_optim_sharding_type": _LAYOUT,
    "distrib_optim_fully_reshardable_mem_efficient": False,
    "singleton_local_shards": False,
    "chained_optim_avoid_prefix": True,
}
_TORCH_SWITCHES = {
    **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
    "foreach": None,
    "fused": None,
    "decoupled_weight_decay": True,
    "bias_correction": True,
}


def megatron_training(checkpoint: Checkpoint, reader: Reader) -> OptimizerInfo:
    """Its groups list no members: biases and vectors are in the one without weight decay."""
    origin = origin_of(checkpoint)
    common = origin.common if origin else {}
    saved = [
        {key: plain(value, reader) for key, value in group.items()}
        for optimizer in _optimizers(common.get("optimizer"))
        for group in _groups(optimizer)
    ]
    states = (one.get("optimizer", {}).get("state") for one in _optimizers(common.get("optimizer")))
    steps: list[Any] = [
        *(group.get("step") for group in saved),
        *(plain(state.get("common_step"), reader) for state in states if isinstance(state, dict)),
        common.get("iteration"),
    ]
    known = filter(is_step, steps)
    by_kind = {
        (bool(group.get("wd_mult", 1)), bool(group.get("is_expert_parallel"))): group
        for group in reversed(saved)
    }
    members: dict[int, tuple[dict[str, Any], list[str]]] = {}
    for name, decays in _trained(checkpoint).items() if saved else ():
        group = (
            by_kind.get((decays, bool(parse(name).experts)))
            or by_kind.get((decays, False))
            or saved[0]
        )
        members.setdefault(id(group), (group, []))[1].append(name)
    groups = tuple(
        Group({key: group[key] for key in _SETTINGS if key in group}, tuple(names))
        for group, names in sorted(members.values(), key=lambda pair: not pair[0].get("wd_mult", 1))
    )
    return OptimizerInfo(next(map(int, known), None), groups)


def optimizer_settings(common: dict[Any, Any], plan: Plan) -> dict[Any, Any]:
    """`common`, with what Megatron's optimizer loads beside its tensors."""
    training, old = plan.checkpoint.optimizer, plan.origin
    if training is None or (
        old and "optimizer" in common and (old.mesh.ep > 1) == (plan.mesh.ep > 1)
    ):
        return common
    kinds = (False, True) if plan.mesh.ep > 1 else (False,)
    if old and "optimizer" in common:
        first = next(_optimizers(common["optimizer"]))
        first = {key: value for key, value in first.items() if key != "param_state"}
        groups = _groups(first)
    else:
        first, groups = (
            {"param_state_sharding_type": _LAYOUT},
            _new_groups(plan.checkpoint, training),
        )
        common = {**common, "content_metadata": _CONTENT, **_scheduler(groups[0])}
    optimizers = {
        number: {
            **first,
            "optimizer": {
                **first.get("optimizer", {}),
                "param_groups": [{**group, "is_expert_parallel": is_expert} for group in groups],
            },
        }
        for number, is_expert in enumerate(kinds)
    }
    return {**common, "optimizer": optimizers if len(kinds) > 1 else optimizers[0]}


def _new_groups(checkpoint: Checkpoint, training: OptimizerInfo) -> list[dict[str, Any]]:
    decays = _trained(checkpoint)
    groups = []
    for decaying in (True, False):
        own = [
            g for g in training.groups if any(decays.get(n) == decaying for n in g.parameters or ())
        ]
        settings = [{key: g.settings[key] for key in _SETTINGS} for g in own or training.groups[:1]]
        if differing := [k for k in _SETTINGS[:3] if any(s[k] != settings[0][k] for s in settings)]:
            raise ConversionError(
                f"The optimizer's groups differ in {differing[0]}, but Megatron groups weights "
                f"only by whether they decay. {WEIGHTS_ALONE}"
            )
        decay = max(s["weight_decay"] for s in settings) if decaying else 0.0
        groups.append(
            {
                **_TORCH_SWITCHES,
                **settings[0],
                "weight_decay": decay,
                "wd_mult": float(decaying),
                "lr_mult": 1.0,
                "is_decoupled_lr": False,
                "default_config": True,
                "step": training.step,
            }
        )
    return groups


def _scheduler(group: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron-LM loads one with the optimizer, unless it is told to override it."""
    decay = group["weight_decay"]
    return {
        "opt_param_scheduler": {
            "max_lr": group["lr"],
            "min_lr": group["lr"],
            "lr_decay_style": "constant",
            "lr_warmup_steps": 0,
            "lr_decay_steps": 1,
            "num_steps": 0,
            "start_wd": decay,
            "end_wd": decay,
            "wd_incr_style": "constant",
            "wd_incr_steps": 1,
        }
    }


def _trained(checkpoint: Checkpoint) -> dict[str, bool]:
    """Whether Megatron decays each weight that has optimizer state."""
    return {
        entry.parameter: len(entry.tensor.shape) > 1 and not entry.parameter.endswith(".bias")
        for entry in checkpoint.of_kind(Kind.OPTIMIZER)
        if entry.parameter and entry.is_tensor and entry.tensor.shape
    }


def _optimizers(saved: Any) -> Iterator[dict[Any, Any]]:
    """With expert parallelism there are two."""
    found = saved if isinstance(saved, list) else [saved]
    if isinstance(saved, dict) and 0 in saved:
        found = list(saved.values())
    return (
        one for one in found if isinstance(one, dict) and isinstance(one.get("optimizer", {}), dict)
    )


def _groups(optimizer: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    groups = optimizer.get("optimizer", {}).get("param_groups")
    return (
        [group for group in groups if isinstance(group, dict)] if isinstance(groups, list) else []
    )
