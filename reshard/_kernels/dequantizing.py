"""The kernels that multiply quantized weights by their scales."""

from functools import cache

import numpy as np

from reshard._core.arithmetic.dequantizing import Scaled, ScaledFp4
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32, UINT8, DType
from reshard._kernels.arrays import Array, numpy_dtype

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
"""The value of each four-bit code."""


def scale_blocks(node: Scaled, box: Box, values: Array, scales: Array) -> Array:
    values, scales = _values(values, node.values.dtype), _values(scales, node.scales.dtype)
    (top, left), (height, width) = box.offset, node.block
    if scales.shape[1] > 1:
        scales = scales[:, np.arange(left, box.stop[1]) // width - left // width]
    if height == 1:
        values *= scales
    else:
        for number, row in enumerate(scales, top // height):
            values[max(number * height - top, 0) : (number + 1) * height - top] *= row
    return values


def scale_fp4(
    node: ScaledFp4, box: Box, codes: Array, scales: Array, numerator: Array, denominator: Array
) -> Array:
    codes = codes.view(np.uint8)
    values: Array = _E2M1.take(np.stack([codes & 15, codes >> 4], axis=-1))
    values = values.reshape(box.shape[0], -1, node.block)
    values *= _values(scales, node.scales.dtype)[..., None]
    values *= numerator.view(np.float32) / denominator.view(np.float32)
    return values.reshape(box.shape)


def _values(bits: Array, dtype: DType) -> Array:
    return bits.view(np.float32) if dtype == FLOAT32 else _table(dtype).take(bits)


@cache
def _table(dtype: DType) -> Array:
    """Tabulate each byte's value. A scale in a plain byte is a power of two, as in float8_e8m0."""
    if dtype == UINT8:
        return np.ldexp(np.float32(1), np.arange(256) - 127).astype(np.float32)
    return np.arange(256, dtype=np.uint8).view(numpy_dtype(dtype)).astype(np.float32)
