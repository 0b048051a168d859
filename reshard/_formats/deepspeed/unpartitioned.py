"""Stage 0, whose one optimizer keeps its state by position."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from reshard._containers.pickles.inert import Tensor
from reshard._core import ops
from reshard._core.errors import WEIGHTS_ALONE
from reshard._core.graph import Node
from reshard._core.optimizer import STEP
from reshard._core.shards import sole_shard
from reshard._formats.common.positions import member_lists, names_by_position
from reshard._formats.deepspeed.model_states import Gathered, ModelStates
from reshard._formats.deepspeed.values import as_dict, as_list, tensors_in

_MASTER = ""
_Groups = Sequence[Sequence[int]]
_Tensors = dict[str, Node]
_ByPosition = dict[Any, _Tensors]
_ByName = list[dict[str, _Tensors]]
"""For each group, the slots of each parameter, with its master under `_MASTER`."""


def gather_unpartitioned(states: ModelStates) -> Gathered:
    saved = as_dict(states.root.get("optimizer"))
    inner = as_dict(saved.get("optimizer_state_dict", saved))
    groups, state = member_lists(inner.get("param_groups")), inner.get("state")
    if groups is None or not isinstance(state, dict):
        return Gathered({}, {})
    tensors = _slots_by_position(groups, state, saved)
    others = states.buffers | states.aliases.keys()
    weights = {name: tensor for name, (tensor, _) in states.module.items() if name not in others}
    match_names = _unflatten if "fp32_groups_flat" in saved else _name_positions
    found = match_names(groups, tensors, weights)
    if found is None:
        reason = (
            f"{states.path} keeps its optimizer's state by position, and does not say which "
            f"weights are trained in which group. {WEIGHTS_ALONE}"
        )
        return Gathered({}, {}, unnamed=reason)
    masters, slots = {}, {}
    for group in found:
        for name, own in group.items():
            for slot, tensor in own.items():
                if slot == _MASTER:
                    masters[name] = tensor, sole_shard(states.file, tensor)
                else:
                    slots[name, slot] = tensor, sole_shard(states.file, tensor)
    settings, first = inner["param_groups"], as_dict(next(iter(state.values()), None))
    step = first.get(STEP, settings[0].get(STEP) if settings else None)
    return Gathered(masters, slots, step, list(zip(settings, map(list, found), strict=True)))


def _slots_by_position(groups: _Groups, state: Any, saved: Mapping[str, Any]) -> _ByPosition:
    tensors = {at: tensors_in(own) for at, own in state.items()}
    for own in tensors.values():
        own.pop(STEP, None)
    listed = as_list(saved.get("fp32_groups_flat", saved.get("fp32_groups")))
    for members, masters in zip(groups, listed, strict=False):
        for at, master in zip(members, as_list(masters) or [masters], strict=False):
            if isinstance(master, Tensor):
                tensors.setdefault(at, {})[_MASTER] = master.node
    return tensors


def _name_positions(groups: _Groups, tensors: _ByPosition, weights: _Tensors) -> _ByName | None:
    shapes = {
        at: max((t.shape for t in own.values()), key=prod) for at, own in tensors.items() if own
    }
    names = names_by_position(groups, shapes, weights, lambda one, other: False)
    if names is None:
        return None
    return [{names[at]: tensors.get(at, {}) for at in group if at in names} for group in groups]


def _unflatten(groups: _Groups, tensors: _ByPosition, weights: _Tensors) -> _ByName | None:
    """Cut up the 16-bit optimizer's flat groups: all weights, or the matrices and the rest."""
    matrices = {name: tensor for name, tensor in weights.items() if len(tensor.shape) > 1}
    rest = {name: tensor for name, tensor in weights.items() if name not in matrices}
    flats = [tensors.get(group[0], {}) if group else {} for group in groups]
    shapes = [{tensor.shape for tensor in flat.values()} for flat in flats]
    for members in ([weights], [matrices, rest], [rest, matrices]):
        if shapes == [{(sum(t.box.volume for t in own.values()),)} for own in members]:
            return list(map(_split, flats, members))
    return None


def _split(flats: _Tensors, weights: _Tensors) -> dict[str, _Tensors]:
    lengths = [weight.box.volume for weight in weights.values()]
    parts = {slot: ops.unweave(flat, lengths, 0, 1) for slot, flat in flats.items()}
    return {
        name: {slot: ops.reshape(own[at], weight.shape) for slot, own in parts.items()}
        for at, (name, weight) in enumerate(weights.items())
    }
