"""Making a group of tensors a checkpoint's model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Entry, KeyPath, Kind, dotted
from reshard._formats.common.keys import PARAMETER, TRAINER_STATE, strip_wrappers
from reshard._formats.common.tensor_groups import (
    AVERAGE,
    TensorGroup,
    groups_of,
    is_learned,
    path_of,
)
from reshard._formats.common.unreadable import UnreadableWeight


def _saved_modules(groups: list[TensorGroup]) -> list[TensorGroup]:
    """Beside a module, loose tensors and statistics are no rivals, such as a GAN's `latent_avg`."""
    modules = [group for group in groups if any(map(_is_in_module, group.members))]
    return [] if any(group.is_among_weights for group in modules) else modules


def with_only_group(checkpoint: Checkpoint) -> Checkpoint:
    """Take the one group of a checkpoint for its model, whatever its container is called."""
    if checkpoint.source.problems or _has_module_at_top(checkpoint):
        return checkpoint
    if any(isinstance(entry.content, UnreadableWeight) for entry in checkpoint.entries.values()):
        return checkpoint
    groups = groups_of(checkpoint)
    groups = [group for group in groups if not group.is_online] or groups
    modules = _saved_modules(groups)
    groups = modules or groups
    if not groups or not all(map(_is_saved_module, groups)):
        return checkpoint
    # An average may be a dict of modules. Several models among the weights keep their prefixes.
    is_one_average = any(map(AVERAGE.fullmatch, map(str, _common_start([g.steps for g in groups]))))
    if len(groups) == 1 or is_one_average:
        return as_model(checkpoint, members_of(groups))
    return as_model(checkpoint, {}) if modules else checkpoint


def _has_module_at_top(checkpoint: Checkpoint) -> bool:
    """Whether the model's container holds more than a counter, an RNG state or loose tensors."""
    container = checkpoint.nesting.weights
    return any(
        len(path_of(entry)) <= len(container) + 1
        and (container or _is_in_module(entry.name))
        and is_learned({entry.name: entry})
        for entry in checkpoint.entries.values()
        if entry.kind is Kind.WEIGHT
    )


def _is_in_module(name: str) -> bool:
    return "." in name or bool(PARAMETER.fullmatch(name))


def _is_saved_module(group: TensorGroup) -> bool:
    is_placed = all(entry.place for entry in group.members.values())
    if not group.steps or group.why_unnamed or not is_placed:
        return False
    is_trainers = any(map(TRAINER_STATE.fullmatch, group.steps))
    return not is_trainers or any(map(PARAMETER.fullmatch, group.members))


def with_containers(checkpoint: Checkpoint) -> Checkpoint:
    """Name the weights by their whole keys, so that the model is a group like any other."""
    if not checkpoint.nesting.weights:
        return checkpoint
    weights = checkpoint.of_kind(Kind.WEIGHT)
    keys = {strip_wrappers(checkpoint.nesting.place_of(weight).key): weight for weight in weights}
    result = as_model(checkpoint, keys)
    return replace(result, nesting=result.nesting._replace(weights=()))


def members_of(groups: Sequence[TensorGroup], keeps_prefix: bool = False) -> dict[str, Entry]:
    """Name the tensors of one model. Several groups are its modules, and keep their names."""
    if keeps_prefix or len({group.slot for group in groups}) > 1:
        return {strip_wrappers(e.name): e for group in groups for e in group.members.values()}
    if len(groups) == 1:
        return dict(groups[0].members)
    depth = len(_common_start([group.steps for group in groups]))
    return {
        strip_wrappers(entry.name.removeprefix(f"{dotted(group.steps[:depth])}.")): entry
        for group in groups
        for entry in group.members.values()
    }


def as_model(checkpoint: Checkpoint, members: Mapping[str, Entry]) -> Checkpoint:
    """Make these entries the weights, under these names. Other weights become other values."""
    names = {entry.name: name for name, entry in members.items()}
    entries = {
        name: entry._replace(name=name, kind=Kind.WEIGHT, parameter=None, slot=None)
        for name, entry in members.items()
    }
    for entry in checkpoint.entries.values():
        if entry.name in names:
            continue
        if entry.kind is Kind.WEIGHT:
            entry = entry._replace(kind=Kind.OTHER)
        elif entry.kind is Kind.OPTIMIZER and entry.parameter in names:
            followed = entry.following(names[str(entry.parameter)], entry.content)
            entry = followed._replace(place=entry.place)
        name = entry.name
        while name in entries:
            name += "'"
        entries[name] = entry._replace(name=name)
    paths = [path_of(entry)[:-1] for entry in members.values()]
    nesting = checkpoint.nesting._replace(weights=_common_start(paths))
    buffers = checkpoint.model.buffers and {names.get(n, n) for n in checkpoint.model.buffers}
    return replace(checkpoint, entries=entries, nesting=nesting).with_model(buffers=buffers)


def _common_start(paths: Collection[KeyPath]) -> KeyPath:
    start = next(iter(paths), ())
    for path in paths:
        while path[: len(start)] != start:
            start = start[:-1]
    return start
