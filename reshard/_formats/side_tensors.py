"""Tensors that a trainer saves beside its model: a projector, a value head, a teacher, an EMA."""

import re

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE
from reshard._formats.keys import EMA, PARAMETER, TRAINER_STATE

_PROGRESS = re.compile(
    r".*(step|epoch|iter|loss|best|seen|count|time|(?<![a-z])(lr|acc\w*)(?![a-z])).*", re.IGNORECASE
)


def side_tensors(checkpoint: Checkpoint) -> list[Entry]:
    """The other values that hold what was learned, and not how far the training has come."""
    return [
        entry
        for entry in checkpoint.of_kind(Kind.OTHER)
        if entry.is_tensor and not checkpoint.nesting.is_optimizer_setting(entry)
        if _is_learned(entry)
    ]


def is_average(entry: Entry) -> bool:
    return any(map(EMA.fullmatch, entry.name.split(".")[:-1]))


def _is_learned(entry: Entry) -> bool:
    name, tensor = entry.name, entry.tensor
    if "._extra_state" in name:
        return False
    if entry.parameter is not None or PARAMETER.fullmatch(name):
        return True
    if any(map(TRAINER_STATE.fullmatch, name.split("."))):
        return False
    return tensor.box.volume > 1 or (tensor.dtype in CASTABLE and not _PROGRESS.fullmatch(name))
