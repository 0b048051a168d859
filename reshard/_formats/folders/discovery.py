"""From whatever path a user has at hand to the checkpoint that it means."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from reshard._consumers.releases import Release, parse_consumers
from reshard._core.checkpoint import Checkpoint
from reshard._core.collector import collector_paused
from reshard._core.errors import CheckpointError, Error, UsageError, some_of
from reshard._core.facts import FamilyFiles
from reshard._core.output import STAGING
from reshard._core.spans import start_of
from reshard._core.text import decode
from reshard._edits.selection import Selection
from reshard._formats.common.group_models import with_only_group
from reshard._formats.common.remarks import read_remarks, with_remarks
from reshard._formats.common.unreadable import report_unreadable_weights
from reshard._formats.contract import Format, Source
from reshard._formats.folders import diagnosis, lone_models, rivals
from reshard._formats.folders.configs import find_config, folders_for_side_files
from reshard._formats.folders.state_names import state_on_the_way, with_state_passed_over
from reshard._formats.folders.ungathered import report_placeholders
from reshard._formats.registry import all_formats, format_named
from reshard._storage import files, publications
from reshard._storage.reader import Reader, absence

_HUB_MARKER = "refs/main"
_LONGEST_MARKER = 1000
_DEEPEST_SEARCH = 3
_MOST_FOLDERS_SEARCHED = 2000

_EVERYTHING = Selection("all")

_Found = tuple[Format, Source]


def read_checkpoint(
    path: str,
    reader: Reader,
    format_name: str | None = None,
    config: str | None = None,
    layout_file: str | None = None,
    selection: Selection = _EVERYTHING,
    families: FamilyFiles = (),
) -> Checkpoint:
    """Find the checkpoint that `path` means, and read its index, its config and its remarks.

    Placeholders and unreadable weights are a problem unless `selection` leaves them all out.
    """
    checkpoint = _read_as_stored(path, reader, format_name, config, layout_file, families)
    checkpoint = report_unreadable_weights(checkpoint, selection)
    return report_placeholders(checkpoint, selection, _read_as_stored)


def _read_as_stored(
    path: str,
    reader: Reader,
    format_name: str | None = None,
    config: str | None = None,
    layout_file: str | None = None,
    families: FamilyFiles = (),
) -> Checkpoint:
    named, saved_by = _parse_from(format_name) if format_name else (None, None)
    formats = [named] if named else None
    given = lone_models.with_further_parts(_source_at(path, reader, layout_file))
    if layout_file and not formats:
        described, given = _described(given)
        formats = [described]
    found, source = _locate_whole(given, formats)
    source = replace(source, families=families)
    places = found.config_places(source) if found.config_places else ()
    source = replace(source, config=find_config(source, path, config, places), saved_by=saved_by)
    checkpoint = with_state_passed_over(_read(found, source), source)
    checkpoint = with_only_group(with_remarks(checkpoint, read_remarks(checkpoint, source, found)))
    checkpoint = checkpoint.with_source(
        config_folders=folders_for_side_files(source.folder, path, places),
        below_src=_way_down(path, source),
    )
    checkpoint = checkpoint.with_model(config=checkpoint.config or source.config)
    if found.is_plain and checkpoint.source.ranks == 1 and layout_file is None:
        checkpoint = lone_models.as_its_library_has_it(checkpoint, source, config is not None)
    if found.is_plain or source.file is not None:
        from reshard._formats.ranks.advice import check_one_rank

        checkpoint = check_one_rank(checkpoint, source, found.is_plain)
    if (inner := source.path(source.file or "")) != path and files.is_folder(path):
        checkpoint = checkpoint.note(f"Reading {inner}")
    return checkpoint


def _locate_whole(given: Source, formats: Sequence[Format] | None) -> _Found:
    found, source = locate(given, formats)
    if formats is None and found.is_plain and source.file is not None:
        _refuse_part(source, source.file)
    return found, found.whole(source) if found.whole else source


def _described(source: Source) -> _Found:
    """Tell what --from-layout describes: plain rank files, unless they are a format's own."""
    readers = [kind for kind in all_formats() if kind.reads_layout_file]
    with suppress(CheckpointError):
        if source.file is None:
            return locate(source, readers)[0], source
    plain = next(kind for kind in all_formats() if kind.needs_layout_file)
    with suppress(CheckpointError):  # The rank files may lie in a step's folder below it.
        found, inner = locate(replace(source, layout_file=None), None)
        if found is plain and inner.file is None:
            return plain, replace(inner, layout_file=source.layout_file)
    return plain, source


