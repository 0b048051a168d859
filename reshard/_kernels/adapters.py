"""The kernels that fold an adapter into a weight."""

from functools import cache

import numpy as np

from reshard._core.address_space import tightest_limit
from reshard._core.arithmetic.adapters import LowRankSum
from reshard._core.box import Box
from reshard._core.sizes import MIB
from reshard._kernels.arrays import Array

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
