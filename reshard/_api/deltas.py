"""`create_delta` and `apply_delta`."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from reshard._api.options import Globs, Options, PathLike, Rules, Size, choice, options_from
from reshard._api.pipeline import edited, log_warnings, read_source
from reshard._api.progress import progress
from reshard._api.results import DeltaReport
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.collector import collector_paused
from reshard._core.errors import (
    CheckpointError,
    ConversionError,
    DestinationError,
    UsageError,
    some_of,
)
from reshard._core.graph import Node
from reshard._core.output import STAGING, copied_file
from reshard._delta.checksums import USUAL, Checksum
from reshard._delta.stream import ENCODINGS, INDEX, Stream, folder_name
from reshard._formats import hf
from reshard._formats.contract import Source, Target
from reshard._formats.discovery import detected, is_stream, lone_files, read_checkpoint
from reshard._formats.registry import format_named
from reshard._formats.side_files import is_other_checkpoint
from reshard._formats.steps import step_folders
from reshard._storage import files, writing
from reshard._storage.reader import Reader

if TYPE_CHECKING:
    from reshard._delta.publishing import Draft
    from reshard._engine.beacons import Lease
    from reshard._engine.local import Engine


def create_delta(
    old: PathLike,
    new: PathLike,
    stream: PathLike,
    *,
    encoding: str = "xor",
    names: str = "auto",
    config: PathLike | None = None,
    dtype: object = None,
    keep_dtype: Globs = (),
    from_: str | None = None,
    reverse: bool = False,
    rules: Rules | None = None,
    max_memory: Size = "256MiB",
    workers: int | None = None,
    quiet: bool = False,
) -> DeltaReport:
    """Add the next version to `stream`: the bytes in which `new` differs from `old`.

    `old` is the stream's newest version, or the base of a new stream. The options apply to `new`.
    """
    options, started = options_from(locals()), time.perf_counter()
    choice(encoding := encoding or "xor", "--encoding", ENCODINGS)
    from reshard._delta.publishing import write_version
    from reshard._engine.local import Engine

    folder = files.normalized(stream)
    with Reader() as reader, collector_paused():
        before, source = (
            read_checkpoint(files.normalized(old), reader),
            read_source(new, options, reader),
        )
        before.require_sound()
        source.require_sound()
        _require_stream_of_its_own(Source(folder, reader), (before, source))
        before = _as_merged(before, source, options, reader)
        after = edited(
            replace(source, config=source.config or before.config),
            options,
            "model",
            reader,
            twin=before,
        )
        log_warnings(after.warnings)
        tensors = _weights(before), _weights(after)
        _require_patchable(*tensors, encoding)
        engine = Engine(reader, options.max_memory, options.workers)
        sources = list(reader.sources.seen)
        with _workplace(folder) as (scratch, is_beside, lease):
            draft = _draft(Stream(Source(folder, reader)), *tensors, encoding, engine)
            total = sum(tensor.nbytes for tensor in draft.old.values())
            with progress("Comparing", total, options.quiet) as advance:
                changed, paths = write_version(draft, scratch, engine, advance)
            reader.sources.require_unchanged(sources)
            lease.require()
            size = sum(at.size for at in files.listing(scratch).values())
            version = files.join(folder, folder_name(draft.number))
            if is_beside:
                for name, path in paths.items():
                    writing.move(path, files.join(scratch, name))
                writing.sync_folder(scratch)
                writing.move(scratch, version)
                writing.sync_folder(folder)
            else:
                _send(paths, version, options)
        seconds = time.perf_counter() - started
        return DeltaReport(
            draft.number,
            version,
            changed,
            reader.bytes_read,
            size,
            seconds,
            after.warnings,
        )


def apply_delta(
    base: PathLike,
    stream: PathLike,
    local: PathLike,
    *,
    version: int | None = None,
    max_memory: Size = "256MiB",
    workers: int | None = None,
    quiet: bool = False,
) -> DeltaReport:
    """Bring `local` to a version of `stream`, by default the newest complete one. 0 is `base`.

    Any number of processes may call this at once. Each returns once `local` is whole and synced.
    """
    options, started = options_from(locals()), time.perf_counter()
    from reshard._delta.pulling import Puller
    from reshard._delta.replica import Replica
    from reshard._delta.rewriting import Rewriter
    from reshard._engine.local import Engine

    if version is not None and (type(version) is not int or version < 0):
        raise UsageError(f"--version must be a whole number from 0 up, not {version!r}.")
    paths = [files.normalized(path) for path in (base, stream, local)]
    if files.is_url(paths[2]):
        raise UsageError("LOCAL is what a server loads, so it must be a folder on this machine.")
    with Reader() as reader, collector_paused():
        for path in paths[: 1 if version == 0 else 2]:
            if not files.is_folder(path):
                raise CheckpointError(f"{path} is not a folder.")
        versions = Stream(Source(paths[1], reader))
        doubts = [] if version == 0 else _doubts_about(versions)
        target = versions.newest() if version is None else version
        engine = Engine(reader, max(options.max_memory // 2, 256), options.workers)
        size = sum(at.size for at in files.listing(paths[0]).values())
        with progress("Applying", size, options.quiet) as advance:
            rewriter = Rewriter(engine, advance, options.max_memory)
            puller = Puller(Source(paths[0], reader), versions, paths[2], rewriter)
            try:
                puller.pull(target, was_asked_for=version is not None)
            finally:
                log_warnings([*doubts, *puller.warnings])
        reached = target if version is not None else max(target, Replica(paths[2]).marker() or 0)
        seconds = time.perf_counter() - started
        return DeltaReport(
            reached,
            paths[2],
            len(puller.patched),
            reader.bytes_read,
            rewriter.bytes_written,
            seconds,
            (*doubts, *puller.warnings),
        )


def _require_stream_of_its_own(stream: Source, sides: Sequence[Checkpoint]) -> None:
    """A folder with a version in it no longer opens as a checkpoint."""
    is_a_side = any(
        side.owns_folder and files.resolved(side.folder) == files.resolved(stream.folder)
        for side in sides
    )
    own = {files.resolved(files.join(s.folder, name)) for s in sides for name in s.files}
    lone = [files.resolved(stream.path(name)) for name in lone_files(stream)]
    holds_checkpoint = not is_stream(stream) and (
        is_other_checkpoint(stream)
        or (bool(lone) and own.isdisjoint(lone))
        or any(detected(stream.child(name)) is not hf.FORMAT for name in step_folders(stream))
    )
    if is_a_side or holds_checkpoint:
        raise DestinationError(
            f"STREAM must be a folder of its own, but {stream.folder} holds a checkpoint."
        )


def _doubts_about(stream: Stream) -> list[str]:
    """With no version in it, a wrong folder would keep a server on the base for good."""
    source = stream.source
    names = [name for name in source.listing if not name.startswith(".")]
    if stream.numbers or not names:
        return []
    wanted = f"STREAM is the folder that holds {folder_name(1)} and the rest."
    if source.names(r".*\.safetensors.*") or detected(source):
        raise CheckpointError(f"{source.folder} is a checkpoint or a single version. {wanted}")
    folders = [n for n in names if source.listing[n].is_folder and files.may_list(source.path(n))]
    if inner := [source.path(name) for name in folders if is_stream(source.child(name))]:
        raise CheckpointError(
            f"{source.folder} has no versions, but {some_of(inner)} has. {wanted}"
        )
    return [
        f"{source.folder} has {some_of(names)}, but no versions, so LOCAL is the base. {wanted}"
    ]


def _as_merged(old: Checkpoint, new: Checkpoint, options: Options, reader: Reader) -> Checkpoint:
    """The hosts patch a Hugging Face folder, so a trainer's OLD stands for what `merge` makes."""
    if old.format == "hf" or options.names not in ("auto", "hf") or options.rules is not None:
        return old
    plain = Options(max_memory=options.max_memory, workers=options.workers)
    target = Target(format_named("hf"), reader, merging=True)
    merged = edited(replace(old, config=old.config or new.config), plain, "model", reader, target)
    return replace(merged, format="hf") if merged.config else old


