"""Control of the C library's allocator."""

_M_ARENA_MAX = -8


def share_freed_buffers_between_threads() -> None:
    """Give glibc one arena for the rest of the process, which must be reshard's own.

    glibc otherwise keeps each thread's freed buffers for that thread. An object store's client
    makes new ones for every request, and those that are kept would break the memory cap. Giving
    each back to the system would hold it too, but the page faults slow a job by a fifth.
    """
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
