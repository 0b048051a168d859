"""Stage 0, whose one optimizer keeps its state by position."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

from reshard._containers.pickles.inert import Tensor
from reshard._core import ops
from reshard._core.errors import WEIGHTS_ALONE
from reshard._core.graph import Node
from reshard._core.optimizer import STEP
from reshard._core.shards import Shard, sole_shard
from reshard._formats.common.positions import member_lists, names_by_position
from reshard._formats.deepspeed.model_states import Gathered, ModelStates, table


def gather_unpartitioned(states: ModelStates) -> Gathered:
    saved = table(states.root.get("optimizer"))
    inner = table(saved.get("optimizer_state_dict", saved))
    groups, state = member_lists(inner.get("param_groups")), inner.get("state")
    if groups is None or not isinstance(state, dict):
        return Gathered({}, {})
    tensors = {
        at: {
            slot: v.node for slot, v in table(own).items() if isinstance(v, Tensor) and slot != STEP
        }
        for at, own in state.items()
    }
    listed = saved.get("fp32_groups_flat", saved.get("fp32_groups"))
    for members, masters in zip(groups, listed if isinstance(listed, list) else (), strict=False):
        for at, master in zip(
            members, masters if isinstance(masters, list) else [masters], strict=False
        ):
            if isinstance(master, Tensor):
                tensors.setdefault(at, {})[""] = master.node
    parameters = {
        name: tensor
        for name, (tensor, _) in states.module.items()
        if name not in states.buffers and name not in states.aliases
    }
    found = (_unflattened if "fp32_groups_flat" in saved else _named)(groups, tensors, parameters)
    if found is None:
        return Gathered(
            {},
            {},
            unnamed=(
                f"{states.path} keeps its optimizer's state by position, and does not say which "
                f"weights are trained in which group. {WEIGHTS_ALONE}"
            ),
        )
    whole = partial(_whole, states.file)
    first = table(next(iter(state.values()), None))
    return Gathered(
        {name: whole(own[""]) for group in found for name, own in group.items() if "" in own},
        {
            (n, slot): whole(t)
            for group in found
            for n, own in group.items()
            for slot, t in own.items()
            if slot
        },
        first.get(STEP, table(inner["param_groups"][0] if groups else None).get(STEP)),
        [
            (settings, list(group))
            for settings, group in zip(inner["param_groups"], found, strict=True)
        ],
    )


_ByName = list[dict[str, Mapping[str, Node]]]


def _named(
    groups: Sequence[Sequence[int]],
    tensors: Mapping[Any, Mapping[str, Node]],
    parameters: Mapping[str, Node],
) -> _ByName | None:
    shapes = {
        at: max((t.shape for t in own.values()), key=prod) for at, own in tensors.items() if own
    }
    names = names_by_position(groups, shapes, parameters, lambda one, other: False)
    if names is None:
        return None
    return [{names[at]: tensors.get(at, {}) for at in group if at in names} for group in groups]


def _unflattened(
    groups: Sequence[Sequence[int]],
    tensors: Mapping[Any, Mapping[str, Node]],
    parameters: Mapping[str, Node],
) -> _ByName | None:
    """The 16-bit optimizer flattens each group: all weights, or matrices and then the rest."""
    matrices = [name for name, tensor in parameters.items() if len(tensor.shape) > 1]
    rest = [name for name, tensor in parameters.items() if len(tensor.shape) <= 1]
    flats = [tensors.get(group[0], {}) if group else {} for group in groups]
    for members in ([list(parameters)], [matrices, rest], [rest, matrices]):
        lengths = [[parameters[name].box.volume for name in names] for names in members]
        if [{(sum(own),)} for own in lengths] != [
            {t.shape for t in flat.values()} for flat in flats
        ]:
            continue
        found: _ByName = []
        for names, own, flat in zip(members, lengths, flats, strict=True):
            parts = {slot: ops.unweave(tensor, own, 0, 1) for slot, tensor in flat.items()}
            found.append(
                {
                    name: {
                        slot: ops.reshape(parts[slot][at], parameters[name].shape) for slot in flat
                    }
                    for at, name in enumerate(names)
                }
            )
        return found
    return None


def _whole(file: str, tensor: Node) -> tuple[Node, list[Shard]]:
    return tensor, sole_shard(file, tensor)