def _weights(checkpoint: Checkpoint) -> dict[str, Node]:
    return {weight.name: weight.tensor for weight in checkpoint.of_kind(Kind.WEIGHT)}


def _require_patchable(old: Mapping[str, Node], new: Mapping[str, Node], encoding: str) -> None:
    limit = "A delta cannot add, drop or resize a tensor"
    for side, other, names in (
        ("NEW", "OLD", old.keys() - new.keys()),
        ("OLD", "NEW", new.keys() - old.keys()),
    ):
        if names:
            raise ConversionError(
                f"{other} has {some_of(sorted(names))}, which {side} lacks. {limit}; --names or "
                "--rules can rename."
            )
    for name, tensor in old.items():
        if (tensor.dtype, tensor.shape) != (new[name].dtype, new[name].shape):
            advice = "; --dtype casts NEW" * (tensor.dtype != new[name].dtype)
            raise ConversionError(
                f"{name} is {tensor.dtype} {list(tensor.shape)} in OLD, but {new[name].dtype} "
                f"{list(new[name].shape)} in NEW. {limit}, or change its dtype{advice}."
            )
        if encoding == "overwrite" and tensor.nbytes >= 1 << 32:
            raise ConversionError(
                f"{name} has 4 GiB or more, which overwrite's positions cannot reach. Use "
                "--encoding xor."
            )


