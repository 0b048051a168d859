"""The kernels that compute one tile of a computed node."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from reshard._core.address_space import tightest_limit
from reshard._core.arithmetic import CheckedMaster, LowRankSum, Scaled, ScaledFp4, Tile
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32, UINT8, DType
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._core.sizes import MIB
from reshard._kernels.arrays import Array, numpy_dtype
from reshard._kernels.casts import rounds_to

_BLAS_BUFFER = 34 * MIB
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
"""The value of each four-bit code."""


def compute(tile: Tile, inputs: Sequence[Array]) -> bytes:
    """Return the tile's row-major bytes, given the bits of its node's `inputs`."""
    with np.errstate(all="ignore"):
        result = KERNELS[tile.whole.kernel](tile.whole, tile.region, *inputs)
        if result.dtype.kind == "f" and np.isnan(result.max()):
            result[np.isnan(result)] = np.nan
    return result.tobytes()


@cache
def _require_room_for_blas() -> None:
    """OpenBLAS reserves a buffer for its first product, and ends the process if it cannot."""
    if (limit := tightest_limit()) is not None and limit.room < _BLAS_BUFFER:
        raise MemoryError


def _low_rank_sum(node: LowRankSum, box: Box, base: Array, left: Array, right: Array) -> Array:
    _require_room_for_blas()
    result: Array = left.view(np.float32) @ right.view(np.float32)
    result *= np.float32(node.factor)
    result += base.view(np.float32)
    return result


def _scale_blocks(node: Scaled, box: Box, values: Array, scales: Array) -> Array:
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


def _scale_fp4(
    node: ScaledFp4, box: Box, codes: Array, scales: Array, numerator: Array, denominator: Array
) -> Array:
    codes = codes.view(np.uint8)
    values: Array = _E2M1.take(np.stack([codes & 15, codes >> 4], axis=-1))
    values = values.reshape(box.shape[0], -1, node.block)
    values *= _values(scales, node.scales.dtype)[..., None]
    values *= numerator.view(np.float32) / denominator.view(np.float32)
    return values.reshape(box.shape)


def _check_master(node: CheckedMaster, box: Box, master: Array, weight: Array) -> Array:
    if not rounds_to(master, weight, node.weight.dtype):
        raise CheckpointError(
            f"within {box}, this master does not round to its weight. The files may come from "
            f"different saves. {WEIGHTS_ALONE}"
        )
    return master


KERNELS: dict[str, Callable[..., Array]] = {
    "check_master": _check_master,
    "low_rank_sum": _low_rank_sum,
    "scale_blocks": _scale_blocks,
    "scale_fp4": _scale_fp4,
}
"""Functions from a node, a tile's box and the bits of each input to the tile's values."""


def _values(bits: Array, dtype: DType) -> Array:
    return bits.view(np.float32) if dtype == FLOAT32 else _table(dtype).take(bits)


@cache
def _table(dtype: DType) -> Array:
    """Tabulate each byte's value. A scale in a plain byte is a power of two, as in float8_e8m0."""
    if dtype == UINT8:
        return np.ldexp(np.float32(1), np.arange(256) - 127).astype(np.float32)
    return np.arange(256, dtype=np.uint8).view(numpy_dtype(dtype)).astype(np.float32)
