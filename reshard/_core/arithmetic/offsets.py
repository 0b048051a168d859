"""A tensor with a number added to it."""

from reshard._core.arithmetic import Elementwise
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32, FLOAT64
from reshard._core.graph import Node


class Offset(Elementwise):
    """`inner` plus `amount`, in at least float32."""

    __slots__ = ("amount", "inner")
    kernel = "arithmetic:add_offset"

    def __init__(self, inner: Node, amount: int) -> None:
        self.dtype, self.shape = FLOAT64 if inner.dtype == FLOAT64 else FLOAT32, inner.shape
        self.inner, self.amount = inner, amount

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.inner, box)]
