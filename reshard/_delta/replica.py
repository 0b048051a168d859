"""The local checkpoint's own records, and changing its files so that a crash can be finished.

`lock` and `state.json` are SGLang's. Its receiver copies the base anew if it finds no marker.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError
from reshard._engine.destination import Destination
from reshard._storage import files, links, writing
from reshard._storage.publications import DELTA_RECORDS, DELTA_SWITCH

STATE_VERSION = 2
_MARKER, _STATE, _NEXT, _STAGING = "state.json", "reshard.json", DELTA_SWITCH, "staging"
_LONGEST_RECORD = 1 << 30
_MODEL_FILE = Regex(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

Stamps = Mapping[str, Sequence[object]]
"""Each file's size and mtime, and from version 2 on its ctime and inode, by its relative path."""


class State(NamedTuple):
    """What reshard knew when it last changed or read the whole checkpoint."""

    at: int
    history: Mapping[str, str]
    """The identity of the last version that changed anything, by its number."""
    digests: Mapping[str, str]
    files: Stamps
    """The copy's own files. No other file in its folder is ever changed."""
    base_files: Stamps
    base_digest: str | None
    """The digest of all the base's tensors. None once a full version has taken its place."""
    side_digests: Mapping[str, str] = {}
    """The digests of side files as made, so that a new mtime alone does not pass for an edit."""


class _Switch(NamedTuple):
    state: State
    staging: str
    replaces: Stamps
    """The files that go or are replaced, as they were."""


def stamps_in(folder: str, names: Iterable[str]) -> dict[str, Sequence[object]]:
    found = {name: files.info(files.join(folder, name)) for name in names}
    return {name: [at.size, at.stamp, at.ctime_ns, at.inode] for name, at in found.items() if at}


def seem_alike(one: Sequence[object] | None, other: Sequence[object] | None) -> bool:
    """Whether two stamps have the same size and mtime, which a rename or a copy keeps."""
    return one is not None and other is not None and one[:2] == other[:2]


def holds_weights(name: str) -> bool:
    return "/" not in name and name.endswith((".safetensors", ".safetensors.index.json"))


class Replica:
    """The folder LOCAL, with its marker, its state and its staged files."""

    def __init__(self, folder: str) -> None:
        self.folder, self.records = folder, files.join(folder, DELTA_RECORDS)
        # A name of its own, so that a call cannot take a later one's files for its own.
        self.staging = files.join(self._path(_STAGING), os.urandom(6).hex())

    def marker(self) -> int | None:
        try:
            return int(self._load(_MARKER)["version"])
        except (LookupError, TypeError, ValueError):
            return None

    def state(self) -> State | None:
        found = self._read(_STATE)
        return None if found is None else found.state

    def is_as_left(self, state: State) -> bool:
        """Whether the weights are untouched, and the other files still there."""
        now = stamps_in(self.folder, state.files)
        return (
            self.marker() == state.at
            and now.keys() == state.files.keys()
            and all(now[name] == state.files[name] for name in filter(holds_weights, now))
        )

    def save_state(self, state: State) -> None:
        self._write(_STATE, {"version": STATE_VERSION, **state._asdict()})

    def recover(self) -> None:
        """Finish a switch that had begun, or else drop what was staged."""
        switch = self._read(_NEXT)
        if switch is not None and self.marker() is None and self._can_finish(switch):
            self._finish(switch)
        self.discard()

    def commit(self, state: State, replaced: Iterable[str]) -> None:
        """Switch to `state`, which describes the staged files and those in place that stay."""
        _sync_folders(self.staging, state.files)
        writing.sync_folder(files.parent(self.staging))
        switch = _Switch(state, self.staging, stamps_in(self.folder, replaced))
        about = {"staging": files.basename(self.staging), "replaces": switch.replaces}
        self._write(_NEXT, {"version": STATE_VERSION, **state._asdict(), **about})
        writing.remove(self._path(_MARKER))
        writing.sync_folder(self.records)
        self._finish(switch)
        self.discard()

    def discard(self) -> None:
        writing.remove(self._path(_NEXT))
        writing.remove_tree(self._path(_STAGING))

    def _can_finish(self, switch: _Switch) -> bool:
        """Whether every new file is there, and nothing else has been put in the way since."""
        wanted = switch.state.files
        present, staged = stamps_in(self.folder, wanted), stamps_in(switch.staging, wanted)
        in_the_way = staged.keys() & present.keys()
        needed = {*staged, *filter(holds_weights, wanted)}  # A side file that stays may be edited.
        return all(seem_alike((present | staged).get(n), wanted[n]) for n in needed) and all(
            seem_alike(present[name], switch.replaces.get(name)) for name in in_the_way
        )

    def _finish(self, switch: _Switch) -> None:
        state, staging, replaces = switch
        staged = list(stamps_in(staging, state.files))
        place = Destination(self.folder)
        place.check_names(staged)
        present = stamps_in(self.folder, replaces)
        old = [name for name in present if seem_alike(present[name], replaces[name])]
        # No file of the old weights may lie beside one of the new: a server would load the mix.
        shards = [name for name in staged if holds_weights(name)]
        place.remove([n for n in old if n not in state.files or (n in shards and len(shards) > 1)])
        for name in sorted(staged, key=lambda name: (holds_weights(name), name.endswith(".json"))):
            writing.make_folder(files.parent(place.path_of(name)))
            writing.move(files.join(staging, name), place.path_of(name))
        _sync_folders(self.folder, staged)
        # A move sets a file's ctime.
        self.save_state(state._replace(files={**state.files, **stamps_in(self.folder, staged)}))
        self._write(_MARKER, {"version": f"{state.at:06d}"})

    def _write(self, name: str, fields: Mapping[str, Any]) -> None:
        writing.replace_file(self._path(name), json.dumps(fields).encode())

    def _load(self, name: str) -> Any:
        return json.loads(files.small_content(self._path(name), _LONGEST_RECORD))

    def _read(self, name: str) -> _Switch | None:
        try:
            fields = self._load(name)
            if (version := fields.pop("version")) not in (1, STATE_VERSION):
                raise CheckpointError(
                    f"{self._path(name)} has version {version!r:.20}. Upgrade reshard."
                )
            staging = files.join(self._path(_STAGING), files.basename(fields.pop("staging", "")))
            replaces = fields.pop("replaces", {})
            state = State(**fields)
            if not all(map(links.stays_inside, [*state.files, *replaces])):
                return None
            if version == 1:
                return self._migrate(name, state, staging)
            return _Switch(state, staging, replaces)
        except (AttributeError, LookupError, TypeError, ValueError):
            return None

    def _migrate(self, name: str, state: State, staging: str) -> _Switch:
        """Drop the strays from a version 1 state, which took all beside the weights as its own."""
        old = self.state() if name == _NEXT else None
        made = {*state.base_files, *(files.names_in(staging) if name == _NEXT else ())}
        own = {n: at for n, at in state.files.items() if n in made or _MODEL_FILE.fullmatch(n)}
        return _Switch(state._replace(files=own), staging, old.files if old else {})

    def _path(self, name: str) -> str:
        return files.join(self.records, name)


def _sync_folders(root: str, names: Iterable[str]) -> None:
    """Sync `root`, and each folder on the way to one of its files."""
    for folder in {"", *(inner for name in names for inner in links.folders_of(name))}:
        writing.sync_folder(files.join(root, folder))
