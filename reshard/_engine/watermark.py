"""Syncing unfinished files now and then, so that a job that resumes loses little."""

import threading
from collections.abc import Callable, Sequence

from reshard._core.sizes import MIB
from reshard._engine.journal import Partial, SyncedRange
from reshard._engine.plan import Mark
from reshard._storage.seals import SAMPLE_BYTES, digest_of_ranges
from reshard._storage.writing import FileWriter

BYTES_BETWEEN_MARKS = 256 * MIB

Reached = Callable[[Partial], object]
"""A callback for a point before which all is on disk."""


class Watermark:
    """The end of the tasks that are done with none missing before them."""

    def __init__(self, writers: Sequence[FileWriter], start: Partial, reached: Reached) -> None:
        self._writers, self._start, self._reached = writers, start, reached
        self._ranges = dict(zip(writers, start.ranges, strict=False))
        self._ahead: dict[int, tuple[Mark, int]] = {}
        self._next = self._written = self._saved = 0
        self._mark = Mark()
        self._lock, self._saving = threading.Lock(), threading.Lock()

    def add(self, number: int, end: Mark, written: int) -> None:
        with self._lock:
            self._ahead[number] = end, written
            while self._next in self._ahead:
                self._mark, size = self._ahead.pop(self._next)
                self._next, self._written = self._next + 1, self._written + size
            unsaved = self._written - self._saved
        # Others go on while one thread syncs, but not so far that a crash would lose much.
        must_wait = unsaved > 1.5 * BYTES_BETWEEN_MARKS
        if unsaved >= BYTES_BETWEEN_MARKS and self._saving.acquire(blocking=must_wait):
            try:
                if self._written - self._saved >= BYTES_BETWEEN_MARKS:
                    self.save()
            finally:
                self._saving.release()

    def save(self) -> None:
        with self._lock:
            mark, written = self._mark, self._written
        if written > self._saved:
            for writer in self._writers:
                self._ranges[writer] = self._last_range(writer)
                writer.sync()
            ranges = [self._ranges[writer] for writer in self._writers]
            self._reached(Partial(self._start.files, mark, self._start.written + written, ranges))
        self._saved = written

    def _last_range(self, writer: FileWriter) -> SyncedRange:
        """Digest the end of the latest write. Do so before the sync, so that the sync covers it."""
        offset, length = writer.last_write
        end = offset + length - min(length, SAMPLE_BYTES), min(length, SAMPLE_BYTES)
        known = self._ranges.get(writer)
        if known is not None and (not length or known[:2] == end):
            return known
        return SyncedRange(*end, digest_of_ranges(writer.path, [end]))
