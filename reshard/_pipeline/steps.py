"""The steps from a source to the checkpoint that is to be written, compared or shown."""

import logging
from collections.abc import Iterable

from reshard._core.checkpoint import Checkpoint
from reshard._core.collector import collector_paused
from reshard._core.text import escaped
from reshard._edits.casting import cast_weights
from reshard._edits.selection import select
from reshard._edits.template import fit_to_template
from reshard._formats.hf_trainer.groups import with_trainers_groups
from reshard._pipeline.architectures import correct_quantization
from reshard._pipeline.fine_tunes import compute_weights
from reshard._pipeline.goal import Job
from reshard._pipeline.name_tables import fit_to_server, leave_server
from reshard._pipeline.naming import rename
from reshard._pipeline.optimizer import export_optimizer, import_optimizer
from reshard._pipeline.precision import spare_fp32
from reshard._pipeline.rules import apply_rules

_LOG = logging.getLogger("reshard")


def apply_edits(job: Job) -> Checkpoint:
    """Describe the goal's tensors as expressions over the source's bytes."""
    goal = job.goal
    with collector_paused():
        checkpoint = select(job.source, goal.selection)
        checkpoint = import_optimizer(checkpoint, job)
        checkpoint = compute_weights(checkpoint, job)
        checkpoint = apply_rules(checkpoint, job)
        checkpoint = leave_server(checkpoint, job)
        checkpoint = correct_quantization(checkpoint, job)
        checkpoint = rename(checkpoint, job)
        checkpoint = fit_to_server(checkpoint, job)
        checkpoint = export_optimizer(checkpoint, job)
        if goal.target is not None and goal.target.is_for_hf_trainer:
            checkpoint = with_trainers_groups(checkpoint, job.source, goal.target)
        if goal.target is not None and (fit := goal.target.format.fit_to_trainer):
            checkpoint = fit(checkpoint, job.source, goal.target)
        checkpoint = spare_fp32(checkpoint, goal.casting.dtype, goal.reference)
        checkpoint = cast_weights(checkpoint, goal.casting)
        if (target := goal.target) and target.like and not target.format.fits_itself_to_like:
            checkpoint = fit_to_template(checkpoint, target.like, goal.selection.state)
    return checkpoint


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _LOG.warning("%s", escaped(warning))


def notes_of(checkpoint: Checkpoint) -> tuple[str, ...]:
    """List the notes for a report, with the config that was used."""
    config = checkpoint.config
    used = [f"Using the config {config.path}"] if config and config.path else []
    return (*checkpoint.log.notes, *used)
