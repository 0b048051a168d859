"""What has been written and synced, for a job that resumes.

A process replaces its record by a newer one. None is ever rewritten in place, so a crash leaves at
worst one that does not parse. A record says how to recognize each file that it vouches for.
"""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reshard._core.arithmetic.quantizing import RoundingError
from reshard._core.job_caches import job_cache
from reshard._engine.plan import Mark
from reshard._storage import files, publications, writing
from reshard._storage.seals import Seal, digest_of_ranges

VERSION = 2
_LONGEST = 1 << 30


class SyncedRange(NamedTuple):
    """A range of an unfinished file that was written and synced, and will not change."""

    offset: int
    length: int
    digest: str

    def fits(self, path: str) -> bool:
        return self.digest == digest_of_ranges(path, [(self.offset, self.length)]) != ""


class Partial(NamedTuple):
    """How far a batch of files has come."""

    files: Sequence[int]
    mark: Mark
    written: int
    ranges: Sequence[SyncedRange] = ()
    """A range of each file, by which it is recognized."""


class Record(NamedTuple):
    """One file of the journal. The names of its fields are stored."""

    done: Mapping[int, Seal] = {}
    partial: Partial | None = None
    unchecked: Sequence[Sequence[Any]] = ()
    """The stored CRCs that are still to be checked, from `StoredChecksums.snapshot`."""
    claimed: Sequence[str] = ()
    """Files that are written under their final names, in order."""
    claimed_as: Mapping[str, tuple[int, int]] = {}
    """The number and the size of each. Version 1 has those of the last alone."""
    is_publishing: bool = False
    """Whether a version 1 run had begun to publish. It does not say what."""
    largest_error: RoundingError | None = None
    """That of the FP8 codes so far. It is stored only if there are any."""


class Journal:
    """One chain of records, each of which replaces the one before."""

    def __init__(self, folder: str) -> None:
        self._folder, self._token, self._count = folder, os.urandom(6).hex(), 0
        self._lock = threading.Lock()

    def save(self, record: Record) -> None:
        fields = {**record._asdict(), "version": VERSION}
        if record.largest_error is None:
            del fields["largest_error"]
        with self._lock:
            self._count += 1
            path, content = self._path(self._count), json.dumps(fields).encode()
            writing.put(path, content)
            if files.is_url(path):
                _saved_in_stores()[self._token] = path, content
            writing.sync_folder(self._folder)
            if self._count > 1:
                writing.remove(self._path(self._count - 1))

    def _path(self, count: int) -> str:
        return files.join(self._folder, f"{self._token}-{count}.record")


@job_cache(maxsize=1)
def _saved_in_stores() -> dict[str, tuple[str, bytes]]:
    """Give the last record of each of this job's chains, which spares a request to read it."""
    return {}


def records_in(folder: str) -> list[Record]:
    return list(records_by_path(folder).values())


def records_by_path(folder: str) -> dict[str, Record]:
    records, saved = {}, dict(_saved_in_stores().copy().values())
    for name in files.names_in(folder):
        if name.endswith(".record") and not name.startswith(publications.PREFIX):
            path = files.join(folder, name)
            if record := _parse(saved.get(path) or files.small_content(path, _LONGEST)):
                records[path] = record
    return records


def largest_error_in(records: Sequence[Record]) -> RoundingError | None:
    return max(filter(None, (record.largest_error for record in records)), default=None)


def withdraw(paths: Sequence[str]) -> None:
    """Durably remove records of one folder."""
    for path in paths:
        writing.remove(path)
    if paths:
        writing.sync_folder(files.parent(paths[0]))


def release_claims(folder: str) -> None:
    """Remove the claims. If they outlived the rest, a rerun would overwrite a finished result."""
    withdraw([path for path, record in records_by_path(folder).items() if record.claimed])


def _parse(content: bytes) -> Record | None:
    try:
        fields = json.loads(content)
        version = fields.pop("version")
        if version == 1:
            return _migrate(fields)
        if version != VERSION:
            return None
        done = {int(number): Seal(*seal) for number, seal in fields["done"].items()}
        partial = None
        if fields["partial"]:
            numbers, mark, written, ranges = fields["partial"]
            partial = Partial(numbers, Mark(*mark), written, [SyncedRange(*r) for r in ranges])
        if "largest_error" in fields:
            fields["largest_error"] = RoundingError(*fields["largest_error"])
        return Record(**{**fields, "done": done, "partial": partial})
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _migrate(fields: Mapping[str, Any]) -> Record:
    """Keep only what version 1 left in the destination, since it cannot prove its files."""
    claimed = fields["claimed"]
    claimed_as = {claimed[-1]: fields["last_claimed"]} if claimed else {}
    return Record(claimed=claimed, claimed_as=claimed_as, is_publishing=fields["is_publishing"])
