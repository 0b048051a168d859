"""Fetching what a job is about to read, in few large requests and a fixed amount of memory.

The forecast need not be right. What it lacks is fetched when it is read, and what it has in vain
makes way once the reads have passed it.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import NamedTuple

from reshard._core.allocator import mapped_buffer
from reshard._core.errors import CheckpointError

FetchInto = Callable[[str, int, memoryview], None]

_MOST_REQUESTS = 32


class Need(NamedTuple):
    """A range of an object, of which `wanted` bytes will be read."""

    url: str
    start: int
    stop: int
    wanted: int


@dataclass(eq=False)
class _Extent:
    """One request's range. `first` and `last` number its needs in the forecast."""

    url: str
    ranges: list[tuple[int, int]]
    unread: int
    first: int
    last: int
    content: "Future[memoryview] | None" = None

    @property
    def start(self) -> int:
        return self.ranges[0][0]

    @property
    def stop(self) -> int:
        return self.ranges[-1][1]

    @property
    def size(self) -> int:
        return self.stop - self.start

    def add(self, need: Need, number: int) -> None:
        if need.start <= self.stop:
            self.ranges[-1] = self.ranges[-1][0], max(self.stop, need.stop)
        else:
            self.ranges.append((need.start, need.stop))
        self.unread += need.wanted
        self.first, self.last = min(self.first, number), max(self.last, number)

    def wanted_of(self, start: int, stop: int) -> int:
        return sum(max(min(stop, high) - max(start, low), 0) for low, high in self.ranges)


def largest_request(room: int) -> int:
    return min(room // 8, 64 << 20)


class ReadAhead:
    """Holds at most `room` bytes of `needs`, which come in the order of their reads."""

    def __init__(self, needs: Iterable[Need], room: int, gap: int, fetch: FetchInto) -> None:
        self._room, self._free, self._fetch = room, room, fetch
        self._forecast = _extents(needs, room, gap)
        self._held: list[_Extent] = []
        self._next: deque[_Extent] = deque()
        """Those that wait for room, as far as another `room` bytes."""
        self._lock, self._requests = threading.Lock(), ThreadPoolExecutor(_MOST_REQUESTS)
        self._begin_requests()

    def close(self) -> None:
        self._requests.shutdown(cancel_futures=True)

    def read_into(self, url: str, start: int, buffer: memoryview) -> int:
        """Fill as much of the start of `buffer` as was foreseen, and return the count of bytes."""
        done = 0
        while done < len(buffer):
            with self._lock:
                extent = self._extent_with(url, start + done)
            if extent is None or extent.content is None:
                break
            low, high = start + done, min(start + len(buffer), extent.stop)
            try:
                content = extent.content.result()
            except CheckpointError:  # The read's own request shows whether the damage touches it.
                break
            buffer[done : high - start] = content[low - extent.start : high - extent.start]
            done = high - start
            with self._lock:
                extent.unread -= extent.wanted_of(low, high)
                if extent.unread <= 0 and extent in self._held:
                    self._release(extent)
                    self._begin_requests()
        return done

    def _extent_with(self, url: str, at: int) -> _Extent | None:
        held = [own for own in self._held if own.url == url and own.start <= at < own.stop]
        if held:
            return max(held, key=lambda own: own.wanted_of(at, at + 1))
        due = next(
            (own for own in self._next if own.url == url and own.wanted_of(at, at + 1)), None
        )
        if due is not None:
            self._catch_up(due)
        return due

    def _catch_up(self, due: _Extent) -> None:
        """Begin a request that a read has come to, or drop it if there is no room."""
        self._next = deque(own for own in self._next if own is not due and own.last >= due.first)
        for own in self._held.copy():
            if own.last < due.first and own.content and own.content.done():
                self._release(own)
        if due.size <= self._free:
            self._begin(due)
        self._begin_requests()

    def _begin_requests(self) -> None:
        while True:
            waiting = sum(extent.size for extent in self._next)
            while waiting < self._room and (extent := next(self._forecast, None)):
                self._next.append(extent)
                waiting += extent.size
            if not self._next or self._next[0].size > self._free:
                return
            self._begin(self._next.popleft())

    def _begin(self, extent: _Extent) -> None:
        def fetch() -> memoryview:
            # Freed buffers of many sizes would leave holes in the heap, beyond the cap.
            content = mapped_buffer(extent.size, huge_pages=True)
            self._fetch(extent.url, extent.start, content)
            return content

        self._free -= extent.size
        self._held.append(extent)
        extent.content = self._requests.submit(copy_context().run, fetch)

    def _release(self, extent: _Extent) -> None:
        self._held.remove(extent)
        self._free += extent.size


def _extents(needs: Iterable[Need], room: int, gap: int) -> Iterator[_Extent]:
    """Join neighbours among each half a room of needs, so that the next half loads meanwhile."""
    window: list[tuple[Need, int]] = []
    size = 0
    for number, need in enumerate(needs):
        if size + need.stop - need.start > room // 2:
            yield from _joined(window, largest_request(room), gap)
            window, size = [], 0
        window.append((need, number))
        size += need.stop - need.start
    yield from _joined(window, largest_request(room), gap)


def _joined(window: list[tuple[Need, int]], largest: int, gap: int) -> list[_Extent]:
    joined: list[_Extent] = []
    for need, number in sorted(window):
        last = joined[-1] if joined and joined[-1].url == need.url else None
        if last and need.start - last.stop <= gap and need.stop - last.start <= largest:
            last.add(need, number)
        else:
            joined.append(_Extent(need.url, [(need.start, need.stop)], need.wanted, number, number))
    return sorted(joined, key=lambda extent: extent.first)
