"""Ranged reads of spans, wherever they lie."""

import time
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

from reshard._core.backports import Self
from reshard._core.errors import CheckpointError, Problem
from reshard._core.job_caches import job_scope
from reshard._core.spans import Encoded, Span
from reshard._storage import files, stores
from reshard._storage.decoding import Scratch
from reshard._storage.handles import ReadHandles
from reshard._storage.remote_reads import Range, RemoteReads
from reshard._storage.sources import Sources


class Reader:
    """Reads for any number of threads. It opens files as needed, so it still works after `close`.

    The outermost `with Reader()` is the scope of a job's caches.
    """

    def __init__(self) -> None:
        self.sources = Sources()
        self._local = ReadHandles(self.sources)
        self._scratch_files = ReadHandles(Sources())
        self.remote = RemoteReads()
        stores.forget()
        self.scratch = Scratch(self.read_into)
        self._closers = (self._local.close, self._scratch_files.close, self.scratch.close)
        weakref.finalize(self, _call_all, self._closers)

    @property
    def bytes_read(self) -> int:
        return self._local.bytes_read + self.remote.bytes_read

    @property
    def is_remote(self) -> bool:
        return any(map(files.is_url, self.sources.seen))

    def size_of(self, path: str) -> int | None:
        """Return the size of a file and note the file, so that a change to it is noticed."""
        found = self.sources.note(path)
        return None if found is None else found.size

    def forget(self, folder: str) -> None:
        """Stop checking a folder whose files this job itself replaces."""
        self._local.close()
        self.sources.forget(folder)

    def read_into(self, span: Span, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` from `offset` bytes into `span`."""
        source, start = span.source, span.offset + offset
        if isinstance(source, str):
            if files.is_url(source):
                known = self.sources.seen.get(source)
                self.remote.read_into(source, start, buffer, known.size if known else None)
            else:
                self._local.read_into(source, start, buffer)
            return
        decoded = self.scratch.get(source) if isinstance(source, Encoded) else None
        content = decoded.content if decoded else source
        if isinstance(content, str):
            self._scratch_files.read_into(content, start, buffer)
        else:
            assert isinstance(content, bytes)
            buffer[:] = memoryview(content)[start : start + len(buffer)]

    def expect_small(self, ranges: Iterable[Range], room: int) -> None:
        """Have a store send the small ones of this thread's next reads at once, in `room` bytes."""
        if self.remote.bytes_read:
            small = [r for r in ranges if r[2] - r[1] <= room // 8 and files.is_url(r[0])]
            count = bisect_right(list(accumulate(stop - start for _, start, stop in small)), room)
            if count > 1:
                self.remote.expect(small[:count])

    @contextmanager
    def objects_checked(self) -> Iterator[None]:
        """Require that the objects read within this are still the ones that were opened.

        A local file needs no such check, since each read of it makes one.
        """
        started = time.monotonic_ns()
        try:
            yield
        finally:
            reads = self.remote.last_reads.copy()
            if urls := [u for u, at in reads.items() if at >= started and u in self.sources.seen]:
                self.sources.require_unchanged(urls)

    def window(self, span: Span) -> "ReaderWindow":
        if span.length < 0 and isinstance(span.source, Encoded):
            span = span._replace(length=self.scratch.get(span.source).size)
        return ReaderWindow(span, self)

    def open(self, path: str) -> "ReaderWindow":
        """Open a whole file for parsing, which must exist and not be empty."""
        size = self.size_of(path)
        if not size:
            raise CheckpointError(absence(path, size))
        return ReaderWindow(Span(path, 0, size), self, is_index=True)

    def close(self) -> None:
        _call_all(self._closers)

    def __enter__(self) -> Self:
        self._scope = job_scope()
        self._scope.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._scope.__exit__(None, None, None)
        self.close()


class ReaderWindow(NamedTuple):
    span: Span
    reader: Reader
    is_index: bool = False
    """Whether what is read here counts towards the file's identity."""

    def read(self, offset: int, length: int) -> bytes:
        _check_range(self.span, offset, length)
        buffer = bytearray(length)
        self.reader.read_into(self.span, offset, memoryview(buffer))
        content = bytes(buffer)
        if self.is_index:
            self.reader.sources.note_parsed(self.span.file, offset, content)
        return content

    def expect(self, ranges: Sequence[tuple[int, int]]) -> None:
        source, start = self.span.source, self.span.offset
        if isinstance(source, str) and files.is_url(source):
            self.reader.remote.expect([(source, start + a, start + b) for a, b in ranges])


class MemoryWindow(NamedTuple):
    """A span whose bytes have been read already."""

    span: Span
    content: memoryview

    def read(self, offset: int, length: int) -> bytes:
        if not 0 <= offset <= offset + length <= len(self.content):
            _check_range(self.span, offset, length)
        return self.content[offset : offset + length].tobytes()

    def expect(self, ranges: Sequence[tuple[int, int]]) -> None:
        pass


def absence(path: str, size: int | None = None) -> Problem:
    """Describe a file that is missing (`size` None) or empty."""
    if size is not None:
        text = f"{path} is empty. Copy the file again."
    elif target := files.link_target(path):
        text = f"{path} is a link to {target}, which is missing. Copy or download it again."
    else:
        text = f"{path} is missing. Copy the checkpoint again, with all its files."
    return Problem(text, path, is_missing=size is None)


def _check_range(span: Span, offset: int, length: int) -> None:
    if offset < 0 or length < 0 or offset + length > span.length:
        raise CheckpointError(
            f"{span.file} is cut short or damaged: it refers to byte "
            f"{span.offset + offset + length:,}, but the data ends at byte "
            f"{span.offset + span.length:,}. Copy the file again.",
            file=span.file,
        )


def _call_all(functions: tuple[Callable[[], None], ...]) -> None:
    for function in functions:
        function()
