"""The kernels of a weighted mean. Each holds only the sum and one of its parts."""

from collections.abc import Sequence
from math import fsum

import numpy as np

from reshard._core.arithmetic.means import Mean, RoundedMean
from reshard._core.box import Box
from reshard._core.dtypes import BFLOAT16, FLOAT32
from reshard._core.graph import Node
from reshard._kernels.arithmetic import Inputs
from reshard._kernels.arrays import Array, numpy_dtype
from reshard._kernels.casts import cast, float_values, has_special_values, rounded_to_bfloat16


def mean(node: Mean, box: Box, parts: Inputs) -> Array:
    # Dividing by a power of two rounds nothing, and keeps the sum of large values finite.
    scale = 1 << sum(node.shares).bit_length()
    return _weighted_mean(node, [share / scale for share in node.shares], parts)


def rounded_mean(node: RoundedMean, box: Box, parts: Inputs) -> Array:
    """Take no care of large values, and begin again if the result shows that there were any."""
    result = rounded_to_bfloat16(_weighted_mean(node.mean, node.mean.shares, parts))
    if has_special_values(result, BFLOAT16):
        cast(result, BFLOAT16, mean(node.mean, box, parts).view(np.uint32).ravel(), FLOAT32)
    return result


def _weighted_mean(node: Mean, factors: Sequence[float], parts: Inputs) -> Array:
    dtype = numpy_dtype(node.dtype)

    def term(bits: Array, part: Node, factor: float) -> Array:
        values = float_values(bits, part.dtype).astype(dtype, copy=False)
        if factor != 1:
            values *= factor
        return values

    terms = map(term, parts(), node.parts, factors)
    total = next(terms)
    for values in terms:
        total += values
        del values  # The next one can then take its memory, which is in the cache.
    total /= fsum(factors)
    return total
