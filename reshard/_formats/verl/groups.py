"""The optimizer's groups, in the order in which the loader numbers their weights."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.optimizer import Group, OptimizerInfo
from reshard._core.ties import HEAD
from reshard._formats.common import param_groups
from reshard._formats.common.buffers import buffer_names
from reshard._formats.contract import Target
from reshard._formats.registry import format_of
from reshard._formats.verl.order import parameter_order
from reshard._optimizer import groups


class Numbered(NamedTuple):
    groups: Sequence[Group] = ()
    doubts: Sequence[str] = ()
    suits_verl: bool = True
    """False where it is known that verl's own optimizer has other groups."""


def number_groups(checkpoint: Checkpoint, target: Target) -> Numbered:
    if not checkpoint.of_kind(Kind.OPTIMIZER):
        return Numbered()
    saved = param_groups.read_groups(checkpoint, target.reader)
    info = groups.group_the_rest(OptimizerInfo(None, saved), checkpoint)._replace(doubts=())
    if target.like is not None or target.has_format_of(checkpoint):
        return Numbered(info.groups)
    frozen = _outside_groups(checkpoint, info.groups)
    if target.consumers.releases and (len(info.groups) > 1 or frozen):
        info = groups.as_one_group(info, checkpoint, target.format.name)
        [(settings, members)] = info.groups
        ordered = _in_model_order(checkpoint, [Group(settings, (*(members or ()), *frozen))])
        return Numbered(ordered.groups, [*info.doubts, *ordered.doubts])
    own = format_of(checkpoint)
    has_torch_groups = own.framework is target.format.framework and own.holds_optimizer
    is_ordered = has_torch_groups and not checkpoint.source.has_unordered_groups
    found = Numbered(info.groups) if is_ordered else _in_model_order(checkpoint, info.groups)
    if len(found.groups) <= 1 and not frozen:
        return found
    doubt = (
        "verl's own optimizer has all parameters in one group, frozen ones too, so it does not "
        "load this state. --for torch==VERSION writes that one group."
    )
    return Numbered(found.groups, [*found.doubts, doubt], suits_verl=False)


def _in_model_order(checkpoint: Checkpoint, found: Sequence[Group]) -> Numbered:
    order, is_sure = parameter_order(checkpoint)
    merged = groups.sort_members(OptimizerInfo(None, groups.merge_alike(found)), order).groups
    if is_sure and len(merged) == 1:
        return Numbered(merged)
    how = f"in {len(merged)} groups" if len(merged) > 1 else "in the source's order"
    doubt = (
        f"The optimizer's state is numbered {how}, and the run that loads it must do the same. "
        "--like a checkpoint of that run takes its groups and order."
    )
    return Numbered(merged, [doubt])


def _outside_groups(checkpoint: Checkpoint, found: Sequence[Group]) -> list[str]:
    """List the frozen parameters that no group has. The second name of a tied one is none."""
    members = {name for group in found for name in group.parameters or ()}
    weights, buffers = checkpoint.of_kind(Kind.WEIGHT), buffer_names(checkpoint)
    seen = {weight.tensor for weight in weights if weight.name in members}
    is_tied = not checkpoint.config or checkpoint.config.values.get("tie_word_embeddings")
    frozen = []
    for weight in weights:
        is_second = weight.tensor in seen or (is_tied and HEAD.search(weight.name))
        if weight.name not in buffers and not is_second:
            frozen.append(weight.name)
            seen.add(weight.tensor)
    return frozen
