"""The engine's buffers and threads in one process, and reading tensors through them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from xxhash import xxh3_128

from reshard._core.address_space import tightest_limit
from reshard._core.box import Box
from reshard._core.graph import Node
from reshard._core.sizes import MIB
from reshard._core.spans import Span
from reshard._engine.checksums import StoredChecksums
from reshard._engine.fill import Filler, Region, lay_end_to_end
from reshard._engine.memory import ALIGNMENT, Pool, aligned
from reshard._engine.plan import band_boxes
from reshard._engine.threads import default_workers, run_all
from reshard._storage.reader import Reader

Item = TypeVar("Item")
Result = TypeVar("Result")


_REMOTE_WORKERS = 16
_LEAST_READ_AHEAD = 64 * MIB
"""With less, its requests would be no larger than a worker's own."""


class Engine:
    """A pool of buffers and workers, which reads tensors within a memory cap."""

    def __init__(
        self,
        reader: Reader,
        max_memory: int,
        workers: int | None = None,
        upload_part: int | None = None,
        checks_begun: bool = False,
        least_share: int = 0,
    ) -> None:
        """Split the memory. `upload_part` is the least part of an upload, if there is one.

        There are only as many workers as can each have `least_share` bytes.
        """
        is_remote = reader.is_remote or upload_part is not None
        workers = workers or (_REMOTE_WORKERS if is_remote else default_workers())
        self.reader, self.checksums = reader, StoredChecksums(checks_begun)
        part = upload_part or 0
        self._max_memory, self._least_share = max_memory, max(3 * part, least_share)
        self._pool_of = partial(
            Pool, workers=workers, is_remote=is_remote, least_band=part, least_share=least_share
        )
        self.pool, self.filler = self._pool_of(max_memory), Filler(reader, self.checksums)

    @contextmanager
    def about_to_fill(self, boxes: Iterable[tuple[Node, Box]]) -> Iterator[None]:
        """Prepare to fill these boxes in order. From a store, half the memory may read ahead."""
        if not self.reader.is_remote:
            yield
            return
        from reshard._engine.forecast import Forecast

        boxes, room = list(boxes), self._max_memory // 2
        has_room = room >= max(_LEAST_READ_AHEAD, self._least_share) and not tightest_limit()
        if has_room and (forecast := Forecast(boxes, self.filler, room)).is_most:
            self.pool = self._pool_of(room)
            try:
                with self.reader.remote.reading_ahead(forecast.needs(), room):
                    yield
            finally:
                self.pool = self._pool_of(self._max_memory)
        else:
            self.filler.fetch_headers(tensor for tensor, _ in boxes)
            yield

    def read_into(self, name: str, tensor: Node, target: memoryview) -> None:
        """Fill `target` with the tensor's row-major bytes."""

        def fill(region: Region) -> None:
            with self.pool.workspace() as workspace:
                self.filler.fill([region], target, workspace)

        boxes = band_boxes(name, tensor, tensor.box, self.pool, self.filler.is_scattered)
        regions = lay_end_to_end(name, tensor, boxes, 0)
        run_all(regions, fill, self.pool.workers if tensor.nbytes > self.pool.band else 1)
        self.finish_checksums()

    def stream(self, name: str, tensor: Node) -> Iterator[tuple[Box, memoryview]]:
        """Yield the tensor's bands in row-major order. Each is valid until the next is asked for.

        A stream holds one worker's buffers, so at most `pool.workers` can be under way at once.
        """
        return ((box, band) for box, [band] in self.stream_together(name, [tensor]))

    def stream_together(
        self, name: str, tensors: Sequence[Node]
    ) -> Iterator[tuple[Box, list[memoryview]]]:
        """Yield the same bands of several tensors of one shape."""
        box, itemsize = tensors[0].box, max(tensor.dtype.itemsize for tensor in tensors)
        room = self.pool.band
        first = next(box.bands(max(room // len(tensors) // itemsize, 1)))
        if first != box and any(self.filler.is_scattered(name, t, first) for t in tensors):
            room = min(self.pool.wide_band, len(tensors) * aligned(box.volume * itemsize))
        step = room // len(tensors) // ALIGNMENT * ALIGNMENT
        with self.pool.workspace() as workspace:
            buffer = workspace.band(room)
            for band in box.bands(step // itemsize):
                regions = [Region(name, t, band, n * step) for n, t in enumerate(tensors)]
                self.filler.fill(regions, buffer, workspace)
                sizes = [(at, band.volume * tensor.dtype.itemsize) for _, tensor, _, at in regions]
                yield band, [buffer[at : at + size] for at, size in sizes]
            for span in self.checksums.unfinished():
                self.checksums.finish(span, self.reader, workspace.read)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Call `function` for each item on the workers, and return the results in order."""
        found: dict[int, Result] = {}
        numbers = range(len(items))
        run_all(numbers, lambda n: found.update({n: function(items[n])}), self.pool.workers)
        return [found[number] for number in numbers]

    def digests(self, tensors: Sequence[tuple[str, Node]]) -> list[str]:
        """Return the xxh3-128 of each named tensor's row-major bytes."""

        def digest(named: tuple[str, Node]) -> str:
            hasher = xxh3_128()
            for _, band in self.stream(*named):
                hasher.update(band)
            return hasher.hexdigest()

        return self.map(digest, tensors)

    def finish_checksums(self) -> None:
        def finish(span: Span) -> None:
            with self.pool.workspace() as workspace:
                self.checksums.finish(span, self.reader, workspace.read)

        run_all(self.checksums.unfinished(), finish, self.pool.workers)
