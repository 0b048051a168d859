"""The kernels that fold an adapter into a weight."""

from functools import cache

import numpy as np

from reshard._core.address_space import tightest_limit
from reshard._core.arithmetic.adapters import ColumnsRescaled, LowRankSum, RowsRescaled, RowSums
from reshard._core.box import Box
from reshard._core.sizes import MIB
from reshard._kernels.arrays import Array, numpy_dtype

_BLAS_BUFFER = 34 * MIB


@cache
def _require_room_for_blas() -> None:
    """OpenBLAS reserves a buffer for its first product, and ends the process if it cannot."""
    if (limit := tightest_limit()) is not None and limit.room < _BLAS_BUFFER:
        raise MemoryError


def low_rank_sum(node: LowRankSum, box: Box, base: Array, left: Array, right: Array) -> Array:
    _require_room_for_blas()
    result: Array = left.view(np.float32) @ right.view(np.float32)
    result *= np.float32(node.factor)
    result += base.view(np.float32)
    return result


def rescale_rows(node: RowsRescaled, box: Box, *inputs: Array) -> Array:
    *terms, magnitudes = inputs
    result = low_rank_sum(node.total, box, *terms)
    result *= magnitudes.view(np.float32) / np.linalg.norm(result, axis=1, keepdims=True)
    return result


def rescale_columns(node: ColumnsRescaled, box: Box, *inputs: Array) -> Array:
    *terms, magnitudes, squares = inputs
    result = low_rank_sum(node.total, box, *terms)
    result *= magnitudes.view(np.float32) / np.sqrt(squares.view(np.float64)).astype(np.float32)
    return result


def sum_rows(node: RowSums, box: Box, rows: Array) -> Array:
    values = rows.view(numpy_dtype(node.matrix.dtype))
    sums: Array = (np.square(values) if node.squares else values).sum(0, np.float64, keepdims=True)
    return sums
