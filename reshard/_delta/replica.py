"""The local checkpoint's own records, and changing its files so that a crash can be finished.

`lock` and `state.json` are SGLang's. Its receiver copies the base anew if it finds no marker.
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reshard._core.errors import CheckpointError
from reshard._storage import files, writing

FOLDER = ".weight_sync"
STATE_VERSION = 1
_MARKER, _STATE, _NEXT, _STAGING = "state.json", "reshard.json", "reshard-next.json", "staging"
_LONGEST_RECORD = 1 << 30


class State(NamedTuple):
    """What reshard knew when it last changed or read the whole checkpoint."""

    at: int
    history: Mapping[str, str]
    """The identity of the last version that changed anything, by its number."""
    digests: Mapping[str, str]
    files: Mapping[str, Sequence[object]]
    """The size and stamp of each."""
    base_files: Mapping[str, Sequence[object]]
    base_digest: str | None
    """Of all the base's tensors. None once a full version has taken its place."""


def stamps_in(folder: str, names: Sequence[str]) -> dict[str, Sequence[object]]:
    found = {name: files.info(files.join(folder, name)) for name in names}
    return {name: [at.size, at.stamp] for name, at in found.items() if at is not None}


class Replica:
    def __init__(self, folder: str) -> None:
        self.folder, self.records = folder, files.join(folder, FOLDER)
        self.staging = self._path(_STAGING)

    def marker(self) -> int | None:
        try:
            return int(
                json.loads(files.small_content(self._path(_MARKER), _LONGEST_RECORD))["version"]
            )
        except (LookupError, TypeError, ValueError):
            return None

    def state(self, name: str = _STATE) -> State | None:
        try:
            fields = json.loads(files.small_content(self._path(name), _LONGEST_RECORD))
            if (version := fields.pop("version")) != STATE_VERSION:
                raise CheckpointError(
                    f"{self._path(name)} has version {version!r:.20}. Upgrade reshard."
                )
            return State(**fields)
        except (AttributeError, LookupError, TypeError, ValueError):
            return None

    def is_as_left(self, state: State) -> bool:
        return (
            self.marker() == state.at and stamps_in(self.folder, list(state.files)) == state.files
        )

    def remember(self, state: State, name: str = _STATE) -> None:
        writing.replace_file(
            self._path(name), json.dumps({"version": STATE_VERSION, **state._asdict()}).encode()
        )

    def recover(self) -> None:
        """Finish a switch that had begun, or else drop what was staged."""
        state = self.state(_NEXT)
        if state is not None and self.marker() is None:
            names = list(state.files)
            if stamps_in(self.folder, names) | stamps_in(self.staging, names) == state.files:
                self._switch(state)
        elif state is not None and self.is_as_left(state):
            self.remember(state)
        self.discard()

    def commit(self, state: State) -> None:
        """`state` describes the staged files, and those in place that stay."""
        writing.sync_folder(self.staging)
        self.remember(state, _NEXT)
        writing.remove(self._path(_MARKER))
        writing.sync_folder(self.records)
        self._switch(state)
        self.discard()

    def discard(self) -> None:
        writing.remove(self._path(_NEXT))
        writing.remove_tree(self.staging)

    def _switch(self, state: State) -> None:
        old = self.state()
        for name in files.names_in(self.folder):
            is_ours = name.endswith((".safetensors", ".safetensors.index.json")) or (
                old and name in old.files
            )
            if is_ours and name not in state.files:
                writing.remove(files.join(self.folder, name))
        for name in files.names_in(self.staging):
            writing.move(files.join(self.staging, name), files.join(self.folder, name))
        writing.sync_folder(self.folder)
        self.remember(state)
        writing.replace_file(
            self._path(_MARKER), json.dumps({"version": f"{state.at:06d}"}).encode()
        )

    def _path(self, name: str) -> str:
        return files.join(self.records, name)
