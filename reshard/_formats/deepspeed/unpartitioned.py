"""Stage 0, whose one optimizer keeps its state by position."""

from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod
from typing import Any

from reshard._containers.pickles.inert import Tensor
from reshard._containers.special_tensors import described, within
from reshard._core import ops
from reshard._core.box import Shape
from reshard._core.errors import WEIGHTS_ALONE
from reshard._core.graph import Node
from reshard._core.optimizer import STEP
from reshard._core.shards import sole_shard
from reshard._formats.common.positions import member_lists, names_by_position
from reshard._formats.deepspeed.experts import EXPERT, held_by
from reshard._formats.deepspeed.model_states import Gathered, ModelStates, Module
from reshard._formats.deepspeed.samples import rounds_to
from reshard._formats.deepspeed.values import as_dict, as_list, load_dict, tensors_in

_MASTER = ""
_Groups = Sequence[Sequence[int]]
_Tensors = dict[str, Node]
_ByPosition = dict[Any, _Tensors]
_ByName = list[dict[str, _Tensors]]
"""For each group, the slots of each parameter, with its master under `_MASTER`."""


def gather_unpartitioned(states: ModelStates) -> Gathered:
    if states.root.get("num_experts"):
        return _gather_expert_ranks(states)
    return _gather(states.root, states.file, _parameters(states.module, states), states)


def _parameters(module: Module, states: ModelStates) -> _Tensors:
    others = states.buffers | states.aliases.keys()
    return {name: tensor for name, (tensor, _) in module.items() if name not in others}


def _gather_expert_ranks(states: ModelStates) -> Gathered:
    """Join the optimizers of the expert ranks. Each has its own experts, and all other weights."""
    end = f"_mp_rank_{states.model_rank:02d}_optim_states.pt"
    found = states.source.matching(rf"expp_rank_\d{{1,5}}{end}")
    ep = 1 + max((int(name.split("_")[2]) for name in found), default=0)
    files = [f"expp_rank_{rank}{end}" for rank in range(ep)]
    roots = [states.source_files.parsed(file, load_dict) or {} for file in files]
    weights = _parameters(states.module, states)
    ranks = [
        _gather(root, file, held_by(weights, rank, ep), states)
        for rank, (file, root) in enumerate(zip(files, roots, strict=True))
    ]
    if unnamed := next((own for own in ranks if own.unnamed), None):
        absent = f"expp_rank_{ep}{end}"
        why = f"If the job had more than {ep} expert ranks, {absent} is missing."
        return unnamed._replace(unnamed=f"{unnamed.unnamed} {why}", ep=ep)
    return _join_expert_ranks(ranks)


def _join_expert_ranks(ranks: Sequence[Gathered]) -> Gathered:
    groups = [
        (same[0][0], list(dict.fromkeys(name for _, names in same for name in names)))
        for same in zip(*(own.groups for own in ranks), strict=False)
    ]
    masters = {name: own for rank in reversed(ranks) for name, own in rank.masters.items()}
    slots = {key: own for rank in reversed(ranks) for key, own in rank.slots.items()}
    return Gathered(masters, slots, ranks[0].step, groups, ep=len(ranks))


def _gather(root: Mapping[Any, Any], file: str, weights: _Tensors, states: ModelStates) -> Gathered:
    saved = as_dict(root.get("optimizer"))
    inner = as_dict(saved.get("optimizer_state_dict", saved))
    groups, state = member_lists(inner.get("param_groups")), inner.get("state")
    if groups is None or not isinstance(state, dict):
        return Gathered({}, {})
    if special := next((tensor for _, tensor in within(state, "")), None):
        kind = described(special)
        reason = (
            f"{states.source.path(file)} has optimizer state in {kind.noun}, {kind.why}. "
            f"{WEIGHTS_ALONE}"
        )
        return Gathered({}, {}, saved=saved, unnamed=reason)
    tensors, settings = _slots_by_position(groups, state, saved), inner["param_groups"]
    match_names = _unflatten if "fp32_groups_flat" in saved else _name_positions
    if states.flat_groups:
        found = _as_listed(states.flat_groups, groups, tensors, weights)
    else:
        found = _name_groups(match_names, groups, settings, tensors, weights)
    if found is None or not _has_true_masters(found, weights, states):
        reason = (
            f"{states.source.path(file)} keeps its optimizer's state by position, and does not say "
            f"which weights are trained in which group. {WEIGHTS_ALONE}"
        )
        return Gathered({}, {}, saved=saved, unnamed=reason)
    masters, slots = {}, {}
    for group in found:
        for name, own in group.items():
            for slot, tensor in own.items():
                if slot == _MASTER:
                    masters[name] = tensor, sole_shard(file, tensor)
                else:
                    slots[name, slot] = tensor, sole_shard(file, tensor)
    first = as_dict(next(iter(state.values()), None))
    step = first.get(STEP, settings[0].get(STEP) if settings else None)
    return Gathered(
        masters, slots, step, list(zip(settings, map(list, found), strict=True)), file=file
    )


def _has_true_masters(found: _ByName, weights: _Tensors, states: ModelStates) -> bool:
    """Check a pipeline's order: an optimizer has tied modules first, wherever their files are."""
    if states.root.get("module") is not None:
        return True
    held = (item for group in found for item in group.items() if _MASTER in item[1])
    reader = states.source.reader
    return all(rounds_to(own[_MASTER], weights[name], reader) for name, own in held)


def _as_listed(
    listed: Sequence[Collection[str]], groups: _Groups, tensors: _ByPosition, weights: _Tensors
) -> _ByName | None:
    """Go by `param_shapes`, which reshard writes at stage 0 too, though DeepSpeed does not."""
    found = []
    for names, group in zip(listed, groups, strict=False):
        own = {name: weights[name] for name in names if name in weights}
        held = [tensors.get(at, {}) for at in group]
        shapes = [{tensor.shape for tensor in slots.values()} for slots in held]
        if shapes == [{(sum(weight.box.volume for weight in own.values()),)}]:
            found.append(_split(held[0], own))
        elif len(own) == len(held) and all(map(_have_shape, shapes, own.values())):
            found.append(dict(zip(own, held, strict=True)))
    return found if len(found) == len(groups) else None


def _have_shape(shapes: set[Shape], weight: Node) -> bool:
    return shapes <= {weight.shape}


def _name_groups(
    match_names: Callable[[_Groups, _ByPosition, _Tensors], _ByName | None],
    groups: _Groups,
    settings: Sequence[Mapping[str, Any]],
    tensors: _ByPosition,
    weights: _Tensors,
) -> _ByName | None:
    """Match the groups that are marked `moe` with the experts, and the others with the rest."""
    marks = [bool(own.get("moe")) for own in settings]
    if not any(marks):
        return match_names(groups, tensors, weights)
    named = {}
    for mark in set(marks):
        own = [group for group, its in zip(groups, marks, strict=True) if its == mark]
        held = {at: tensors[at] for group in own for at in group if at in tensors}
        kind = {n: tensor for n, tensor in weights.items() if bool(EXPERT.fullmatch(n)) == mark}
        if (found := match_names(own, held, kind)) is None:
            return None
        named[mark] = iter(found)
    return [next(named[mark]) for mark in marks]


def trained_elements(states: ModelStates) -> int:
    """Count the elements of the weights for which the optimizer has state."""
    saved = as_dict(states.root.get("optimizer"))
    state = as_dict(saved.get("optimizer_state_dict", saved)).get("state")
    slots = map(tensors_in, state.values() if isinstance(state, dict) else ())
    return sum(max((tensor.box.volume for tensor in own.values()), default=0) for own in slots)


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
