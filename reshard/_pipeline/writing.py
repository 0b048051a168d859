"""`merge` and `convert`, from top to bottom."""

import json
import shlex
import time
from functools import partial

from reshard._core.arguments import PathLike
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.collector import collector_paused, leave_to_exit
from reshard._core.errors import some_of
from reshard._core.output import OutputFile
from reshard._core.reports import Report
from reshard._edits.selection import require_tensors
from reshard._engine.launchers import speaks_for_job
from reshard._formats.common.headers import carry_header
from reshard._formats.common.side_state import with_side_state_file
from reshard._formats.common.side_tensors import is_average, side_containers, side_tensors
from reshard._formats.contract import Target, Written
from reshard._formats.folders.config_files import has_tokenizer
from reshard._formats.folders.side_files import note_copied_weights, side_files
from reshard._formats.hf_trainer.run_files import with_run_files
from reshard._formats.lightning import warn_unless_loadable
from reshard._formats.registry import format_of
from reshard._pipeline.destinations import note_folder, refuse_foreign_suffix
from reshard._pipeline.goal import Job
from reshard._pipeline.group_advice import note_other_groups, ways_to_groups
from reshard._pipeline.naming import require_model_folder
from reshard._pipeline.optimizer import with_named_template
from reshard._pipeline.placement import layout_for, warn_of_layout
from reshard._pipeline.remarks import remarks_on
from reshard._pipeline.request import Request
from reshard._pipeline.run import run_job
from reshard._pipeline.steps import apply_edits, log_warnings, notes_of
from reshard._storage import files, stores
from reshard._storage.reader import Reader


def write_checkpoint(src: PathLike, dst: PathLike, request: Request, merging: bool) -> Report:
    started, destination = time.perf_counter(), files.normalized(dst)
    refuse_foreign_suffix(destination)
    with Reader() as reader:
        job = plan_job(request.open(src, reader), destination, request, reader, merging)
        return write_result(apply_edits(job), job, destination, request, started)


def plan_job(
    source: Checkpoint, destination: str, request: Request, reader: Reader, merging: bool
) -> Job:
    """Decide what is to be made of an opened source."""
    source = request.with_state_to_write(source, destination, reader, merging)
    source.require_sound()
    target = request.target(source, destination, reader, merging)
    if request.takes_state(target.default_state) and not target.format.is_plain:
        from reshard._formats.hf_trainer.opening import with_adapter_names

        source = with_adapter_names(source, reader)
    source = request.name_state(source, reader, target.default_state, target)
    target = with_named_template(target, source)
    job = request.decide(source, reader, target.default_state, target)
    return job._replace(opened=job.opened or source)


def write_result(
    checkpoint: Checkpoint, job: Job, destination: str, request: Request, started: float
) -> Report:
    """Write the edited checkpoint of a job that began at `started`, by `time.perf_counter`."""
    target, reader = job.goal.target, job.reader
    assert target is not None and job.opened is not None
    written, beside = _describe_files(checkpoint, job, target, destination)
    loading, warnings = _how_to_load(written, beside, target, destination)
    written = written._replace(checkpoint=written.checkpoint.warn(*warnings))
    speaks = speaks_for_job(request.settings.engine)
    log_warnings(written.checkpoint.log.warnings if speaks else ())
    planning = time.perf_counter() - started
    used = job.source.source  # With any side state, and the other sources.
    source = job.opened.with_source(files=used.files, others=used.others)
    outcome = run_job(written, beside, source, destination, request, target, planning)
    log_warnings(outcome.warnings if speaks else ())
    leave_to_exit(source, written)
    result = written.checkpoint.note(*outcome.notes).warn(*outcome.warnings)
    return Report(
        format=target.format.name,
        destination=destination,
        tensors=len(result.tensors()),
        bytes_read=reader.bytes_read + outcome.read_elsewhere,
        bytes_written=outcome.written,
        seconds=time.perf_counter() - started,
        files={file.name: file.size for file in (*beside, *written.files)},
        dropped=dict(result.log.dropped),
        renamed={new: old for new, old in result.log.origins.items() if new in result.entries},
        notes=notes_of(result),
        warnings=(*stores.warnings(), *result.log.warnings),
        dry_run=request.settings.dry_run,
        replaced=tuple(outcome.replaced),
        loading=tuple(loading),
        largest_error=outcome.largest_error._asdict() if outcome.largest_error else None,
    )


