"""Keeping the disk busy, and the page cache small, while large files are written on Linux."""

import ctypes
import errno
import fcntl
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from functools import cache

from reshard._core.job_caches import job_cache
from reshard._core.sizes import MIB

_WAIT_BEFORE, _WRITE = 1, 2
_GET_SEALS = 1034
_WINDOW = 128 * MIB


@cache
def _linux_call(name: str) -> Callable[..., int] | None:
    library = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    return getattr(library, name, None)


def preallocate(descriptor: int, size: int) -> None:
    """Reserve space if the mount can. Where it cannot, posix_fallocate would write every block."""
    if fallocate := _linux_call("fallocate"):
        fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def is_in_memory(descriptor: int) -> bool:
    """Whether a file is on tmpfs, where alone files have seals."""
    try:
        fcntl.fcntl(descriptor, _GET_SEALS)
    except OSError:
        return False
    return sys.platform == "linux"


class _Writeback:
    """Sends each write to the disk at once, and frees its pages once a window of others follows.

    Reusing those pages takes a third of the processor time of faulting in new ones, and a job
    does not push everything else out of the page cache.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[int, int, int]] = deque()
        self._size = 0
        # A duplicate would keep a file open too, but closing one has FUSE and NFS send the file.
        self._in_use = Counter[int]()
        self._lock = threading.Condition()

    def add(self, descriptor: int, offset: int, length: int) -> None:
        if not _sync_range(descriptor, offset, length, _WRITE):
            return
        old = []
        with self._lock:
            self._recent.append((descriptor, offset, length))
            self._size += length
            while self._size > _WINDOW:
                earlier, start, size = self._recent.popleft()
                self._size -= size
                old.append((earlier, start, size))
                self._in_use[earlier] += 1
        try:
            for earlier, start, size in old:
                _sync_range(earlier, start, size, _WAIT_BEFORE)
                os.posix_fadvise(earlier, start, size, os.POSIX_FADV_DONTNEED)
        finally:
            with self._lock:
                self._in_use.subtract(earlier for earlier, _, _ in old)
                self._lock.notify_all()

    def forget(self, descriptor: int) -> None:
        """Drop the writes to `descriptor`, which must be done before it is closed."""
        with self._lock:
            self._recent = deque(extent for extent in self._recent if extent[0] != descriptor)
            self._size = sum(size for _, _, size in self._recent)
            self._lock.wait_for(lambda: not self._in_use[descriptor])


def _sync_range(descriptor: int, offset: int, length: int, flags: int) -> bool:
    """Sync a range, and return whether the mount can. fsync does not repeat an error seen here."""
    call = _linux_call("sync_file_range")
    if call is None:
        return False
    if call(descriptor, ctypes.c_int64(offset), ctypes.c_int64(length), flags) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
        raise OSError(code, os.strerror(code))
    return False


@job_cache(maxsize=1)
def writeback_of_job() -> _Writeback:
    return _Writeback()
