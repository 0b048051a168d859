"""`verify`, from top to bottom."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from reshard._containers.safetensors_library import Verdict, open_with_library
from reshard._core.arguments import PathLike
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import CheckpointError, DestinationError, Error
from reshard._core.reports import VerifyReport
from reshard._formats.contract import StateUse
from reshard._formats.hf_trainer.opening import with_adapter_names
from reshard._formats.hf_trainer.runs import unread_optimizers
from reshard._pipeline.architectures import without_stale
from reshard._pipeline.goal import Job
from reshard._pipeline.naming import with_named_layers
from reshard._pipeline.optimizer import name_state, rounding_check
from reshard._pipeline.progress import progress
from reshard._pipeline.remarks import remarks_on
from reshard._pipeline.request import Request
from reshard._pipeline.steps import apply_edits, log_warnings, notes_of
from reshard._storage import files, links, stores, writing
from reshard._storage.reader import Reader
from reshard._verify.audit import audit, bytes_to_read
from reshard._verify.config_check import check_config
from reshard._verify.differences import find_differences
from reshard._verify.digests import digest_file, is_digest_file, read_digests, recorded_boxes
from reshard._verify.sides import shared_state, sides_of


def verify_checkpoint(
    src: PathLike, other: PathLike | None, save: PathLike | None, request: Request
) -> VerifyReport:
    started = time.perf_counter()
    with Reader() as reader:
        try:
            source = request.open(src, reader)
            reference = None if other is None else _open_other(other, request, reader)
            source, reference = _with_training_state(source, reference, request, reader)
            source, reference = _with_named_state(source, reference, request, reader)
        except CheckpointError as error:
            if files.info(files.normalized(src)) is None:
                raise
            report = VerifyReport(False, (str(error),), {}, {}, (), (), 0, 0)
        else:
            if save is not None:
                _require_savable(files.normalized(save), request.settings.overwrite, reader)
            state = "all"
            if reference is not None:
                source = source.with_model(config=source.config or reference.config)
                if request.gives_merged_names:
                    reference = _with_layers_named_like(reference, source)
                reference = without_stale(reference, source)
                state = shared_state(source, reference)
            report = _verify(request.decide(source, reader, state, reference=reference), save)
        return replace(report, bytes_read=reader.bytes_read, seconds=time.perf_counter() - started)


def _verify(job: Job, save: PathLike | None) -> VerifyReport:
    """Read and compare the tensors. The report still lacks its bytes and seconds."""
    reference, engine = job.goal.reference, job.settings.local_engine(job.reader)
    sides, not_compared = sides_of(job, reference) if reference else ([apply_edits(job)], {})
    opened = [job.source, reference] if reference else [job.source]
    with progress("Verifying", sum(map(bytes_to_read, sides)), job.settings.quiet) as advance:
        audits = [audit(*pair, engine, advance) for pair in zip(sides, opened, strict=True)]
    digests, problems, warnings = zip(*audits, strict=True)
    verdict = _verdict_of_library(opened)
    damage = tuple(dict.fromkeys(chain(*problems, verdict.refusals)))
    differences = find_differences(sides, digests, engine) if reference else {}
    job.reader.sources.require_unchanged(job.reader.sources.seen)
    if not damage and not differences and not digests[0]:
        damage = (f"Found no weights or optimizer state to verify in {job.source.folder}.",)
    result = check_config(sides[0], job).warn(*chain(*warnings), *verdict.warnings)
    if save is not None and damage:
        result = result.warn(f"{save} was not written, since it would vouch for damage.")
    elif save is not None:
        boxes = partial(recorded_boxes, result)
        remarks = remarks_on(result, job, result.model.usual_naming, boxes)
        writing.replace_file(files.normalized(save), digest_file(result, digests[0], remarks))
    warned = tuple(dict.fromkeys(result.log.warnings))
    log_warnings(warned)
    return VerifyReport(
        ok=not damage and not differences,
        problems=damage,
        differences=differences,
        digests=digests[0],
        notes=notes_of(result),
        warnings=(*stores.warnings(), *warned),
        bytes_read=0,
        seconds=0,
        not_compared={name: why for name, why in not_compared.items() if name not in differences},
    )


def _verdict_of_library(opened: list[Checkpoint]) -> Verdict:
    """Have safetensors open the files of each side that has no damage to explain a refusal.

    Beside OTHER, a refusal of SRC is a warning: `verify A B` passes after `merge A B` mends A.
    """
    refusals, warnings = list[str](), list[str]()
    for side in opened:
        names = () if side.source.problems else side.source.files
        paths = [files.join(side.folder, name) for name in names]
        verdict = open_with_library(zip(paths, paths, strict=True))
        (refusals if side is opened[-1] else warnings).extend(verdict.refusals)
        warnings += verdict.warnings
    return Verdict(refusals, warnings)


def _with_training_state(
    source: Checkpoint, other: Checkpoint | None, request: Request, reader: Reader
) -> tuple[Checkpoint, Checkpoint | None]:
    """Open the state beside the Trainer's models, unless only weights will be compared."""
    if other is None:
        return request.with_training_state(source, reader), None
    states = (s.of_kind(Kind.OPTIMIZER) or unread_optimizers(s, reader) for s in (source, other))
    if not (request.is_state_asked or all(states)):
        return source, other
    whole = request.with_training_state(source, reader)
    other_whole = request.with_training_state(other, reader) if other.source.files else other
    is_sound = not (whole.source.problems or other_whole.source.problems)
    if is_sound and not request.is_state_asked and shared_state(whole, other_whole) == "model":
        return source, other
    live, other_live = (with_adapter_names(side, reader) for side in (whole, other_whole))
    if _shared_weights(live, other_live) > _shared_weights(whole, other_whole):
        return live, other_live
    return whole, other_whole


def _shared_weights(one: Checkpoint, other: Checkpoint) -> int:
    return len(one.weight_shapes().keys() & other.weight_shapes().keys())


def _with_named_state(
    source: Checkpoint, other: Checkpoint | None, request: Request, reader: Reader
) -> tuple[Checkpoint, Checkpoint | None]:
    """Name the optimizer state of both sides, unless OTHER knows it only under its stored keys."""
    if other is None:
        return request.name_state(source, reader, "all"), None
    state = "all" if all(side.of_kind(Kind.OPTIMIZER) for side in (source, other)) else "model"
    if request.takes_state(state):
        other = name_state(other, StateUse(reader, rounding_check(request.settings, reader)))
        if any(entry.name in other.entries for entry in source.of_kind(Kind.OPTIMIZER)):
            return source, other
    return request.name_state(source, reader, state), other


def _with_layers_named_like(other: Checkpoint, source: Checkpoint) -> Checkpoint:
    """Name OTHER's numbered layers if SRC has none of those names, since no naming gives them."""
    if other.model.has_numbered_layers and source.entries.keys().isdisjoint(other.weight_shapes()):
        with suppress(Error):
            configured = other.with_model(config=other.config or source.config)
            return with_named_layers(configured, configured)
    return other


def _open_other(other: PathLike, request: Request, reader: Reader) -> Checkpoint:
    path = files.normalized(other)
    if is_digest_file(path, reader):
        return read_digests(path, reader)
    return request.open_other(path, reader)


def _require_savable(path: str, overwrite: bool, reader: Reader) -> None:
    if files.info(path) is None:
        return
    being_read = links.places_leading_to(reader.sources.seen)
    if files.is_folder(path) or links.place_of(path) in being_read:
        raise DestinationError(f"--save {path} is a folder, or a file that is being verified.")
    if not overwrite:
        raise DestinationError(f"{path} exists. Pass --overwrite to replace it.")
