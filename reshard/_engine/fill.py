"""Filling a buffer with boxes of tensors."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from math import prod
from operator import attrgetter, mul
from typing import NamedTuple

from reshard._core.arithmetic import Elementwise, Tile
from reshard._core.box import Box, Shape, row_major_strides
from reshard._core.copies import Copy
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import LazyView, Leaf, Node, View
from reshard._core.sizes import KIB
from reshard._core.spans import Span
from reshard._engine.byte_copies import ByteCopy, byte_copy_of, first_byte
from reshard._engine.checksums import StoredChecksums
from reshard._engine.memory import Workspace, new_buffer
from reshard._engine.small_spans import SmallCopies, SmallSpans
from reshard._engine.threads import run_all
from reshard._engine.tiles import TileMaker
from reshard._kernels.arrays import Array, bits_view
from reshard._storage.reader import Reader
from reshard._storage.remote_reads import CONCURRENT_REQUESTS, NEAR

_SMALL_SPAN = 64 * KIB
"""The size up to which a span is read whole, in one call with its neighbours."""
_GAP = 4 * KIB
"""The most unwanted bytes that are read through: a page, which the disk delivers anyway."""
_MINOR_INPUT = 8
"""An input this many times smaller than its tile, such as a LoRA's factor, widens no band."""


class Region(NamedTuple):
    """A box of a tensor, wanted row-major at byte `at` of a buffer."""

    name: str
    tensor: Node
    box: Box
    at: int = 0


_Copy = Copy[Leaf]


