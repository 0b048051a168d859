"""Where the Trainer goes on: its schedule, its step and its place in the data."""

import json
import re
from dataclasses import replace
from typing import Any

from reshard._containers.json_files import json_bytes, read_object
from reshard._containers.torch_load import load_torch
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError
from reshard._core.output import OutputFile
from reshard._formats.common.param_groups import read_torch_optimizer
from reshard._formats.contract import Source, Target
from reshard._formats.hf_trainer import schedule
from reshard._formats.hf_trainer.groups import groups_in
from reshard._formats.hf_trainer.runs import (
    RNG_STATES,
    SCHEDULER,
    STATE,
    holds,
    ranks_of,
    ranks_to_resume,
    run_of,
)
from reshard._formats.registry import format_of
from reshard._storage import files
from reshard._storage.reader import Reader

_Files = dict[str, OutputFile]
_STEP, _BATCH, _BEST = "global_step", "train_batch_size", "best_model_checkpoint"
_OF_SCRIPT = {_BATCH, "logging_steps", "eval_steps", "save_steps", "stateful_callbacks"}
"""A resumed Trainer takes these from its state and not from its script, or fails without them."""
_LIKE_HELPS = "--like a whole checkpoint of the script gives a new one at the optimizer's step."


def with_progress(
    outputs: _Files, result: Checkpoint, source: Checkpoint, target: Target
) -> Checkpoint:
    """Put the schedule and the Trainer's state in `outputs`, where copies of them will not do."""
    step = (result.optimizer or read_torch_optimizer(result, target.reader)).step or 0
    faults = []
    for add_file in (_with_schedule, _with_state):
        try:
            result = add_file(outputs, result, source, target, step)
        except CheckpointError as error:
            faults.append(str(error))
    faults += _rng_faults(outputs, target.reader)
    # The tensors are sound without these files, and other programs than the Trainer load them.
    warnings = (f"The Trainer will not resume from the result: {fault}" for fault in faults)
    return result.warn(*warnings) if faults else result.with_traits(hf_trainer="resumes")


def _with_state(
    outputs: _Files, result: Checkpoint, source: Checkpoint, target: Target, step: int
) -> Checkpoint:
    run, like = (run_of(side, target.reader) for side in (source, target.like))
    if run is not None and holds(run, STATE):
        state = _checked_state(run, f" If it is deleted, {_LIKE_HELPS}")
        if not _is_plain_utf8(run.path(STATE)):  # The Trainer reads no other.
            outputs[STATE] = OutputFile(STATE, json_bytes(state))
        return _warn_of_best(_with_batch_note(result, state, run, target), state, source, target)
    if like is None or not holds(like, STATE):
        missing = run.path(STATE) if run else STATE
        raise CheckpointError(f"{missing} is missing. If it is lost, {_LIKE_HELPS}")
    settings = {key: value for key, value in _checked_state(like).items() if key in _OF_SCRIPT}
    outputs[STATE] = OutputFile(STATE, json_bytes({_STEP: step, **settings}))
    return result.note(
        f"The Trainer will resume after step {step:,}, and skip its batches. The batch size, "
        f"the intervals and the callbacks are those of {like.path(STATE)}"
    )


def _rng_faults(outputs: _Files, reader: Reader) -> list[str]:
    try:
        for name, file in outputs.items():
            if file.copy_of and re.fullmatch(RNG_STATES, name):
                load_torch(reader.open(file.copy_of))
    except CheckpointError as error:
        return [f"{error} It resumes if all rng_state files are deleted."]
    return []


def _with_schedule(
    outputs: _Files, result: Checkpoint, source: Checkpoint, target: Target, step: int
) -> Checkpoint:
    """Give the result a scheduler's file, without which FSDP loads no optimizer."""
    from reshard._containers.torch_save import torch_file

    saved = schedule.saved_schedule(source, target.reader)
    if saved.damage:
        raise CheckpointError(f"{saved.damage} If it is deleted, the script's own goes on.")
    is_kept = target.format.framework is format_of(source).framework and target.like is None
    if not (is_kept and saved.state):
        state = schedule.state_for(saved, groups_in(result, target.reader), step)
        if state != saved.state or SCHEDULER not in outputs:
            outputs[SCHEDULER] = torch_file(SCHEDULER, state)
    dropped = dict(result.log.dropped)
    dropped.pop(schedule.IN_DEEPSPEED, None)  # It lives on in that file.
    result = replace(result, log=result.log._replace(dropped=dropped))
    if not saved.state:
        return result.warn(
            f"{source.folder} has no scheduler of the Trainer's, so the script's own goes on from "
            f"step {step:,}."
        )
    if saved.is_deepspeeds and not _takes_deepspeeds_scheduler(target):
        return result.warn(
            "The source has a scheduler of DeepSpeed's. The Trainer's goes on from the same step, "
            "with the script's learning_rate and lr_scheduler_type, whose curve may differ."
        )
    return result


def _takes_deepspeeds_scheduler(target: Target) -> bool:
    if target.like is None:
        return target.format.framework.saves_beside_merged
    return schedule.Schedule(schedule.value_in(target.like, schedule.IN_DEEPSPEED)).is_deepspeeds


def _checked_state(run: Source, advice: str = "") -> dict[str, Any]:
    try:
        state = read_object(run.path(STATE), run.reader)
    except CheckpointError as error:
        raise CheckpointError(f"{error}{advice}") from error
    if type(state.get(_STEP)) is not int:
        raise CheckpointError(f"{run.path(STATE)} has no integer as {_STEP}.{advice}")
    return state


def _is_plain_utf8(path: str) -> bool:
    return json.detect_encoding(files.small_content(path, 4)) == "utf-8"


def _with_batch_note(
    result: Checkpoint, state: dict[str, Any], run: Source, target: Target
) -> Checkpoint:
    """Say how the data's position depends on the ranks. It is recorded only as a count of steps."""
    old, new, batch = ranks_of(run), ranks_to_resume(target), state.get(_BATCH)
    if not old or new in (None, old) or type(batch) is not int:
        return result
    return result.note(
        f"The Trainer finds its place in the data by the step, so on {new} ranks keep the global "
        f"batch: {old} ranks x {batch} samples x the old gradient_accumulation_steps",
        f"transformers 4 takes a rank's batch from {_BATCH} in {STATE}, and not from the "
        "script. To change it there, edit that too",
    )


def _warn_of_best(
    result: Checkpoint, state: dict[str, Any], source: Checkpoint, target: Target
) -> Checkpoint:
    """Warn of an earlier checkpoint that the run would fail to load after its last step."""
    loads_anywhere = target.has_format_of(source) and not target.format.has_zero_stages
    if not state.get(_BEST) or loads_anywhere:
        return result
    return result.warn(
        f"{STATE} names {state[_BEST]} as the best checkpoint, which load_best_model_at_end loads "
        "after the last step. Convert it in the same way, and put the result in its place."
    )
