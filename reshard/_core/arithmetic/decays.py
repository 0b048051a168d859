"""The nodes between a state-space layer's decay rates and their logarithms."""

from reshard._core.arithmetic import Elementwise
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32
from reshard._core.graph import Node


class _OfOne(Elementwise):
    __slots__ = ("inner",)

    def __init__(self, inner: Node) -> None:
        self.dtype, self.shape, self.inner = FLOAT32, inner.shape, inner

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.inner, box)]


class MinusExp(_OfOne):
    """-exp(x), rounded once to float32."""

    __slots__ = ()
    kernel = "decays:minus_exp"


class LogOfMinus(_OfOne):
    """The x of -exp(x), in float32. It is a value of 16 bits wherever one explains the input."""

    __slots__ = ()
    kernel = "decays:log_of_minus"
