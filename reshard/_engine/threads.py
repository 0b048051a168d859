"""Running tasks on threads."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")

_MOST_DEFAULT_WORKERS = 16
Advance = Callable[[int], object]
"""A callback for each count of bytes that is done, from any thread. It may raise to stop."""


def default_workers() -> int:
    """Count the cores, but give at least two workers: one waits for the disk while one copies."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(2, min(cores or 1, _MOST_DEFAULT_WORKERS))


def run_all(
    tasks: Iterable[T],
    run: Callable[[T], None],
    workers: int,
    on_failure: Callable[[], object] = lambda: None,
) -> None:
    """Draw tasks only as workers become free. The first error or interrupt stops the rest.

    The calling thread is one of the workers, and no other outlives the call.
    """
    pending = iter(tasks)
    drawing = threading.Lock()
    failures: list[BaseException] = []
    helpers: list[threading.Thread] = []

    def work() -> None:
        try:
            while not failures:
                with drawing:
                    task = next(pending, None)
                    if task is None:
                        return
                    if len(helpers) < workers - 1:
                        helper = threading.Thread(
                            target=copy_context().run, args=[work], daemon=True
                        )
                        # Past a limit on threads or memory, those that run do all the work.
                        with suppress(RuntimeError):
                            helper.start()
                            helpers.append(helper)
                run(task)
        except BaseException as failure:
            failures.append(failure)
            on_failure()

    work()
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as interrupt:
                failures.append(interrupt)
                on_failure()
    if failures:
        raise failures[0]
