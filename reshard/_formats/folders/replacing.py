"""Which one checkpoint a job replaces, and whether its result will be what DST then reads as."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import filterfalse, takewhile
from typing import NamedTuple

from reshard._core.errors import DestinationError, some_of
from reshard._core.output import STAGING, OutputFile
from reshard._edits.adapters.settings import ADAPTER_WEIGHTS
from reshard._formats.common.libraries import library_of, model_name
from reshard._formats.common.model_files import lone_files
from reshard._formats.common.parts import is_part
from reshard._formats.common.single_files import WHOLE_TORCH_FILE
from reshard._formats.contract import Format, Source
from reshard._formats.folders import discovery
from reshard._formats.folders.configs import CONFIG
from reshard._formats.folders.discovery import detect_format, is_stream, whole_state_beside
from reshard._formats.folders.saves import Preview, Save, named_like, named_like_any, saves_in
from reshard._formats.folders.side_files import stale_side_files
from reshard._formats.folders.steps import model_files, step_folders
from reshard._formats.registry import all_formats
from reshard._storage import files, links
from reshard._storage.reader import Reader

_WAY_OUT = "Choose another destination, or move that away."


class Result(NamedTuple):
    """What a job puts in the destination."""

    format: Format
    inner: str
    """The folder that its marker points to, as in `Written.inner`."""
    checkpoint_files: Sequence[OutputFile]
    sizes: Mapping[str, int]
    """The sizes of those and of the side files."""


class Replacement(NamedTuple):
    """The files that go, relative to the destination."""

    indexes: Sequence[str] = ()
    data: Sequence[str] = ()
    warnings: Sequence[str] = ()


class Survey:
    """What lies in one destination folder. A job asks again before it publishes."""

    def __init__(self, folder: str, result: Result, source_folders: Sequence[str]) -> None:
        self._folder, self._result = folder, result
        self._holds_source = any(
            files.is_within(files.parent(own), folder) for own in source_folders
        )
        self._known: dict[str, tuple[object, list[Save]]] = {}

    def replacement(self, own: Collection[str], has_switched: bool) -> Replacement:
        """Return the files that the result replaces, and refuse where that is in doubt.

        `own` are files that an interrupted job has left. If it `has_switched`, it has taken the
        old checkpoint, and what now looks like the only one is not to follow it.
        """
        with Reader() as reader:
            spared = {WHOLE_TORCH_FILE} - self._result.sizes.keys() if has_switched else ()
            now = Preview(self._folder, reader, gone={*own, *spared, STAGING})
            indexes, data = self._old_files(now, has_switched)
            gone = {*own, STAGING, *indexes, *data}
            then = Preview(self._folder, reader, gone=gone, added=self._result.sizes)
            warnings = list(self._check_outcome(then))
            had_model = bool(indexes or data or has_switched) or any(
                files.basename(name) == CONFIG and _is_in(now, name) for name in self._result.sizes
            )
            stale = stale_side_files(then, self._result.inner) if had_model else []
        warnings += (
            f"{then.path(name)} stays as it was, and may not suit the new weights."
            for name in stale
            if name not in self._result.sizes
        )
        return Replacement(indexes, data, warnings)

    def _old_files(self, now: Source, has_switched: bool) -> tuple[list[str], list[str]]:
        marked = _marked_steps(now)
        place = self._old_place(now, marked, has_switched)
        indexes = [marker for marker, step in marked.items() if step == place]
        data: list[str] = []
        if place and links.is_link(now.path(place)):
            data.append(place)
        elif place is not None and (save := self._only_save(now.child(place))):
            indexes += (files.join(place, name) for name in save.indexes)
            data += (files.join(place, name) for name in save.data)
        namesakes = _namesakes(now, self._result)
        indexes += filterfalse(is_part, namesakes)
        data += filter(is_part, namesakes)
        # Whatever else has the name of a new file goes early too, so that old and new never mix.
        # A marker of another step is left until the new one takes its place.
        for file in self._result.checkpoint_files:
            if file.name not in marked and _is_in(now, file.name):
                (indexes if file.commits else data).append(file.name)
        indexes = _cut_at_links(now.folder, indexes)
        return indexes, [name for name in _cut_at_links(now.folder, data) if name not in indexes]

    def _old_place(self, now: Source, marked: Mapping[str, str], has_switched: bool) -> str | None:
        """Return the new checkpoint's folder if taken, else the sole old one's. None in a run."""
        inner = self._result.inner
        is_taken = _is_in(now, inner) if inner else self._saves(now)
        if is_taken:
            return inner
        if has_switched:
            return None
        if self._saves(now):
            return None if marked else ""
        steps = set(marked.values())
        if len(steps) != 1 or self._holds_source:
            return None
        [step] = steps
        if any(name != step for name in step_folders(now)):
            return None
        return step if links.is_link(now.path(step)) or self._saves(now.child(step)) else None

    def _only_save(self, folder: Source) -> Save | None:
        saves = self._saves(folder)
        if len(saves) > 1:
            raise DestinationError(
                f"{folder.folder} holds {len(saves)} checkpoints: {some_of(map(str, saves), 8)}. "
                "--overwrite replaces only one. Choose another destination, or remove them first."
            )
        return saves[0] if saves else None

    def _saves(self, folder: Source) -> list[Save]:
        """List a folder's checkpoints, anew only after a change: an index can take a minute."""

        def state(saves: Sequence[Save]) -> object:
            paths = (folder.path(name) for save in saves for name in save.files)
            return folder.listing, list(map(files.info, paths))

        known, saves = self._known.get(folder.folder, (None, []))
        if known != state(saves):
            saves = saves_in(folder)
            self._known[folder.folder] = state(saves), saves
        return self._without_bystanders(folder, saves)

    def _without_bystanders(self, folder: Source, saves: list[Save]) -> list[Save]:
        # A lone torch file is a bystander, unless it is all that the folder holds or is in the way.
        is_in_the_way = WHOLE_TORCH_FILE in self._result.sizes and folder.folder == self._folder
        others = [save for save in saves if not save.is_lone_torch_file]
        if ADAPTER_WEIGHTS in self._result.sizes and len(others) > 1:  # It is a part of the model.
            saves = others = [save for save in others if ADAPTER_WEIGHTS not in save.files]
        if is_in_the_way or others == saves:
            return saves
        is_alone = not others and not _marked_steps(folder) and len(model_files(folder)) == 1
        return saves if is_alone else others

    def _check_outcome(self, then: Source) -> Iterator[str]:
        """Refuse a result that would be mixed up with what stays. Yields warnings."""
        result, place = self._result, then.child(self._result.inner)
        start = len(result.inner) + 1 if result.inner else 0
        new = {name[start:] for name in result.sizes if name.startswith(result.inner)}
        if strays := _mixed_with(place, result.format, new):
            raise DestinationError(
                f"{place.folder} has {some_of(strays)}, which reshard cannot prove to be part of "
                f"the checkpoint there, and which would be read with the new one or in its place. "
                f"{_WAY_OUT}"
            )
        if rival := _read_instead(then, result):
            hidden = f"reshard would go on reading {then.folder} as {rival}, not as this result."
            if not self._holds_source and not _is_in_own_run(then, result):
                raise DestinationError(f"{hidden} {_WAY_OUT}")
            yield hidden
        elif not result.inner:
            yield from _hidden_steps(then)
        if unused := sorted(named_like_any(place) - new):
            yield f"{place.folder} keeps {some_of(unused)}, which the new checkpoint does not use."


