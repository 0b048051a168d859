"""The kernels that fold an adapter into a weight."""

from functools import cache
from itertools import product
from math import isqrt

import numpy as np

from reshard._core.address_space import tightest_limit
from reshard._core.arithmetic.adapters import ColumnsRescaled, LowRankSum, RowsRescaled, RowSums
from reshard._core.box import Box
from reshard._core.sizes import MIB
from reshard._kernels.arrays import Array, numpy_dtype

_BLAS_BUFFER = 34 * MIB
_MOST_FOR_ONE_THREAD = 1 << 18
"""The multiplications up to which OpenBLAS does a product in the calling thread."""


@cache
def _require_room_for_blas() -> None:
    """OpenBLAS reserves a buffer for its first product, and ends the process if it cannot."""
    if (limit := tightest_limit()) is not None and limit.room < _BLAS_BUFFER:
        raise MemoryError


def low_rank_sum(node: LowRankSum, box: Box, base: Array, left: Array, right: Array) -> Array:
    result = _product(left.view(np.float32), right.view(np.float32))
    result *= np.float32(node.factor)
    result += base.view(np.float32)
    return result


def _product(left: Array, right: Array) -> Array:
    """Multiply in blocks that OpenBLAS gives to none of its own threads.

    Their number would change the order of the sums, and so the last bits. numpy loops over the
    blocks without the GIL.
    """
    _require_room_for_blas()
    (rows, rank), columns = left.shape, right.shape[1]
    result = np.empty((rows, columns), np.float32)
    area = max(_MOST_FOR_ONE_THREAD // rank, 1)
    height = min(rows, isqrt(area))
    width = min(columns, 1 << (area // height).bit_length() - 1)
    for (down, tall), (across, wide) in product(_blocks(rows, height), _blocks(columns, width)):
        lefts = left[down].reshape(-1, 1, tall, rank)
        rights = right[:, across].reshape(rank, -1, wide).swapaxes(0, 1)
        blocks = result[down, across].reshape(len(lefts), tall, -1, wide).swapaxes(1, 2)
        np.matmul(lefts, rights, out=blocks)
    return result


def _blocks(length: int, size: int) -> list[tuple[slice, int]]:
    """Give the stretch of whole blocks and then any rest, each with the size of its blocks."""
    rest = length % size
    whole = (slice(length - rest), size)
    return [whole, (slice(length - rest, length), rest)] if rest else [whole]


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
