"""The nodes of quantized weights times their scales."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from reshard._core import ops
from reshard._core.arithmetic import Elementwise
from reshard._core.box import Box
from reshard._core.dtypes import CASTABLE, FLOAT32
from reshard._core.graph import Node

_WORD = 32


class Coding(NamedTuple):
    """How the bytes of a row hold its values."""

    bits: int
    levels: bytes = b""
    """The float32 value of each code. With none, a code is an integer plus half its range."""
    is_high_first: bool = False
    """Whether a byte's first code is in its high half."""
    pads_words: bool = False
    """Whether 32 bits hold only whole codes, if `bits` does not divide that."""

    def start_of(self, position: int) -> int:
        """Give the first bit of a code."""
        if not self.pads_words:
            return position * self.bits
        word, within = divmod(position, _WORD // self.bits)
        return word * _WORD + within * self.bits

    def units(self, start: int, stop: int, itemsize: int) -> range:
        """Give the stored elements that hold a run of codes."""
        end = self.start_of(stop - 1) + self.bits
        return range(self.start_of(start) // (8 * itemsize), -(-end // (8 * itemsize)))


def levels_of(values: Iterable[float]) -> bytes:
    return b"".join(struct.pack("<f", value) for value in values)


E2M1 = Coding(4, levels_of(s * v for s in (1.0, -1.0) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)))
"""The four-bit floats of MXFP4 and NVFP4."""


class Packed(NamedTuple):
    """A matrix whose rows are stored as runs of bits, in elements of any dtype."""

    codes: Node
    coding: Coding
    columns: int


class Scaled(Elementwise):
    """Each block of a matrix, less its zero point, times its scale, in float32.

    The last blocks may be partial. A scale in a plain byte is a power of two, as in float8_e8m0.
    """

    __slots__ = ("block", "coding", "groups", "offset", "scales", "values", "zeros")
    kernel = "dequantizing:scale_blocks"

    def __init__(
        self,
        values: Node | Packed,
        scales: Node,
        block: tuple[int, int],
        zeros: Node | None = None,
        groups: Node | None = None,
        offset: float | None = None,
    ) -> None:
        """`groups` gives each column's block, as int32, where a block's columns lie apart.

        `offset` is added to each product.
        """
        self.coding: Coding | None
        if isinstance(values, Packed):
            self.shape = values.codes.shape[0], values.columns
            self.values, self.coding = values.codes, values.coding
        else:
            self.shape, self.values, self.coding = values.shape, _widened(values), None
        self.dtype, self.block, self.groups, self.offset = FLOAT32, block, groups, offset
        self.scales, self.zeros = _widened(scales), zeros and _widened(zeros)

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        (top, left), (bottom, right), (height, width) = box.offset, box.stop, self.block
        stored = box
        if self.coding:
            units = self.coding.units(left, right, self.values.dtype.itemsize)
            stored = Box.between((top, units.start), (bottom, units.stop))
        blocks = Box.between(
            (top // height, 0 if self.groups else left // width),
            (-(-bottom // height), self.scales.shape[1] if self.groups else -(-right // width)),
        )
        found = [(self.values, stored), (self.scales, blocks)]
        if self.zeros:
            found.append((self.zeros, blocks))
        if self.groups:
            found.append((self.groups, Box((left,), (right - left,))))
        return found


class Divided(Elementwise):
    """Each element of a tensor over one number, in float32."""

    __slots__ = ("divisor", "values")
    kernel = "dequantizing:divide"

    def __init__(self, values: Node, divisor: Node) -> None:
        self.dtype, self.shape = FLOAT32, values.shape
        self.values, self.divisor = _widened(values), ops.cast(divisor, FLOAT32)

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.values, box), (self.divisor, self.divisor.box)]


def times(matrix: Node | Packed, factor: Node, less: Node | None = None) -> Scaled:
    """Multiply a whole matrix by one number, after taking another from it."""
    rows, columns = (
        (matrix.codes.shape[0], matrix.columns) if isinstance(matrix, Packed) else matrix.shape
    )
    zeros = less and ops.reshape(less, (1, 1))
    return Scaled(matrix, ops.reshape(factor, (1, 1)), (rows, columns), zeros)


def _widened(tensor: Node) -> Node:
    return ops.cast(tensor, FLOAT32) if tensor.dtype in CASTABLE else tensor