def _parse_from(text: str) -> tuple[Format, Release | None]:
    name, has_version, _ = text.partition("==")
    named = format_named(name)
    if has_version and not named.differs_by_release:
        raise UsageError(f"The format {name} is read without a release. Pass --from {name}.")
    return named, parse_consumers(text, "--from").releases[0] if has_version else None


def _way_down(path: str, source: Source) -> str:
    is_below = source.file is None and source.folder.startswith(path)
    return source.folder[len(path) :].lstrip("/") if is_below else ""


def _read(found: Format, source: Source) -> Checkpoint:
    """Run the format's reader, and look for the cause of what it finds wrong."""
    try:
        with collector_paused():
            checkpoint = found.claim(found.read(source))
    except CheckpointError as error:
        raise CheckpointError(diagnosis.diagnose(source, error.problem)) from error
    if unfinished := publications.unfinished_destination(source.folder, checkpoint.source.files):
        raise CheckpointError(diagnosis.unfinished_job(unfinished))
    if problems := checkpoint.source.problems:
        first = diagnosis.diagnose(source, problems[0])
        checkpoint = checkpoint.with_source(problems=(first, *problems[1:]))
    return checkpoint


def detect_format(source: Source, formats: Sequence[Format] | None = None) -> Format | None:
    return next((found for found in formats or all_formats() if found.detect(source)), None)


def markers(formats: Iterable[Format] | None = None) -> list[str]:
    """List the files that name a run's step or a Hub cache's snapshot, in order of precedence."""
    return [*sorted({kind.marker for kind in formats or all_formats() if kind.marker}), _HUB_MARKER]


def subfolders(source: Source) -> list[str]:
    return [name for name, at in source.listing.items() if at.is_folder and name[0] != "."]


def is_stream(source: Source) -> bool:
    return any(re.fullmatch(r"weight_v\d{6}", name) for name in source.listing)


def whole_state_beside(source: Source, formats: Sequence[Format] | None = None) -> _Found | None:
    """Find DeepSpeed's folder with the whole state, beside the Trainer's rounded weights."""
    savers = (kind for kind in all_formats() if kind.framework.saves_beside_merged)
    for marker in filter(source.listing.__contains__, markers(savers)):
        inner = source.child(marked_folder(source, marker) or "")
        if (found := detect_format(inner, formats)) and found.framework.saves_beside_merged:
            return found, inner
    return None


def locate(source: Source, formats: Sequence[Format] | None) -> _Found:
    if source.file is not None:
        return _locate_file(source, source.file, formats), source
    if is_stream(source):
        raise CheckpointError(
            f"{source.folder} is a delta stream, which holds changes, not weights. `reshard "
            "inspect` lists its versions, and `reshard delta apply BASE STREAM LOCAL` gives the "
            "weights."
        )
    candidates, state = _candidates(_without_additions(source), formats)
    if len(candidates) == 1:
        kind, inner = candidates[0]
        return kind, _with_passed_over(inner, source, state)
    from reshard._formats.ranks.advice import if_they_are_ranks, refuse_rank_folders

    if candidates:
        paths = list(map(_path_of, candidates))
        refuse_rank_folders(source.folder, paths)
        raise CheckpointError(
            f"{source.folder} holds {len(paths)} checkpoints and nothing says which is meant: "
            f"{some_of(paths, 20)}. Pass one of them.{if_they_are_ranks(paths)}"
        )
    if reason := diagnosis.why_nothing(source):
        raise CheckpointError(reason)
    above = Source(files.parent(source.folder), source.reader)
    if formats is None and (around := _detect_quietly(above)):
        raise CheckpointError(
            f"{source.folder} holds no checkpoint, but the folder above it holds a {around.name} "
            "one."
        )
    wanted = f"{formats[0].name} " if formats else ""
    held = f"It has {some_of(source.listing, 5)}." if source.listing else "It is empty."
    if formats and (other := detect_format(source)):
        held = f"It looks like the format {other.name}."
    raise CheckpointError(f"{source.folder} holds no {wanted}checkpoint. {held}")