class Filler:
    """Reads boxes of tensors into buffers. A job's workers share one."""

    def __init__(self, reader: Reader, checksums: StoredChecksums) -> None:
        self.reader, self.checksums = reader, checksums
        self.gap, self._small = (NEAR, NEAR) if reader.is_remote else (_GAP, _SMALL_SPAN)
        self.unpacked: dict[Leaf, View] = {}
        self._tiles, self._small_spans = TileMaker(), SmallSpans(reader, self._small, self.gap)

    def fill(self, regions: Iterable[Region], target: memoryview, workspace: Workspace) -> None:
        self.reader.scratch.next_round()
        self._fill(regions, target, workspace, workspace.widest_band)

    def _fill(
        self, regions: Iterable[Region], target: memoryview, workspace: Workspace, room: int
    ) -> None:
        """Fill the target. Tiles may hold inputs in a third of `room`, and theirs in a ninth."""
        small = SmallCopies(self._small_spans, target, workspace)
        stretches: list[_Stretch] = []
        name = ""
        try:
            for name, tensor, box, at in regions:
                if 0 in box.shape:
                    continue
                strides = row_major_strides(box.shape, tensor.dtype.itemsize)
                origin = at - sum(map(mul, box.offset, strides))
                computed: list[tuple[Tile, _Copy, int]] = []
                for copy in small.take(name, tensor, box, origin, strides):
                    position = origin + sum(map(mul, copy.target, strides))
                    if isinstance(copy.leaf, Tile):
                        computed.append((copy.leaf, copy, position))
                        continue
                    view = self.view_of(copy.leaf)
                    source = _Source(self, name, view.span, target, workspace)
                    loops, start = byte_copy_of(copy, view, strides), first_byte(copy, view)
                    if loops.is_plain and type(view.span.source) is str:
                        _add_stretch(stretches, _Stretch(source, start, position, loops.extent))
                    else:
                        source.stream(loops, start, position)
                self._compute(name, computed, strides, target, workspace, room // 3)
            for source, start, position, length in stretches:
                name = source.name
                source.read_plainly(start, position, length)
        except (CheckpointError, ConversionError) as error:
            raise type(error)(error.problem.about(name)) from error
        small.carry_out()

    def _compute(
        self,
        name: str,
        copies: list[tuple[Tile, _Copy, int]],
        strides: Shape,
        target: memoryview,
        workspace: Workspace,
        room: int,
    ) -> None:
        """Carry out copies from tiles, each to its position in the target."""
        if not copies:
            return

        def read(node: Node, box: Box) -> Array:
            buffer = new_buffer(box.volume * node.dtype.itemsize)
            self._fill([Region(name, node, box)], buffer, workspace, room)
            return bits_view(buffer, node.dtype.itemsize, box.shape)

        def is_costly(node: Node, box: Box) -> bool:
            """Whether to read it tile by tile would take many requests, or unwanted bytes."""
            return self.gap == NEAR or self.is_scattered(name, node, box)

        contents = self._tiles.contents([tile for tile, _, _ in copies], read, is_costly, room)
        for (tile, copy, at), content in zip(copies, contents, strict=True):
            view = View(tile.dtype, tile.shape, tile.span)
            loops, start = byte_copy_of(copy, view, strides), first_byte(copy, view)
            loops.run_in_blocks(content, start, target, at, workspace)

    def view_of(self, leaf: Leaf) -> View:
        if isinstance(leaf, View):
            return leaf
        assert isinstance(leaf, LazyView)
        if leaf not in self.unpacked:
            self.unpacked[leaf] = leaf.unpack(leaf, self.reader.window(leaf.span))
        return self.unpacked[leaf]

    def fetch_headers(self, tensors: Iterable[Node]) -> None:
        """Fetch the headers of an object store's large chunks at once, not each when reached."""
        if self.reader.is_remote:
            large = (tensor for tensor in tensors if tensor.nbytes > self._small)
            self.fetch_headers_of({c.leaf for tensor in large for c in tensor.copies(tensor.box)})

    def fetch_headers_of(self, leaves: Iterable[Leaf]) -> None:
        """A thread takes neighbours, so that one request has a chunk's end and the next's start."""

        def fetch(neighbours: list[LazyView]) -> None:
            for leaf in neighbours:
                with suppress(CheckpointError):  # It is reported when the chunk is read.
                    self.view_of(leaf)

        lazy = (leaf for leaf in leaves if isinstance(leaf, LazyView))
        stored = (leaf for leaf in lazy if isinstance(leaf.span.source, str))
        wanted = [leaf for leaf in stored if leaf.span.length > self._small]
        wanted.sort(key=lambda leaf: leaf.span[:2])
        step = len(wanted) // CONCURRENT_REQUESTS + 1
        runs = (wanted[at : at + step] for at in range(0, len(wanted), step))
        run_all(runs, fetch, CONCURRENT_REQUESTS)

    def is_scattered(self, name: str, tensor: Node, box: Box) -> bool:
        """Whether the bytes of `box` are a small part of the stretches in which they lie."""
        extents: dict[Leaf, int] = {}
        wanted = 0
        try:
            for leaf, loops in self._stored_copies(tensor, box):
                extents[leaf] = max(loops.extent, extents.get(leaf, 0))
                wanted += prod(loops.shape) * leaf.dtype.itemsize
        except CheckpointError as error:
            raise CheckpointError(error.problem.about(name)) from error
        return sum(extents.values()) > 1.5 * wanted

    def _stored_copies(self, tensor: Node, box: Box) -> Iterator[tuple[Leaf, ByteCopy]]:
        """Yield the copies that fill `box`, or the inputs of its tiles."""
        strides = row_major_strides(box.shape, tensor.dtype.itemsize)
        tiles: list[Tile] = []
        for copy in tensor.copies(box) if box.volume else ():
            leaf = copy.leaf
            if isinstance(leaf, Tile):
                tiles.append(leaf)
            # Unpacking an encoded span would decode all of it, which is a worker's job.
            elif isinstance(leaf, View) or isinstance(leaf.span.source, str):
                yield leaf, byte_copy_of(copy, self.view_of(leaf), strides)
        for whole, group in groupby(tiles, attrgetter("whole")):
            regions = [tile.region for tile in group]
            # Each tile of a strip of columns is compact, though the strip is not.
            for region in [Box.around(regions)] if isinstance(whole, Elementwise) else regions:
                for node, part in whole.inputs(region):
                    if part.volume * _MINOR_INPUT >= region.volume:
                        yield from self._stored_copies(node, part)


def lay_end_to_end(name: str, tensor: Node, boxes: Iterable[Box], at: int) -> Iterator[Region]:
    """Lay boxes of a tensor end to end, from byte `at` of a buffer."""
    for box in boxes:
        yield Region(name, tensor, box, at)
        at += box.volume * tensor.dtype.itemsize


class _Source(NamedTuple):
    """A large span, read block by block."""

    filler: Filler
    name: str
    span: Span
    target: memoryview
    workspace: Workspace

    def stream(self, loops: ByteCopy, start: int, at: int) -> None:
        block = self.workspace.read
        if loops.is_plain:
            self.read_plainly(start, at, loops.extent)
            return
        steps = loops.shape[0]
        stride, target_stride = loops.source_strides[0], loops.target_strides[0]
        inner = loops.inner
        run = inner.extent
        if max(run, inner.working_size) > len(block) or _has_gaps(inner, self.filler.gap):
            for step in range(steps):
                self.stream(inner, start + step * stride, at + step * target_stride)
            return
        pitch = run if stride - run > self.filler.gap else stride
        most = min((len(block) - run) // max(pitch, 1) + 1, len(block) // inner.working_size)
        for step in range(0, steps, most):
            part = loops.with_outer(min(most, steps - step), pitch)
            first = start + step * stride
            if pitch == stride:
                self._read(first, block[: part.extent])
            else:
                for row in range(part.shape[0]):
                    self._read(first + row * stride, block[row * run : (row + 1) * run])
            part.run(block, 0, self.target, at + step * target_stride, self.workspace)

    def read_plainly(self, start: int, at: int, length: int) -> None:
        most = 2 * len(self.workspace.read)  # These bytes pass through no block.
        for done in range(0, length, most):
            size = min(most, length - done)
            self._read(start + done, self.target[at + done : at + done + size])

    def _read(self, offset: int, buffer: memoryview) -> None:
        self.filler.reader.read_into(self.span, offset, buffer)
        self.filler.checksums.observe(self.name, self.span, offset, buffer)


class _Stretch(NamedTuple):
    """Bytes of a span that go into the target as they are."""

    source: _Source
    start: int
    at: int
    length: int


def _add_stretch(stretches: list[_Stretch], new: _Stretch) -> None:
    """Append or join a stretch. A part that begins or ends in a row has a box for that row."""
    if stretches:
        source, start, at, length = stretches[-1]
        if (new.source.span, new.start, new.at) == (source.span, start + length, at + length):
            stretches[-1] = _Stretch(source, start, at, length + new.length)
            return
    stretches.append(new)


def _has_gaps(loops: ByteCopy, gap: int) -> bool:
    while loops.shape:
        stride, loops = loops.source_strides[0], loops.inner
        if stride - loops.extent > gap:
            return True
    return False
