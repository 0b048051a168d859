"""The node of a weighted mean."""

from collections.abc import Sequence

from reshard._core.arithmetic import Elementwise
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32, FLOAT64
from reshard._core.graph import Node

_MOST_EXACT_SHARES = 1 << 12
"""Up to here, a whole number times a value of 16 bits is exact in float32."""


class Mean(Elementwise):
    """The mean of floating-point tensors, each counted as often as its share says.

    It is float32 for tensors of 16 bits with small shares, and else float64.
    """

    __slots__ = ("factors", "parts")
    kernel = "means:mean"
    streams_inputs = True

    def __init__(self, parts: Sequence[Node], shares: Sequence[int]) -> None:
        total, is_narrow = sum(shares), all(part.dtype.itemsize == 2 for part in parts)
        self.dtype = FLOAT32 if is_narrow and total <= _MOST_EXACT_SHARES else FLOAT64
        self.shape, self.parts = parts[0].shape, parts
        # Dividing by a power of two rounds nothing, and keeps the sum of large values finite.
        self.factors = [share / (1 << total.bit_length()) for share in shares]

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(part, box) for part in self.parts]
