"""`verify`."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from reshard._api.naming import read_names
from reshard._api.options import Globs, Options, PathLike, Rules, Size, options_from
from reshard._api.pipeline import edited, log_warnings, notes_of, read_source, with_config_checked
from reshard._api.progress import progress
from reshard._api.results import VerifyReport
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.collector import collector_paused
from reshard._core.errors import CheckpointError, ConversionError, DestinationError
from reshard._edits.globs import matches_any
from reshard._edits.selection import select_state
from reshard._formats.digests import DIGESTS, digest_file, is_digest_file, read_digests
from reshard._formats.discovery import read_checkpoint
from reshard._models.model import model_of
from reshard._models.roles import MODULES
from reshard._storage import files, links, writing
from reshard._storage.reader import Reader

if TYPE_CHECKING:
    from reshard._engine.local import Engine


def verify(
    src: PathLike,
    other: PathLike | None = None,
    *,
    save: PathLike | None = None,
    state: str | None = None,
    dtype: object = None,
    keep_dtype: Globs = (),
    names: str = "auto",
    from_: str | None = None,
    from_layout: PathLike | None = None,
    include: Globs = (),
    exclude: Globs = (),
    config: PathLike | None = None,
    rules: Rules | None = None,
    reverse: bool = False,
    workers: int | None = None,
    max_memory: Size = "256MiB",
    overwrite: bool = False,
    quiet: bool = False,
) -> VerifyReport:
    """Read all of `src`, and compare it with `other`, a checkpoint or a digest file.

    Damage and differences are reported, not raised. The arguments are the options of
    `reshard verify`.
    """
    options, started = options_from(locals()), time.perf_counter()
    from reshard._api.auditing import audit, bytes_to_read
    from reshard._engine.local import Engine

    with Reader() as reader, collector_paused():
        try:
            opened = [read_source(src, options, reader)]
            opened += [] if other is None else [_read_other(files.normalized(other), reader)]
        except CheckpointError as error:
            if files.info(files.normalized(src)) is None:
                raise
            return VerifyReport(
                False,
                (str(error),),
                {},
                {},
                (),
                (),
                reader.bytes_read,
                time.perf_counter() - started,
            )
        if save is not None:
            _check_saving(files.normalized(save), options, reader)
        sides = _comparable(opened, options, reader)
        engine = Engine(reader, options.max_memory, options.workers)
        with progress("Verifying", sum(map(bytes_to_read, sides)), options.quiet) as advance:
            audits = [audit(*pair, engine, advance) for pair in zip(sides, opened, strict=True)]
        problems = tuple(dict.fromkeys(problem for found in audits for problem in found.problems))
        differences = (
            {} if other is None else _differences(sides, [a.digests for a in audits], engine)
        )
        reader.sources.require_unchanged(reader.sources.seen)
        if not problems and not differences and not audits[0].digests:
            problems = (f"Found no weights or optimizer state to verify in {opened[0].folder}.",)
        result = with_config_checked(sides[0], options)
        result = replace(
            result,
            warnings=tuple(
                dict.fromkeys([*result.warnings, *(w for a in audits for w in a.warnings)])
            ),
        )
        if save is not None and problems:
            result = result.warn(f"{save} was not written, since it would vouch for damage.")
        elif save is not None:
            writing.replace_file(files.normalized(save), digest_file(result, audits[0].digests))
        log_warnings(result.warnings)
        return VerifyReport(
            ok=not problems and not differences,
            problems=problems,
            differences=differences,
            digests=audits[0].digests,
            notes=notes_of(result),
            warnings=result.warnings,
            bytes_read=reader.bytes_read,
            seconds=time.perf_counter() - started,
        )


def _read_other(path: str, reader: Reader) -> Checkpoint:
    return (
        read_digests(path, reader)
        if is_digest_file(path, reader)
        else read_checkpoint(path, reader)
    )


def _check_saving(path: str, options: Options, reader: Reader) -> None:
    if files.info(path) is None:
        return
    if files.is_folder(path) or links.place_of(path) in links.places_leading_to(
        reader.sources.seen
    ):
        raise DestinationError(f"--save {path} is a folder, or a file that is being verified.")
    if not options.overwrite:
        raise DestinationError(f"{path} exists. Pass --overwrite to replace it.")


def _comparable(opened: list[Checkpoint], options: Options, reader: Reader) -> list[Checkpoint]:
    """The source with the options applied, and the other side filtered alike."""
    source = opened[0]
    if len(opened) == 1:
        return [edited(source, options, options.state or "all", reader)]
    other = opened[1]
    both = all(any(e.is_tensor for e in side.of_kind(Kind.OPTIMIZER)) for side in opened)
    state = options.state or ("all" if both else "model")
    if not other.of_kind(Kind.WEIGHT) and both:
        state = options.state or "optimizer"
    source = replace(source, config=source.config or other.config)
    result, other = edited(source, options, state, reader, twin=other), select_state(other, state)
    if not options.include and not options.exclude:
        return [result, other]
    everything = edited(
        source, replace(options, include=(), exclude=()), state, reader, twin=opened[1]
    )

    def is_taken(entry: Entry) -> bool:
        if entry.name in everything.entries:
            return entry.name in result.entries
        own = [name for name in (entry.name, entry.parameter) if name]
        is_included = not options.include or any(matches_any(options.include, n) for n in own)
        return is_included and not any(matches_any(options.exclude, name) for name in own)

    return [
        result,
        other.without({e.name: "filtered" for e in other.entries.values() if not is_taken(e)}),
    ]


def _differences(
    sides: list[Checkpoint], digests: list[dict[str, str]], engine: Engine
) -> dict[str, str]:
    from reshard._api.auditing import compared_entries
    from reshard._engine.examining import difference

    ours, theirs = map(compared_entries, sides)
    found = {name: "only in SRC" for name in ours if name not in theirs}
    found |= {name: "only in OTHER" for name in theirs if name not in ours}
    padded = _padded_vocabularies(sides[0])
    for name in (name for name in ours if name in theirs):
        one, other = ours[name].tensor, theirs[name].tensor
        own = [side.get(name) for side in digests]
        if (one.dtype, one.shape, own[0]) == (other.dtype, other.shape, own[1]):
            continue
        is_readable = None not in own and DIGESTS not in sides[1].extras
        rows = padded.get(ours[name].parameter or name)
        if rows and is_readable and min(one.shape[:1] or (0,), other.shape[:1] or (0,)) >= (rows,):
            one, other = ops.with_rows(one, rows), ops.with_rows(other, rows)
        facts = [f"shape {list(one.shape)} against {list(other.shape)}"] * (
            one.shape != other.shape
        )
        facts += [f"{one.dtype} against {other.dtype}"] * (one.dtype != other.dtype)
        if is_readable and one.shape == other.shape:
            with suppress(CheckpointError, ConversionError):
                count, largest = difference(engine, name, one, other)
                facts += [
                    f"{count:,} of {one.box.volume:,} elements differ, by at most {largest:.6g}"
                ] * bool(count)
        elif not facts:
            facts.append("one side cannot be read" if None in own else "the digests differ")
        if facts:
            found[name] = "; ".join(facts)
    return found


def _padded_vocabularies(checkpoint: Checkpoint) -> dict[str, int]:
    """The true rows of each. What the padding holds is no part of the model."""
    with suppress(ConversionError):
        model = model_of(checkpoint.config)
        reading = model and read_names(checkpoint, model)
        if reading and reading.lexicon.naming.vocab_multiple > 1:
            matches = reading.matches.items()
            return {
                n: reading.lexicon.model.vocab
                for n, m in matches
                if MODULES[m.module].rows == "vocab"
            }
    return {}
