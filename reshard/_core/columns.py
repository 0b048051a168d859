"""Chunks that are kept in columns, and become nodes only while they are used."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._core.box import Shape
from reshard._core.dtypes import DType
from reshard._core.graph import LazyView, View
from reshard._core.lazy import LazySequence
from reshard._core.sizes import KIB
from reshard._core.spans import Span, Window
from reshard._core.tiling import Boxes

_SMALL_CHUNK = 32 * KIB


class Framing(NamedTuple):
    """Where the elements lie in chunks of one dtype, shape and length that start with `head`."""

    head: bytes
    size: int
    """The bytes of the data, which follows the head."""
    offset: int
    strides: Shape
    crc_offset: int | None
    """From the chunk's start."""


class ChunkColumns(NamedTuple):
    """A numpy array each for the files, offsets and lengths of an index's chunks."""

    files: Any
    offsets: Any
    lengths: Any
    names: Sequence[str]
    """By the numbers in `files`, as are `paths` and `ranks`."""
    paths: Mapping[int, str]
    ranks: Sequence[int]
    unpack: Callable[[LazyView, Window], View]
    framing: Callable[[LazyView, Window], Framing | None]


class LazyParts(LazySequence[LazyView]):
    """The chunks of one tensor, of which the longest has `longest` bytes.

    Large ones are kept once made, since the engine remembers their headers by their leaves.
    """

    __slots__ = ("_kept", "boxes", "columns", "dtype", "first_row", "longest")

    def __init__(
        self, columns: ChunkColumns, first_row: int, dtype: DType, boxes: Boxes, longest: int
    ) -> None:
        self.columns, self.first_row, self.longest = columns, first_row, longest
        self.dtype, self.boxes = dtype, boxes
        self._kept: list[LazyView] | None = None

    def __len__(self) -> int:
        return len(self.boxes)

    def column(self, values: Any) -> list[int]:
        own: list[int] = values[self.first_row : self.first_row + len(self.boxes)].tolist()
        return own

    def made(self) -> Iterator[LazyView]:
        return iter(self._all()) if self._kept or self.longest > _SMALL_CHUNK else self.fresh()

    def __getitem__(self, at: Any) -> Any:
        return self._all()[at]

    def fresh(self) -> Iterator[LazyView]:
        columns, dtype = self.columns, self.dtype
        rows = map(self.column, (columns.files, columns.offsets, columns.lengths))
        for (_, shape), file, offset, length in zip(self.boxes, *rows, strict=True):
            yield LazyView(dtype, shape, Span(columns.paths[file], offset, length), columns.unpack)

    def one(self, at: int) -> LazyView:
        columns, row = self.columns, self.first_row + at
        path = columns.paths[columns.files.item(row)]
        span = Span(path, columns.offsets.item(row), columns.lengths.item(row))
        return LazyView(self.dtype, self.boxes[at].shape, span, columns.unpack)

    def _all(self) -> list[LazyView]:
        self._kept = self._kept or list(self.fresh())
        return self._kept


Whole = tuple[str, LazyParts, int]
"""A tensor that is wanted whole: its name, its chunks, and where it begins in a buffer."""
Cuts = dict[tuple[Boxes, Shape, tuple[DType, ...]], list[Whole]]
"""Such tensors by their boxes, their strides in the buffer, and their stored and cast types."""
