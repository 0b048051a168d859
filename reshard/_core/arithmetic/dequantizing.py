"""The nodes of quantized weights times their scales."""

from reshard._core import ops
from reshard._core.arithmetic import Computed, matrix_tile
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32
from reshard._core.graph import Node


class Scaled(Computed):
    """Each block of `values` times its element of `scales`. The last blocks may be partial."""

    __slots__ = ("block", "scales", "values")
    kernel = "dequantizing:scale_blocks"

    def __init__(self, values: Node, scales: Node, block: tuple[int, int]) -> None:
        self.dtype, self.shape, self.tile = FLOAT32, values.shape, matrix_tile(values.shape)
        self.values, self.scales, self.block = values, scales, block

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        starts = (start // size for start, size in zip(box.offset, self.block, strict=True))
        stops = (-(-stop // size) for stop, size in zip(box.stop, self.block, strict=True))
        return [(self.values, box), (self.scales, Box.between(starts, stops))]


class ScaledFp4(Computed):
    """A matrix of e2m1 numbers, two in a byte, times their block's scale and one quotient."""

    __slots__ = ("block", "codes", "denominator", "numerator", "scales")
    kernel = "dequantizing:scale_fp4"

    def __init__(
        self, codes: Node, scales: Node, block: int, numerator: Node, denominator: Node
    ) -> None:
        self.dtype, self.shape = FLOAT32, (codes.shape[0], 2 * codes.shape[1])
        self.tile, self.codes, self.scales, self.block = (
            matrix_tile(self.shape),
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