@collector_paused()
def _describe_files(
    checkpoint: Checkpoint, job: Job, target: Target, destination: str
) -> tuple[Written, list[OutputFile]]:
    """Place the tensors, and lay out the checkpoint's files and the side files. No data moves."""
    selection = job.goal.selection
    require_tensors(checkpoint, selection.state, partial(ways_to_groups, job.source))
    require_model_folder(checkpoint, target, job)
    checkpoint = _note_format_of_like(checkpoint, target)
    target = target._replace(layout=layout_for(checkpoint, target))
    header, lost_header = carry_header(
        job.source, checkpoint, target.format.has_header, target.merging
    )
    target = target._replace(remarks=_remarks_text(checkpoint, job, target), header=header)
    assert target.format.write is not None
    written = target.format.write(warn_of_layout(checkpoint, target), target)
    require_tensors(written.checkpoint, selection.state)
    (beside, left_out), result = with_run_files(
        side_files(written, job.source, target), written, job.source, target
    )
    result, side_state = with_side_state_file(result, job.source, target, selection)
    result = note_folder(warn_unless_loadable(result, job.source, target), target)
    result = note_other_groups(result, job.source, selection)
    beside += side_state
    learned = [*side_tensors(job.source), *side_tensors(checkpoint)]
    result = _warn_of_side_tensors(result, learned, job)
    result = note_copied_weights(result, beside, target, job.is_mean)
    left_out |= {} if written.has_own_headers else lost_header
    return written._replace(checkpoint=result.without(left_out)), beside


def _note_format_of_like(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Point to --to, where --like alone stands for another format than its own."""
    own = format_of(target.like) if target.like else target.format
    if own is target.format or own.write is None or target.is_format_asked:
        return checkpoint
    return checkpoint.note(
        f"--like alone gives {target.format.name}. Add --to {own.name} for files like those"
    )


def _how_to_load(
    written: Written, beside: list[OutputFile], target: Target, destination: str
) -> tuple[list[str], list[str]]:
    """Add the traits that every result has, and say which releases load it, with any warnings."""
    usual = () if target.merging else target.format.consumers
    if not usual and not target.consumers.releases:
        return [], []
    output = "merged" if target.format.is_merged else "folder"
    result = written.checkpoint.with_traits(
        output="file" if target.file else output,
        state="all" if written.checkpoint.of_kind(Kind.OPTIMIZER) else "model",
        tokenizer="present" if has_tokenizer(beside) else "absent",
        template=[target.like.folder] if target.like else [],
        destination=shlex.quote(destination),
        destination_string=json.dumps(destination, ensure_ascii=False),  # As Python spells it.
        full_path=shlex.quote(files.absolute(destination)),
        full_path_string=json.dumps(files.absolute(destination), ensure_ascii=False),
    )
    from reshard._consumers.loading import how_to_load

    return how_to_load(result.log.traits, target.consumers, usual)


def _remarks_text(checkpoint: Checkpoint, job: Job, target: Target) -> str:
    kind, blocks = target.format, target.layout.blocks
    if kind.needs_own_names:
        return ""
    remarks = remarks_on(checkpoint, job, kind.naming, lambda e: (b.box for b in blocks(e)))
    if kind.is_flat:
        remarks = remarks._replace(side_tensors=side_containers(checkpoint))
    return remarks.text()


def _warn_of_side_tensors(result: Checkpoint, learned: list[Entry], job: Job) -> Checkpoint:
    """Warn of those that the user did not leave out, since they may be a part of the model."""
    selection = job.goal.selection
    lost = {
        entry.name: None
        for entry in learned
        if entry.name in result.log.dropped and not is_average(entry)
        if selection.includes(entry.name) and not selection.excludes(entry.name, entry.parameter)
    }
    if not lost or (selection.is_state_asked and selection.state != "all"):
        return result
    advice = " --state all takes them along." if selection.state != "all" else ""
    if job.is_mean:
        advice = " A job that names only them in --include gives their means."
    return result.warn(
        f"{result.path} has tensors beside the model, which the result lacks: "
        f"{some_of(lost, 8)}.{advice}"
    )
