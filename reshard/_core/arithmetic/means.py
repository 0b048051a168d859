"""The node of a weighted mean."""

from collections.abc import Sequence

from reshard._core import ops
from reshard._core.arithmetic import Elementwise
from reshard._core.box import Box, row_major_strides
from reshard._core.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType
from reshard._core.graph import Node, View
from reshard._core.sizes import MIB

_MOST_EXACT_SHARES = 1 << 12
"""Up to here, a whole number times a value of 16 bits is exact in float32."""
_CACHE_LINE = 64


class Mean(Elementwise):
    """The mean of floating-point tensors, each counted as often as its share says.

    It is float32 for tensors of 16 bits with small shares, and else float64.
    """

    __slots__ = ("parts", "shares")
    kernel = "means:mean"
    streams_inputs = True

    def __init__(self, parts: Sequence[Node], shares: Sequence[int]) -> None:
        total, is_narrow = sum(shares), all(part.dtype.itemsize == 2 for part in parts)
        self.dtype = FLOAT32 if is_narrow and total <= _MOST_EXACT_SHARES else FLOAT64
        self.shape, self.parts = parts[0].shape, parts
        self.shares = shares

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(part, box) for part in self.parts]


class RoundedMean(Elementwise):
    """A float32 mean, cast to bfloat16. That is the usual case, and one kernel does it faster."""

    __slots__ = ("mean",)
    kernel = "means:rounded_mean"
    streams_inputs = True
    tile_elements = 1 << 19  # Each step is so short that threads would else wait for the GIL.

    def __init__(self, mean: Mean) -> None:
        self.dtype, self.shape, self.mean = BFLOAT16, mean.shape, mean

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return self.mean.inputs(box)


def mean_of(parts: Sequence[Node], shares: Sequence[int], dtype: DType) -> Node:
    """Add the parts in the order in which most are stored, so that only the sum is transposed."""
    if len(parts) == 1:
        return ops.cast(parts[0], dtype)
    if 2 * sum(map(_is_stored_by_columns, parts)) <= len(parts):
        return _rounded(Mean(parts, shares), dtype)
    *outer, rows, columns = range(len(parts[0].shape))
    axes = *outer, columns, rows
    turned = Mean([ops.permute(part, axes) for part in parts], shares)
    return ops.permute(_rounded(turned, dtype), axes)


def _rounded(mean: Mean, dtype: DType) -> Node:
    is_usual = {dtype, *(part.dtype for part in mean.parts)} == {BFLOAT16}
    return RoundedMean(mean) if is_usual and mean.dtype == FLOAT32 else ops.cast(mean, dtype)


def _is_stored_by_columns(tensor: Node) -> bool:
    """Whether the first two elements of a row lie far apart, in a tensor beyond the cache."""
    rank = len(tensor.shape)
    if rank < 2 or tensor.shape[-1] < 2 or tensor.nbytes < MIB:
        return False
    leaf, _, _, factors, _ = tensor.copies(Box((0,) * rank, (1,) * (rank - 1) + (2,)))[0]
    itemsize = leaf.dtype.itemsize
    strides = leaf.strides if isinstance(leaf, View) else row_major_strides(leaf.shape, itemsize)
    return any(own.leaf_step * strides[own.leaf_axis] >= _CACHE_LINE for own in factors)
