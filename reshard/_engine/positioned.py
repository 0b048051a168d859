"""Writing files at any offset, so that each band is read once for all that it reaches."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from reshard._core.errors import Error
from reshard._core.output import OutputFile
from reshard._core.sizes import MIB
from reshard._engine.journal import Partial, Witness
from reshard._engine.local import Engine
from reshard._engine.plan import Mark, Task, tasks_for
from reshard._engine.threads import run_all
from reshard._engine.wave import Wave
from reshard._storage.seals import SAMPLE_BYTES, digest_of_ranges
from reshard._storage.writing import FileWriter

BYTES_BETWEEN_MARKS = 256 * MIB

Advance = Callable[[int], object]
"""Told of each batch of bytes that is done, from any thread. It may raise to stop the job."""
Reached = Callable[[Mark, int, Sequence[Witness]], object]
"""Told of a mark before which all is on disk, the bytes up to it, and each file's witness."""


def write_wave(
    engine: Engine,
    files: Sequence[OutputFile],
    paths: Sequence[str],
    advance: Advance,
    start: Partial,
    reached: Reached,
) -> None:
    """Produce each file at its path, and sync it. All are open together."""
    pool, filler = engine.pool, engine.filler
    with ExitStack() as stack:
        writers = [
            stack.enter_context(closing(FileWriter(path, file.size)))
            for file, path in zip(files, paths, strict=True)
        ]
        wave, watermark = Wave(files, writers), _Watermark(writers, start.witnesses, reached)
        if start.mark != Mark():
            with pool.workspace() as workspace:
                wave.resume(start.mark, workspace.read)

        def run(numbered: tuple[int, Task]) -> None:
            with pool.workspace() as workspace:
                written = wave.run(numbered[1], filler, workspace)
            watermark.add(numbered[0], numbered[1].end, written)
            advance(written)

        def finish(number: int) -> None:
            advance(wave.finish(number))

        try:
            tasks = tasks_for(files, pool, filler.is_scattered, start.mark)
            run_all(enumerate(tasks), run, pool.workers)
        except KeyboardInterrupt:
            with suppress(Error):
                watermark.save()
            raise
        run_all(range(len(files)), finish, pool.workers)


class _Watermark:
    """The end of the tasks that are done with none missing before them."""

    def __init__(
        self, writers: Sequence[FileWriter], witnesses: Sequence[Witness], reached: Reached
    ) -> None:
        self._writers, self._reached = writers, reached
        self._witnesses = dict(zip(writers, witnesses, strict=False))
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
        if unsaved >= BYTES_BETWEEN_MARKS and self._saving.acquire(
            unsaved > 1.5 * BYTES_BETWEEN_MARKS
        ):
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
                self._witnesses[writer] = self._witness(writer)
                writer.sync()
            self._reached(mark, written, [self._witnesses[writer] for writer in self._writers])
        self._saved = written

    def _witness(self, writer: FileWriter) -> Witness:
        """The end of the latest write. Take it before the sync, so that the sync covers it."""
        offset, length = writer.last_write
        end = offset + length - min(length, SAMPLE_BYTES), min(length, SAMPLE_BYTES)
        known = self._witnesses.get(writer)
        if known is not None and (not length or known[:2] == end):
            return known
        return Witness(*end, digest_of_ranges(writer.path, [end]))
