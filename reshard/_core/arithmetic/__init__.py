"""Nodes whose values are computed, tile by tile, from boxes of other nodes."""

import itertools
from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from reshard._core.box import Box, Shape
from reshard._core.graph import Cast, Leaf, Mosaic, Node, Permute, Reshape, Slice
from reshard._core.spans import Span

if TYPE_CHECKING:
    from reshard._core.copies import Copy

_TILE_ELEMENTS = 1 << 18
_WIDEST_TILE = 1 << 14
_NO_BYTES = Span.of(b"")


class Computed(Node):
    """A tensor of any rank and dtype, of which a kernel makes one whole tile at a time."""

    __slots__ = ("tile",)
    kernel: ClassVar[str]
    """Its function in the package `_kernels`, as "module:function".

    That takes the node, a tile's box and the bits of each input, and gives the tile's values.
    """
    streams_inputs: ClassVar[bool] = False
    """Whether the kernel takes its inputs as one function, whose iterator reads them in turn."""
    tile: Shape
    """The shape of a tile. Only the tensor may decide it, since rounding depends on it."""

    @abstractmethod
    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        """List what must be read to compute `box`."""

    def copies(self, box: Box) -> "list[Copy[Leaf]]":
        starts = (
            range(low - low % n, high, n)
            for low, high, n in zip(box.offset, box.stop, self.tile, strict=True)
        )
        found = []
        for corner in itertools.product(*starts):
            tile = Box(corner, self.tile).intersect(self.box)
            wanted = tile and tile.intersect(box)
            if tile and wanted:
                copies = Tile(self, tile).copies(wanted.relative_to(tile))
                found += [copy.shifted(corner) for copy in copies]
        return found


class Tile(Leaf):
    """One tile of a computed node, as a leaf from which copies are made."""

    __slots__ = ("region", "whole")

    def __init__(self, whole: Computed, region: Box) -> None:
        self.dtype, self.shape, self.span = whole.dtype, region.shape, _NO_BYTES
        self.whole, self.region = whole, region


class Elementwise(Computed):
    """A node of which each element depends only on the same element of its inputs."""

    __slots__ = ()
    tile_elements: ClassVar[int] = _TILE_ELEMENTS

    def copies(self, box: Box) -> "list[Copy[Leaf]]":
        """Cut the tiles from `box` itself, since the values cannot depend on their borders."""
        tiles = (Tile(self, band) for band in box.bands(self.tile_elements))
        return [c.shifted(tile.region.offset) for tile in tiles for c in tile.copies(tile.box)]


class CheckedMaster(Elementwise):
    """A float32 master as it is stored. Reading a value that does not round to `weight` fails."""

    __slots__ = ("master", "weight")
    kernel = "arithmetic:check_master"

    def __init__(self, master: Node, weight: Node) -> None:
        self.dtype, self.shape = master.dtype, master.shape
        self.master, self.weight = master, weight

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.master, box), (self.weight, box)]


def first_source(tensor: Node) -> Node:
    """Look through moves and casts, and into the first of any parts."""
    while True:
        if isinstance(tensor, Mosaic) and tensor.parts:
            tensor = next(iter(tensor.parts))
        elif isinstance(tensor, (Slice, Permute, Reshape, Cast)):
            tensor = tensor.inner
        else:
            return tensor


def matrix_tile(shape: Shape) -> Shape:
    """Choose whole rows, as many as stay in a core's cache."""
    width = min(max(shape[1], 1), _WIDEST_TILE)
    return _TILE_ELEMENTS // width, width
