"""`delta create`, from top to bottom."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from reshard._core.arguments import ENCODINGS, PathLike, choice
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError, DestinationError, RuleError, some_of
from reshard._core.graph import Node
from reshard._core.output import STAGING, copied_file
from reshard._core.reports import DeltaReport
from reshard._delta.checksums import USUAL, Checksum
from reshard._delta.publishing import Draft, not_newest, write_version
from reshard._delta.stream import INDEX, Stream, folder_name
from reshard._engine.destination import Destination
from reshard._engine.local import Engine
from reshard._engine.locks import Lease, exclusive
from reshard._engine.staging import WriteJob
from reshard._formats.common.model_files import lone_files
from reshard._formats.contract import Source, Target
from reshard._formats.folders.copying import is_other_checkpoint
from reshard._formats.folders.discovery import detect_format, is_stream, read_checkpoint
from reshard._formats.folders.steps import step_folders
from reshard._formats.registry import format_of, merged_format
from reshard._pipeline.progress import progress
from reshard._pipeline.request import Request
from reshard._pipeline.run import Execution
from reshard._pipeline.steps import apply_edits, log_warnings
from reshard._storage import files, writing
from reshard._storage.reader import Reader


def add_version(
    old: PathLike, new: PathLike, stream: PathLike, encoding: str | None, request: Request
) -> DeltaReport:
    started, folder = time.perf_counter(), files.normalized(stream)
    encoding = choice(encoding or "xor", "--encoding", ENCODINGS)
    with Reader() as reader:
        before, source = request.open_other(old, reader), request.open(new, reader)
        before.require_sound()
        source.require_sound()
        _require_stream_of_its_own(Source(folder, reader), (before, source))
        before = _as_merged(before, source, request, reader)
        source = source.with_model(config=source.config or before.config)
        try:
            after = apply_edits(request.decide(source, reader, "model", reference=before))
        except RuleError:
            raise
        except ConversionError as error:
            way = "For an option that this command lacks, run `reshard merge` and pass its result."
            raise ConversionError(f"{error} {way}") from None
        log_warnings(after.log.warnings)
        tensors = _weights(before), _weights(after)
        _require_patchable(*tensors, encoding)
        engine = request.settings.local_engine(reader)
        sources = list(reader.sources.seen)
        with _scratch_folder(folder) as (scratch, is_beside, lease):
            draft = _draft_version(Stream(Source(folder, reader)), *tensors, encoding, engine)
            total = sum(tensor.nbytes for tensor in draft.old.values())
            with progress("Comparing", total, request.settings.quiet) as advance:
                changed, paths = write_version(draft, scratch, engine, advance)
            reader.sources.require_unchanged(sources)
            lease.require()
            size = sum(at.size for at in files.listing(scratch).values())
            version = files.join(folder, folder_name(draft.number))
            if is_beside:
                _move_in(paths, scratch, version)
            else:
                _send(paths, version, request)
        seconds = time.perf_counter() - started
        return DeltaReport(
            draft.number, version, changed, reader.bytes_read, size, seconds, after.log.warnings
        )


def _require_stream_of_its_own(stream: Source, sides: Sequence[Checkpoint]) -> None:
    """Refuse a checkpoint's folder, which would no longer open once it had a version in it."""
    is_a_side = any(
        side.source.owns_folder and files.resolved(side.folder) == files.resolved(stream.folder)
        for side in sides
    )
    own = {files.resolved(files.join(s.folder, name)) for s in sides for name in s.source.files}
    lone = [files.resolved(stream.path(name)) for name in lone_files(stream)]
    steps = (detect_format(stream.child(name)) for name in step_folders(stream))
    holds_checkpoint = not is_stream(stream) and (
        is_other_checkpoint(stream)
        or (bool(lone) and own.isdisjoint(lone))
        or not all(kind and kind.is_merged for kind in steps)
    )
    if is_a_side or holds_checkpoint:
        raise DestinationError(
            f"STREAM must be a folder of its own, but {stream.folder} holds a checkpoint."
        )


def _as_merged(old: Checkpoint, new: Checkpoint, request: Request, reader: Reader) -> Checkpoint:
    """Let a trainer's OLD stand for what `merge` makes of it, since that is what hosts patch."""
    if format_of(old).is_merged or not request.gives_merged_names:
        return old
    target = Target(merged_format(), reader, merging=True)
    source = old.with_model(config=old.config or new.config)
    plain = Request(request.settings._asdict())
    merged = apply_edits(plain.decide(source, reader, "model", target))
    return target.format.claim(merged) if merged.config else old


