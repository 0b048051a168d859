"""Limits on what a process may reserve, such as `ulimit -v`. They count unused pages too."""

import resource
from typing import NamedTuple

_LIMITS = (
    (resource.RLIMIT_AS, "-v", "address space", 0),
    (resource.RLIMIT_DATA, "-d", "data segment", 5),
)
"""Each with its option of `ulimit`, its name, and the field of /proc/self/statm that it counts."""


class Limit(NamedTuple):
    option: str
    title: str
    size: int
    room: int
    """The bytes that this process may still reserve."""


def tightest_limit() -> Limit | None:
    found = [
        Limit(option, title, size, size - _reserved(field))
        for kind, option, title, field in _LIMITS
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min(found, key=lambda limit: limit.room, default=None)


def _reserved(field: int) -> int:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[field]) * resource.getpagesize()
    except OSError:  # Only Linux has the file.
        return 0
