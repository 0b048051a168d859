"""The engine's buffers and threads in one process, and reading tensors through them."""

from collections.abc import Iterator, Sequence

from xxhash import xxh3_128

from reshard._core.box import Box
from reshard._core.graph import Node
from reshard._core.spans import Span
from reshard._engine.checksums import StoredChecksums
from reshard._engine.fill import Filler, Region
from reshard._engine.memory import ALIGNMENT, Pool
from reshard._engine.plan import band_boxes
from reshard._engine.threads import default_workers, run_all
from reshard._storage.reader import Reader

_REMOTE_WORKERS = 16


class Engine:
    def __init__(
        self,
        reader: Reader,
        max_memory: int,
        workers: int | None = None,
        upload_part: int | None = None,
        checks_begun: bool = False,
    ) -> None:
        """`upload_part` is the least part of an upload, if the output goes to an object store."""
        is_remote = reader.is_remote or upload_part is not None
        workers = workers or (_REMOTE_WORKERS if is_remote else default_workers())
        self.reader, self.checksums = reader, StoredChecksums(checks_begun)
        self.pool = Pool(max_memory, workers, is_remote, upload_part or 0)
        self.filler = Filler(reader, self.checksums)

    def read_into(self, name: str, tensor: Node, target: memoryview) -> None:
        """Fill `target` with the tensor's row-major bytes."""

        def regions() -> Iterator[Region]:
            at = 0
            for box in self.bands(name, tensor):
                yield Region(name, tensor, box, at)
                at += box.volume * tensor.dtype.itemsize

        def fill(region: Region) -> None:
            with self.pool.workspace() as workspace:
                self.filler.fill([region], target, workspace)

        run_all(regions(), fill, self.pool.workers if tensor.nbytes > self.pool.band else 1)
        self.finish_checksums()

    def stream(self, name: str, tensor: Node) -> Iterator[tuple[Box, memoryview]]:
        """The tensor's bands in row-major order. Each is valid until the next is asked for.

        A stream holds one worker's buffers, so at most `pool.workers` can be under way at once.
        """
        return ((box, band) for box, [band] in self.stream_together(name, [tensor]))

    def stream_together(
        self, name: str, tensors: Sequence[Node]
    ) -> Iterator[tuple[Box, list[memoryview]]]:
        """The same bands of several tensors of one shape."""
        box, itemsize = tensors[0].box, max(tensor.dtype.itemsize for tensor in tensors)
        room = self.pool.band
        first = next(box.bands(max(room // len(tensors) // itemsize, 1)))
        if first != box and any(
            self.filler.is_scattered(name, tensor, first) for tensor in tensors
        ):
            room = self.pool.wide_band
        step = room // len(tensors) // ALIGNMENT * ALIGNMENT
        with self.pool.workspace() as workspace:
            for band in box.bands(step // itemsize):
                regions = [
                    Region(name, tensor, band, at * step) for at, tensor in enumerate(tensors)
                ]
                self.filler.fill(regions, workspace.band, workspace)
                yield (
                    band,
                    [
                        workspace.band[r.at : r.at + band.volume * r.tensor.dtype.itemsize]
                        for r in regions
                    ],
                )
            for span in self.checksums.unfinished():
                self.checksums.finish(span, self.reader, workspace.read)

    def digests(self, tensors: Sequence[tuple[str, Node]]) -> list[str]:
        """The xxh3-128 of each named tensor's row-major bytes."""
        found = [""] * len(tensors)

        def digest(number: int) -> None:
            hasher = xxh3_128()
            for _, band in self.stream(*tensors[number]):
                hasher.update(band)
            found[number] = hasher.hexdigest()

        run_all(range(len(tensors)), digest, self.pool.workers)
        return found

    def bands(self, name: str, tensor: Node) -> Iterator[Box]:
        return band_boxes(name, tensor, tensor.box, self.pool, self.filler.is_scattered)

    def finish_checksums(self, everything: bool = False) -> None:
        def finish(span: Span) -> None:
            with self.pool.workspace() as workspace:
                self.checksums.finish(span, self.reader, workspace.read)

        run_all(self.checksums.unfinished(everything), finish, self.pool.workers)
