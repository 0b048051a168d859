"""The Trainer's own files: carried to a result that it resumes from, or else counted."""

import re
from collections.abc import Collection, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from reshard._containers.json_files import json_bytes, read_object
from reshard._containers.torch_save import torch_file
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.output import OutputFile
from reshard._formats.common.param_groups import read_torch_optimizer
from reshard._formats.contract import Source, Target, Written
from reshard._formats.dcp.whole_files import WHOLE_MODEL
from reshard._formats.folders.discovery import markers
from reshard._formats.folders.side_files import NOT_PART_OF_IT, SideFiles, copy_folder
from reshard._formats.hf_trainer import schedule
from reshard._formats.hf_trainer.groups import groups_in
from reshard._formats.hf_trainer.runs import (
    OPTIMIZERS,
    RNG_STATES,
    SCALER,
    SCHEDULER,
    STATE,
    folder_of,
    holds,
    run_of,
)
from reshard._formats.registry import format_of
from reshard._storage import files

T = TypeVar("T")

_WEIGHTS = re.compile(
    r"(adapter_model|model|pytorch_model(_fsdp)?)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_UNTAKEN = "optimizer state that this job does not take"
_DEEPSPEEDS_SCRIPTS = re.compile(r"zero_to_\w+\.py")


def with_run_files(
    side: SideFiles, written: Written, source: Checkpoint, target: Target
) -> tuple[SideFiles, Checkpoint]:
    """Add the Trainer's files to the side files, or to what is left out."""
    result, folder = written.checkpoint, folder_of(source, target.reader)
    if folder and not holds(folder, STATE, SCHEDULER, *OPTIMIZERS):
        folder = None
    left_out, outputs = dict(side.left_out), {file.name: file for file in side.files}
    reasons = {}
    if WHOLE_MODEL in outputs and _weights_of(result) != _weights_of(source):
        del outputs[WHOLE_MODEL]
        reasons[WHOLE_MODEL] = "the weights as they were before this job"
    if target.is_for_hf_trainer and result.of_kind(Kind.OPTIMIZER):
        saved = _copies(folder, source, target, left_out) if folder else {}
        reasons |= _not_to_carry(saved, source, target)
        outputs = _without(saved | outputs, reasons)
        result = _with_progress(outputs, result, source, target)
        result = _with_batch_note(result, saved, source, target)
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
    old, new = _ranks_of(saved), _ranks_to_resume(target)
    is_deepspeed = target.format.framework.saves_beside_merged
    was_deepspeed = format_of(source).framework.saves_beside_merged
    reasons = {}
    for name in saved:
        if re.fullmatch(RNG_STATES, name) and new not in (None, old):
            reasons[name] = f"a rank's random state, and the ranks go from {old} to {new}"
        elif name in OPTIMIZERS:
            reasons[name] = _UNTAKEN
        elif name == SCALER and is_deepspeed and not was_deepspeed:
            reasons[name] = "torch's loss scaler, with which DeepSpeed would not start"
        elif _DEEPSPEEDS_SCRIPTS.fullmatch(name) and not target.has_format_of(source):
            reasons[name] = "a script for DeepSpeed's own files"
    return reasons


def _ranks_of(names: Iterable[str]) -> int:
    """Count the ranks of a run by their RNG files, since whole files do not record them."""
    return sum(re.fullmatch(RNG_STATES, name) is not None for name in names)


def _ranks_to_resume(target: Target) -> int | None:
    if target.mesh is not None:
        return target.mesh.fsdp * target.mesh.tp * target.mesh.pp
    like = run_of(target.like, target.reader)
    return (_ranks_of(like.listing) or None) if like else None


def _with_progress(
    outputs: dict[str, OutputFile], result: Checkpoint, source: Checkpoint, target: Target
) -> Checkpoint:
    """Put the schedule and the step in `outputs`. Without a schedule, FSDP loads no optimizer."""
    reader, saved = target.reader, schedule.saved_schedule(source, target.reader)
    step = (result.optimizer or read_torch_optimizer(result, reader)).step or 0
    is_kept = target.format.framework is format_of(source).framework and target.like is None
    if not (is_kept and saved.state):
        state = schedule.state_for(saved, groups_in(result, reader), step)
        if state != saved.state or SCHEDULER not in outputs:
            outputs[SCHEDULER] = torch_file(SCHEDULER, state)
    dropped = _without(result.log.dropped, [schedule.IN_DEEPSPEED])
    result = replace(result, log=result.log._replace(dropped=dropped))  # It lives on in that file.
    if not saved.state:
        result = result.warn(
            f"{source.folder} has no scheduler of the Trainer's, so the script's own goes on from "
            f"step {step:,}."
        )
    elif saved.is_deepspeeds and not target.format.framework.saves_beside_merged:
        result = result.warn(
            "The source has a scheduler of DeepSpeed's. The Trainer's goes on from the same step, "
            "with the script's learning_rate and lr_scheduler_type, whose curve may differ."
        )
    if STATE not in outputs:
        batch = _state_of(run_of(target.like, reader)).get("train_batch_size")
        state = {"global_step": step, "train_batch_size": batch}
        outputs[STATE] = OutputFile(STATE, json_bytes(state))
        result = result.note(f"The Trainer will resume after step {step:,}, and skip its batches")
    return result.with_traits(hf_trainer="resumes")


def _with_batch_note(
    result: Checkpoint, saved: Iterable[str], source: Checkpoint, target: Target
) -> Checkpoint:
    """Say how the data's position depends on the ranks. It is recorded only as a count of steps."""
    old, new = _ranks_of(saved), _ranks_to_resume(target)
    batch = _state_of(run_of(source, target.reader)).get("train_batch_size")
    if not old or new in (None, old) or type(batch) is not int:
        return result
    return result.note(
        f"The Trainer finds its place in the data by the step, so on {new} ranks keep the global "
        f"batch: {old} ranks x {batch} samples x the old gradient_accumulation_steps",
        f"transformers 4 takes a rank's batch from train_batch_size in {STATE}, and not from the "
        "script. To change it there, edit that too",
    )


def _state_of(run: Source | None) -> dict[str, Any]:
    with suppress(CheckpointError):
        return read_object(run.path(STATE), run.reader) if run else {}
    return {}
