"""Telling a second model from what only lies beside the first: training state, and links."""

from collections.abc import Iterable, Sequence
from typing import Any

from reshard._containers.pickles.inert import Record
from reshard._containers.safetensors import is_safetensors
from reshard._containers.torch_load import is_torch_file
from reshard._core.checkpoint import Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import Error
from reshard._core.spans import start_of
from reshard._formats.common.keys import PARAMETER, TRAINER_STATE
from reshard._formats.common.libraries import library_of
from reshard._formats.common.parts import is_index
from reshard._formats.common.single_files import entries_of, load_tree
from reshard._formats.contract import Format, Source
from reshard._formats.folders.diagnosis import foreign_file
from reshard._formats.folders.state_names import is_optimizer_name, is_state_name
from reshard._storage import files

_OF_OPTIMIZER = Regex(
    r"(?i)(^|[./])(\w*optim\w*|\w*exp_avg\w*|momentum(_buffer)?|master(_(weight|param)s?)?"
    r"|state\.\d+)([./]|$)"
)
_STATISTIC = Regex(r"(?i)(.*[._])?(loss(es)?|acc(uracy)?|history|lrs?)([._].*)?")
_MOST_OPENED = 16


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


def models_among(found: Sequence[tuple[Format, Source]]) -> list[tuple[Format, Source]]:
    """Leave out what is seen to hold no model. A damaged file may have held one."""
    models: list[tuple[Format, Source]] = []
    for kind, source in found:
        if source.file is None:
            is_model = _folder_may_be_model(kind, source, has_rivals=len(found) > 1)
        else:
            is_model = len(models) >= _MOST_OPENED or file_may_be_model(source)
        if is_model:
            models.append((kind, source))
    return models


def _folder_may_be_model(kind: Format, source: Source, has_rivals: bool) -> bool:
    """An index may take a minute to read, so a run's numbered steps are taken on trust."""
    name = files.basename(source.folder)
    if is_optimizer_name(name):
        return False
    if not is_state_name(name) and (not has_rivals or any(map(str.isdigit, name))):
        return True
    try:
        checkpoint = kind.read(source)
    except Error:
        return True
    return bool(checkpoint.source.problems) or _has_learned(checkpoint.entries.values(), name)


def file_may_be_model(source: Source) -> bool:
    name = source.file or ""
    if library_of(name) or is_index(name):
        return not _OF_OPTIMIZER.search(name)
    path = source.path(name)
    try:
        window = source.reader.open(path)
        start = start_of(window, 32)
        if name.endswith(".bin") and any(start) and not is_container(start):
            return foreign_file(path, source.reader) is not None  # Else raw data, such as tokens.
        root = load_tree(window)
        return _has_learned(entries_of(root, name), name) or _is_module(root)
    except Error:
        return True


def _is_module(root: Any) -> bool:
    """Whether it is a pickled `nn.Module`, or a dict with one."""
    values = root.values() if isinstance(root, dict) else [root]
    return any(isinstance(value, Record) and "_modules" in value.fields for value in values)


def _has_learned(entries: Iterable[Entry], holder: str) -> bool:
    """Under a name such as `training_state.pt`, only a layer's weight or bias shows a model."""
    is_named_as_state = is_state_name(holder)
    return any(
        PARAMETER.fullmatch(entry.name) or (not is_named_as_state and _may_be_learned(entry))
        for entry in entries
        if entry.is_tensor and entry.kind is not Kind.OPTIMIZER
        if not _OF_OPTIMIZER.search(entry.name)
    )


def _may_be_learned(entry: Entry) -> bool:
    if TRAINER_STATE.fullmatch(entry.name.partition(".")[0]) or _STATISTIC.fullmatch(entry.name):
        return False
    return entry.tensor.dtype in CASTABLE and entry.tensor.box.volume > 1
