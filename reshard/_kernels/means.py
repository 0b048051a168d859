"""The kernel of a weighted mean."""

from collections.abc import Iterator
from math import fsum

from reshard._core.arithmetic.means import Mean
from reshard._core.box import Box
from reshard._core.graph import Node
from reshard._kernels.arrays import Array, numpy_dtype
from reshard._kernels.casts import float_values


def mean(node: Mean, box: Box, parts: Iterator[Array]) -> Array:
    """Add the parts one by one, so that only the sum and one of them are held."""
    dtype = numpy_dtype(node.dtype)

    def term(bits: Array, part: Node, factor: float) -> Array:
        values = float_values(bits, part.dtype).astype(dtype, copy=False)
        values *= factor
        return values

    terms = map(term, parts, node.parts, node.factors)
    total = next(terms)
    for values in terms:
        total += values
    total /= fsum(node.factors)
    return total
