"""What the standard library has from Python 3.11, for 3.10 too."""

import sys

if sys.version_info >= (3, 11):
    from enum import StrEnum
    from typing import NamedTuple, Self
else:
    from enum import Enum

    from typing_extensions import NamedTuple, Self  # This NamedTuple can be generic.

    class StrEnum(str, Enum):
        __str__ = str.__str__  # `format` follows it.


__all__ = ["NamedTuple", "Self", "StrEnum", "possessive"]


def possessive(pattern: bytes, group: bytes) -> bytes:
    """Return `(?:pattern)*+`, which may take the name `group`.

    A plain `*` keeps a way back for each repeat, hundreds of bytes each. A lookahead drops them.
    """
    if sys.version_info >= (3, 11):
        return rb"(?:%b)*+" % pattern
    return rb"(?:(?=(?P<%b>(?:%b){1,1000}))(?P=%b))*" % (group, pattern, group)
