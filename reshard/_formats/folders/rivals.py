"""Telling a second model from what only lies beside the first: training state, and links."""

import re
from collections.abc import Sequence
from typing import Any

from reshard._containers.pickles.inert import Record
from reshard._containers.safetensors import is_safetensors
from reshard._containers.torch_load import is_torch_file
from reshard._core.checkpoint import Entry, Kind
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import Error
from reshard._core.spans import start_of
from reshard._formats.common.keys import PARAMETER, TRAINER_STATE, classify
from reshard._formats.common.libraries import library_of
from reshard._formats.common.parts import is_index
from reshard._formats.common.single_files import load_tree
from reshard._formats.common.trees import flatten
from reshard._formats.contract import Source
from reshard._formats.folders.diagnosis import foreign_file
from reshard._storage import files

_STATE_FOLDER = re.compile(
    r"(optim(izer)?s?|opt|(lr_)?schedulers?|scaler|rng|dataloader|extra)"
    r"(_?states?|_state_dict)?(_\d+)?",
    re.IGNORECASE,
)
_OF_OPTIMIZER = re.compile(r"optim|exp_avg|momentum|master|(^|\.)state\.\d", re.IGNORECASE)
_MOST_OPENED = 16


def is_state_folder(name: str) -> bool:
    return _STATE_FOLDER.fullmatch(name) is not None


def is_container(start: bytes) -> bool:
    return is_safetensors(start) or is_torch_file(start) or start.startswith(b"\x80")


def without_links(paths: Sequence[str]) -> list[str]:
    """Keep one path for each file or folder, and by choice one that is no link."""
    kept: dict[object, str] = {}
    for path in sorted(paths, key=lambda path: files.link_target(path) is not None):
        found = files.info(path)
        is_shared = found is not None and found.inode and not found.is_folder
        kept.setdefault(found if is_shared else files.resolved(path), path)
    return [path for path in paths if path in kept.values()]


def models_among(found: Sequence[Source]) -> list[Source]:
    """Leave out what is seen to hold no model. A damaged file may have held one."""
    models: list[Source] = []
    for source in found:
        if source.file is None:
            is_model = not is_state_folder(files.basename(source.folder))
        else:
            is_model = len(models) >= _MOST_OPENED or _may_be_model(source, source.file)
        if is_model:
            models.append(source)
    return models


def _may_be_model(source: Source, name: str) -> bool:
    if library_of(name) or is_index(name):
        return not _OF_OPTIMIZER.search(name)
    path = source.path(name)
    try:
        window = source.reader.open(path)
        start = start_of(window, 32)
        if name.endswith(".bin") and any(start) and not is_container(start):
            return foreign_file(path, source.reader) is not None  # Else raw data, such as tokens.
        root = load_tree(window)
        return any(map(_is_learned, entries_of(root, name))) or _is_module(root)
    except Error:
        return True


def entries_of(root: Any, name: str) -> list[Entry]:
    tree = dict(enumerate(root)) if isinstance(root, list) else root
    return classify(flatten(tree, name)[0])[0] if isinstance(tree, dict) else []


def _is_module(root: Any) -> bool:
    """Whether it is a pickled `nn.Module`, or a dict with one."""
    values = root.values() if isinstance(root, dict) else [root]
    return any(isinstance(value, Record) and "_modules" in value.fields for value in values)


def _is_learned(entry: Entry) -> bool:
    if entry.kind is Kind.OPTIMIZER or not entry.is_tensor or _OF_OPTIMIZER.search(entry.name):
        return False
    if PARAMETER.fullmatch(entry.name):
        return True
    is_trainers = TRAINER_STATE.fullmatch(entry.name.partition(".")[0])
    return not is_trainers and (entry.tensor.dtype in CASTABLE and entry.tensor.box.volume > 1)
