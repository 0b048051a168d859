"""Copies of many small chunks that lie in columns, made for all of one shape at once."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from operator import mul
from typing import NamedTuple

from isal.isal_zlib import crc32

from reshard._core.box import Shape
from reshard._core.columns import ChunkColumns, Cuts, Framing, Whole
from reshard._core.copies import Copy, box_factors
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import LazyView, Leaf
from reshard._core.spans import Span
from reshard._engine.byte_copies import plan_byte_copy
from reshard._engine.memory import new_buffer
from reshard._kernels.arrays import Array, bits_view, np
from reshard._kernels.casts import cast
from reshard._storage.reader import MemoryWindow, Reader

_FEWEST_ALIKE = 6
"""Fewer chunks are copied faster one by one."""


class Kind(NamedTuple):
    """What chunks must share to be copied together."""

    shape: Shape
    strides: Shape
    """In the target."""
    dtypes: tuple[DType, ...]
    """The stored type, then that of each cast."""


CopyOne = Callable[[str, Copy[Leaf], memoryview, int, Shape], None]
"""Takes a tensor's name, a copy, its leaf's bytes, and the position and strides in the target."""


class LikeChunks:
    """The chunks of tensors of one index, in the order of their bytes."""

    def __init__(self, columns: ChunkColumns, cuts: Cuts) -> None:
        self._columns, self._tensors = columns, list[Whole]()
        kinds: dict[Kind, int] = {}
        tables = []
        for (boxes, strides, dtypes), tensors in cuts.items():
            own = [
                (
                    at,
                    sum(map(mul, box.offset, strides)),
                    kinds.setdefault(Kind(box.shape, strides, dtypes), len(kinds)),
                )
                for at, box in enumerate(boxes)
                if 0 not in box.shape
            ]
            shard, position, kind = np.array(own).T
            numbered = enumerate(tensors, len(self._tensors))
            each = np.array([(n, parts.first_row, origin) for n, (_, parts, origin) in numbered])
            number, row, origin = each.T[..., None]
            grids = np.broadcast_arrays(number, shard, row + shard, origin + position, kind)
            tables.append(np.reshape(grids, (len(grids), -1)))
            self._tensors += tensors
        table = np.concatenate(tables, axis=1)
        table = table[:, np.lexsort((columns.offsets[table[2]], columns.files[table[2]]))]
        self._numbers, self._shards, rows, self._targets, self._kind_numbers = table
        self._files, self._offsets = columns.files[rows], columns.offsets[rows]
        self._lengths, self._kinds = columns.lengths[rows], list(kinds)

    def read(self, reader: Reader, buffer: memoryview, gap: int) -> Iterator[tuple[int, Array]]:
        """Fill the buffer again and again. Yield its first chunk, and where each lies in it."""
        files, offsets, lengths = self._files, self._offsets, self._lengths
        skipped = np.append(0, offsets[1:] - (offsets + lengths)[:-1])
        is_apart = np.append(True, files[1:] != files[:-1]) | (skipped < 0) | (skipped > gap)
        ends = np.cumsum(lengths + np.where(is_apart, 0, skipped))
        starts, first = ends - lengths, 0
        while first < len(ends):
            last = int(np.searchsorted(ends, starts[first] + len(buffer), "right"))
            runs = (first + 1 + np.flatnonzero(is_apart[first + 1 : last])).tolist()
            base = starts.item(first)
            reads = [
                (
                    start,
                    self._columns.paths[files.item(start)],
                    offsets.item(start),
                    buffer[starts.item(start) - base : ends.item(stop - 1) - base],
                )
                for start, stop in pairwise([first, *runs, last])
            ]
            ranges = ((path, at, at + len(part)) for _, path, at, part in reads)
            reader.expect_small(ranges, len(buffer) // 2)
            for start, path, at, part in reads:
                try:
                    reader.read_into(Span(path, at, len(part)), 0, part)
                except CheckpointError as error:
                    name, _ = self._leaf(start)
                    raise CheckpointError(error.problem.about(name)) from error
            yield first, starts[first:last] - base
            first = last

    def copy(
        self, first: int, starts: Array, content: memoryview, target: memoryview, one: CopyOne
    ) -> None:
        """Copy what `read` has yielded. A chunk that is unlike the others goes to `one`."""
        here = slice(first, first + len(starts))
        codes = self._kind_numbers[here] * (len(content) + 1) + self._lengths[here]
        order = np.argsort(codes, kind="stable")
        for alike in np.split(order, 1 + np.flatnonzero(np.diff(codes[order]))):
            shape, strides, dtypes = self._kinds[self._kind_numbers[first + alike[0]]]
            if len(alike) >= _FEWEST_ALIKE:
                with suppress(CheckpointError, ConversionError):  # One by one, it gets a name.
                    alike = alike[~self._copy_alike(first + alike, starts[alike], content, target)]
            origin, factors = (0,) * len(shape), box_factors(shape)
            for chunk, start in zip((first + alike).tolist(), starts[alike].tolist(), strict=True):
                name, leaf = self._leaf(chunk)
                copy: Copy[Leaf] = Copy(leaf, origin, origin, factors, dtypes[1:])
                own = content[start : start + leaf.span.length]
                one(name, copy, own, self._targets.item(chunk), strides)

    def _copy_alike(
        self, chunks: Array, starts: Array, content: memoryview, target: memoryview
    ) -> Array:
        """Copy the chunks that are framed as the first is, and say which those are."""
        _, leaf = self._leaf(chunks.item(0))
        window = MemoryWindow(leaf.span, content[starts[0] : starts[0] + leaf.span.length])
        if (framing := self._columns.framing(leaf, window)) is None:
            return np.zeros(len(chunks), np.bool_)
        is_sound = _are_sound(framing, content, starts)
        kind, at = self._kinds[self._kind_numbers[chunks[0]]], self._targets[chunks[is_sound]]
        if len(at):
            _copy_all(kind, framing, content, starts[is_sound], target, at)
        return is_sound

    def _leaf(self, chunk: int) -> tuple[str, LazyView]:
        name, parts, _ = self._tensors[self._numbers[chunk]]
        return name, parts.one(self._shards.item(chunk))


def _are_sound(framing: Framing, content: memoryview, starts: Array) -> Array:
    """Say of each chunk whether it has this head, and the CRC that it records."""
    head, size = np.frombuffer(framing.head, np.uint8), framing.size
    is_sound: Array = (_at_each_byte(content, 1, head.shape, (1,))[starts] == head).all(axis=1)
    if framing.crc_offset is not None:
        saved = _at_each_byte(content, 1, (4,), (1,))[starts + framing.crc_offset].view("<u4")
        found = [crc32(content[at : at + size]) for at in (starts + len(head)).tolist()]
        is_sound &= saved[:, 0] == found
    return is_sound


def _copy_all(
    kind: Kind, framing: Framing, content: memoryview, starts: Array, target: memoryview, at: Array
) -> None:
    shape, strides, dtypes = kind
    loops = plan_byte_copy(box_factors(shape), framing.strides, strides, dtypes)
    source = _at_each_byte(content, dtypes[0].itemsize, loops.shape, loops.source_strides)
    values = source[starts + len(framing.head) + framing.offset]
    for old, new in pairwise(dtypes):
        converted = bits_view(new_buffer(values.size * new.itemsize), new.itemsize, values.shape)
        cast(converted, new, values, old)
        values = converted
    _at_each_byte(target, dtypes[-1].itemsize, loops.shape, loops.target_strides)[at] = values


def _at_each_byte(buffer: memoryview, itemsize: int, shape: Shape, strides: Shape) -> Array:
    """View the arrays that begin at each byte of the buffer, so that an index picks many."""
    extent = sum(map(mul, shape, strides)) - sum(strides) + itemsize
    return bits_view(buffer, itemsize, (len(buffer) - extent + 1, *shape), (1, *strides))
