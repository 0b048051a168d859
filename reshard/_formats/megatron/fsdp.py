"""Megatron FSDP's fsdp_dtensor: plain DCP with the live model's names, and masters as weights."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from reshard._core.checkpoint import Checkpoint, Place
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import Node
from reshard._core.optimizer import MASTER
from reshard._formats.common.keys import Item
from reshard._formats.contract import Purpose, Target
from reshard._formats.megatron.cuts import GATE_AND_UP, Cuts
from reshard._formats.megatron.keys import is_at_an_end, parse
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.training import RESHARDABLE, SHARDING_TYPE
from reshard._optimizer.masters import promote_masters, with_masters
from reshard._optimizer.slots import in_slots

_WEIGHT = Regex(r"model\.(?:module\.)*(.+)")
_STATE = Regex(r"optimizer\.state\.(?:module\.)*(.+)\.(\w+)")
_GROUP_SETTING = Regex(r"optimizer\.param_to_group_meta\.(?:module\.)*(.+)\.(\w+)")
_HALF = Regex(r"(.+?)(_[wv])?")
_SHARED_VALUE = Regex(r"(?:(opt_param_scheduler|content_metadata)\.)?(\w+)")

_Load = Callable[[Item], Any]


class AsDist(NamedTuple):
    """What torch_dist would hold of the same model."""

    items: dict[str, Item]
    common: dict[Any, Any]
    others: list[Item]
    """Each rank's own values, such as its RNG state, which torch_dist keys otherwise."""


def is_fsdp(keys: Iterable[str]) -> bool:
    """Whether the keys are fsdp_dtensor's. torch_dcp has its weights in no wrapper."""
    return any(key.startswith("model.module.") for key in keys)


def as_dist(items: Mapping[str, Item], load: _Load) -> AsDist:
    result, settings = AsDist({}, {}, []), dict[str, dict[str, Item]]()
    for key, item in items.items():
        if found := _GROUP_SETTING.fullmatch(key):
            settings.setdefault(found[1], {})[found[2]] = item
        elif not isinstance(item.content, Node) and (found := _SHARED_VALUE.fullmatch(key)):
            holder = result.common.setdefault(found[1], {}) if found[1] else result.common
            holder[found[2]] = load(item)
        elif own := _dist_key(key):
            result.items[own] = item._replace(place=Place(own))
        else:
            result.others.append(item)
    if groups := _groups(settings, result.items, load):
        optimizer = {"optimizer": {"param_groups": groups}, SHARDING_TYPE: RESHARDABLE}
        result.common["optimizer"] = optimizer
    return result


def _dist_key(key: str) -> str | None:
    if found := _WEIGHT.fullmatch(key):
        return _with_plain_experts(found[1])
    if found := _STATE.fullmatch(key):
        return f"optimizer.state.{found[2]}.{_with_plain_experts(found[1])}"
    return None


def _with_plain_experts(name: str) -> str:
    """Move a grouped expert's number out from before the suffix of a gate or an up."""
    found = _HALF.fullmatch(name)
    return parse(found[1]).to_name() + (found[2] or "") if found else name


def _groups(
    settings: Mapping[str, Mapping[str, Item]], items: Mapping[str, Item], load: _Load
) -> list[dict[str, Any]]:
    """Read the groups, which every parameter repeats, from one dense weight of each kind."""
    kinds: dict[tuple[bool, bool, str], Mapping[str, Item]] = {}
    for name, own in settings.items():
        weight = items.get(name) or items.get(f"{name}_w")
        if weight and isinstance(weight.content, Node) and not parse(name).experts:
            is_vector = len(weight.content.shape) < 2
            kinds.setdefault((is_at_an_end(name), is_vector, parse(name).module), own)
    groups = ({key: load(item) for key, item in kinds[kind].items()} for kind in sorted(kinds))
    return list({repr(sorted(group.items())): group for group in groups}.values())


def require_readable(checkpoint: Checkpoint, origin: Origin, split: Iterable[str]) -> None:
    """Refuse what the keys do not tell. `split` names the weights that were stored in halves."""
    mesh, shapes = origin.mesh, checkpoint.weight_shapes()
    cuts = Cuts(shapes, False, origin.args.is_gated, None)
    mixed = [n for n in shapes.keys() - set(split) if cuts.of(parse(n)) == GATE_AND_UP]
    if mesh.pp > 1:
        cause = "pipeline stages, each of which numbers its layers from 0"
    elif mixed and mesh.tp > 1:
        cause = f"tensor parallelism, but without parting the gate and up rows of {min(mixed)}"
    else:
        return
    raise CheckpointError(
        f"{checkpoint.folder} is fsdp_dtensor with {cause}. reshard does not convert that: pass "
        "--from dcp for the tensors as they are stored."
    )


def refuse_as_template(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    if _was_fsdp(target.like):
        raise ConversionError(
            "The checkpoint of --like is fsdp_dtensor, which reshard reads but does not write. "
            "Pass --to megatron with the sizes, and load that without --use-megatron-fsdp."
        )
    return checkpoint


def prepare(checkpoint: Checkpoint, purpose: Purpose) -> Checkpoint:
    """Mind that torch_dist has masters beside its weights, and fsdp_dtensor has none."""
    other = purpose.reference
    if purpose.target is not None and _was_fsdp(checkpoint):
        return with_masters(checkpoint, checkpoint, MASTER).warn(
            "reshard does not write fsdp_dtensor, so load the result without --use-megatron-fsdp. "
            "With that flag, Megatron loads the source itself at any layout."
        )
    if purpose.target is not None or other is None or _was_fsdp(checkpoint) == _was_fsdp(other):
        return checkpoint
    if _was_fsdp(other):
        return promote_masters(checkpoint, checkpoint.weight_shapes())
    return with_masters(checkpoint, checkpoint, MASTER) if in_slots(other, [MASTER]) else checkpoint


def _was_fsdp(checkpoint: Checkpoint | None) -> bool:
    origin = checkpoint.native(Origin) if checkpoint else None
    return origin is not None and origin.is_fsdp
