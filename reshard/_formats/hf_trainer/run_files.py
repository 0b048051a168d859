"""The Trainer's own files: carried to a result that it resumes from, or else counted."""

from collections.abc import Collection, Iterable, Mapping, Set
from typing import TypeVar

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.deferring import Regex
from reshard._core.graph import Node
from reshard._core.output import OutputFile
from reshard._formats.contract import Source, Target, Written
from reshard._formats.dcp.whole_files import WHOLE_MODEL
from reshard._formats.folders.copying import NOT_PART_OF_IT, copy_folder
from reshard._formats.folders.discovery import markers
from reshard._formats.folders.side_files import SideFiles
from reshard._formats.hf_trainer.runs import (
    OPTIMIZERS,
    RNG_STATES,
    SCALER,
    SCHEDULER,
    SIGNS,
    folder_of,
    holds,
    ranks_of,
    ranks_to_resume,
)
from reshard._formats.registry import format_of
from reshard._storage import files

T = TypeVar("T")

_WEIGHTS = Regex(
    r"(adapter_model|model|pytorch_model(_fsdp)?)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_UNTAKEN = "optimizer state that this job does not take"
_DEEPSPEEDS_SCRIPTS = Regex(r"zero_to_\w+\.py")


def with_run_files(
    side: SideFiles, written: Written, source: Checkpoint, target: Target
) -> tuple[SideFiles, Checkpoint]:
    """Add the Trainer's files to the side files, or to what is left out."""
    result, folder = written.checkpoint, folder_of(source, target.reader)
    if folder and not holds(folder, *SIGNS, SCHEDULER, *OPTIMIZERS):
        folder = None
    left_out, outputs = dict(side.left_out), {file.name: file for file in side.files}
    reasons = {}
    if WHOLE_MODEL in outputs and _weights_of(result) != _weights_of(source):
        del outputs[WHOLE_MODEL]
        reasons[WHOLE_MODEL] = "the weights as they were before this job"
    if target.is_for_hf_trainer and result.of_kind(Kind.OPTIMIZER):
        from reshard._formats.hf_trainer.progress import with_progress

        if folder:
            saved = _copies(folder, source, target, left_out)
            reasons |= _not_to_carry(saved, source, target) | _rng_to_leave(folder, target)
            outputs = _without(saved | outputs, reasons)
        result = with_progress(outputs, result, source, target)
    own = {file.name for file in written.files}
    if folder:
        left_out |= _unused(folder, source, target, own | outputs.keys(), left_out)
        left_out = _without(left_out, own | outputs.keys())
    return SideFiles(list(_without(outputs, own).values()), left_out | reasons), result


def _without(named: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: value for name, value in named.items() if name not in names}


def _weights_of(checkpoint: Checkpoint) -> dict[str, Node]:
    return {weight.name: weight.tensor for weight in checkpoint.of_kind(Kind.WEIGHT)}


def _files_read(folder: Source, source: Checkpoint) -> set[str]:
    """Name the source's own files from the Trainer's folder, which may be the one above."""
    inner = "" if folder.folder == source.folder else files.basename(files.absolute(source.folder))
    return {*(files.join(inner, name) for name in source.source.files), *markers()}


def _copies(
    folder: Source, source: Checkpoint, target: Target, left_out: dict[str, str]
) -> dict[str, OutputFile]:
    """Plan a copy of all that lies beside the source's own files, but for weights."""
    read = _files_read(folder, source)
    inner = set(map(_top, read)) if folder.folder != source.folder else set()
    found = copy_folder(folder, read, target.destination, left_out)
    return {
        f.name: f for f in found if _top(f.name) not in inner and not _WEIGHTS.fullmatch(f.name)
    }


def _unused(
    folder: Source, source: Checkpoint, target: Target, written: Set[str], known: Collection[str]
) -> dict[str, str]:
    """Give a reason for each file and subfolder that was neither read nor written."""
    used, reasons = set(map(_top, _files_read(folder, source) | written)), {}
    for name, found in folder.listing.items():
        shown = f"{name}/" if found.is_folder else name
        is_result = files.absolute(folder.path(name)) == files.absolute(target.destination)
        if shown in used or is_result or NOT_PART_OF_IT.fullmatch(name):
            continue
        if _WEIGHTS.fullmatch(name):
            reasons[name] = "another copy of the weights"
        elif name in OPTIMIZERS:
            reasons[name] = _UNTAKEN
        elif shown not in known:
            reasons[shown] = "a file of the Trainer's folder, which this result has no use for"
    return reasons


def _top(name: str) -> str:
    return "".join(name.partition("/")[:2])


def _not_to_carry(saved: Iterable[str], source: Checkpoint, target: Target) -> dict[str, str]:
    is_deepspeed = target.format.framework.saves_beside_merged
    was_deepspeed = format_of(source).framework.saves_beside_merged
    reasons = {}
    for name in saved:
        if name in OPTIMIZERS:
            reasons[name] = _UNTAKEN
        elif name == SCALER and is_deepspeed and not was_deepspeed:
            reasons[name] = "torch's loss scaler, with which DeepSpeed would not start"
        elif _DEEPSPEEDS_SCRIPTS.fullmatch(name) and not target.has_format_of(source):
            reasons[name] = "a script for DeepSpeed's own files"
    return reasons


def _rng_to_leave(folder: Source, target: Target) -> dict[str, str]:
    old, new = ranks_of(folder), ranks_to_resume(target)
    reason = f"a rank's random state, and the ranks go from {old} to {new}"
    return {} if new in (None, old) else dict.fromkeys(folder.matching(RNG_STATES), reason)
