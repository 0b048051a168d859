"""`delta apply`, from top to bottom."""

import time

from reshard._core.arguments import PathLike
from reshard._core.errors import CheckpointError, UsageError, some_of
from reshard._core.reports import DeltaReport
from reshard._delta.pulling import Puller
from reshard._delta.replica import Replica
from reshard._delta.rewriting import Rewriter
from reshard._delta.stream import Stream, folder_name
from reshard._engine.local import Engine
from reshard._engine.settings import RunSettings
from reshard._formats.contract import Source
from reshard._formats.folders.discovery import detect_format, is_stream
from reshard._pipeline.progress import progress
from reshard._pipeline.steps import log_warnings
from reshard._storage import files
from reshard._storage.reader import Reader


def apply_versions(
    base: PathLike, stream: PathLike, local: PathLike, version: int | None, settings: RunSettings
) -> DeltaReport:
    started = time.perf_counter()
    if version is not None and (type(version) is not int or version < 0):
        raise UsageError(f"--version must be a whole number from 0 up, not {version!r}.")
    base, stream, local = map(files.normalized, (base, stream, local))
    if files.is_url(local):
        raise UsageError("LOCAL is what a server loads, so it must be a folder on this machine.")
    with Reader() as reader:
        for path in [base] if version == 0 else [base, stream]:
            if not files.is_folder(path):
                raise CheckpointError(f"{path} is not a folder.")
        versions = Stream(Source(stream, reader))
        doubts = [] if version == 0 else _check_stream(versions)
        target = versions.newest() if version is None else version
        engine = Engine(reader, max(settings.max_memory // 2, 256), settings.workers)
        size = sum(at.size for at in files.listing(base).values())
        with progress("Applying", size, settings.quiet) as advance:
            rewriter = Rewriter(engine, advance, settings.max_memory)
            puller = Puller(Source(base, reader), versions, local, rewriter)
            try:
                puller.pull(target, was_asked_for=version is not None)
            finally:
                log_warnings([*doubts, *puller.warnings])
        reached = target if version is not None else max(target, Replica(local).marker() or 0)
        seconds = time.perf_counter() - started
        read, written = reader.bytes_read, rewriter.bytes_written
        warnings = (*doubts, *puller.warnings)
        return DeltaReport(reached, local, len(puller.patched), read, written, seconds, warnings)


def _check_stream(stream: Stream) -> list[str]:
    """Refuse or warn of a folder with no versions, which would keep a server on the base."""
    source = stream.source
    names = [name for name in source.listing if not name.startswith(".")]
    if stream.numbers or not names:
        return []
    wanted = f"STREAM is the folder that holds {folder_name(1)} and the rest."
    if source.names(r".*\.safetensors.*") or detect_format(source):
        raise CheckpointError(f"{source.folder} is a checkpoint or a single version. {wanted}")
    folders = [n for n in names if source.listing[n].is_folder and files.may_list(source.path(n))]
    if inner := [source.path(name) for name in folders if is_stream(source.child(name))]:
        raise CheckpointError(
            f"{source.folder} has no versions, but {some_of(inner)} has. {wanted}"
        )
    return [
        f"{source.folder} has {some_of(names)}, but no versions, so LOCAL is the base. {wanted}"
    ]
