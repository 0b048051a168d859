"""Running within a limit on memory, and saying which one a job has met."""

import errno
import os
import sys
import threading
from importlib import import_module

from reshard._core.address_space import Limit, tightest_limit
from reshard._core.allocator import share_freed_buffers_between_threads
from reshard._core.errors import Error
from reshard._core.sizes import KIB, MIB

_STACK = 4 * MIB
_FOR_NUMPY = 96 * MIB
"""What its import reserves. With less, OpenBLAS ends the process with no error to catch."""
_AMPLE = 512 * MIB


def reserve_sparingly() -> None:
    """Set the process up, which must be reshard's own and must not have imported numpy yet."""
    # The engine has its own threads, and these would only spin while numpy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if tightest_limit() is not None:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each reserves a stack and a buffer of 32 MiB.
        threading.stack_size(_STACK)
        share_freed_buffers_between_threads()  # Each further arena reserves 64 MiB.


def require_room_for_numpy() -> None:
    limit = tightest_limit()
    if limit is not None and "numpy" not in sys.modules:
        if limit.room < _FOR_NUMPY:
            raise Error(_over(limit))
        import_module("numpy")  # By its first use, the index and the buffers may have the room.


def why_out_of_memory(error: BaseException) -> str | None:
    """Explain an error that came from a lack of memory, whatever it was taken for on its way up."""
    limit = tightest_limit()
    cause: BaseException | None = error
    while cause is not None and not _is_lack(cause, limit):
        cause = cause.__cause__
    if cause is None:
        return None
    if limit is not None:
        return _over(limit)
    return (
        "Out of memory. A job needs --max-memory for tensor data, and up to 2 kB for each chunk of "
        "the source and of the result. Lower the first, write fewer ranks, or give the job more "
        "memory."
    )


def _is_lack(error: BaseException, limit: Limit | None) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if limit is None:
        return False
    if isinstance(error, ImportError):
        return error.path is not None  # That of a library which is there, but cannot be mapped.
    return isinstance(error, RuntimeError) and limit.room < 2 * _STACK  # No thread can start.


def _over(limit: Limit) -> str:
    return (
        f"Out of memory: `ulimit {limit.option}` limits this process's {limit.title} to "
        f"{limit.size // KIB} KiB. Run the same command under a higher limit, such as `ulimit "
        f"{limit.option} {max(2 * limit.size, _AMPLE) // KIB}` in a new shell, or on a node that "
        "has none."
    )
