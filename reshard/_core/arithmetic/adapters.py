"""The nodes of weights with an adapter folded in."""

from reshard._core import ops
from reshard._core.arithmetic import Computed, matrix_tile
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32
from reshard._core.graph import Node


class LowRankSum(Computed):
    """The float32 matrix `base + (left @ right) * factor`."""

    __slots__ = ("base", "factor", "left", "right")
    kernel = "adapters:low_rank_sum"

    def __init__(self, base: Node, left: Node, right: Node, factor: float) -> None:
        self.dtype, self.shape, self.tile = FLOAT32, base.shape, matrix_tile(base.shape)
        self.factor = factor
        self.base, self.left, self.right = (ops.cast(part, FLOAT32) for part in (base, left, right))

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        rows = self.left.box.narrowed(0, box.offset[0], box.shape[0])
        columns = self.right.box.narrowed(1, box.offset[1], box.shape[1])
        return [(self.base, box), (self.left, rows), (self.right, columns)]
