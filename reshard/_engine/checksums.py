"""CRC-32 of bytes that pass through the engine in pieces, in any order."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from isal.isal_zlib import crc32, crc32_combine

from reshard._core.errors import CheckpointError
from reshard._core.sizes import KIB
from reshard._core.spans import Span
from reshard._storage.files import is_url
from reshard._storage.reader import Reader

_WORTH_RECORDING = 16 * KIB
_EDGE = 16
"""The parts of an upload both read an element that straddles their border."""
_COVERED = 0.9
"""The part of a span that a job must read for the rest, often padding, to be read and checked."""


class PartialCrc:
    """Joins the CRCs of neighbouring pieces as they arrive. Not safe for several threads."""

    def __init__(self) -> None:
        self._by_start: dict[int, tuple[int, int]] = {}
        self._start_by_stop: dict[int, int] = {}

    def add(self, start: int, stop: int, crc: int) -> None:
        """Add a piece, unless it repeats the start or the stop of an earlier one."""
        if start in self._by_start or stop in self._start_by_stop:
            return
        if (earlier := self._start_by_stop.pop(start, None)) is not None:
            crc = crc32_combine(self._by_start.pop(earlier)[1], crc, stop - start)
            start = earlier
        if (later := self._by_start.pop(stop, None)) is not None:
            crc = crc32_combine(crc, later[1], later[0] - stop)
            stop = later[0]
        self._by_start[start] = stop, crc
        self._start_by_stop[stop] = start

    def add_edges(self, start: int, data: memoryview) -> None:
        """Add `_EDGE` bytes from each end, less those that a neighbour has too."""
        stop = start + len(data)
        head, tail = start + _EDGE, stop - _EDGE
        low = next((at for at in range(start, head + 1) if at in self._start_by_stop), start)
        high = next((at for at in range(tail, stop + 1) if at in self._by_start), stop)
        for first, last in ((low, head), (tail, high)):
            if first < last:
                self.add(first, last, crc32(data[first - start : last - start]))

    def whole(self, length: int) -> int | None:
        stop, crc = self._by_start.get(0, (None, None))
        return crc if stop == length else None

    def pieces(self) -> Iterator[tuple[int, int, int]]:
        """Yield the start, stop and CRC of known pieces that do not overlap, in order."""
        position = 0
        for start, (stop, crc) in sorted(self._by_start.items()):
            if start >= position:
                yield start, stop, crc
                position = stop


@dataclass
class _OpenSpan:
    name: str
    seen: int = 0
    is_due: bool = False
    """Whether it is to be checked however little of it the job reads."""
    crc: PartialCrc = field(default_factory=PartialCrc)


class StoredChecksums:
    """Checks the CRCs that a source stores against the bytes that a job reads anyway."""

    def __init__(self, checks_begun: bool = False) -> None:
        # If other processes read the rest of a span, whoever has its first byte checks all of it.
        self._checks_begun = checks_begun
        self._open: dict[Span, _OpenSpan] = {}
        self._checked: set[Span] = set()
        self._lock = threading.Lock()

    def observe(self, name: str, span: Span, offset: int, data: memoryview) -> None:
        if span.crc is None or span in self._checked:
            return
        if len(data) == span.length:
            check_crc(span, crc32(data))
            return
        # From a disk, a small piece costs less to read again than to keep track of.
        is_large = len(data) >= min(_WORTH_RECORDING, span.length // 64)
        is_remote = is_url(span.file)
        edge = _EDGE if is_remote and len(data) > 2 * _EDGE else 0
        crc = crc32(data[edge : len(data) - edge]) if is_large or is_remote else None
        with self._lock:
            progress = self._open.get(span) or self._open.setdefault(span, _OpenSpan(name))
            progress.seen += len(data)
            progress.is_due |= self._checks_begun and offset == 0
            if edge:
                progress.crc.add_edges(offset, data)
            if crc is not None:
                progress.crc.add(offset + edge, offset + len(data) - edge, crc)
            if (whole := progress.crc.whole(span.length)) is not None:
                check_crc(span, whole)
                self._checked.add(span)
                del self._open[span]

    def unfinished(self, everything: bool = False) -> list[Span]:
        """List the spans that were read, but in pieces that did not line up."""
        with self._lock:
            return [
                span
                for span, at in self._open.items()
                if everything or at.is_due or at.seen >= _COVERED * span.length
            ]

    def snapshot(self) -> list[list[Any]]:
        """Return what a job that resumes this one must still check, as plain data."""
        with self._lock:
            return [
                [*span, at.name, at.seen, at.is_due]
                for span, at in self._open.items()
                if isinstance(span.source, str)
            ]

    def restore(self, snapshot: Iterable[Sequence[Any]]) -> None:
        for *fields, name, seen, is_due in snapshot:
            progress = self._open.setdefault(Span(*fields), _OpenSpan(name))
            progress.seen, progress.is_due = max(progress.seen, seen), progress.is_due or is_due

    def finish(self, span: Span, reader: Reader, buffer: memoryview) -> None:
        """Read what is lacking of `span`, and check it."""
        with self._lock:
            progress = self._open.pop(span, None)
        if progress is None:
            return
        crc = position = 0
        for start, stop, piece_crc in [*progress.crc.pieces(), (span.length, span.length, 0)]:
            crc = crc_of(span, position, start, reader, buffer, crc)
            crc, position = crc32_combine(crc, piece_crc, stop - start), stop
        try:
            check_crc(span, crc)
        except CheckpointError as error:
            raise CheckpointError(error.problem.about(progress.name)) from None
        self._checked.add(span)


def crc_of(
    span: Span, start: int, stop: int, reader: Reader, buffer: memoryview, crc: int = 0
) -> int:
    for offset in range(start, stop, len(buffer)):
        data = buffer[: stop - offset]
        reader.read_into(span, offset, data)
        crc = crc32(data, crc)
    return crc


def put_crc(buffer: bytearray, positions: tuple[int, ...], crc: int) -> None:
    for position in positions:
        buffer[position : position + 4] = crc.to_bytes(4, "little")


def check_crc(span: Span, actual: int) -> None:
    if actual != span.crc:
        raise CheckpointError(
            f"{span.file} is damaged: the {span.length:,} bytes at {span.offset:,} have the "
            f"checksum (CRC-32) {actual:08x}, but {span.crc:08x} was saved. Copy the file again."
        )
