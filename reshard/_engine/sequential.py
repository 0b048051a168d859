"""Producing files front to back, in parts that threads fill side by side."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from isal.isal_zlib import crc32, crc32_combine

from reshard._core.errors import UsageError
from reshard._core.output import OutputFile, Payload
from reshard._core.sizes import format_size
from reshard._engine.checksums import put_crc
from reshard._engine.fill import Region, lay_end_to_end
from reshard._engine.local import Engine
from reshard._engine.memory import ALIGNMENT
from reshard._engine.threads import Advance, run_all
from reshard._storage.sinks import Sink

_MARGIN = ALIGNMENT
"""Room around a part, into which an element that straddles its border is filled whole."""


class _Segment(NamedTuple):
    start: int
    content: bytes | bytearray | Payload
    tail: bytearray = bytearray()


class _Stopped(Exception):
    """Another thread has failed, and its error is the one to report."""


def write_in_parts(
    engine: Engine,
    files: Mapping[int, OutputFile],
    open_sink: Callable[[int, int], Sink],
    advance: Advance,
    finished: Callable[[int], object] = lambda key: None,
    least_part: int = 1,
) -> None:
    """Produce each file into a sink, which `open_sink` makes from its key and count of parts."""
    tensors = (payload.tensor for file in files.values() for payload in file.payloads)
    with engine.about_to_fill((tensor, tensor.box) for tensor in tensors):
        _write_in_parts(engine, files, open_sink, advance, finished, least_part)


def _write_in_parts(
    engine: Engine,
    files: Mapping[int, OutputFile],
    open_sink: Callable[[int, int], Sink],
    advance: Advance,
    finished: Callable[[int], object],
    least_part: int,
) -> None:
    size = min(engine.pool.band, engine.pool.wide_band - 2 * _MARGIN)
    if size < least_part:
        raise UsageError(
            f"This store takes parts of at least {format_size(least_part)}, which needs "
            f"--max-memory {-(-2 * least_part >> 20) + 1}MiB or more."
        )
    stop, started = threading.Event(), dict[int, _Producer]()

    def parts() -> Iterator[tuple[int, _Producer, int]]:
        for key, file in files.items():
            count = max(-(-file.size // size), 1)
            started[key] = _Producer(file, size, count, open_sink(key, count), stop)
            yield from ((key, started[key], number) for number in range(count))

    def run(part: tuple[int, _Producer, int]) -> None:
        key, producer, number = part
        written, is_last = producer.produce(number, engine, advance)
        if is_last:
            producer.sink.finish()
            del started[key]
            finished(key)
        advance(written)

    try:
        run_all(parts(), run, engine.pool.workers, stop.set)
    finally:
        for producer in started.values():
            producer.sink.abandon()


class _Producer:
    """Fills the parts of one file, and hands them to its sink."""

    def __init__(
        self, file: OutputFile, size: int, count: int, sink: Sink, stop: threading.Event
    ) -> None:
        self.sink, self._size, self._total, self._left = sink, size, file.size, count
        self._stop, self._turn, self._next, self._crc = stop, threading.Condition(), 0, 0
        self._footer = bytearray(file.footer)
        self._takes_turns = sink.needs_order or any(p.crc_in_tail for p in file.payloads)
        self._segments, position = [_Segment(0, file.header)], len(file.header)
        for payload in file.payloads:
            data, tail = position + len(payload.head), bytearray(payload.tail)
            self._segments += [
                _Segment(position, payload.head),
                _Segment(data, payload, tail),
                _Segment(data + payload.tensor.nbytes, tail),
            ]
            position += payload.size
        self._segments.append(_Segment(position, self._footer))
        self._starts = [*(segment.start for segment in self._segments), file.size]

    def produce(self, number: int, engine: Engine, advance: Advance) -> tuple[int, bool]:
        """Write a part. Return its size, and whether all parts are now written."""
        start, stop = number * self._size, min((number + 1) * self._size, self._total)
        inside = list(self._overlaps(start, stop))
        with engine.pool.workspace() as workspace:
            buffer = workspace.band(stop - start + 2 * _MARGIN)
            part = buffer[_MARGIN : _MARGIN + stop - start]
            engine.filler.fill(_regions(inside, _MARGIN - start), buffer, workspace)
            crcs = [
                crc32(part[low - start : high - start])
                if isinstance(segment.content, Payload) and segment.content.crc_in_tail
                else None
                for segment, low, high in inside
            ]
            advance(0)  # A job that has lost its destination during the reads must not write.
            with self._turn:
                while self._takes_turns and self._next != number:
                    if self._stop.is_set():
                        raise _Stopped
                    self._turn.wait(0.1)
                for (segment, low, high), crc in zip(inside, crcs, strict=True):
                    self._complete(segment, low, high, crc, part[low - start : high - start])
                if self.sink.needs_order:
                    self.sink.write(number, part)
                self._next += 1
                self._turn.notify_all()
            if not self.sink.needs_order:
                self.sink.write(number, part)
        with self._turn:
            self._left -= 1
            return stop - start, not self._left

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[_Segment, int, int]]:
        first = bisect_right(self._starts, start) - 1
        for at in range(first, bisect_right(self._starts, stop - 1)):
            if (low := max(start, self._starts[at])) < (high := min(stop, self._starts[at + 1])):
                yield self._segments[at], low, high

    def _complete(
        self, segment: _Segment, low: int, high: int, crc: int | None, into: memoryview
    ) -> None:
        """Put in literal bytes and CRCs. In the file's order, each CRC is known in time."""
        start, content, tail = segment
        if not isinstance(content, Payload):
            into[:] = memoryview(content)[low - start : high - start]
        elif crc is not None:
            self._crc = crc if low == start else crc32_combine(self._crc, crc, high - low)
            put_crc(tail, content.crc_in_tail, self._crc)
            put_crc(self._footer, content.crc_in_footer, self._crc)


def _regions(inside: Sequence[tuple[_Segment, int, int]], shift: int) -> Iterator[Region]:
    for (start, payload, _), low, high in inside:
        if isinstance(payload, Payload):
            itemsize = payload.tensor.dtype.itemsize
            first, last = (low - start) // itemsize, -(-(high - start) // itemsize)
            at = start + first * itemsize + shift
            boxes = payload.tensor.box.runs(first, last)
            yield from lay_end_to_end(payload.name, payload.tensor, boxes, at)
