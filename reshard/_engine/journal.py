"""What has been written and synced, for a job that resumes.

Each process keeps one record, which it replaces by a newer one. None is ever rewritten in place,
so a crash leaves at worst one that does not parse.
"""

import json
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from reshard._core.grouping import consecutive
from reshard._engine.plan import Mark
from reshard._storage import files, writing

VERSION = 1
_LONGEST = 1 << 30


class Partial(NamedTuple):
    files: Sequence[int]
    mark: Mark
    written: int


class Record(NamedTuple):
    done: frozenset[int] = frozenset()
    partial: Partial | None = None
    unchecked: Sequence[Sequence[Any]] = ()
    """From `StoredChecksums.remembered`."""
    claimed: Sequence[str] = ()
    """Files that are written under their final names, in order."""
    last_claimed: tuple[int, int] = (0, 0)
    """The number and the size of the last of them, which completes the checkpoint."""
    is_publishing: bool = False


class Journal:
    def __init__(self, folder: str) -> None:
        self._folder, self._token, self._count = folder, os.urandom(6).hex(), 0
        self._lock = threading.Lock()

    def save(self, record: Record) -> None:
        done = [(run.start, run.stop) for run in consecutive(sorted(record.done))]
        fields = {**record._asdict(), "done": done, "version": VERSION}
        with self._lock:
            self._count += 1
            writing.put(self._path(self._count), json.dumps(fields).encode())
            writing.sync_folder(self._folder)
            if self._count > 1:
                writing.remove(self._path(self._count - 1))

    def _path(self, count: int) -> str:
        return files.join(self._folder, f"{self._token}-{count}.record")


def records_in(folder: str) -> list[Record]:
    return list(_by_path(folder).values())


def release_claims(folder: str) -> None:
    """Before the other records go, or a rerun would write over a finished checkpoint."""
    if claims := [path for path, record in _by_path(folder).items() if record.claimed]:
        for path in claims:
            writing.remove(path)
        writing.sync_folder(folder)


def _by_path(folder: str) -> dict[str, Record]:
    paths = (files.join(folder, n) for n in files.names_in(folder) if n.endswith(".record"))
    return {
        path: found for path in paths if (found := _parsed(files.small_content(path, _LONGEST)))
    }


def _parsed(content: bytes) -> Record | None:
    try:
        fields = json.loads(content)
        if fields.pop("version") != VERSION:
            return None
        done = frozenset(number for run in fields["done"] for number in range(*run))
        partial = fields["partial"] and Partial(
            fields["partial"][0], Mark(*fields["partial"][1]), fields["partial"][2]
        )
        return Record(**{**fields, "done": done, "partial": partial})
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
