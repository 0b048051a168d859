"""Having an engine produce a job's files at its destination."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import NamedTuple

from xxhash import xxh3_128

from reshard._api.options import Options
from reshard._api.progress import progress
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError, DestinationError, UsageError
from reshard._core.output import OutputFile
from reshard._core.version import VERSION
from reshard._edits.adapters import ADAPTER_CONFIG
from reshard._engine.destination import Destination
from reshard._engine.ranks import Crew
from reshard._engine.ray_cluster import ray_cluster
from reshard._engine.share import produce
from reshard._engine.staging import Order, Stage
from reshard._formats.contract import Source, Target, Written
from reshard._formats.side_files import files_to_replace
from reshard._storage import files
from reshard._storage.reader import Reader

_NO_BEARING_ON_BYTES = (
    "max_memory",
    "workers",
    "engine",
    "verify",
    "dry_run",
    "overwrite",
    "quiet",
)


class Delivered(NamedTuple):
    written: int = 0
    read_elsewhere: int = 0
    resumed: int = 0
    """Bytes that an earlier run had written."""
    warnings: tuple[str, ...] = ()
    replaced: Sequence[str] = ()
    """The files of the checkpoint that was there."""


def deliver(
    written: Written,
    source: Checkpoint,
    path: str,
    options: Options,
    target: Target,
    planning_seconds: float,
) -> Delivered:
    """A dry run makes every check and writes nothing. It only warns of too little space."""
    reader = target.reader
    if path.startswith("hf://"):
        raise UsageError("reshard only reads hf://. Write a folder, and upload that.")

    def survey() -> Destination:
        if target.file is not None:
            return Destination(files.parent(path), target.file)
        if not files.is_folder(path):
            return Destination(path)
        with Reader() as other:
            return Destination(
                path, None, *files_to_replace(Source(path, other), written.inner, source.folder)
            )

    outputs = Destination(files.parent(path) if target.file else path).lacking(written.files)
    copied = [output.copy_of for output in written.files if output.copy_of is not None]
    protected = [*(files.join(source.folder, name) for name in source.files), *copied]
    protected += [source.config.path] if source.config and source.config.path else []
    protected += [name for name in reader.seen if files.basename(name) == ADAPTER_CONFIG]
    for name in copied:
        reader.size_of(name)
    order = Order(
        outputs,
        survey,
        protected,
        "",
        options.overwrite,
        options.max_memory,
        options.workers,
        options.verify,
    )
    if options.dry_run:
        stage = Stage(order._replace(fingerprint="plan"))
        stage.check()
        try:
            stage.check_space()
        except DestinationError as lack:
            return Delivered(warnings=(str(lack),), replaced=stage.destination.old_files)
        return Delivered(replaced=stage.destination.old_files)
    order = order._replace(outputs=[output.made() for output in outputs])
    action = "Merging" if target.merging else "Converting"
    return carry_out(order, reader, options, action, planning_seconds)


def carry_out(
    order: Order, reader: Reader, options: Options, action: str, planning_seconds: float = 0
) -> Delivered:
    sources = list(reader.seen)
    order = order._replace(fingerprint=_fingerprint(order.outputs, reader, options))
    stage = Stage(order)
    crew = Crew(stage, order.fingerprint, planning_seconds) if options.engine == "ranks" else None
    leads = crew is None or crew.rank == 0
    if not leads or not files.names_in(stage.root):
        stage.check()
    with ExitStack() as stack:
        cluster = stack.enter_context(ray_cluster(reader)) if options.engine == "ray" else None
        if leads:
            stack.enter_context(stage.held())
        if crew is not None:
            stack.enter_context(crew.joined())
        if not leads:
            stage.probe()
        phases = [(share, crew.own(share) if crew else share) for share in stage.shares()]
        left = sum(own.bytes_left() for _, own in phases)
        if not phases[0][0].is_sequential:
            reader.scratch.parent_folder = stage.folder
        stack.callback(reader.close)
        counts, is_publishing = list[int](), False
        with progress(action, left, options.quiet or not leads) as show:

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
        replaced = stage.destination.old_files
        if leads:
            stage.publish()
        total = sum(file.size for _, own in phases for file, _ in own.outputs.values())
        return Delivered(
            sum(counts), cluster.bytes_read if cluster else 0, total - left, (), replaced
        )


@contextmanager
def _source_watched(reader: Reader, sources: list[str]) -> Iterator[None]:
    """A source that changed explains a damaged read, and spoils a good one."""
    try:
        yield
    except CheckpointError:
        reader.require_unchanged(sources)
        raise
    reader.require_unchanged(sources)


def _fingerprint(outputs: Sequence[OutputFile], reader: Reader, options: Options) -> str:
    settings = [
        (f.name, getattr(options, f.name))
        for f in fields(options)
        if f.name not in _NO_BEARING_ON_BYTES
    ]
    hasher = xxh3_128(
        repr((VERSION, settings, sorted(reader.seen.items()))).encode(errors="replace")
    )
    for output in outputs:
        names = [payload.name for payload in output.payloads]
        hasher.update(repr((output.name, output.size, names)).encode(errors="replace"))
        hasher.update(output.header)
        hasher.update(output.footer)
    return hasher.hexdigest()
