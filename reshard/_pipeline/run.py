"""The last step: having an engine produce a job's files at its destination."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from xxhash import xxh3_128

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.collector import collector_paused
from reshard._core.errors import (
    CheckpointError,
    DestinationError,
    UsageError,
    VerificationError,
    some_of,
)
from reshard._core.output import STAGING, OutputFile
from reshard._core.sizes import format_size
from reshard._core.version import VERSION
from reshard._edits.adapters.settings import ADAPTER_CONFIG
from reshard._engine.destination import Destination
from reshard._engine.staging import Stage, WriteJob
from reshard._formats.contract import Target, Written
from reshard._pipeline.request import Request
from reshard._storage import files, stores
from reshard._storage.reader import Reader
from reshard._storage.sources import folders_to_list

if TYPE_CHECKING:
    from reshard._core.arithmetic.quantizing import RoundingError
    from reshard._engine.assignments import Assignment
    from reshard._engine.ray_cluster import Cluster
    from reshard._engine.threads import Advance
    from reshard._formats.folders.replacing import Survey


class Outcome(NamedTuple):
    written: int = 0
    read_elsewhere: int = 0
    resumed: int = 0
    """Bytes that an earlier run had written."""
    warnings: Sequence[str] = ()
    replaced: Sequence[str] = ()
    """The files that were there, and that go or are written anew."""
    notes: Sequence[str] = ()
    largest_error: "RoundingError | None" = None


def run_job(
    written: Written,
    beside: Sequence[OutputFile],
    source: Checkpoint,
    path: str,
    request: Request,
    target: Target,
    planning_seconds: float,
) -> Outcome:
    """Write and publish a checkpoint's files, and the side files `beside` them."""
    reader, settings = target.reader, request.settings
    if path.startswith("hf://"):
        raise UsageError("reshard only reads hf://. Write a folder, and upload that.")
    place = Destination(files.parent(path), target.file) if target.file else Destination(path)
    everything = [_with_permissions(output, reader) for output in (*beside, *written.files)]
    outputs = place.lacking(everything)
    place.check_names([output.name for output in outputs])
    sizes = {output.name: output.size for output in everything}
    checkpoint_files = place.lacking(written.files)
    repeated = () if target.file is None else _repeated_files(source, written.checkpoint)

    @cache
    def folder() -> "Survey":
        from reshard._formats.folders.replacing import Result, Survey

        result = Result(target.format, written.inner, checkpoint_files, sizes)
        return Survey(path, result, [own.folder for own in (source.source, *source.source.others)])

    def survey(destination: Destination) -> Destination:
        if target.file is not None:
            from reshard._formats.folders.replacing import check_single_file

            warned = check_single_file(destination.folder, target.file, repeated)
            return destination._replace(warnings=warned)
        if _holds_nothing(path):
            return destination
        indexes, data, warnings = folder().replacement(destination.own, destination.has_switched)
        return destination._replace(old_indexes=indexes, old_data=data, warnings=warnings)

    inputs = [*request.files, *_inputs(source, everything, reader)]
    job = WriteJob(outputs, place, settings, inputs, survey)
    if settings.dry_run:
        outcome = _dry_run(job)
    else:
        with collector_paused():
            job = job._replace(outputs=[output.lay_out() for output in outputs])
        action = "Merging" if target.merging else "Converting"
        outcome = Execution(job, reader, request, planning_seconds).run(action)
    notes = list(outcome.notes)
    if outcome.replaced:
        notes.append(f"Replacing {some_of(outcome.replaced)} in {path}")
    if outcome.resumed:
        notes.append(f"Resumed after the {format_size(outcome.resumed)} of an earlier run")
    return outcome._replace(notes=notes)


def _holds_nothing(folder: str) -> bool:
    return not files.is_folder(folder) or files.listing(folder).keys() <= {STAGING}


def _repeated_files(source: Checkpoint, result: Checkpoint) -> set[str]:
    """List the source's files if the result has all its weights by name. Ties may go."""
    lost = [w for w in source.of_kind(Kind.WEIGHT) if w.name not in result.entries]
    kept = {w.content for w in source.of_kind(Kind.WEIGHT) if w.name in result.entries}
    if source.source.others or not all(weight.content in kept for weight in lost):
        return set()
    return {files.resolved(files.join(source.folder, name)) for name in source.source.files}


def _with_permissions(output: OutputFile, reader: Reader) -> OutputFile:
    """Give a copy the permissions of its original, which now counts among the job's sources."""
    if output.copy_of is None:
        return output
    reader.size_of(output.copy_of)
    return replace(output, mode=files.permissions(output.copy_of))


def _inputs(source: Checkpoint, outputs: Sequence[OutputFile], reader: Reader) -> list[str]:
    """List the files that the same command would need again. The data of --like is not one."""
    sources = source.source, *source.source.others
    return [
        *(files.join(own.folder, name) for own in sources for name in own.files),
        *(output.copy_of for output in outputs if output.copy_of is not None),
        *(path for path in reader.sources.seen if files.basename(path) == ADAPTER_CONFIG),
        *filter(None, [source.config.path if source.config else None]),
    ]


