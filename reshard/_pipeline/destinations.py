"""What the suffix of a destination asks for."""

import re
from pathlib import Path

from reshard._core import toml
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import UsageError
from reshard._formats.contract import Format, Target
from reshard._formats.registry import all_formats
from reshard._storage import files


def refuse_foreign_suffix(destination: str) -> None:
    """Refuse a name that promises another format, since it would become a folder."""
    name = files.basename(destination)
    if "." not in name:
        return
    ways = toml.loads(Path(__file__).with_name("foreign_suffixes.toml").read_text("utf-8"))
    for suffixes, way in ways.items():
        if found := re.search(rf"(?<=.)\.({suffixes})$", name, re.IGNORECASE):
            raise UsageError(f"reshard writes no {found[0]} files, such as {name}. {way}.")
    for suffix in (suffix for kind in all_formats() for suffix in kind.suffixes):
        if name.lower().endswith(suffix) and not name.endswith(suffix):
            raise UsageError(f"{name} would be a folder. For one file, end the name in {suffix}.")


def format_of_file(destination: str, asked: Format | None, is_one_rank: bool) -> Format | None:
    """Give the format of a destination that is one file, and None for a folder."""
    if asked is not None and is_one_rank and destination.endswith(asked.suffixes_if_asked):
        return asked
    if "." not in files.basename(destination):
        return None
    return next((kind for kind in all_formats() if destination.endswith(kind.suffixes)), None)


def note_folder(result: Checkpoint, target: Target) -> Checkpoint:
    """Say that a destination is a folder, where its name could also be a file's."""
    has_suffix = "." in files.basename(target.destination)
    if has_suffix and target.file is None and target.has_one_rank and not target.is_format_asked:
        for kind in all_formats():
            if target.destination.endswith(kind.suffixes_if_asked):
                way = f"The suffix {kind.suffixes[0]}" if target.merging else f"--to {kind.name}"
                return result.note(f"The result is a folder. {way} makes it one file")
    return result