def check_single_file(folder: str, name: str, repeated: Collection[str]) -> list[str]:
    """Refuse a DST file that is a part of the checkpoint in its folder, or that would hide it.

    `repeated` are the resolved paths of a source that the file holds whole. Returns warnings.
    """
    patterns = (p for kind in all_formats() for p in (*kind.index_files, *kind.data_files))
    if not any(re.fullmatch(pattern, name) for pattern in patterns):
        return []
    with Reader() as reader:
        saves = [s for s in saves_in(Source(folder, reader)) if not s.is_lone_torch_file]
        preview = Preview(folder, reader, added={name: 1})
        then, warnings = detect_format(preview), list(_hidden_steps(preview))
    path = files.join(folder, name)
    for save in saves:
        if name in save.files and len(save.files) > 1:
            raise DestinationError(
                f"{path} is a part of the checkpoint {save}. Choose another "
                "name, or pass the folder to replace all of it."
            )
    if saves and then and _hides(name, then, saves[0]):
        hiding = f"{path} would hide the checkpoint {saves[0]} that lies beside it."
        if not all(files.resolved(files.join(folder, file)) in repeated for file in saves[0].files):
            raise DestinationError(f"{hiding} Choose another name or another folder.")
        warnings.append(f"{hiding} It holds the same weights.")
    return warnings


