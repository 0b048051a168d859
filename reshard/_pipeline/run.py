"""The last step: having an engine produce a job's files at its destination."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from xxhash import xxh3_128

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.collector import collector_paused
from reshard._core.errors import CheckpointError, DestinationError, UsageError, some_of
from reshard._core.output import OutputFile
from reshard._core.sizes import format_size
from reshard._core.version import VERSION
from reshard._edits.adapters import ADAPTER_CONFIG
from reshard._engine.assignments import produce
from reshard._engine.destination import Destination
from reshard._engine.ranks import RankGroup
from reshard._engine.ray_cluster import ray_cluster
from reshard._engine.staging import Stage, WriteJob
from reshard._formats.contract import Target, Written
from reshard._formats.folders.replacing import Result, Survey, check_single_file
from reshard._pipeline.progress import progress
from reshard._pipeline.request import Request
from reshard._storage import files
from reshard._storage.reader import Reader


class Outcome(NamedTuple):
    written: int = 0
    read_elsewhere: int = 0
    resumed: int = 0
    """Bytes that an earlier run had written."""
    warnings: Sequence[str] = ()
    replaced: Sequence[str] = ()
    """The files that were there, and that go or are written anew."""
    notes: Sequence[str] = ()


def run_job(
    written: Written,
    beside: Sequence[OutputFile],
    source: Checkpoint,
    path: str,
    request: Request,
    target: Target,
    planning_seconds: float,
) -> Outcome:
    """A dry run makes every check and writes nothing. It only warns of too little space.

    `beside` are the side files.
    """
    reader, settings = target.reader, request.settings
    if path.startswith("hf://"):
        raise UsageError("reshard only reads hf://. Write a folder, and upload that.")
    place = Destination(files.parent(path), target.file) if target.file else Destination(path)
    everything = [_with_permissions(output, reader) for output in (*beside, *written.files)]
    outputs = place.lacking(everything)
    place.check_names([output.name for output in outputs])
    sizes = {output.name: output.size for output in everything}
    result = Result(target.format, written.inner, place.lacking(written.files), sizes)
    folder = Survey(path, result, source.folder)
    repeated = () if target.file is None else _repeated_files(source, written.checkpoint)

    def survey(destination: Destination) -> Destination:
        if target.file is not None:
            warned = check_single_file(destination.folder, target.file, repeated)
            return replace(destination, warnings=warned)
        indexes, data, warnings = folder.replacement(destination.own, destination.has_switched)
        return replace(destination, old_indexes=indexes, old_data=data, warnings=warnings)

    order = WriteJob(
        outputs,
        place,
        survey,
        [*request.files, *_inputs(source, everything, reader)],
        settings.overwrite,
        settings.max_memory,
        settings.workers,
        settings.verify,
    )
    if settings.dry_run:
        outcome = _rehearse(order)
    else:
        with collector_paused():
            order = order._replace(outputs=[output.made() for output in outputs])
        action = "Merging" if target.merging else "Converting"
        outcome = carry_out(order, reader, request, action, planning_seconds)
    notes = list(outcome.notes)
    if outcome.replaced:
        notes.append(f"Replacing {some_of(outcome.replaced)} in {path}")
    if outcome.resumed:
        notes.append(f"Resumed after the {format_size(outcome.resumed)} of an earlier run")
    return outcome._replace(notes=notes)


def _repeated_files(source: Checkpoint, result: Checkpoint) -> set[str]:
    """Those of the source, if the result has all its weights under their names. Ties may go."""
    lost = [w for w in source.of_kind(Kind.WEIGHT) if w.name not in result.entries]
    kept = {w.content for w in source.of_kind(Kind.WEIGHT) if w.name in result.entries}
    if not all(weight.content in kept for weight in lost):
        return set()
    return {files.resolved(files.join(source.folder, name)) for name in source.source.files}


def _with_permissions(output: OutputFile, reader: Reader) -> OutputFile:
    """A copy gets those of its original, which the job now counts among its sources."""
    if output.copy_of is None:
        return output
    reader.size_of(output.copy_of)
    return replace(output, mode=files.permissions(output.copy_of))


def _inputs(source: Checkpoint, outputs: Sequence[OutputFile], reader: Reader) -> list[str]:
    """List the files that the same command would need again. The data of --like is not one."""
    return [
        *(files.join(source.folder, name) for name in source.source.files),
        *(output.copy_of for output in outputs if output.copy_of is not None),
        *(path for path in reader.sources.seen if files.basename(path) == ADAPTER_CONFIG),
        *filter(None, [source.config.path if source.config else None]),
    ]


def _rehearse(order: WriteJob) -> Outcome:
    stage = Stage(order)
    stage.check()
    warnings = list(stage.destination.warnings)
    try:
        stage.check_space()
    except DestinationError as lack:
        warnings.append(str(lack))
    return Outcome(warnings=warnings, replaced=stage.replaced)


def carry_out(
    order: WriteJob, reader: Reader, request: Request, action: str, planning_seconds: float = 0
) -> Outcome:
    sources, settings = list(reader.sources.seen), request.settings
    order = order._replace(
        fingerprint=_fingerprint(order.outputs, reader, request),
        source_identity=reader.sources.local_identity(),
    )
    stage, crew = Stage(order), None
    if settings.engine == "ranks":
        job = xxh3_128(f"{order.fingerprint} {reader.sources.sampled_content()}".encode())
        crew = RankGroup(stage, job.hexdigest(), planning_seconds)
    leads = crew is None or crew.rank == 0
    if not leads or not files.names_in(stage.root):
        stage.check()
    with ExitStack() as stack:
        cluster = stack.enter_context(ray_cluster(reader)) if settings.engine == "ray" else None
        if leads:
            stack.enter_context(stage.held())
        if crew is not None:
            stack.enter_context(crew.joined())
        phases = [(share, crew.own(share) if crew else share) for share in stage.shares()]
        left = sum(own.bytes_left() for _, own in phases)
        if not phases[0][0].is_sequential:
            reader.scratch.parent_folder = stage.folder
        stack.callback(reader.close)
        counts, is_publishing = list[int](), False
        with progress(action, left, settings.quiet or not leads) as show:

            def advance(count: int) -> None:
                counts.append(count)
                show(count)
                if crew is not None and not is_publishing:
                    crew.require_well()

            for number, (share, own) in enumerate(phases):
                # That is rank 0's work alone, and nothing that befalls another may undo it.
                is_publishing = stage.last_phase_publishes and share is phases[-1][0]
                with _source_watched(reader, sources):
                    if cluster is not None:
                        cluster.produce(own, advance)
                    else:
                        produce(own, reader, advance)
                if crew is not None and not is_publishing:
                    crew.meet(f"phase{number}")
                    crew.await_files(share)
                if leads:
                    stage.require_written(share)
        if leads:
            stage.publish()
        total = sum(file.size for _, own in phases for file, _ in own.outputs.values())
        return Outcome(
            sum(counts),
            cluster.bytes_read if cluster else 0,
            total - left,
            stage.destination.warnings,
            stage.replaced,
            stage.notes,
        )


@contextmanager
def _source_watched(reader: Reader, sources: list[str]) -> Iterator[None]:
    """A source that changed explains a damaged read, and spoils a good one."""
    try:
        yield
    except CheckpointError:
        reader.sources.require_unchanged(sources)
        raise
    reader.sources.require_unchanged(sources)


def _fingerprint(outputs: Sequence[OutputFile], reader: Reader, request: Request) -> str:
    hasher = xxh3_128(ascii((VERSION, request.identity, reader.sources.shared_identity())).encode())
    for output in outputs:
        names = [payload.name for payload in output.payloads]
        hasher.update(ascii((output.name, output.size, names)).encode())
        hasher.update(output.header)
        hasher.update(output.footer)
    return hasher.hexdigest()
