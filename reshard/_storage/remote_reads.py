"""Ranged reads of objects, where each request costs a round trip."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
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


class RemoteReads:
    def __init__(self) -> None:
        self.bytes_read = 0
        self._lock, self._last = threading.Lock(), threading.local()
        self._expected: dict[tuple[str, int, int], bytearray] = {}
        self._ahead: ReadAhead | None = None
        self.last_reads: dict[str, int] = {}
        """When a read of each object last ended, by `time.monotonic_ns`."""

    def read_into(self, url: str, offset: int, buffer: memoryview, size: int | None) -> None:
        """Fill `buffer`. A small read also fetches what is near, if the `size` is known."""
        stop = offset + len(buffer)
        try:
            if self._ahead and (done := self._ahead.read_into(url, offset, buffer)):
                offset, buffer = offset + done, buffer[done:]
            if (content := self._expected.pop((url, offset, stop), None)) is not None:
                buffer[:] = content
            elif len(buffer) >= _AHEAD or size is None or stop > size:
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
        blocks: list[tuple[str, int, bytearray]] = getattr(self._last, "blocks", [])
        for held, start, content in blocks:
            if held == url and start <= offset and stop <= start + len(content):
                return start, content
        start = max(min(offset, size - _AHEAD) - _BEHIND, 0)
        content = self._fetch(url, start, min(offset + _AHEAD, size))
        self._last.blocks = [(url, start, content), *blocks[:1]]
        return start, content

    def expect(self, url: str, ranges: Sequence[tuple[int, int]]) -> None:
        """Fetch small ranges now, all at once, for the reads that are about to ask for them."""
        from concurrent.futures import ThreadPoolExecutor

        groups: list[list[tuple[int, int]]] = []
        for start, stop in sorted(ranges):
            is_near = groups and start - groups[-1][-1][1] <= _AHEAD
            if not is_near or stop - groups[-1][0][0] > _LONGEST_JOINED:
                groups.append([])
            groups[-1].append((start, stop))

        def fetch(group: list[tuple[int, int]]) -> None:
            first = group[0][0]
            content = self._fetch(url, first, max(stop for _, stop in group))
            self._expected |= {(url, a, b): content[a - first : b - first] for a, b in group}

        self._expected.clear()
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            for fetched in [pool.submit(copy_context().run, fetch, group) for group in groups]:
                fetched.result()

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
