"""Where bytes lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

Codec = Literal["zstd", "deflate", "latin1-in-utf8"]


class Encoded(NamedTuple):
    """Bytes that can only be had by decoding `span` from its start."""

    span: Span
    codec: Codec
    size: int | None = None
    """The decoded size, where the format records it."""
    most: int = 1 << 30
    """The largest decoded size that is accepted, where the format records none."""


class Span(NamedTuple):
    """A run of bytes in a file (given by its path), in memory, or in a decoded stream."""

    source: str | bytes | Encoded
    offset: int
    length: int
    crc: int | None = None
    """The CRC-32 that the format stores for exactly these bytes."""

    @staticmethod
    def of(content: bytes) -> Span:
        return Span(content, 0, len(content))

    @staticmethod
    def decoding(encoded: Encoded) -> Span:
        """Span all that `encoded` decodes to. The length is -1 where only decoding can tell."""
        return Span(encoded, 0, -1 if encoded.size is None else encoded.size)

    def part(self, offset: int, length: int, crc: int | None = None) -> Span:
        return Span(self.source, self.offset + offset, length, crc)

    @property
    def file(self) -> str:
        """The path of the file that holds these bytes, for messages."""
        if isinstance(self.source, Encoded):
            return self.source.span.file
        return self.source if isinstance(self.source, str) else "<memory>"


class Window(Protocol):
    """A span that is open for parsing."""

    @property
    def span(self) -> Span: ...

    def read(self, offset: int, length: int) -> bytes:
        """Read exactly `length` bytes from `offset` within the span, or raise CheckpointError."""

    def expect(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Say which ranges will be read next, so that a slow store can send them at once."""


def start_of(window: Window, most: int) -> bytes:
    return window.read(0, min(window.span.length, most))
