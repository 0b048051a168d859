"""Nodes whose values are computed, tile by tile, from boxes of other nodes."""

import itertools
from abc import abstractmethod
from typing import ClassVar

from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.copies import Copy
from reshard._core.dtypes import FLOAT32
from reshard._core.graph import Leaf, Node
from reshard._core.spans import Span

_TILE_ELEMENTS = 1 << 18
_WIDEST_TILE = 1 << 14
_NO_BYTES = Span.of(b"")


class Computed(Node):
    """A tensor of any rank and dtype, of which a kernel makes one whole tile at a time."""

    __slots__ = ("tile",)
    kernel: ClassVar[str]
    """The name of the function in `_kernels.arithmetic.KERNELS`."""
    tile: Shape
    """The shape of a tile. Only the tensor may decide it, since rounding depends on it."""

    @abstractmethod
    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        """List what must be read to compute `box`."""

    def copies(self, box: Box) -> list[Copy[Leaf]]:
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


class LowRankSum(Computed):
    """The float32 matrix `base + (left @ right) * factor`."""

    __slots__ = ("base", "factor", "left", "right")
    kernel = "low_rank_sum"

    def __init__(self, base: Node, left: Node, right: Node, factor: float) -> None:
        self.dtype, self.shape, self.tile = FLOAT32, base.shape, _matrix_tile(base.shape)
        self.factor = factor
        self.base, self.left, self.right = (ops.cast(part, FLOAT32) for part in (base, left, right))

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        rows = self.left.box.narrowed(0, box.offset[0], box.shape[0])
        columns = self.right.box.narrowed(1, box.offset[1], box.shape[1])
        return [(self.base, box), (self.left, rows), (self.right, columns)]


class Scaled(Computed):
    """Each block of `values` times its element of `scales`. The last blocks may be partial."""

    __slots__ = ("block", "scales", "values")
    kernel = "scale_blocks"

    def __init__(self, values: Node, scales: Node, block: tuple[int, int]) -> None:
        self.dtype, self.shape, self.tile = FLOAT32, values.shape, _matrix_tile(values.shape)
        self.values, self.scales, self.block = values, scales, block

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        starts = (start // size for start, size in zip(box.offset, self.block, strict=True))
        stops = (-(-stop // size) for stop, size in zip(box.stop, self.block, strict=True))
        return [(self.values, box), (self.scales, Box.between(starts, stops))]


class ScaledFp4(Computed):
    """A matrix of e2m1 numbers, two in a byte, times their block's scale and one quotient."""

    __slots__ = ("block", "codes", "denominator", "numerator", "scales")
    kernel = "scale_fp4"

    def __init__(
        self, codes: Node, scales: Node, block: int, numerator: Node, denominator: Node
    ) -> None:
        self.dtype, self.shape = FLOAT32, (codes.shape[0], 2 * codes.shape[1])
        self.tile, self.codes, self.scales, self.block = (
            _matrix_tile(self.shape),
            codes,
            scales,
            block,
        )
        self.numerator, self.denominator = (
            ops.cast(own, FLOAT32) for own in (numerator, denominator)
        )

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        def narrower(factor: int) -> Box:  # A tile starts and ends with a block.
            (top, left), (rows, columns) = box.offset, box.shape
            return Box((top, left // factor), (rows, columns // factor))

        wholes = [(own, own.box) for own in (self.numerator, self.denominator)]
        return [(self.codes, narrower(2)), (self.scales, narrower(self.block)), *wholes]


class CheckedMaster(Computed):
    """A float32 master as it is stored. Reading a value that does not round to `weight` fails."""

    __slots__ = ("master", "weight")
    kernel = "check_master"

    def __init__(self, master: Node, weight: Node) -> None:
        self.dtype, self.shape = master.dtype, master.shape
        self.master, self.weight = master, weight

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.master, box), (self.weight, box)]

    def copies(self, box: Box) -> list[Copy[Leaf]]:
        """Cut the tiles from `box` itself. Nothing is rounded, so they need no fixed grid."""
        tiles = (Tile(self, band) for band in box.bands(_TILE_ELEMENTS))
        return [c.shifted(tile.region.offset) for tile in tiles for c in tile.copies(tile.box)]


def _matrix_tile(shape: Shape) -> Shape:
    width = min(max(shape[1], 1), _WIDEST_TILE)
    return _TILE_ELEMENTS // width, width
