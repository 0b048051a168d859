"""Computing one tile of a computed node."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from reshard._core.arithmetic import LowRankSum, Scaled, Tile
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32, UINT8, DType
from reshard._kernels.arrays import Array, numpy_dtype


def computed(tile: Tile, inputs: Sequence[Array]) -> Array:
    """`inputs` are the bits of `tile.whole.inputs`."""
    node = tile.whole
    with np.errstate(all="ignore"):
        if isinstance(node, LowRankSum):
            base, left, right = (bits.view(np.float32) for bits in inputs)
            result: Array = left @ right
            result *= np.float32(node.factor)
            result += base
        else:
            assert isinstance(node, Scaled)
            result = _values(inputs[0], node.values.dtype)
            scales = _values(inputs[1], node.scales.dtype)
            _scale(result, scales, tile.region, node.block)
        if np.isnan(result.max()):
            result[np.isnan(result)] = np.nan
    return result


def _scale(values: Array, scales: Array, region: Box, block: tuple[int, int]) -> None:
    (top, left), (height, width) = region.offset, block
    if scales.shape[1] > 1:
        scales = scales[:, np.arange(left, region.stop[1]) // width - left // width]
    if height == 1:
        values *= scales
        return
    for number, row in enumerate(scales, top // height):
        values[max(number * height - top, 0) : (number + 1) * height - top] *= row


def _values(bits: Array, dtype: DType) -> Array:
    return bits.view(np.float32) if dtype == FLOAT32 else _table(dtype).take(bits)


@cache
def _table(dtype: DType) -> Array:
    """The value of each byte. A scale in a plain byte is a power of two, as in float8_e8m0."""
    if dtype == UINT8:
        return np.ldexp(np.float32(1), np.arange(256) - 127).astype(np.float32)
    return np.arange(256, dtype=np.uint8).view(numpy_dtype(dtype)).astype(np.float32)
