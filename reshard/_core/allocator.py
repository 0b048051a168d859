"""Control of the C library's allocator, and buffers that bypass it."""

import mmap
from contextlib import suppress

_M_ARENA_MAX = -8


def mapped_buffer(size: int, huge_pages: bool = False) -> memoryview:
    """Give a buffer whose pages count as memory once they are written, and no more once freed.

    Huge pages, where there are any, spare the faults of one that is filled only once.
    """
    pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    if huge_pages:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)[:size]


def share_freed_buffers_between_threads() -> None:
    """Give glibc one arena for the rest of the process, which must be reshard's own.

    glibc otherwise keeps each thread's freed buffers for that thread. An object store's client
    makes new ones for every request, and those that are kept would break the memory cap. Giving
    each back to the system would hold it too, but the page faults slow a job by a fifth.
    """
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
