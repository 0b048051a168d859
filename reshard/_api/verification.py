"""`verify`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from reshard._api.naming import read_names
from reshard._api.options import Globs, Options, PathLike, Rules, Size, options_from
from reshard._api.pipeline import edited, log_warnings, notes_of, read_source, with_config_checked
from reshard._api.progress import progress
from reshard._api.remarking import remarks_on
from reshard._api.results import VerifyReport
from reshard._api.sides import LABELS, sides_of
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.collector import collector_paused
from reshard._core.errors import CheckpointError, ConversionError, DestinationError
from reshard._formats.digests import (
    DIGESTS,
    DIGESTS_ALONE,
    digest_file,
    is_digest_file,
    read_digests,
    recorded_boxes,
)
from reshard._formats.discovery import read_checkpoint
from reshard._formats.registry import format_named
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
        if other is None:
            sides = [edited(opened[0], options, options.state or "all", reader)]
            not_compared: dict[str, str] = {}
        else:
            sides, not_compared = sides_of(opened[0], opened[1], options, reader)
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
            writing.replace_file(
                files.normalized(save), _digest_file(result, opened[0], audits[0].digests, options)
            )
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
            not_compared={n: why for n, why in not_compared.items() if n not in differences},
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


def _digest_file(
    result: Checkpoint, opened: Checkpoint, digests: Mapping[str, str], options: Options
) -> bytes:
    kind = format_named(result.format)._replace(needs_own_names=False, is_flat=False)
    remarks = remarks_on(result, opened, options, kind, partial(recorded_boxes, result))
    return digest_file(result, digests, remarks)


def _lone_values(sides: list[Checkpoint]) -> dict[str, str]:
    """Optimizer state that has no digest differs only where the other side has none at all."""
    states = [side.of_kind(Kind.OPTIMIZER) for side in sides]
    if all(states) or DIGESTS_ALONE in sides[1].extras:
        return {}
    return {
        entry.name: f"only in {label}"
        for label, own in zip(LABELS, states, strict=True)
        for entry in own
        if not entry.is_tensor
    }


def _differences(
    sides: list[Checkpoint], digests: list[dict[str, str]], engine: Engine
) -> dict[str, str]:
    from reshard._api.auditing import compared_entries
    from reshard._engine.examining import difference

    ours, theirs = map(compared_entries, sides)
    found = {name: "only in SRC" for name in ours if name not in theirs}
    found |= {name: "only in OTHER" for name in theirs if name not in ours}
    found |= _lone_values(sides)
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
