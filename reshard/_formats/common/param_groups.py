"""The `param_groups` of a torch optimizer, as other values of a checkpoint."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any

from reshard._core.checkpoint import Checkpoint, Entry, KeyPath, Kind, dotted
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError, ConversionError
from reshard._core.optimizer import STEP, Group, OptimizerInfo, from_step_counts
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.common.scalars import count_in, plain
from reshard._formats.common.trees import rebuild, value_entry, value_of
from reshard._optimizer.slots import swap_entries
from reshard._storage.reader import Reader

GROUPS = "param_groups"
_MEMBERS = ("params", "param_names")


class Form(Enum):
    """How the groups are stored."""

    NESTED = auto()
    """`param_groups.0.lr`."""
    FLATTENED = auto()
    """`param_groups.<parameter>.lr`, as torchtitan saves them."""
    SINGLE = auto()
    """One value with the whole list, as DCP stored it before torch 2.4."""


def read_torch_optimizer(checkpoint: Checkpoint, reader: Reader) -> OptimizerInfo:
    counts = {
        entry.parameter: count_in(entry, reader)
        for entry in checkpoint.of_kind(Kind.OPTIMIZER)
        if entry.slot == STEP and entry.parameter is not None
    }
    return from_step_counts(counts, read_groups(checkpoint, reader))


def group_entries(checkpoint: Checkpoint) -> dict[str, Entry]:
    """Return the groups' entries, by what follows `param_groups.` in their keys."""
    start = dotted((*checkpoint.nesting.optimizer_root, GROUPS)) + "."
    return {
        entry.place.key[len(start) :]: entry
        for entry in checkpoint.of_kind(Kind.OTHER)
        if entry.place is not None and f"{entry.place.key}.".startswith(start)
    }


def names_members(checkpoint: Checkpoint) -> bool:
    """Whether its groups have `param_names`, which say whose state is at each position."""
    return any(key.partition(".")[2] == "param_names" for key in group_entries(checkpoint))


def form_of(checkpoint: Checkpoint) -> Form | None:
    keys = list(group_entries(checkpoint))
    if not keys or keys == [""]:
        return Form.SINGLE if keys else None
    # A parameter of an nn.Sequential also starts with a number.
    is_nested = any(key.partition(".")[2] == "params" for key in keys)
    if is_nested or checkpoint.nesting.flat_optimizer != "state.":
        return Form.NESTED
    return Form.FLATTENED


def read_groups(checkpoint: Checkpoint, reader: Reader) -> tuple[Group, ...]:
    form = form_of(checkpoint)
    values = {key: value_of(entry, reader) for key, entry in group_entries(checkpoint).items()}
    if form is Form.FLATTENED:
        return _group_by_settings(values, reader)
    saved = values[""] if form is Form.SINGLE else _rebuild_nested(values)
    if not isinstance(saved, list) or not all(isinstance(group, dict) for group in saved):
        raise CheckpointError(
            f"The {GROUPS} of {checkpoint.folder} are not a list of settings. {WEIGHTS_ALONE}"
        )
    return tuple(Group(_settings(group, reader), _members(group)) for group in saved)


def with_groups(checkpoint: Checkpoint, groups: Sequence[Group], form: Form) -> Checkpoint:
    """Return the checkpoint with these groups in the place of its own."""
    root, old = checkpoint.nesting.optimizer_root, group_entries(checkpoint).values()
    folder = next((entry.place.folder for entry in old if entry.place is not None), "")
    leaves = _leaves(groups, form, names_members(checkpoint))
    new = [value_entry((*root, *path), value, folder) for path, value in leaves]
    return swap_entries(checkpoint, old, new)


def _leaves(groups: Sequence[Group], form: Form, has_names: bool) -> Iterator[tuple[KeyPath, Any]]:
    keys = _MEMBERS if has_names else _MEMBERS[:1]
    whole = [{**settings, **{k: list(members or ()) for k in keys}} for settings, members in groups]
    if form is Form.SINGLE:
        yield (GROUPS,), whole
    elif form is Form.NESTED:
        for number, group in enumerate(whole):
            yield from (((GROUPS, number, key), value) for key, value in group.items())
    else:
        for settings, parameters in groups:
            for name in parameters or ():
                yield from (((f"{GROUPS}.{name}.{key}",), v) for key, v in settings.items())


def _rebuild_nested(values: dict[str, Any]) -> Any:
    """Rebuild the groups, and any list of tensors in them, such as a compiled Adam's `betas`."""
    leaves = [
        (tuple(int(step) if step.isdecimal() else step for step in key.split(".")), value)
        for key, value in values.items()
    ]
    try:
        return rebuild(leaves, {}) if leaves else []
    except ConversionError:
        return None


def _group_by_settings(values: dict[str, Any], reader: Reader) -> tuple[Group, ...]:
    from reshard._optimizer.groups import merge_alike

    by_parameter: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        parameter, _, setting = key.rpartition(".")
        by_parameter.setdefault(strip_wrappers(parameter), {})[setting] = value
    return merge_alike(Group(_settings(own, reader), (name,)) for name, own in by_parameter.items())


def _settings(group: dict[Any, Any], reader: Reader) -> dict[str, Any]:
    settings = {str(k): plain(value, reader) for k, value in group.items() if k not in _MEMBERS}
    if isinstance(settings.get("betas"), tuple | list):
        settings["betas"] = tuple(plain(beta, reader) for beta in settings["betas"])
    return settings


def _members(group: dict[Any, Any]) -> tuple[str, ...] | None:
    names = group.get("params")
    if isinstance(names, list | tuple) and all(type(name) is str for name in names):
        return tuple(map(strip_wrappers, names))
    return None
