"""Tensors that a trainer saves beside its model: a projector, a value head, a teacher, an EMA."""

import re
from collections.abc import Collection

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE
from reshard._formats.common.keys import EMA, PARAMETER, TRAINER_STATE
from reshard._formats.contract import Format

_PROGRESS = Regex(
    r".*(step|epoch|iter|loss|best|seen|count|time|hist|norms?$|ppl|(?<![a-z])(lr|acc)).*",
    re.IGNORECASE,
)
_LEARNED_NUMBER = Regex(r".*(scale|temp|alpha|beta|gamma|gate|tau|lambda).*", re.IGNORECASE)
_WHOLE_STATES = ("app", "state")


def side_tensors(checkpoint: Checkpoint) -> list[Entry]:
    """Return the other values that hold what was learned, and not how far the training has come."""
    others = [
        entry
        for entry in checkpoint.of_kind(Kind.OTHER)
        if entry.is_tensor and not checkpoint.nesting.is_optimizer_setting(entry)
        if not entry.is_extra_state
    ]
    modules = {container_of(e) for e in others if e.parameter or PARAMETER.fullmatch(e.name)}
    return [e for e in others if container_of(e) in modules or looks_learned(e)]


def container_of(entry: Entry) -> str:
    """Return the key under which the trainer saved the module that a side tensor belongs to."""
    if entry.slot is not None:
        return entry.slot
    path = entry.name.split(".")
    return ".".join(path[:2]) if path[0] in _WHOLE_STATES else path[0]


def is_average(entry: Entry) -> bool:
    return any(map(EMA.fullmatch, entry.name.split(".")[:-1]))


def side_containers(checkpoint: Checkpoint) -> list[str]:
    """List what `with_side_tensors` needs to tell them from the weights in a flat file."""
    beside = side_tensors(checkpoint)
    if not beside:
        return []
    names = (entry.name for entry in checkpoint.tensors() if entry.kind is not Kind.OTHER)
    taken = {start for name in names for start in _starts_of(name)}
    return sorted({e.name if container_of(e) in taken else container_of(e) for e in beside})


def with_side_tensors(checkpoint: Checkpoint, containers: Collection[str]) -> Checkpoint:
    """Turn the weights in these containers, or with these names, into other values."""
    if not containers:
        return checkpoint
    listed, entries = set(containers), dict(checkpoint.entries)
    for entry in checkpoint.of_kind(Kind.WEIGHT):
        container = next((start for start in _starts_of(entry.name) if start in listed), None)
        if container is None:
            continue
        entry = entry._replace(kind=Kind.OTHER)
        copied = checkpoint.entries.get(entry.name[len(container) + 1 :])
        if copied and copied.is_tensor and copied.tensor.shape == entry.tensor.shape:
            place = entry.place and entry.place._replace(path=(container, copied.name))
            entry = entry._replace(place=place, parameter=copied.name, slot=container)
        entries[entry.name] = entry
    return checkpoint.with_entries(entries.values())


def drop_other_values(checkpoint: Checkpoint, written: Format, container: str) -> Checkpoint:
    """Leave out what a file of tensors cannot hold, or what would read back from it as a weight."""
    kept = {entry.name for entry in checkpoint.tensors() if entry.kind is not Kind.OTHER}
    if written.is_flat:
        kept.update(entry.name for entry in side_tensors(checkpoint))
    reason = f"{container} hold only weights and optimizer tensors"
    return checkpoint.without({name: reason for name in checkpoint.entries if name not in kept})


def _starts_of(name: str) -> list[str]:
    steps = name.split(".")
    return [".".join(steps[:length]) for length in range(1, len(steps) + 1)]


def looks_learned(entry: Entry) -> bool:
    name, tensor = entry.name, entry.tensor
    is_float = tensor.dtype in CASTABLE
    is_trainers = any(map(TRAINER_STATE.fullmatch, name.split(".")))
    if len(tensor.shape) > 1:
        return is_float or not is_trainers
    if is_trainers or not is_float or _PROGRESS.fullmatch(name):
        return False
    return tensor.box.volume > 1 or bool(_LEARNED_NUMBER.fullmatch(name))
