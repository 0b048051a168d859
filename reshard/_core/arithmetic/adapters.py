"""The nodes of weights with an adapter folded in."""

from math import prod

from reshard._core import ops
from reshard._core.arithmetic import Computed, matrix_tile
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32, FLOAT64
from reshard._core.graph import Node

_BRANCHES = 8


class LowRankSum(Computed):
    """The float32 matrix `base + (left @ right) * factor`."""

    __slots__ = ("base", "factor", "left", "right")
    kernel = "adapters:low_rank_sum"

    def __init__(self, base: Node, left: Node, right: Node, factor: float) -> None:
        self.dtype, self.shape, self.tile = FLOAT32, base.shape, matrix_tile(base.shape)
        self.factor = factor
        self.base, self.left, self.right = (ops.cast(part, FLOAT32) for part in (base, left, right))

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.base, box), _along(self.left, 0, box), _along(self.right, 1, box)]


class RowsRescaled(Computed):
    """A sum, with each row scaled to the length that `magnitudes` has for it."""

    __slots__ = ("magnitudes", "total")
    kernel = "adapters:rescale_rows"

    def __init__(self, total: LowRankSum, magnitudes: Node) -> None:
        self.dtype, self.shape = FLOAT32, total.shape
        self.tile = max(prod(total.tile) // total.shape[1], 1), total.shape[1]
        self.total, self.magnitudes = total, ops.cast(magnitudes, FLOAT32)

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [*self.total.inputs(box), _along(self.magnitudes, 0, box)]


class ColumnsRescaled(Computed):
    """The same for columns, given the sum of the `squares` of each."""

    __slots__ = ("magnitudes", "squares", "total")
    kernel = "adapters:rescale_columns"

    def __init__(self, total: LowRankSum, magnitudes: Node, squares: Node) -> None:
        self.dtype, self.shape, self.tile = FLOAT32, total.shape, total.tile
        self.total, self.magnitudes, self.squares = total, ops.cast(magnitudes, FLOAT32), squares

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        scales = [_along(self.magnitudes, 1, box), _along(self.squares, 1, box)]
        return [*self.total.inputs(box), *scales]


class RowSums(Computed):
    """A float64 row for each `step` rows of a matrix: their sum, or that of their squares."""

    __slots__ = ("matrix", "squares", "step")
    kernel = "adapters:sum_rows"

    def __init__(self, matrix: Computed, step: int, squares: bool) -> None:
        self.dtype, self.shape = FLOAT64, (-(-matrix.shape[0] // step), matrix.shape[1])
        self.tile = 1, matrix.tile[1]
        self.matrix, self.step, self.squares = matrix, step, squares

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        first = box.offset[0] * self.step
        rows = min(self.step, self.matrix.shape[0] - first)
        return [(self.matrix, Box((first, box.offset[1]), (rows, box.shape[1])))]


def column_squares(matrix: Computed) -> Node:
    """Sum the squares of each column in a tree, so that no step holds more than a tile."""
    sums = RowSums(matrix, matrix.tile[0], squares=True)
    while sums.shape[0] > 1:
        sums = RowSums(sums, _BRANCHES, squares=False)
    return sums


def _along(vector: Node, axis: int, box: Box) -> tuple[Node, Box]:
    """Give the part of a factor that the rows (axis 0) or columns (axis 1) of `box` need."""
    return vector, vector.box.narrowed(axis, box.offset[axis], box.shape[axis])
