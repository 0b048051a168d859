"""Writing files at any offset, so that each band is read once for all that it reaches."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from operator import itemgetter, mul

from isal.isal_zlib import crc32

from reshard._core.box import Box, row_major_strides
from reshard._core.errors import Error
from reshard._core.output import OutputFile
from reshard._core.spans import Span
from reshard._engine.checksums import PartialCrc, crc_of, put_crc
from reshard._engine.fill import Filler, Region
from reshard._engine.journal import Partial
from reshard._engine.local import Engine
from reshard._engine.memory import Workspace, aligned
from reshard._engine.plan import Band, Mark, Slot, Task, plan_tasks, written_before
from reshard._engine.threads import Advance, run_all
from reshard._engine.watermark import Reached, Watermark
from reshard._kernels.arrays import bits_view
from reshard._storage.reader import Reader
from reshard._storage.writing import Buffer, FileWriter

# File number, offset, bytes.
_Write = tuple[int, int, Buffer]


def write_batch(
    engine: Engine,
    outputs: Sequence[tuple[OutputFile, str]],
    start: Partial,
    advance: Advance,
    reached: Reached,
) -> None:
    """Produce each file at its path from `start` on, and sync it."""
    pool, filler, files = engine.pool, engine.filler, [file for file, _ in outputs]
    with ExitStack() as stack:
        writers = [stack.enter_context(closing(FileWriter(path, f.size))) for f, path in outputs]
        batch, watermark = FileBatch(files, writers), Watermark(writers, start, reached)
        if start.mark != Mark():
            with pool.workspace() as workspace:
                batch.resume(start.mark, workspace.read)

        def run(numbered: tuple[int, Task]) -> None:
            number, task = numbered
            with pool.workspace() as workspace:
                written = batch.run(task, filler, workspace)
            watermark.add(number, task.end, written)
            advance(written)

        try:
            tasks = plan_tasks(files, pool, filler.is_scattered, start.mark)
            run_all(enumerate(tasks), run, pool.workers)
        except KeyboardInterrupt:
            with suppress(Error):
                watermark.save()
            raise
        engine.map(lambda number: advance(batch.finish(number)), range(len(files)))


class FileBatch:
    """Output files that are open together."""

    def __init__(self, files: Sequence[OutputFile], writers: Sequence[FileWriter]) -> None:
        self._files, self._writers = files, writers
        self._footers = [bytearray(file.footer) for file in files]
        self._partial_crcs: dict[tuple[int, int], PartialCrc] = defaultdict(PartialCrc)
        self._lock = threading.Lock()

    def resume(self, mark: Mark, buffer: memoryview) -> None:
        """Take the CRCs of what an earlier run wrote up to `mark` from the files themselves."""
        with Reader() as reader:
            for (file, start, payload, region), elements in written_before(self._files, mark):
                size = elements * payload.tensor.dtype.itemsize
                stored = Span(self._writers[file].path, start, size + len(payload.tail))
                if elements == region.volume and payload.crc_in_footer:
                    saved = reader.window(stored).read(size + payload.crc_in_tail[0], 4)
                    crc = int.from_bytes(saved, "little")
                    put_crc(self._footers[file], payload.crc_in_footer, crc)
                elif elements < region.volume and payload.crc_in_tail:
                    crc = crc_of(stored, 0, size, reader, buffer)
                    self._partial_crcs[file, start].add(0, size, crc)

    def run(self, task: Task, filler: Filler, workspace: Workspace) -> int:
        """Assemble the task's bands and write them. Returns the number of bytes written."""
        regions, at = [], 0
        for band in task.bands:
            regions.append(Region(band.targets[0][0].payload.name, band.tensor, band.box, at))
            at += band.size
        buffer = workspace.band(at)
        filler.fill(regions, buffer, workspace)

        writes: list[_Write] = []
        written = gathered = 0
        for band, region in zip(task.bands, regions, strict=True):
            itemsize = band.tensor.dtype.itemsize
            for slot, part in band.targets:
                if _is_one_run(part, band.box):
                    start = region.at + _position(part, band.box) * itemsize
                    data = buffer[start : start + part.volume * itemsize]
                    writes += self._writes(slot, part, data)
                    continue
                for piece in part.bands(len(workspace.gather) // itemsize):
                    size = piece.volume * itemsize
                    if gathered + size > len(workspace.gather):
                        written += self._flush(writes)
                        gathered = 0
                    data = workspace.gather[gathered : gathered + size]
                    _gather(band, buffer[region.at :], piece, data)
                    gathered += aligned(size)
                    writes += self._writes(slot, piece, data)
        return written + self._flush(writes)

    def finish(self, number: int) -> int:
        """Complete one file and sync it, once all tasks are done. Returns the bytes written."""
        file, footer = self._files[number], self._footers[number]
        written = self._flush([(number, 0, file.header), (number, file.size - len(footer), footer)])
        self._writers[number].sync()
        return written

    def _writes(self, slot: Slot, part: Box, data: memoryview) -> Iterator[_Write]:
        file, start, payload, region = slot
        size = payload.tensor.nbytes
        position = _position(part, region) * payload.tensor.dtype.itemsize
        if position == 0 and payload.head:
            yield file, start - len(payload.head), payload.head
        yield file, start + position, data
        if payload.crc_in_tail or payload.crc_in_footer:
            crc = crc32(data) if len(data) == size else self._crc_if_last(slot, position, data)
            if crc is not None:
                tail = bytearray(payload.tail)
                put_crc(tail, payload.crc_in_tail, crc)
                put_crc(self._footers[file], payload.crc_in_footer, crc)
                yield file, start + size, tail
        elif payload.tail and position + len(data) == size:
            yield file, start + size, payload.tail

    def _crc_if_last(self, slot: Slot, position: int, data: memoryview) -> int | None:
        crc, key = crc32(data), (slot.file, slot.start)
        with self._lock:
            self._partial_crcs[key].add(position, position + len(data), crc)
            whole = self._partial_crcs[key].whole(slot.payload.tensor.nbytes)
            if whole is not None:
                del self._partial_crcs[key]
            return whole

    def _flush(self, writes: list[_Write]) -> int:
        """Carry out and clear `writes`, with one call for each run of neighbours."""
        runs: list[tuple[int, int, list[Buffer]]] = []
        written, end = 0, (-1, 0)
        for file, offset, data in sorted(writes, key=itemgetter(0, 1)):
            if data:
                if (file, offset) != end:
                    runs.append((file, offset, []))
                runs[-1][2].append(data)
                end = file, offset + len(data)
                written += len(data)
        for file, offset, buffers in runs:
            self._writers[file].write(offset, buffers)
        writes.clear()
        return written


def _is_one_run(part: Box, box: Box) -> bool:
    if part.shape == box.shape:
        return True
    first = next((axis for axis, size in enumerate(part.shape) if size > 1), len(part.shape))
    return part.shape[first + 1 :] == box.shape[first + 1 :]


def _position(part: Box, box: Box) -> int:
    """Count the elements of `box` that come before the first one of `part`."""
    if part.offset == box.offset:
        return 0
    position: int = sum(map(mul, part.relative_to(box).offset, row_major_strides(box.shape)))
    return position


def _gather(band: Band, content: memoryview, piece: Box, into: memoryview) -> None:
    itemsize = band.tensor.dtype.itemsize
    strides = row_major_strides(band.box.shape, itemsize)
    start = _position(piece, band.box) * itemsize
    values = bits_view(content, itemsize, piece.shape, strides, start)
    bits_view(into, itemsize, piece.shape)[...] = values
