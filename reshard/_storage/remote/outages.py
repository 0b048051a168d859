"""Trying a request again for as long as a store may be down."""

import os
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from reshard._core.errors import StoreError
from reshard._core.job_caches import job_cache
from reshard._core.log import log_warning
from reshard._storage.remote.connections import Connection
from reshard._storage.remote.contract import Fault

T = TypeVar("T")

_PATIENCE = 150
_PATIENCE_AT_FIRST = 15
"""For a store that was never reached, and whose name is unknown or whose certificate is wrong."""
_LONGEST_DELAY = 900
"""The longest `Retry-After` that is waited for. The Hub counts requests by the five minutes."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4
"""A lease, which a rival takes after 6 silent seconds, must be renewed sooner."""
_FIRST_NOTICE, _BETWEEN_NOTICES = 2, 30
_GLANCE = 0.2


class Denied(StoreError):
    """The credentials do not allow a request."""


class _Job:
    def __init__(self) -> None:
        self.is_ending = False
        self.failure: str | None = None
        self.next_notice = float("-inf")
        self.lost = 0.0
        """The seconds in which any request has failed or waited, up to the time `lost_until`."""
        self.lost_until = float("-inf")
        self.lock = threading.Lock()

    def lose(self, since: float) -> None:
        with self.lock:
            now = time.monotonic()
            self.lost += max(now - max(since, self.lost_until), 0)
            self.lost_until = now


@job_cache(maxsize=1)
def _job() -> _Job:
    return _Job()


def stop_waiting() -> None:
    """Leave each request of this job one try, so that it ends and clears up without delay."""
    _job().is_ending = True


def working_time() -> float:
    """Read a clock that skips this job's outages, in which other processes are silent too."""
    return time.monotonic() - _job().lost


def require_no_outage() -> None:
    """Fail again if a request was given up, which its caller may have taken for a missing file."""
    if (failure := _job().failure) is not None:
        raise StoreError(failure)


def persist(what: str, store: Connection, request: Callable[[], T], is_look: bool) -> T:
    """Repeat `request` until it succeeds, or fails for good. `what` completes "Cannot ...".

    A look that fails, other than by a denial, fails all the job's later ones.
    """
    job, began, first_failure = _job(), time.monotonic(), None
    for tries in count(1):
        try:
            return request()
        except Fault as fault:
            failure, now = f"Cannot {what}: {fault}.", time.monotonic()
            if fault.is_denial:
                raise Denied(f"{failure} {store.advice}") from fault
            if job.is_ending or not fault.is_passing:
                failure = job.failure or failure
                if is_look:
                    job.failure = failure
                raise StoreError(failure) from fault
            job.lose(began)
            first_failure = first_failure or now
            is_hopeless = fault.is_misaddressed and not store.was_reached
            left = first_failure + (_PATIENCE_AT_FIRST if is_hopeless else _PATIENCE) - now
            if left <= 0 or fault.delay > _LONGEST_DELAY:
                why = _why_given_up(store, fault, tries, now - began)
                job.is_ending, job.failure = True, f"{failure} {why}"
                raise StoreError(job.failure) from fault
            pause = fault.delay + _pause(tries)
            if now + pause - began >= _FIRST_NOTICE and now >= job.next_notice:
                job.next_notice = now + _BETWEEN_NOTICES
                log_warning(f"{failure} {_how_long(store, fault, left)}")
        _sleep(pause, job)
    raise AssertionError("unreachable")


def _pause(tries: int) -> float:
    jitter = 0.5 + os.urandom(1)[0] / 510  # The caller's seed stays untouched.
    return min(_FIRST_PAUSE * 2.0 ** min(tries, 10), _LONGEST_PAUSE) * jitter


def _sleep(seconds: float, job: _Job) -> None:
    end = time.monotonic() + seconds
    try:
        while not job.is_ending and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _GLANCE))
            job.lose(end - seconds)
    except KeyboardInterrupt:
        job.is_ending = True
        raise


def _how_long(store: Connection, fault: Fault, left: float) -> str:
    if fault.delay >= 1:
        return f"Waiting {fault.delay:.0f} s, as the store asks."
    doubt = "" if store.was_reached else " It has not answered yet, so its address may be wrong."
    return f"Trying again for up to {left:.0f} s.{doubt}"


def _why_given_up(store: Connection, fault: Fault, tries: int, seconds: float) -> str:
    if fault.delay > _LONGEST_DELAY:
        return f"The store asks for a wait of {fault.delay:,.0f} s. Run the command again then."
    spent = f"It failed {tries} times in {seconds:.0f} s."
    if store.was_reached:
        return f"{spent} Run the command again when the store is back."
    return f"{spent} The store was never reached: check its address and the network."