def _with_passed_over(model: Source, given: Source, state: list[_Found]) -> Source:
    is_below = model.file is not None or model.folder != given.folder
    # What lies beside a run's marker is its format's to carry.
    is_searched = is_below and not any(marker in given.listing for marker in markers())
    named = state_on_the_way(given, model) if is_searched else []
    others = (path for path in map(_path_of, state) if files.parent(path) not in named)
    return replace(model, passed_over=tuple(dict.fromkeys((*model.passed_over, *named, *others))))


def _source_at(path: str, reader: Reader, layout_file: str | None) -> Source:
    found = files.info(path)
    if found is None:
        is_link = files.link_target(path) is not None
        raise CheckpointError(absence(path, None) if is_link else f"{path} does not exist.")
    if found.is_folder:
        return Source(path, reader, layout_file=layout_file)
    return Source(files.parent(path), reader, files.basename(path), layout_file=layout_file)


def _locate_file(source: Source, file: str, formats: Sequence[Format] | None) -> Format:
    found = detect_format(source, formats) or (formats[0] if formats else None)
    if found is None:
        _refuse_part(source, file)
        start = source.reader.open(source.path(file))
        raise CheckpointError(
            diagnosis.foreign_file(source.path(file), source.reader)
            or f"{source.path(file)} is not a checkpoint that reshard knows: it starts with "
            f"{start_of(start, 16)!r}."
        )
    return found


def _refuse_part(source: Source, file: str) -> None:
    """Refuse one rank's file, which would pass for a smaller model."""
    folder = source.folder
    for _ in range(_DEEPEST_SEARCH):
        for around in all_formats():
            patterns = *around.data_files, *around.index_files, *around.companions
            is_named_so = not around.is_plain and any(re.fullmatch(p, file) for p in patterns)
            if is_named_so and _detect_quietly(Source(folder, source.reader)) is around:
                raise CheckpointError(
                    f"{files.join(folder, file)} is only a part of a {around.name} checkpoint. "
                    f"Pass its folder, {folder}."
                )
        folder = os.path.abspath(folder) if files.basename(folder) in (".", "..") else folder
        folder, file = files.parent(folder), f"{files.basename(folder)}/{file}"


def _detect_quietly(source: Source) -> Format | None:
    """Detect the format of a folder that the user did not name, and may have no right to list."""
    try:
        return detect_format(source)
    except Error:
        return None


def _candidates(
    source: Source, formats: Sequence[Format] | None
) -> tuple[list[_Found], list[_Found]]:
    """List the models on the highest level that has any, and the training state on the way.

    Where there is only training state, that is what the user means.
    """
    state: list[_Found] = []
    last_resort: list[_Found] = []
    for found, is_last in _levels(source, formats):
        if len(found) == 1 and is_last and not state and not last_resort:
            return found, []
        models = rivals.models_among(found)
        state += (one for one in found if one not in models)
        if likely := [one for one in models if not lone_models.is_last_resort(one[1])]:
            others = [one for one in models if one not in likely]
            return likely, _without_links([*state, *last_resort, *others])
        last_resort = last_resort or models
    return (last_resort, _without_links(state)) if last_resort else (_without_links(state), [])


def _levels(
    source: Source, formats: Sequence[Format] | None
) -> Iterator[tuple[list[_Found], bool]]:
    """Yield the checkpoints on each level of a folder, and whether no level follows."""
    level, unfinished = [source], list[str]()
    for _ in range(_DEEPEST_SEARCH + 1):
        unfinished += [f"{folder.folder}/" for folder in level if diagnosis.is_unfinished(folder)]
        found = [one for folder in level for one in _in_folder(folder, formats, folder is source)]
        sure = _finished(found, tuple(unfinished))
        if found and not sure:
            return
        level = _next_level(level, found)
        yield _without_links(found if diagnosis.is_unfinished(source) else sure), not level


