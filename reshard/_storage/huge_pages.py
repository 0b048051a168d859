"""Giving a file on tmpfs huge pages just before they are written.

A write holds its file's lock while it fetches pages, one at a time, so threads that fill one file
take turns. Linux 6.1 and later fetch a huge page at a third of the cost, and without that lock.
It is asked through a mapping, which nothing reads or writes. If it declines, the write does the
same as ever.
"""

import ctypes
import errno
import mmap
import os
import threading
from contextlib import suppress
from functools import cache

from reshard._core.address_space import tightest_limit
from reshard._core.sizes import KIB, MIB

_PAGE, _HUGE_PAGE = 4 * KIB, 2 * MIB
_MAP_FIXED, _MAP_FAILED = 0x10, ctypes.c_void_p(-1).value
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25


class HugePages:
    """The huge pages of one file, which any thread may ask for until `close`."""

    def __init__(self, path: str, size: int) -> None:
        self._count = size // _HUGE_PAGE
        self._asked, self._lock = bytearray(self._count), threading.Lock()
        self._reserved = self._start = 0
        self._is_granted = True
        # Under a limit on addresses, the buffers need all that there are.
        if self._count and mmap.PAGESIZE == _PAGE and tightest_limit() is None:
            with suppress(OSError), open(path, "r+b", buffering=0) as file:
                os.ftruncate(file.fileno(), size)
                self._map(file.fileno())

    def fetch(self, offset: int, length: int) -> None:
        """Ask for the pages under a range of the file."""
        if not (self._start and self._is_granted):
            return
        stop = min(-(-(offset + length) // _HUGE_PAGE), self._count)
        with self._lock:
            first = self._asked.find(0, offset // _HUGE_PAGE, stop)
            if first < 0:
                return
            stop = self._asked.rfind(0, first, stop) + 1
            self._asked[first:stop] = b"\1" * (stop - first)
        address, size = self._start + first * _HUGE_PAGE, (stop - first) * _HUGE_PAGE
        madvise = _libc().madvise
        for page in range(address, address + size, _HUGE_PAGE):
            madvise(page, _PAGE, _MADV_POPULATE_READ)  # Only a range with a page can be collapsed.
        # EAGAIN means that another thread is writing there. Any other refusal would be repeated.
        if madvise(address, size, _MADV_COLLAPSE) and ctypes.get_errno() != errno.EAGAIN:
            self._is_granted = False
        madvise(address, size, mmap.MADV_DONTNEED)  # The file keeps them; this process does not.

    def close(self) -> None:
        if self._reserved:
            _libc().munmap(self._reserved, (self._count + 1) * _HUGE_PAGE)
        self._reserved = self._start = 0

    def _map(self, descriptor: int) -> None:
        """Map the file at a multiple of the huge page, which takes room for one more."""
        size, map_at = self._count * _HUGE_PAGE, _libc().mmap
        reserved = map_at(None, size + _HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if reserved != _MAP_FAILED:
            self._reserved, start = reserved, reserved + -reserved % _HUGE_PAGE
            flags = mmap.MAP_SHARED | _MAP_FIXED
            if map_at(start, size, mmap.PROT_READ, flags, descriptor, 0) == start:
                self._start = start


@cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    extent, number = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_int
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [*extent, number, number, number, ctypes.c_long]
    library.munmap.argtypes, library.madvise.argtypes = extent, [*extent, number]
    return library
