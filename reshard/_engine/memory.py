"""The buffer pool, which is the memory cap."""

import queue
from collections.abc import Iterator
from contextlib import contextmanager

from reshard._core.address_space import tightest_limit
from reshard._core.allocator import mapped_buffer
from reshard._core.errors import UsageError
from reshard._core.sizes import GIB, MIB
from reshard._kernels.arrays import np

ALIGNMENT = 16
_BAND, _BLOCK = 8 * MIB, 2 * MIB
"""Smaller ones spend longer in Python, under the GIL. Larger ones leave the processor's cache."""
_BLOCKS = 4
_LEAST_PER_WORKER = 2 * _BLOCKS * ALIGNMENT
_MOST_PER_WORKER = GIB
_MOST_WORKERS = 1024
_RESERVED_BY_A_THREAD = 128 * MIB
"""Its stack, its arena of malloc, its buffer of OpenBLAS and its blocks."""


class Workspace:
    """One worker's buffers."""

    def __init__(self, block: int, usual_band: int, widest_band: int) -> None:
        self.read, self.spare, self.second_spare, self.gather = map(
            mapped_buffer, [block] * _BLOCKS
        )
        self._band, self._usual, self.widest_band = mapped_buffer(0), usual_band, widest_band

    def band(self, size: int) -> memoryview:
        """Give the buffer for a band, of at least `size` bytes. Its content is not kept."""
        if len(self._band) < size:
            self._band = mapped_buffer(0)  # The old one goes before the new one is reserved.
            self._band = mapped_buffer(max(size, min(max(self._usual, 2 * size), self.widest_band)))
        return self._band


class Pool:
    """Splits `max_memory` between the workers. Buffers are reserved when they are first used."""

    def __init__(
        self,
        max_memory: int,
        workers: int,
        is_remote: bool = False,
        least_band: int = 0,
        least_share: int = 0,
    ) -> None:
        """Size the buffers. For an object store, requests are larger, and each is copied once."""
        if max_memory < _LEAST_PER_WORKER:
            raise UsageError(f"--max-memory must be at least {_LEAST_PER_WORKER} bytes.")
        if (limit := tightest_limit()) is not None:
            workers = min(workers, limit.room // _RESERVED_BY_A_THREAD)
            max_memory = min(max_memory, max(limit.room // 4, MIB, 3 * least_band))
        band, block = (max(_BAND, least_band), 2 * _BLOCK) if is_remote else (_BAND, _BLOCK)
        affordable = max_memory // max(3 * band if is_remote else _LEAST_PER_WORKER, least_share)
        self.workers = max(min(workers, _MOST_WORKERS, affordable), 1)
        each = min(max_memory // self.workers, max(_MOST_PER_WORKER, 3 * band))
        self.block = _aligned_down(min(block, each // (2 * _BLOCKS)))
        self.wide_band = _aligned_down(each - _BLOCKS * self.block)
        if is_remote:
            self.wide_band = min(self.wide_band, _aligned_down(each // 2))
        self.band = min(aligned(band), self.wide_band)
        self._idle: queue.LifoQueue[Workspace | None] = queue.LifoQueue()
        for _ in range(self.workers):
            self._idle.put(None)

    @contextmanager
    def workspace(self) -> Iterator[Workspace]:
        workspace = self._idle.get()
        try:
            workspace = workspace or Workspace(self.block, self.band, self.wide_band)
            yield workspace
        finally:
            self._idle.put(workspace)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _aligned_down(size: int) -> int:
    return size - size % ALIGNMENT


def new_buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data
