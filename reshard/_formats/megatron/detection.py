"""Telling Megatron's folders by the names of their files."""

import re
from typing import Any

from reshard._containers.json_files import read_object
from reshard._core.errors import CheckpointError
from reshard._formats.contract import Source
from reshard._formats.dcp.read import DATA_FILES, INDEX
from reshard._formats.megatron.ranks import FOLDERS, MODEL_FILE
from reshard._storage import files

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
BACKENDS = "metadata.json"
COMMON = "common.pt"
_LONGEST_BACKENDS = 100_000


def detect_dist(source: Source) -> bool:
    if source.file not in (None, INDEX, BACKENDS, COMMON):
        return False
    if backend_of(source) is not None:
        return True
    if source.file is None and any(at.is_folder for at in source.listing.values()):
        from reshard._formats.megatron.trainers import has_parts

        if has_parts(source):
            return True
    if not source.matching(f"{re.escape(INDEX)}|{DATA_FILES}"):
        return False
    tracker = files.join(files.parent(source.folder), TRACKER)
    is_step = re.fullmatch(rf"iter_\d+|{RELEASE}", files.basename(source.folder))
    return COMMON in source.listing or bool(is_step and files.file_size(tracker))


def backend_of(source: Source) -> Any:
    """Return the backend in metadata.json, or None if that is another program's file."""
    if BACKENDS not in source.listing or source.listing[BACKENDS].size > _LONGEST_BACKENDS:
        return None
    try:
        return read_object(source.path(BACKENDS), source.reader).get("sharded_backend")
    except CheckpointError:
        return None


def rank_folders(source: Source) -> list[str]:
    return [n for n, at in source.listing.items() if at.is_folder and re.fullmatch(FOLDERS, n)]


def detect_legacy(source: Source) -> bool:
    folders = rank_folders(source) if source.file is None else []
    if not folders:
        return False
    if any(MODEL_FILE in source.child(folder).listing for folder in folders):
        return True
    from reshard._formats.ranks.sets import model_sets

    # NeMo 1 and others keep plain state dicts in folders of these names.
    return not model_sets(source)
