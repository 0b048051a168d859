"""A few bytes at the end of a zip or a pickle, which the frameworks' loaders pass over."""

import struct
from dataclasses import replace

from reshard._containers import zips
from reshard._core.output import Deferred, OutputFile
from reshard._core.spans import Window

_MAGIC = b"\nreshard"
_END = struct.Struct("<H8s")
LONGEST = 0xFFFF - _END.size
"""The most that a zip's comment has room for."""


def with_trailer(file: OutputFile, content: bytes) -> OutputFile:
    trailer = content + _END.pack(len(content), _MAGIC)
    if (deferred := file.deferred) is not None:
        later = Deferred(file.size + len(trailer), lambda: with_trailer(deferred.make(), content))
        return replace(file, deferred=later)
    return replace(file, footer=zips.append_comment(file.footer, trailer))


def trailer_in(window: Window) -> bytes | None:
    end = window.span.length - _END.size
    if end < 0:
        return None
    length, magic = _END.unpack(window.read(end, _END.size))
    return window.read(end - length, length) if magic == _MAGIC and length <= end else None