def _draft(
    stream: Stream, old: dict[str, Node], new: dict[str, Node], encoding: str, engine: Engine
) -> Draft:
    from reshard._delta.publishing import Draft, not_newest

    newest = stream.newest()
    taken = files.names_in(stream.source.path(folder_name(newest + 1)))
    if taken and STAGING not in taken:
        raise DestinationError(
            f"{stream.source.path(folder_name(newest + 1))} is not complete. Let its publisher "
            "finish, or remove it."
        )
    expected, origin = stream.checksums_at(newest)
    if origin:
        full = _weights(read_checkpoint(stream.version(origin).source.folder, engine.reader))
        untouched = [(name, tensor) for name, tensor in full.items() if name not in expected]
        expected |= {
            n: Checksum(USUAL, d)
            for (n, _), d in zip(untouched, engine.digests(untouched), strict=True)
        }
    if lacking := sorted(expected.keys() - old.keys()):
        raise not_newest(newest, f"it lacks {lacking[0]}")
    checksum_format = stream.version(newest).checksum_format if newest else USUAL
    return Draft(newest + 1, encoding, checksum_format, old, new, expected)


@contextmanager
def _workplace(stream: str) -> Iterator[tuple[str, bool, Lease]]:
    """An empty folder, and whether it can be renamed into the stream. Keeps others out."""
    from reshard._engine.beacons import exclusive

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
        for folder in dict.fromkeys([work, *created]) if is_own else ():
            writing.remove_if_empty(folder)


def _send(paths: Mapping[str, str], version: str, options: Options) -> None:
    """Where there is no rename, the index goes last."""
    from reshard._api.delivery import carry_out
    from reshard._engine.destination import Destination
    from reshard._engine.staging import Order

    with Reader() as reader:
        outputs = [
            replace(copied_file(name, path, reader.size_of(path) or 0), commits=name == INDEX)
            for name, path in paths.items()
        ]
        order = Order(
            outputs,
            Destination(version),
            survey=lambda destination: destination,
            sources=(),
            overwrite=False,
            max_memory=options.max_memory,
            workers=options.workers,
            verify=False,
        )
        carry_out(order, reader, options, "Sending")
