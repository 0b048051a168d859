"""Why something is no checkpoint, where its bytes or the files beside it tell."""

import re

from reshard._core.errors import Error, Problem, some_of
from reshard._core.output import STAGING
from reshard._core.spans import start_of
from reshard._formats.contract import Source
from reshard._storage import files
from reshard._storage.reader import Reader, absence

_LFS_POINTER = rb"version https://git-lfs"
_SIGNATURES = {
    _LFS_POINTER: "a git-lfs pointer, not the file itself. Run `git lfs pull`",
    rb"GGUF": "a GGUF file, which reshard does not read. Use the checkpoint that it was made from",
    rb"(?s).{257}ustar": "a tar archive. Unpack it with `tar xf`, and pass the folder",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ": "a compressed archive. Unpack it first",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, so its download failed. Download it again",
}
_SNIFFED = 512
_ARCHIVES = r".*\.(gguf|tar|tgz|nemo|tar\.\w+)"
_CHECKPOINT_FILES = r"(?!\._).*\.(safetensors|distcp|metadata|pt|pth|bin|pdparams|json)"
_UNFINISHED = r".*\.(metadata|safetensors|distcp|pt|bin|json)\.(tmp|part|incomplete)"


def foreign_file(path: str, reader: Reader) -> Problem | None:
    """Say what a file is, if its first bytes show that it is no part of a checkpoint."""
    start = _start_of_file(path, reader)
    for signature, what in _SIGNATURES.items():
        if re.match(signature, start):
            return Problem(f"{path} is {what}.", path)
    return None


def is_lfs_pointer(path: str, reader: Reader) -> bool:
    return _start_of_file(path, reader).startswith(_LFS_POINTER)


def diagnose(source: Source, problem: Problem) -> Problem:
    """Find the cause behind a reader's problem, which only says that a file made no sense."""
    if problem.is_missing and source.file is None and is_unfinished(source):
        return unfinished_job(source.folder)
    cause = foreign_file(problem.file, source.reader) if problem.file else None
    return cause or problem


def is_unfinished(source: Source) -> bool:
    # A store may list an empty folder for a while, so only a journal's record counts.
    return STAGING in source.listing and source.child(STAGING).names(r"\w+/.*\.record")


def why_nothing(source: Source) -> Problem | None:
    """Explain a folder in which no format finds anything."""
    names = files.names_in(source.folder)
    for name in names:
        if name not in source.listing and re.fullmatch(_CHECKPOINT_FILES, name):
            return absence(source.path(name))  # A dangling link.
    if any(name.endswith(STAGING) for name in names):
        return unfinished_job(source.folder)
    if unfinished := source.matching(_UNFINISHED):
        return Problem(
            f"{source.folder} has only unfinished files ({some_of(unfinished)}). Let the save or "
            "the download finish."
        )
    found = (foreign_file(source.path(name), source.reader) for name in source.matching(_ARCHIVES))
    return next(filter(None, found), None)


def unfinished_job(folder: str) -> Problem:
    return Problem(f"A reshard job has not finished writing {folder}. Run its command again.")


def _start_of_file(path: str, reader: Reader) -> bytes:
    try:
        return start_of(reader.open(path), _SNIFFED)
    except Error:
        return b""