def _weights(checkpoint: Checkpoint) -> dict[str, Node]:
    return {weight.name: weight.tensor for weight in checkpoint.of_kind(Kind.WEIGHT)}


def _require_patchable(old: Mapping[str, Node], new: Mapping[str, Node], encoding: str) -> None:
    limit = "A delta cannot add, drop or resize a tensor"
    for other, side, names in ("OLD", "NEW", old.keys() - new), ("NEW", "OLD", new.keys() - old):
        if names:
            raise ConversionError(
                f"{other} has {some_of(sorted(names))}, which {side} lacks. {limit}; --names or "
                "--rules can rename."
            )
    for name, tensor in old.items():
        if (tensor.dtype, tensor.shape) != (new[name].dtype, new[name].shape):
            advice = "; --dtype casts NEW" if tensor.dtype != new[name].dtype else ""
            raise ConversionError(
                f"{name} is {tensor.dtype} {list(tensor.shape)} in OLD, but {new[name].dtype} "
                f"{list(new[name].shape)} in NEW. {limit}, or change its dtype{advice}."
            )
        if encoding == "overwrite" and tensor.nbytes >= 1 << 32:
            raise ConversionError(
                f"{name} has 4 GiB or more, which overwrite's positions cannot reach. Use "
                "--encoding xor."
            )


def _draft_version(
    stream: Stream, old: dict[str, Node], new: dict[str, Node], encoding: str, engine: Engine
) -> Draft:
    newest = stream.newest()
    folder = stream.source.path(folder_name(newest + 1))
    if (taken := files.names_in(folder)) and STAGING not in taken:
        raise DestinationError(f"{folder} is not complete. Let its publisher finish, or remove it.")
    expected, origin = stream.checksums_at(newest)
    if origin:
        full = _weights(read_checkpoint(stream.version(origin).source.folder, engine.reader))
        untouched = [(name, tensor) for name, tensor in full.items() if name not in expected]
        for (name, _), digest in zip(untouched, engine.digests(untouched), strict=True):
            expected[name] = Checksum(USUAL, digest)
    if lacking := sorted(expected.keys() - old.keys()):
        raise not_newest(newest, f"it lacks {lacking[0]}")
    checksum_format = stream.version(newest).checksum_format if newest else USUAL
    return Draft(newest + 1, encoding, checksum_format, old, new, expected)


@contextmanager
def _scratch_folder(stream: str) -> Iterator[tuple[str, bool, Lease]]:
    """Lock the stream, and yield an empty folder and whether it can be renamed into it."""
    work = files.join(stream, STAGING)
    created, drafts = writing.make_folder(work), files.join(work, "version")
    # A name of its own, so that this job cannot take a later one's files for its own.
    draft = files.join(drafts, os.urandom(6).hex())
    for folder in created:
        writing.sync_folder(files.parent(folder))
    is_own = False
    try:
        with (
            exclusive(work, stream) as lease,
            tempfile.TemporaryDirectory(prefix="reshard-") as elsewhere,
        ):
            try:
                writing.remove_tree(drafts)
                if all(writing.abilities_of(work)):
                    writing.make_folder(draft)
                    yield draft, True, lease
                else:
                    yield elsewhere, False, lease
            finally:
                if is_own := lease.is_held():
                    writing.remove_tree(drafts)
                    writing.remove(files.join(work, "lock"))
    finally:
        if is_own:
            for folder in dict.fromkeys([work, *created]):
                writing.remove_if_empty(folder)


def _move_in(paths: Mapping[str, str], scratch: str, version: str) -> None:
    """Publish a version by one rename."""
    for name, path in paths.items():
        writing.move(path, files.join(scratch, name))
    writing.sync_folder(scratch)
    writing.move(scratch, version)
    writing.sync_folder(files.parent(version))


def _send(paths: Mapping[str, str], version: str, request: Request) -> None:
    """Publish a version where there is no rename, with the index last."""
    with Reader() as reader:
        outputs = [
            replace(copied_file(name, path, reader.size_of(path) or 0), commits=name == INDEX)
            for name, path in paths.items()
        ]
        job = WriteJob(outputs, Destination(version), request.settings)
        Execution(job, reader, request).run("Sending")
