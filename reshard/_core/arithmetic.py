"""Nodes whose values are computed: float32 matrices, made tile by tile from boxes of others."""

import itertools
from abc import abstractmethod

from reshard._core import ops
from reshard._core.box import Box
from reshard._core.copies import Copy
from reshard._core.dtypes import FLOAT32
from reshard._core.graph import Leaf, Node
from reshard._core.spans import Span

_TILE_ELEMENTS = 1 << 18
_WIDEST_TILE = 1 << 14
_NO_BYTES = Span.of(b"")


class Computed(Node):
    """The tiles depend on the shape alone, since a matrix product depends on its tiling."""

    __slots__ = ()

    @abstractmethod
    def inputs(self, tile: Box) -> list[tuple[Node, Box]]:
        """What must be read to compute `tile`."""

    def copies(self, box: Box) -> list[Copy]:
        width = min(self.shape[1], _WIDEST_TILE)
        steps = _TILE_ELEMENTS // width, width
        starts = (
            range(low - low % n, high, n)
            for low, high, n in zip(box.offset, box.stop, steps, strict=True)
        )
        found = []
        for corner in itertools.product(*starts):
            tile = Box(corner, steps).intersect(self.box)
            wanted = tile and tile.intersect(box)
            if tile and wanted:
                found += [
                    c.shifted(corner) for c in Tile(self, tile).copies(wanted.relative_to(tile))
                ]
        return found


class Tile(Leaf):
    __slots__ = ("region", "whole")

    def __init__(self, whole: Computed, region: Box) -> None:
        self.dtype, self.shape, self.span = FLOAT32, region.shape, _NO_BYTES
        self.whole, self.region = whole, region


class LowRankSum(Computed):
    """`base + (left @ right) * factor`."""

    __slots__ = ("base", "factor", "left", "right")

    def __init__(self, base: Node, left: Node, right: Node, factor: float) -> None:
        self.dtype, self.shape, self.factor = FLOAT32, base.shape, factor
        self.base, self.left, self.right = (ops.cast(part, FLOAT32) for part in (base, left, right))

    def inputs(self, tile: Box) -> list[tuple[Node, Box]]:
        rows = self.left.box.narrowed(0, tile.offset[0], tile.shape[0])
        columns = self.right.box.narrowed(1, tile.offset[1], tile.shape[1])
        return [(self.base, tile), (self.left, rows), (self.right, columns)]


class Scaled(Computed):
    """Each block of `values` times its element of `scales`. The last blocks may be partial."""

    __slots__ = ("block", "scales", "values")

    def __init__(self, values: Node, scales: Node, block: tuple[int, int]) -> None:
        self.dtype, self.shape = FLOAT32, values.shape
        self.values, self.scales, self.block = values, scales, block

    def inputs(self, tile: Box) -> list[tuple[Node, Box]]:
        starts = (start // size for start, size in zip(tile.offset, self.block, strict=True))
        stops = (-(-stop // size) for stop, size in zip(tile.stop, self.block, strict=True))
        return [(self.values, tile), (self.scales, Box.between(starts, stops))]
