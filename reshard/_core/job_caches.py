"""Caches that belong to one job, and end with it.

A thread shares them if it runs in a `contextvars.copy_context()` of the one that starts it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_CACHES: ContextVar[dict[object, Any] | None] = ContextVar("caches", default=None)


@contextmanager
def job_scope() -> Iterator[None]:
    """Give the code within this its own caches, unless it is already part of a job."""
    if _CACHES.get() is not None:
        yield
        return
    caches: dict[object, Any] = {}
    token = _CACHES.set(caches)
    try:
        yield
    finally:
        _CACHES.reset(token)
        caches.clear()  # A store's open connections keep copies of the context.


def job_cache(maxsize: int) -> Callable[[F], F]:
    """Like `lru_cache`, with one cache for each job. Outside any job, nothing is remembered."""

    def decorate(function: F) -> F:
        @wraps(function)
        def cached(*args: Any) -> Any:
            if (caches := _CACHES.get()) is None:
                return function(*args)
            if function not in caches:
                caches.setdefault(function, lru_cache(maxsize)(function))
            return caches[function](*args)

        return cast(F, cached)

    return decorate
