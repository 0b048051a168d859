"""Copies from small spans, which are read whole, in one call with their neighbours."""

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from operator import itemgetter, mul

from isal.isal_zlib import crc32

from reshard._core.box import Box, Shape
from reshard._core.columns import ChunkColumns, Cuts, LazyParts
from reshard._core.copies import Copy
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import Cast, LazyView, Leaf, Mosaic, Node, View
from reshard._core.sizes import KIB
from reshard._core.spans import Span
from reshard._engine.byte_copies import byte_copy_of, first_byte
from reshard._engine.checksums import check_crc
from reshard._engine.memory import Workspace
from reshard._storage.reader import MemoryWindow, Reader

_TINY = 16 * KIB
"""The size below which threads that copy side by side would only pass the GIL to and fro."""
_WIDEST_CAST = 4

_Copy = Copy[Leaf]
# File, first byte, end, tensor name, copy, position and strides in the target.
_SmallCopy = tuple[str, int, int, str, _Copy, int, Shape]


class SmallSpans:
    """How a job reads spans of up to `largest` bytes, through at most `gap` unwanted ones."""

    def __init__(self, reader: Reader, largest: int, gap: int) -> None:
        self.reader, self.largest, self.gap = reader, largest, gap
        self.one_at_a_time = threading.Lock()


class SmallCopies:
    """The copies from small spans that go into one buffer."""

    def __init__(self, spans: SmallSpans, target: memoryview, workspace: Workspace) -> None:
        self._spans, self._target, self._workspace = spans, target, workspace
        self._largest = min(spans.largest, len(workspace.read) // _WIDEST_CAST)
        self._copies: list[_SmallCopy] = []
        self._wholes: dict[int, tuple[ChunkColumns, Cuts]] = {}

    def take(self, name: str, tensor: Node, box: Box, origin: int, strides: Shape) -> list[_Copy]:
        """Keep the small ones of the copies that fill `box`, and return the others.

        The tensor's first element would lie at byte `origin` of the buffer.
        """
        if box.shape == tensor.shape and self._take_whole(name, tensor, origin, strides):
            return []
        others = []
        for copy in tensor.copies(box):
            file, start, length, _ = copy.leaf.span
            # An expanded view, with a stride of 0, is larger than its span.
            if type(file) is str and max(length, copy.leaf.nbytes) <= self._largest:
                position = origin + sum(map(mul, copy.target, strides))
                self._copies.append((file, start, start + length, name, copy, position, strides))
            else:
                others.append(copy)
        return others

    def _take_whole(self, name: str, tensor: Node, origin: int, strides: Shape) -> bool:
        """Keep a tensor whose chunks are all small and in columns, with no object for each."""
        dtypes: tuple[DType, ...] = (tensor.dtype,)
        while type(tensor) is Cast:
            tensor = tensor.inner
            dtypes = (tensor.dtype, *dtypes)
        if type(tensor) is not Mosaic or type(parts := tensor.parts) is not LazyParts:
            return False
        if max(parts.longest, parts.boxes.largest_volume * parts.dtype.itemsize) > self._largest:
            return False
        _, cuts = self._wholes.setdefault(id(parts.columns), (parts.columns, {}))
        cuts.setdefault((parts.boxes, strides, dtypes), []).append((name, parts, origin))
        return True

    def carry_out(self) -> None:
        """Read and copy all that was kept. An error names its tensor."""
        self._copy_singly()
        for columns, cuts in self._wholes.values():
            self._copy_in_bulk(columns, cuts)

    def _copy_in_bulk(self, columns: ChunkColumns, cuts: Cuts) -> None:
        from reshard._engine.like_chunks import LikeChunks

        def one(name: str, copy: _Copy, content: memoryview, at: int, strides: Shape) -> None:
            try:
                _copy_small(copy, content, self._target, at, strides, self._workspace)
            except (CheckpointError, ConversionError) as error:
                raise type(error)(error.problem.about(name)) from error

        chunks, spans, buffer = LikeChunks(columns, cuts), self._spans, self._workspace.read
        for first, starts in chunks.read(spans.reader, buffer, spans.gap):
            with spans.one_at_a_time:
                chunks.copy(first, starts, buffer, self._target, one)

    def _copy_singly(self) -> None:
        spans, target, workspace = self._spans, self._target, self._workspace
        name = ""
        try:
            runs = list(_group_neighbours(self._copies, len(workspace.read), spans.gap))
            ranges = [(*run[0][:2], max(map(itemgetter(2), run))) for run in runs]
            spans.reader.expect_small(ranges, len(workspace.read) // 2)
            for run, (file, first, last) in zip(runs, ranges, strict=True):
                name = run[0][3]
                content = workspace.read[: last - first]
                spans.reader.read_into(Span(file, first, len(content)), 0, content)
                are_tiny = len(content) < _TINY * len(run)
                with spans.one_at_a_time if are_tiny else nullcontext():
                    for _, start, stop, name, copy, position, strides in run:  # noqa: B007
                        window = content[start - first : stop - first]
                        _copy_small(copy, window, target, position, strides, workspace)
        except (CheckpointError, ConversionError) as error:
            raise type(error)(error.problem.about(name)) from error


def _copy_small(
    copy: _Copy, content: memoryview, target: memoryview, at: int, strides: Shape, space: Workspace
) -> None:
    """Carry out a copy whose leaf's whole span is in `content`."""
    view = copy.leaf
    if isinstance(view, LazyView):
        outer = view.span
        view = view.unpack(view, MemoryWindow(outer, content))
        inside = view.span.offset - outer.offset
        content = content[inside : inside + view.span.length]
    assert isinstance(view, View)
    if view.span.crc is not None:
        check_crc(view.span, crc32(content))
    loops, start = byte_copy_of(copy, view, strides), first_byte(copy, view)
    if loops.is_plain:
        target[at : at + loops.extent] = content[start : start + loops.extent]
    else:
        loops.run(content, start, target, at, space)


def _group_neighbours(copies: list[_SmallCopy], most: int, gap: int) -> Iterator[list[_SmallCopy]]:
    """Group the copies whose spans are neighbours in one file and fit in `most` bytes."""
    copies.sort(key=itemgetter(0, 1))
    first, file, begin, end = 0, "", 0, 0
    for index, copy in enumerate(copies):
        if copy[0] != file or copy[1] - end > gap or copy[2] - begin > most:
            if index:
                yield copies[first:index]
            first, file, begin, end = index, copy[0], copy[1], copy[2]
        end = max(end, copy[2])
    if copies:
        yield copies[first:]
