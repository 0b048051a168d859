"""Ranged reads of objects, where each request costs a round trip."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from typing import TYPE_CHECKING

from reshard._core.errors import CheckpointError
from reshard._core.sizes import KIB, MIB
from reshard._storage import stores

if TYPE_CHECKING:
    from reshard._storage.remote.read_ahead import Need, ReadAhead

NEAR = 512 * KIB
"""The most unwanted bytes that take less time to fetch than another request."""
CONCURRENT_REQUESTS = 32
_AHEAD, _BEHIND = 16 * KIB, 2 * KIB
_LONGEST_JOINED = 2 * MIB
_ROOM_FOR_AN_INDEX = 32 * MIB

Range = tuple[str, int, int]
"""An object, a start and a stop."""


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[tuple[str, int, bytearray]] = []
        self.expected: dict[Range, bytearray] = {}
        self.index: ReadAhead | None = None


class RemoteReads:
    def __init__(self) -> None:
        self.bytes_read = 0
        self._lock, self._own = threading.Lock(), _OfThread()
        self._ahead: ReadAhead | None = None
        self.last_reads: dict[str, int] = {}
        """When a read of each object last ended, by `time.monotonic_ns`."""

    def read_into(self, url: str, offset: int, buffer: memoryview, size: int | None) -> None:
        """Fill `buffer`. A small read also fetches what is near, if the `size` is known."""
        stop = offset + len(buffer)
        try:
            if (content := self._own.expected.pop((url, offset, stop), None)) is not None:
                buffer[:] = content
                return
            ahead = self._ahead or self._own.index
            if ahead and (done := ahead.read_into(url, offset, buffer)):
                offset, buffer = offset + done, buffer[done:]
            if len(buffer) >= _AHEAD or size is None or stop > size:
                self._fetch_into(url, offset, buffer)
            elif buffer:
                start, content = self._block_with(url, offset, stop, size)
                buffer[:] = content[offset - start : stop - start]
        finally:
            self.last_reads[url] = time.monotonic_ns()

    @contextmanager
    def reading_ahead(self, needs: "Iterable[Need]", room: int) -> Iterator[None]:
        from reshard._storage.remote.read_ahead import ReadAhead

        with closing(ReadAhead(needs, room, NEAR, self._fetch_into)) as self._ahead:
            try:
                yield
            finally:
                self._ahead = None

    def _block_with(self, url: str, offset: int, stop: int, size: int) -> tuple[int, bytearray]:
        """Return a block around a range. A thread keeps two, as a zip is parsed from both ends."""
        blocks = self._own.blocks
        for held, start, content in blocks:
            if held == url and start <= offset and stop <= start + len(content):
                return start, content
        start = max(min(offset, size - _AHEAD) - _BEHIND, 0)
        content = self._fetch(url, start, min(offset + _AHEAD, size))
        self._own.blocks = [(url, start, content), *blocks[:1]]
        return start, content

    def expect(self, ranges: Sequence[Range]) -> None:
        """Fetch now, side by side, what this thread is about to read.

        Each range is one read, except that a long one alone is read in pieces, front to back.
        """
        from concurrent.futures import ThreadPoolExecutor

        from reshard._storage.remote.read_ahead import Need, ReadAhead

        expected: dict[Range, bytearray] = {}
        self._own.index, self._own.expected = None, expected
        if len(ranges) == 1:
            [(url, start, stop)], step = ranges, _LONGEST_JOINED
            if stop - start > step:
                starts = range(start, stop, step)
                needs = (Need(url, a, min(a + step, stop), min(step, stop - a)) for a in starts)
                self._own.index = ReadAhead(needs, _ROOM_FOR_AN_INDEX, 0, self._fetch_into)
            return

        def fetch(group: list[Range]) -> None:
            url, first, _ = group[0]
            content = bytearray(max(stop for _, _, stop in group) - first)
            with suppress(CheckpointError):  # The read itself reports it.
                self.read_into(url, first, memoryview(content), None)
                expected.update({own: content[own[1] - first : own[2] - first] for own in group})

        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            for done in [pool.submit(copy_context().run, fetch, g) for g in _neighbours(ranges)]:
                done.result()

    def _fetch(self, url: str, start: int, stop: int) -> bytearray:
        content = bytearray(stop - start)
        self._fetch_into(url, start, memoryview(content))
        return content

    def _fetch_into(self, url: str, start: int, buffer: memoryview) -> None:
        try:
            count = stores.read_into(url, start, buffer)
        except FileNotFoundError:
            raise CheckpointError(f"{url} was removed while it was being read.") from None
        if count != len(buffer):
            stop = start + len(buffer)
            raise CheckpointError(f"{url} ends before byte {stop:,}. Copy the file again.")
        with self._lock:
            self.bytes_read += count


def _neighbours(ranges: Iterable[Range]) -> list[list[Range]]:
    groups: list[list[Range]] = []
    for url, start, stop in sorted(ranges):
        is_near = groups and groups[-1][0][0] == url and start - groups[-1][-1][2] <= _AHEAD
        if not is_near or stop - groups[-1][0][1] > _LONGEST_JOINED:
            groups.append([])
        groups[-1].append((url, start, stop))
    return groups