def _hidden_steps(then: Source) -> Iterator[str]:
    """Yield a warning for each step that a result at the top of a run folder hides."""
    if (kind := detect_format(then)) and not (kind.is_merged and whole_state_beside(then)):
        for marker, step in _marked_steps(then).items():
            yield (
                f"reshard will read {then.folder} as this result, and no longer as the step that "
                f"{marker} names. That is still {then.path(step)}."
            )


def _is_in_own_run(then: Source, result: Result) -> bool:
    """Whether all markers are of the result's framework: DeepSpeed's config picks among them."""
    if not result.inner or is_stream(then) or detect_format(then):
        return False
    marked = [kind for kind in all_formats() if kind.marker and kind.marker in then.listing]
    return all(kind.framework is result.format.framework for kind in marked)


def _hides(name: str, found_then: Format, save: Save) -> bool:
    """Whether the folder would be read from the new file `name`, and no longer as `save`."""

    def position(file: str) -> int:  # A format lists its indexes in the order that it tries them.
        patterns = found_then.index_files
        return next((n for n, p in enumerate(patterns) if re.fullmatch(p, file)), len(patterns))

    if name in save.files:
        return False
    if position(save.files[0]) == len(found_then.index_files):
        return found_then is not save.format and not save.format.needs_layout_file
    return position(name) < position(save.files[0])


def _marked_steps(source: Source) -> dict[str, str]:
    """Map each marker that names a step of its own format to that step's folder."""
    steps = {}
    for kind in all_formats():
        if kind.marker is not None and kind.marker in source.listing:
            step = discovery.marked_folder(source, kind.marker)
            if step is not None and step in source.listing and kind.detect(source.child(step)):
                steps[kind.marker] = step
    return steps


def _namesakes(now: Source, result: Result) -> list[str]:
    """List older files of the models that a result has, which a library might load in its place.

    transformers' own are left to `saves_in`, which proves what belongs together.
    """
    found, new = [], result.checkpoint_files if result.format.is_merged else ()
    for file in (file for file in new if file.commits):
        folder, _, name = file.name.rpartition("/")
        if folder and not _is_in(now, folder):
            continue
        place = now.child(folder)
        proved = () if folder else named_like_any(place)
        for old in lone_files(place):
            is_loaded = ".safetensors" in old or library_of(old)
            if is_loaded and old not in proved and model_name(old) == model_name(name):
                found.append(files.join(folder, old))
    return found


def _is_in(source: Source, name: str) -> bool:
    folder, _, file = name.rpartition("/")
    return name.partition("/")[0] in source.listing and file in source.child(folder).listing


def _cut_at_links(folder: str, names: Sequence[str]) -> list[str]:
    """Replace each file that lies behind a link by the link, which alone is removed."""
    return list(dict.fromkeys(links.linked_folder(folder, name) or name for name in names))


def _mixed_with(place: Source, kind: Format, new: Collection[str]) -> list[str]:
    """List the files that stay in the result's own folder, and that its reader would meet."""
    indexes, data = named_like(place, kind)
    if kind.has_index:
        indexed = {files.parent(name) for name in indexes}
        data = [name for name in data if files.parent(name) not in indexed]
    strays = [name for name in (*indexes, *data) if name not in new and name != WHOLE_TORCH_FILE]
    for earlier in takewhile(lambda other: other is not kind, all_formats()):
        if earlier.detect(place):
            named = [name for part in named_like(place, earlier) for name in part]
            strays += named or [f"files of the format {earlier.name}"]
    return strays


def _read_instead(then: Source, result: Result) -> str | None:
    """Say what discovery would find in the destination before it came to the result."""
    if is_stream(then):
        return "a delta stream"
    if not result.inner:
        found = whole_state_beside(then) if result.format.is_merged else None
        return None if found is None else found[1].folder
    kind = detect_format(then)
    if kind is not None and not (kind.is_merged and whole_state_beside(then)):
        return f"the {kind.name} checkpoint that is there"
    earlier = takewhile(lambda marker: marker != result.format.marker, discovery.markers())
    marker = next(filter(then.listing.__contains__, earlier), None)
    return marker and f"the step that {marker} names"
