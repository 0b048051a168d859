"""The kernels that round a matrix to e4m3 in scaled blocks, with the bits of transformers' own."""

import numpy as np

from reshard._core.arithmetic.quantizing import BLOCK, Fp8Codes, Fp8Scales, RoundingError
from reshard._core.box import Box
from reshard._core.errors import ConversionError
from reshard._kernels.arrays import Array

_LARGEST_CODE = np.float32(448)
_MOST_ERROR = np.float32(16.01)
"""Half of the step between the largest codes, and room for the rounding of float32."""
_FOR_TINY_BLOCKS = np.float32(2.0**126)
_INFINITY = 0x7F80_0000
_SIGN = 0x80
_LEAST_NORMAL = 127 - 6
"""The exponent of e4m3's least normal number, as float32 stores it."""
_PIECE = 8 * BLOCK
"""The columns that are rounded at once, so that the work stays in a core's cache."""


def scales(node: Fp8Scales, box: Box, bits: Array) -> Array:
    return np.reciprocal(_factors(np.stack([_maxima(rows) for rows in _rows_of_blocks(bits)])))


def codes(node: Fp8Codes, box: Box, bits: Array) -> Array:
    result: Array = np.less(bits.view(f"i{bits.itemsize}"), 0).view(np.uint8)
    result *= _SIGN
    inverses, work = [], np.empty((2, BLOCK * _PIECE), np.uint32)
    for rows, target in zip(_rows_of_blocks(bits), _rows_of_blocks(result), strict=True):
        maxima = _maxima(rows)
        factors = _factors(maxima)
        inverses.append(np.reciprocal(factors))
        by_column = factors.repeat(BLOCK)[: rows.shape[1]]
        for start in range(0, rows.shape[1], _PIECE):
            columns = slice(start, start + _PIECE)
            blocks = slice(start // BLOCK, (start + _PIECE) // BLOCK)
            piece = rows[:, columns]
            one, other = (own[: piece.size].reshape(piece.shape) for own in work)
            values = _widened(piece, one)
            values *= by_column[columns]
            target[:, columns] |= round_to_e4m3(one, other)
            # Few blocks have a scale with which they could beat the largest error so far.
            largest = node.findings.largest_error
            if largest is None or _MOST_ERROR * inverses[-1][blocks].max() >= largest.absolute:
                values -= other.view(np.float32)
                _measure(node, values, _widened(piece, other), inverses[-1][blocks], maxima[blocks])
    node.findings.add_scales(node, box, np.stack(inverses).tobytes())
    return result


def round_to_e4m3(bits: Array, addends: Array) -> Array:
    """Give the codes of float32 magnitudes up to 464: to nearest, ties to even.

    Each gets an addend 2**20 times as large, so that the addition itself rounds to three bits.
    The addend's low byte has the code's exponent, and so the sum's has the whole code. `bits` is
    left with the sums.
    """
    np.right_shift(bits, 23, out=addends)
    np.maximum(addends, np.full(addends.shape[-1], _LEAST_NORMAL, np.uint32), out=addends)
    addends *= (1 << 23) + 8
    addends += (20 << 23) - 8 * _LEAST_NORMAL
    values = bits.view(np.float32)
    values += addends.view(np.float32)
    return bits.astype(np.uint8)


def _rows_of_blocks(matrix: Array) -> list[Array]:
    return [matrix[top : top + BLOCK] for top in range(0, len(matrix), BLOCK)]


def _by_block(magnitudes: Array) -> Array:
    """Give the largest in each of a row of blocks."""
    return np.maximum.reduceat(magnitudes.max(axis=0), np.arange(0, magnitudes.shape[1], BLOCK))


def _maxima(rows: Array) -> Array:
    """Clear the signs, and give each block's largest value. Such bits sort as their values do."""
    rows &= (1 << 8 * rows.itemsize - 1) - 1
    largest = _by_block(rows)
    maxima = _widened(largest, np.empty(largest.shape, np.uint32))
    if (bits := maxima.view(np.uint32).max()) >= _INFINITY:
        raise ConversionError(
            f"it holds {'an infinity' if bits == _INFINITY else 'NaN'}, which no FP8 scale can "
            "cover. Take a sound checkpoint, or spare this weight with --keep-dtype."
        )
    return maxima


def _widened(bits: Array, room: Array) -> Array:
    """Give the float32 values of the bits of bfloat16 or float32."""
    np.copyto(room, bits)
    if bits.itemsize == 2:
        room <<= 16
    return room.view(np.float32)


def _factors(maxima: Array) -> Array:
    """Give what takes each maximum to the largest code. torch divides by way of a reciprocal."""
    factors: Array = np.reciprocal(maxima) * _LARGEST_CODE
    factors[np.isinf(factors)] = _FOR_TINY_BLOCKS  # transformers would make NaN of these.
    factors[maxima == 0] = 1
    return factors


def _measure(node: Fp8Codes, rounded: Array, exact: Array, inverses: Array, maxima: Array) -> None:
    """Record the largest error of some blocks, given the values of their codes."""
    rounded *= inverses.repeat(BLOCK)[: rounded.shape[1]]
    rounded -= exact
    errors = _by_block(np.abs(rounded, out=rounded)).tolist()
    for error, largest in zip(errors, maxima.tolist(), strict=True):
        node.findings.add_error(RoundingError(error, error and error / largest, node.name))
