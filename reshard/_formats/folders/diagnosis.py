"""Why something is no checkpoint, where its bytes or its surroundings tell."""

import re
from collections.abc import Iterable, Iterator

from reshard._core.errors import Error, some_of
from reshard._core.output import STAGING
from reshard._core.spans import start_of
from reshard._formats.contract import Source
from reshard._storage import files
from reshard._storage.reader import absence

_SIGNATURES = {
    rb"version https://git-lfs": "a git-lfs pointer, not the file itself. Run `git lfs pull`",
    rb"GGUF": "a GGUF file, which reshard does not read. Use the checkpoint that it was made from",
    rb"(?s).{257}ustar": "a tar archive. Unpack it with `tar xf`, and pass the folder",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ": "a compressed archive. Unpack it first",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, so its download failed. Download it again",
}
_SNIFFED = 512
_ARCHIVES = r".*\.(gguf|tar|tgz|nemo|tar\.\w+)"
_CHECKPOINT_FILES = r"(?!\._).*\.(safetensors|distcp|metadata|pt|pth|bin|pdparams|json)"
_UNFINISHED = r".*\.(metadata|safetensors|distcp|pt|bin|json)\.(tmp|part|incomplete)"
_MOST_SNIFFED = 200


def foreign_file(source: Source, names: Iterable[str]) -> str | None:
    for name in names:
        try:
            window = source.reader.open(source.path(name))
            start = start_of(window, _SNIFFED)
        except Error:
            continue
        for signature, what in _SIGNATURES.items():
            if re.match(signature, start):
                return f"{source.path(name)} is {what}."
    return None


def explanation(source: Source, message: str) -> str | None:
    """A better message than that of a reader, which only knows that a file made no sense."""
    if source.file is None and " is missing" in message and is_unfinished(source):
        return unfinished_job(source.folder)
    named = [name for name in _files_within(source) if source.path(name) in message]
    return foreign_file(source, named[:_MOST_SNIFFED])


def is_unfinished(source: Source) -> bool:
    """A store may list an empty folder for a while, so only a journal's record counts."""
    return STAGING in source.listing and source.child(STAGING).names(r"\w+/.*\.record")


def why_nothing(source: Source) -> str | None:
    """For a folder in which no format finds anything."""
    names = files.names_in(source.folder)
    if dangling := [
        n for n in names if n not in source.listing and re.fullmatch(_CHECKPOINT_FILES, n)
    ]:
        return absence(source.path(dangling[0]), None)
    if any(name.endswith(STAGING) for name in names):
        return unfinished_job(source.folder)
    if unfinished := source.matching(_UNFINISHED):
        return (
            f"{source.folder} has only unfinished files ({some_of(unfinished)}). Let the save or "
            "the download finish."
        )
    return foreign_file(source, source.matching(_ARCHIVES))


def unfinished_job(folder: str) -> str:
    return f"A reshard job has not finished writing {folder}. Run its command again."


def _files_within(source: Source, prefix: str = "", depth: int = 3) -> Iterator[str]:
    if source.file is not None:
        yield source.file
    for name, found in source.listing.items():
        if not found.is_folder:
            yield prefix + name
        elif depth and source.file is None and not name.startswith("."):
            yield from _files_within(source.child(name), f"{prefix}{name}/", depth - 1)
