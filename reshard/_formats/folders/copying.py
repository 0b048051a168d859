"""Planning the copy of a checkpoint's folder, apart from its own files and any other's."""

from collections.abc import Callable, Collection, Iterator

from reshard._core.deferring import Regex
from reshard._core.output import OutputFile, copied_file
from reshard._core.spans import Span
from reshard._formats.common.single_files import WHOLE_TORCH_FILE
from reshard._formats.contract import Source
from reshard._formats.folders.discovery import detect_format, is_stream, markers
from reshard._formats.registry import all_formats
from reshard._storage import files, links

NOT_PART_OF_IT = Regex(
    r"\.git|\.cache|\.DS_Store|\._.*|\..*reshard-staging|__pycache__|.*\.tmp|Thumbs\.db"
)
OF_ANOTHER = "a file of another checkpoint"
_OTHER_WEIGHTS = Regex(r".*\.(safetensors|distcp|metadata|gguf|msgpack|h5|onnx|onnx_data|ot)")

WhyLeft = Callable[[Source, str], str | None]
"""Gives the reason not to copy what lies in a folder, by its path from the checkpoint's."""


def copy_of(name: str, path: str) -> OutputFile:
    return copied_file(name, path, files.file_size(path) or 0)


def copy_folder(
    folder: Source,
    read: Collection[str],
    destination: str,
    left_out: dict[str, str],
    why_left: WhyLeft | None = None,
) -> Iterator[OutputFile]:
    """Plan a copy of all but the files that were `read`. What stays goes to `left_out`."""
    visited, why_left = {files.resolved(destination)}, why_left or _OtherCheckpoints(read)

    def copy(source: Source, prefix: str) -> Iterator[OutputFile]:
        visited.add(files.resolved(source.folder))
        for name, found in source.listing.items():
            relative = prefix + name
            if relative in read or NOT_PART_OF_IT.fullmatch(name):
                continue
            if found.is_folder and files.resolved(source.path(name)) in visited:
                continue
            if why := why_left(source, relative):
                left_out[f"{relative}/" if found.is_folder else relative] = why
            elif found.is_folder:
                yield from copy(source.child(name), f"{relative}/")
            else:
                yield copy_of(relative, source.path(name))

    return copy(folder, "")


def folders_of(names: Collection[str]) -> set[str]:
    return {folder for name in names for folder in links.folders_of(name)}


class _OtherCheckpoints:
    """In a trainer's folder, all is needed but for other checkpoints."""

    def __init__(self, read: Collection[str]) -> None:
        self._own_folders, self._foreign = folders_of(read), dict[str, set[str]]()

    def __call__(self, source: Source, relative: str) -> str | None:
        from reshard._formats.folders.saves import named_like_any

        name = relative.rpartition("/")[2]
        if source.listing[name].is_folder:
            is_other = relative not in self._own_folders and is_other_checkpoint(source.child(name))
            return OF_ANOTHER if is_other else None
        if source.folder not in self._foreign:
            self._foreign[source.folder] = {*named_like_any(source), *markers()}
        is_foreign = name in self._foreign[source.folder] or _OTHER_WEIGHTS.fullmatch(name)
        return OF_ANOTHER if is_foreign or is_earlier_result(source, name) else None


def is_other_checkpoint(folder: Source) -> bool:
    """Whether a folder within a checkpoint's own is a checkpoint, or a run with its marker."""
    return bool(
        detect_format(folder)
        or any(marker in folder.listing for marker in markers())
        or is_stream(folder)
        or (WHOLE_TORCH_FILE in folder.listing and is_earlier_result(folder, WHOLE_TORCH_FILE))
    )


def is_earlier_result(folder: Source, name: str) -> bool:
    """Whether reshard wrote this file. A trainer's own have such names too, and are copied."""
    from reshard._containers import numpy_pickles, torch_save

    is_named_so = name.endswith((".pt", ".pth", ".bin", ".ckpt", ".pdparams"))
    if not is_named_so or not folder.listing[name].size:
        return False
    if any(name == kind.side_state for kind in all_formats()):
        return False
    window = folder.reader.window(Span(folder.path(name), 0, folder.listing[name].size))
    return torch_save.is_own_file(window) or numpy_pickles.is_own_file(window)
