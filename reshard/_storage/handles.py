"""A bounded set of open files that threads share."""

import os
import threading

from reshard._core.errors import CheckpointError
from reshard._storage import files
from reshard._storage.sources import Sources

_MOST_OPEN = 48


class _Handle:
    def __init__(self, descriptor: int, checked_as: os.stat_result) -> None:
        self.descriptor, self.checked_as, self.users = descriptor, checked_as, 0


class ReadHandles:
    """Open files. One that `sources` has noted gives the bytes that it had then, or an error."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._open: dict[str, _Handle] = {}
        self._lock = threading.Lock()
        self.bytes_read = 0

    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        """Fill `buffer`, or say that the file is too short."""
        wanted, done = len(buffer), 0
        try:
            handle = self._acquire(path)
            try:
                while done < wanted:
                    count = os.preadv(handle.descriptor, [buffer[done:]], offset + done)
                    if not count:
                        break
                    done += count
                status = os.fstat(handle.descriptor)
            finally:
                with self._lock:
                    handle.users -= 1
                    self.bytes_read += done
        except OSError as cause:
            raise CheckpointError(f"Cannot read {path}: {cause.strerror}.") from cause
        if path in self._sources.seen and _may_have_changed(handle.checked_as, status):
            self._sources.require_same(path, files.info_from(status))
            handle.checked_as = status
        if done < wanted:
            raise CheckpointError(
                f"{path} has {status.st_size:,} bytes, but {offset + wanted:,} are needed. Copy "
                "the file again."
            )

    def close(self) -> None:
        with self._lock:
            self._close_idle(keep=0)

    def _acquire(self, path: str) -> _Handle:
        with self._lock:
            handle = self._open.pop(path, None)
            if handle is None:
                self._close_idle(keep=_MOST_OPEN - 1)
                handle = self._open_checked(path)
            self._open[path] = handle
            handle.users += 1
            return handle

    def _open_checked(self, path: str) -> _Handle:
        descriptor = os.open(self._sources.real_path(path), os.O_RDONLY)
        try:
            handle = _Handle(descriptor, os.fstat(descriptor))
            self._sources.require_in_place(path)
        except BaseException:
            os.close(descriptor)
            raise
        return handle

    def _close_idle(self, keep: int) -> None:
        idle = [path for path, handle in self._open.items() if not handle.users]
        for path in idle[: max(len(self._open) - keep, 0)]:
            os.close(self._open.pop(path).descriptor)


def _may_have_changed(before: os.stat_result, now: os.stat_result) -> bool:
    if now.st_mtime_ns != before.st_mtime_ns or now.st_size != before.st_size:
        return True
    # Removing a file also sets its ctime, but an open one keeps its bytes.
    return now.st_ctime_ns != before.st_ctime_ns and now.st_nlink > 0
