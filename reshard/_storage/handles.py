"""A bounded set of open files that threads share."""

import os
import threading
from dataclasses import dataclass

from reshard._core.errors import CheckpointError

_MOST_OPEN = 48


@dataclass(slots=True)
class _Handle:
    descriptor: int
    users: int = 0


class ReadHandles:
    def __init__(self) -> None:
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
                        raise CheckpointError(
                            f"{path} has {os.fstat(handle.descriptor).st_size:,} bytes, but "
                            f"{offset + wanted:,} are needed. Copy the file again."
                        )
                    done += count
            finally:
                with self._lock:
                    handle.users -= 1
                    self.bytes_read += done
        except OSError as cause:
            raise CheckpointError(f"Cannot read {path}: {cause.strerror}.") from cause

    def close(self) -> None:
        with self._lock:
            self._close_idle(keep=0)

    def _acquire(self, path: str) -> _Handle:
        with self._lock:
            handle = self._open.pop(path, None)
            if handle is None:
                self._close_idle(keep=_MOST_OPEN - 1)
                handle = _Handle(os.open(path, os.O_RDONLY))
            self._open[path] = handle
            handle.users += 1
            return handle

    def _close_idle(self, keep: int) -> None:
        idle = [path for path, handle in self._open.items() if not handle.users]
        for path in idle[: max(len(self._open) - keep, 0)]:
            os.close(self._open.pop(path).descriptor)