def _dry_run(job: WriteJob) -> Outcome:
    """Make every check and write nothing. Too little space is only a warning."""
    stage = Stage(job)
    stage.check()
    warnings = list(stage.destination.warnings)
    try:
        stage.check_space()
    except DestinationError as lack:
        warnings.append(str(lack))
    return Outcome(warnings=warnings, replaced=stage.replaced)


class Execution:
    """This process's part in writing and publishing a job, on any engine."""

    def __init__(
        self, job: WriteJob, reader: Reader, request: Request, planning_seconds: float = 0
    ) -> None:
        self._reader, self._settings, sources = reader, job.settings, reader.sources
        self._sources = list(sources.seen)
        fingerprint = _fingerprint(job.outputs, reader, request)
        job = job._replace(fingerprint=fingerprint, source_identity=sources.local_identity())
        self._stage, self._group = Stage(job), None
        if job.settings.engine == "ranks":
            from reshard._engine.ranks import RankGroup

            digest = xxh3_128(f"{fingerprint} {sources.sampled_content()}".encode()).hexdigest()
            self._group = RankGroup(self._stage, digest, planning_seconds)
        self._held = self._group.holding if self._group else self._stage.held
        self._leads = self._group is None or self._group.rank == 0
        self._cluster: Cluster | None = None
        self._counts: list[int] = []
        self._warnings: list[str] = []

    def run(self, action: str) -> Outcome:
        from reshard._pipeline.progress import progress

        stage, group = self._stage, self._group
        if self._leads:
            stage.check_if_untouched()
        else:
            stage.check()
        with ExitStack() as stack:
            if self._settings.engine == "ray":
                from reshard._engine.ray_cluster import ray_cluster

                self._cluster = stack.enter_context(ray_cluster(self._reader))
            if self._leads:
                stack.enter_context(self._held())
            if group is not None:
                stack.enter_context(group.joined())
            phases = stage.assignments()
            own = list(map(group.own_part, phases)) if group else phases
            left = sum(part.bytes_left() for part in own)
            if not phases[0].is_sequential:
                self._reader.scratch.parent_folder = stage.folder
            stack.callback(self._reader.close)
            with progress(action, left, self._settings.quiet or not self._leads) as show:
                for number, part in enumerate(own):
                    self._run_phase(phases, number, part, show)
            error = stage.largest_error() if self._leads else None
            if self._leads:
                stage.publish()
            resumed = sum(sum(part.sizes.values()) for part in own) - left
            written, read = sum(self._counts), self._cluster.bytes_read if self._cluster else 0
            warnings = [*stage.destination.warnings, *self._warnings]
            return Outcome(written, read, resumed, warnings, stage.replaced, stage.notes, error)

    def _run_phase(
        self, phases: "Sequence[Assignment]", number: int, own: "Assignment", show: "Advance"
    ) -> None:
        from reshard._engine.production import produce  # A dry run does without the engine.

        if not own.outputs and not own.is_staged and self._group is None:
            return  # A phase with files makes the same checks.
        # Publishing is rank 0's work alone, and nothing that befalls another may undo it.
        publishes = number == len(phases) - 1 and not own.is_staged
        group = None if publishes else self._group

        def advance(count: int) -> None:
            self._counts.append(count)
            show(count)
            if self._leads:
                self._stage.notice_takeover()
            if group is not None:
                group.raise_if_failed()

        try:
            if self._cluster is not None:
                self._cluster.produce(own, advance)
            else:
                produce(own, self._reader, advance)
        except CheckpointError:  # A source that changed explains a damaged read.
            self._reader.sources.require_unchanged(self._sources)
            raise
        folders = [*folders_to_list(self._sources), *self._stage.own_folders()]
        with stores.at_a_glance(folders if self._group is None else []):
            self._reader.sources.require_unchanged(self._sources)
            if group is not None:
                group.end_phase(number, phases[number])
            if self._leads:
                self._stage.require_written(phases[number])
        if self._leads and self._settings.verify:
            self._require_loadable(phases[number])

    def _require_loadable(self, phase: "Assignment") -> None:
        from reshard._containers.safetensors_library import open_with_library

        verdict = open_with_library((phase.outputs[n].name, p) for n, p in phase.paths.items())
        if verdict.refusals:
            raise VerificationError(f"--verify: {verdict.refusals[0]} Nothing was published.")
        self._warnings += verdict.warnings


def _fingerprint(outputs: Sequence[OutputFile], reader: Reader, request: Request) -> str:
    hasher = xxh3_128(ascii((VERSION, request.identity, reader.sources.shared_identity())).encode())
    for output in outputs:
        names = [payload.name for payload in output.payloads]
        hasher.update(ascii((output.name, output.size, names)).encode())
        hasher.update(output.header)
        hasher.update(output.footer)
    return hasher.hexdigest()
