"""Finding a step's folder, which has the weights in `model`, from a path above or within it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from reshard._core.deferring import Regex
from reshard._formats.contract import Source
from reshard._storage import files

WEIGHTS = "model"
FILE = Regex(
    # For a while, nanotron put the start and the suffix into a shard's name twice.
    r"model_(?:model_(?P<doubled>.+)\.safetensors(?=_pp-)|(?P<name>.+?))"
    r"(?:_pp-rank-(?P<pp>\d{1,5})-of-(?P<pp_size>\d{1,5})"
    r"_tp-rank-(?P<tp>\d{1,5})-of-(?P<tp_size>\d{1,5})"
    r"(?:_exp-rank-(?P<ep>\d{1,5})-of-(?P<ep_size>\d{1,5}))?)?\.safetensors"
)
_METADATA, _MARKER = "checkpoint_metadata.json", "latest.txt"
_DEEPEST, _MOST_SAMPLED, _LONGEST_MARKER = 16, 8, 20


def detect(source: Source) -> bool:
    if source.layout_file is not None:
        return False
    if source.file is not None:
        return source.names(FILE.pattern) and _is_step(step_folder(source))
    has_modules = any(found.is_folder for found in source.listing.values())
    is_top = has_modules and files.basename(source.folder) == WEIGHTS
    is_within = source.names(FILE.pattern) or is_top
    has_sign = is_within or WEIGHTS in source.listing or _MARKER in source.listing
    return has_sign and _is_step(step_folder(source))


def step_folder(source: Source) -> Source:
    """Go down to the step that a run's marker names, or up from a module's folder."""
    if source.file is None and _MARKER in source.listing:
        step = files.small_content(source.path(_MARKER), _LONGEST_MARKER).strip()
        if step.isdigit() and files.is_folder(source.path(step.decode())):
            return source.child(step.decode())
    folder = files.absolute(source.folder)
    if _METADATA in source.listing or (source.file is None and _is_above_weights(source)):
        return source
    if files.basename(folder) == WEIGHTS and _has_metadata(files.parent(folder)):
        return replace(source, folder=files.parent(folder))
    for _ in range(_DEEPEST):
        # The models' own names start with `model.` too.
        is_top = files.basename(folder) == WEIGHTS != files.basename(files.parent(folder))
        folder = files.parent(folder)
        if is_top:
            return replace(source, folder=folder)
    return source


def _is_above_weights(source: Source) -> bool:
    return WEIGHTS in source.listing and files.basename(files.absolute(source.folder)) != WEIGHTS


def _is_step(source: Source) -> bool:
    if not files.is_folder(source.path(WEIGHTS)) or not files.may_list(source.path(WEIGHTS)):
        return False
    names = islice(files_below(source.child(WEIGHTS)), _MOST_SAMPLED)
    found = [match for name in names if (match := FILE.fullmatch(name.rpartition("/")[2]))]
    return any(match["pp"] or _has_metadata(source.folder) for match in found)


def _has_metadata(folder: str) -> bool:
    return files.file_size(files.join(folder, _METADATA)) is not None


def files_below(folder: Source, depth: int = _DEEPEST) -> Iterator[str]:
    """Yield the paths of all files, with numbered folders in the order of their numbers."""
    for name in sorted(folder.listing, key=lambda name: (len(name) if name.isdigit() else 0, name)):
        if name.startswith("."):
            continue
        if not folder.listing[name].is_folder:
            yield name
        elif depth:
            yield from (f"{name}/{inner}" for inner in files_below(folder.child(name), depth - 1))
