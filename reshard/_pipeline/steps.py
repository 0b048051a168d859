"""The steps from a source to the checkpoint that is to be written, compared or shown."""

from collections.abc import Iterable

from reshard._core.checkpoint import Checkpoint
from reshard._core.collector import collector_paused
from reshard._core.globs import GlobSet
from reshard._core.log import log_warning
from reshard._edits.casting import cast_weights
from reshard._edits.companions import (
    no_place,
    require_true_header,
    require_unchanged,
    with_companions,
)
from reshard._edits.quantization import QuantizedWeight, quantized_weights
from reshard._edits.selection import select
from reshard._formats.common.unreadable import settle_unreadable
from reshard._formats.registry import format_of
from reshard._layout.blocks import recorded_layout
from reshard._pipeline.architectures import correct_quantization
from reshard._pipeline.fine_tunes import compute_weights
from reshard._pipeline.goal import Job
from reshard._pipeline.name_tables import fit_to_server, leave_server
from reshard._pipeline.naming import rename
from reshard._pipeline.nested_towers import with_loadable_towers
from reshard._pipeline.optimizer import export_optimizer, import_optimizer
from reshard._pipeline.precision import spare_fp32
from reshard._pipeline.rules import apply_rules
from reshard._pipeline.turned_experts import with_loadable_experts


def apply_edits(job: Job) -> Checkpoint:
    """Describe the goal's tensors as expressions over the source's bytes."""
    return finish_edits(name_weights(job), job)


@collector_paused()
def name_weights(job: Job) -> Checkpoint:
    """Take the steps after which sources of any format have the same names and packing."""
    checkpoint = _select(job)
    checkpoint = import_optimizer(checkpoint, job)
    checkpoint = compute_weights(checkpoint, job)
    checkpoint = apply_rules(checkpoint, job)
    if job.goal.dequantize or checkpoint.model.tuned_files is not None:
        from reshard._pipeline.dequantized_models import stack_experts

        checkpoint = stack_experts(checkpoint, job)
    checkpoint = leave_server(checkpoint, job)
    checkpoint = correct_quantization(checkpoint, job)
    return rename(checkpoint, job)


@collector_paused()
def finish_edits(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Take the steps that fit named weights to the program that loads them."""
    goal = job.goal
    checkpoint = with_loadable_experts(checkpoint, job)
    checkpoint = with_loadable_towers(checkpoint, job)
    checkpoint = fit_to_server(checkpoint, job)
    checkpoint = export_optimizer(checkpoint, job)
    if goal.target is not None and goal.target.is_for_hf_trainer:
        from reshard._formats.hf_trainer.groups import with_trainers_groups

        checkpoint = with_trainers_groups(checkpoint, job.source, goal.target)
    if goal.target is not None and (fit := goal.target.format.fit_to_trainer):
        checkpoint = fit(checkpoint, job.source, goal.target)
    checkpoint = cast_to_goal(checkpoint, job)
    if goal.quantize:
        from reshard._pipeline.quantizing import quantize_weights  # Most jobs start sooner without.

        checkpoint = quantize_weights(checkpoint, job)
    if (target := goal.target) and target.like and not target.format.fits_itself_to_like:
        from reshard._edits.template import fit_to_template

        fitted = fit_to_template(checkpoint, target.like, goal.selection.state)
        require_unchanged(checkpoint, fitted, target.like)
        checkpoint = fitted
    if goal.target is not None:
        require_true_header(job.source, checkpoint, goal.target.format.has_header)
    return checkpoint


def cast_to_goal(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    goal = job.goal
    checkpoint = spare_fp32(checkpoint, goal.casting.dtype, goal.reference)
    return cast_weights(checkpoint, goal.casting, job.source if goal.has_rules else None)


def _select(job: Job) -> Checkpoint:
    """Take the goal's entries. What is written has each quantized weight whole, or not at all."""
    source, goal = job.source, job.goal
    if goal.target is None:
        selected = select(source, goal.selection)
        is_asked = goal.selection.is_state_asked
        return settle_unreadable(selected, source, goal.selection) if is_asked else selected
    spared = GlobSet(goal.dequantizing.keep)

    def is_dequantized(weight: QuantizedWeight) -> bool:
        return (
            goal.dequantize and bool(weight.decoder) and not spared.match(weight.codes, weight.name)
        )

    selected = select(source, with_companions(goal.selection, source, is_dequantized))
    selected = settle_unreadable(selected, source, goal.selection)
    if goal.target.format.has_zero_stages and not format_of(source).has_zero_stages:
        for weight in quantized_weights(selected).values():
            if not is_dequantized(weight):
                raise no_place(weight, "and ZeRO would keep its parts as trained fp32 weights")
    if format_of(source).needs_layout_file and source.source.ranks > 1:
        from reshard._edits.quantized_cuts import require_joined_alike

        require_joined_alike(selected, recorded_layout(selected).blocks)
    return selected


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log_warning(warning)


def notes_of(checkpoint: Checkpoint) -> tuple[str, ...]:
    """List the notes for a report, with the config that was used."""
    config = checkpoint.config
    used = [f"Using the config {config.path}"] if config and config.path else []
    return (*checkpoint.log.notes, *used)