def _finished(found: list[_Found], unfinished: tuple[str, ...]) -> list[_Found]:
    """One file of a job that was stopped while it moved them in would pass for a model."""
    return [one for one in found if one[1].file is None or not _path_of(one).startswith(unfinished)]


def _next_level(level: list[Source], found: list[_Found]) -> list[Source]:
    taken = {inner.folder for _, inner in found if inner.file is None}
    above = (folder for folder in level if folder.folder not in taken)
    below = (folder.child(name) for folder in above for name in subfolders(folder))
    return list(islice((f for f in below if f.folder not in taken), _MOST_FOLDERS_SEARCHED))


def _path_of(found: _Found) -> str:
    return found[1].path(found[1].file or "")


def _without_links(found: list[_Found]) -> list[_Found]:
    by_path = {_path_of(one): one for one in found}
    return [by_path[path] for path in rivals.without_links(list(by_path))]


def _refuse_stand_in(source: Source) -> None:
    """Refuse a folder whose checkpoint is being replaced, so that no other model passes for it."""
    awaited = publications.awaited_files(source.folder) if STAGING in source.listing else None
    if awaited and (awaited.isdisjoint(markers()) or not _follow_marker(source)):
        raise CheckpointError(diagnosis.unfinished_job(source.folder))
    records = publications.DELTA_RECORDS
    if records in source.listing and publications.DELTA_SWITCH in source.child(records).listing:
        raise CheckpointError(diagnosis.unfinished_job(source.folder))


def _without_additions(source: Source) -> Source:
    """Hide what a stopped job was putting beside a run's steps, which are still whole."""
    added = publications.added_fragments(source.folder) if STAGING in source.listing else set()
    if not added or source.layout_file is not None:
        return source
    from reshard._formats.folders.saves import Preview

    return Preview(source.folder, source.reader, gone=added)


def _in_folder(source: Source, formats: Sequence[Format] | None, is_named: bool) -> list[_Found]:
    if found := detect_format(source, formats):
        whole_state = whole_state_beside(source, formats) if found.is_merged else None
        return [whole_state or (found, source)]
    if is_named:
        _refuse_stand_in(source)
    if marked := _follow_marker(source):
        return [locate(marked, formats)]
    beside = _detect_each(lone_models.in_folder(source), formats)
    if not beside or lone_models.has_default(source):
        return beside
    folders = [source.child(name) for name, at in source.listing.items() if at.is_folder]
    return beside + _detect_each(folders, formats)


def _detect_each(sources: Iterable[Source], formats: Sequence[Format] | None) -> list[_Found]:
    return [(found, source) for source in sources if (found := detect_format(source, formats))]


def _follow_marker(source: Source) -> Source | None:
    """Return the folder that a run's marker, or a Hub cache's main branch, points to."""
    for marker in markers():
        # Many trainers make `latest` a link to the step, where DeepSpeed has a file.
        if marker == "latest" and files.is_folder(source.path(marker)):
            return source.child(marker)
        if folder := marked_folder(source, marker):
            return source.child(folder)
        if tag := _read_marker(source, marker):
            raise CheckpointError(
                f"{source.path(marker)} names {tag!r}, but {source.folder} has no such checkpoint. "
                "Pass the folder of the one that you want."
            )
    return None


def marked_folder(source: Source, marker: str) -> str | None:
    tag = _read_marker(source, marker).rstrip("/").rpartition("/")[2]  # It may be a whole path.
    if not tag.strip("."):
        return None
    names = [tag, f"snapshots/{tag}", f"global_step_{tag}"]
    if tag.isascii() and tag.isdigit():
        names.append(f"iter_{int(tag):07d}")
    return next((name for name in names if files.is_folder(source.path(name))), None)


def _read_marker(source: Source, marker: str) -> str:
    path = source.path(marker)
    if not 0 < (size := files.file_size(path) or 0) <= _LONGEST_MARKER:
        return ""
    return decode(source.reader.open(path).read(0, size)).strip()
