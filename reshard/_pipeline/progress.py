"""Progress: a bar on a terminal, and a plain line now and then in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from reshard._core.sizes import format_size

_SECONDS_BETWEEN_LINES = 30.0


@contextmanager
def progress(action: str, total: int, quiet: bool) -> Iterator[Callable[[int], object]]:
    """Show progress, and yield a function that any thread may call with a count of bytes done."""
    if quiet or sys.stderr is None:
        yield lambda count: None
    elif not sys.stderr.isatty():
        yield _Lines(action, total).advance
    else:
        from tqdm import tqdm

        lock = threading.Lock()
        with tqdm(total=total, desc=action, unit="B", unit_scale=True, leave=False) as bar:

            def advance(count: int) -> None:
                with lock:
                    bar.update(count)

            yield advance


class _Lines:
    def __init__(self, action: str, total: int) -> None:
        self._action, self._total, self._done = action, max(total, 1), 0
        self._started = self._printed = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done, now = self._done + count, time.monotonic()
            if now - self._printed < _SECONDS_BETWEEN_LINES or not count:
                return
            self._printed, rate = now, self._done / max(now - self._started, 1e-9)
            done = f"{self._done / self._total:.0%} of {format_size(self._total)}"
            left = f"{max(self._total - self._done, 0) / rate / 60:.1f} min left"
            line = f"{self._action}: {done}, {format_size(rate)}/s, {left}"
            print(line, file=sys.stderr, flush=True)
