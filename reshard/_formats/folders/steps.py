"""Telling a run folder, whose subfolders are steps, from a folder with one checkpoint."""

from collections.abc import Iterator
from dataclasses import replace

from reshard._core.deferring import Regex
from reshard._formats.common.model_files import lone_files
from reshard._formats.common.single_files import first_bytes
from reshard._formats.contract import Source
from reshard._formats.folders.discovery import detect_format, subfolders
from reshard._formats.folders.rivals import is_container
from reshard._storage import files

_STEP_FOLDER = Regex(r"iter_\d+|global_step\d+(_universal)?")
_DEEPEST = 3


def step_folders(run: Source) -> Iterator[str]:
    """Yield each folder, whatever it is called, that has a trainer's files in it or below it."""
    for name in subfolders(run):
        # A Hugging Face model counts only under a number, since it may be the one step's export.
        is_numbered = any(map(str.isdigit, name))
        if _STEP_FOLDER.fullmatch(name) or _holds_checkpoint(run.child(name), is_numbered, 1):
            yield name


def model_files(folder: Source) -> list[str]:
    """List the files that are named like a whole model, and that start like one."""
    names = [name for name in lone_files(folder) if folder.listing[name].size]
    return [name for name in names if is_container(first_bytes(replace(folder, file=name)))]


def _holds_checkpoint(folder: Source, counts_exports: bool, depth: int) -> bool:
    if not files.may_list(folder.folder):
        return False
    kind = detect_format(folder)
    if kind is not None and not kind.is_merged:
        return True
    if (counts_exports or kind is None) and model_files(folder):
        return True
    below = map(folder.child, subfolders(folder) if depth < _DEEPEST else ())
    return any(_holds_checkpoint(inner, counts_exports, depth + 1) for inner in below)
