"""The optimizer's groups, in the order in which the loader numbers their weights."""

from collections.abc import Sequence

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import some_of
from reshard._core.optimizer import Group, OptimizerInfo
from reshard._core.ties import HEAD
from reshard._formats.common import param_groups
from reshard._formats.common.buffers import buffer_names
from reshard._formats.contract import Target
from reshard._formats.registry import format_of
from reshard._models.matching import in_registered_order, match_weights
from reshard._models.model import model_of
from reshard._optimizer import groups

Numbered = tuple[Sequence[Group], list[str]]
"""The groups, and any doubts about them."""


def number_groups(checkpoint: Checkpoint, target: Target) -> Numbered:
    if not checkpoint.of_kind(Kind.OPTIMIZER):
        return [], []
    saved = param_groups.read_groups(checkpoint, target.reader)
    found: Sequence[Group] = groups.group_the_rest(OptimizerInfo(None, saved), checkpoint).groups
    if target.like is not None or target.has_format_of(checkpoint):
        return found, []
    left_out = _outside_groups(checkpoint, found)
    if target.consumers.releases and (len(found) > 1 or left_out):
        found, doubts = _as_one_group(checkpoint, found, left_out)
        ordered, more = _in_model_order(checkpoint, found)
        return ordered, [*doubts, *more]
    own = format_of(checkpoint)
    has_torch_groups = own.framework is target.format.framework and own.holds_optimizer
    found, doubts = (found, []) if has_torch_groups else _in_model_order(checkpoint, found)
    if len(found) > 1 or left_out:
        doubts.append(
            "verl's own optimizer has all parameters in one group, frozen ones too, so it does not "
            "load this state. --for torch==VERSION writes that one group."
        )
    return found, doubts


def _in_model_order(checkpoint: Checkpoint, found: Sequence[Group]) -> Numbered:
    order = [weight.name for weight in checkpoint.of_kind(Kind.WEIGHT)]
    is_sure = format_of(checkpoint).framework.keeps_parameter_order
    model = None if is_sure else model_of(checkpoint.config)
    if model and (weights := match_weights(checkpoint, model)):
        order, is_sure = in_registered_order(weights), True
    merged = groups.sort_members(OptimizerInfo(None, groups.merge_alike(found)), order).groups
    if is_sure and len(merged) == 1:
        return merged, []
    how = f"in {len(merged)} groups" if len(merged) > 1 else "in the source's order"
    return merged, [
        f"The optimizer's state is numbered {how}, and the run that loads it must do the same. "
        "--like a checkpoint of that run takes its groups and order."
    ]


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


def _as_one_group(checkpoint: Checkpoint, found: Sequence[Group], frozen: list[str]) -> Numbered:
    """Join all parameters as verl does, under the settings that most of their elements had."""
    sizes = {weight.name: weight.tensor.box.volume for weight in checkpoint.of_kind(Kind.WEIGHT)}
    largest = max(found, key=lambda group: sum(sizes.get(n, 0) for n in group.parameters or ()))
    members = [name for group in found for name in group.parameters or ()]
    taken = [
        f"{key}={value}"
        for key, value in largest.settings.items()
        if any(repr(g.settings.get(key)) != repr(value) for g in found if g.parameters)
    ]
    doubt = f"verl's optimizer has one group, so all weights get {some_of(taken)}, as most had."
    return [Group(largest.settings, (*members, *frozen))], [doubt] if taken else []
