"""The kernels that multiply quantized weights by their scales."""

from functools import cache

import numpy as np

from reshard._core.arithmetic.dequantizing import Coding, Divided, Scaled
from reshard._core.box import Box
from reshard._core.dtypes import FLOAT32, UINT8, DType
from reshard._kernels.arrays import Array, numpy_dtype

_WORTH_PAIRS = 1 << 16


def scale_blocks(node: Scaled, box: Box, codes: Array, scales: Array, *rest: Array) -> Array:
    if node.coding:
        values = _unpacked(codes, node.coding, box.offset[1], box.stop[1])
    else:
        values = _values(codes, node.values.dtype)
    groups = rest[-1] if node.groups else None
    if node.zeros:
        _apply(np.subtract, values, _values(rest[0], node.zeros.dtype), box, node.block, groups)
    _apply(np.multiply, values, _values(scales, node.scales.dtype), box, node.block, groups)
    if node.offset is not None:
        values += np.float32(node.offset)
    return values


def divide(node: Divided, box: Box, values: Array, divisor: Array) -> Array:
    quotients: Array = _values(values, node.values.dtype) / divisor.view(np.float32).reshape(())
    return quotients


def _apply(
    operation: np.ufunc,
    values: Array,
    operands: Array,
    box: Box,
    block: tuple[int, int],
    groups: Array | None,
) -> None:
    """Combine each of `values` with its block's operand, in place."""
    (top, left), (rows, columns), (height, width) = box.offset, box.shape, block
    if groups is not None:
        operands = operands.take(groups, axis=1)
    elif height == 1 and left % width == 0 and columns % width == 0:
        values, operands = values.reshape(rows, -1, width), operands[..., None]
    elif (count := operands.shape[1]) > 1:
        borders = np.arange(count + 1) * width - left % width
        operands = operands.repeat(np.diff(borders.clip(0, columns)), axis=1)
    if height == 1:
        operation(values, operands, out=values)
        return
    for number, row in enumerate(operands, top // height):
        own = values[max(number * height - top, 0) : (number + 1) * height - top]
        operation(own, row, out=own)


def _unpacked(stored: Array, coding: Coding, start: int, stop: int) -> Array:
    """Give the values of a run of columns, from the stored elements that hold them."""
    first_bit = coding.units(start, stop, stored.itemsize).start * stored.itemsize * 8
    codes = np.ascontiguousarray(stored).view(np.uint8)
    if coding.bits not in (4, 8):
        return _of_any_width(codes, coding, np.arange(start, stop), first_bit)
    if coding.levels and coding.bits == 4:
        values = _pairs(coding).take(codes, mode="wrap").view(np.float32)
    elif coding.levels:
        values = np.frombuffer(coding.levels, np.float32).take(codes, mode="wrap")
    else:
        if coding.bits == 4:  # Spreading each half to a byte of its own is faster than a table.
            wide = codes.astype(np.uint16)
            wide |= wide << 4
            wide &= 0x0F0F
            codes = wide.view(np.uint8)
        values = (codes - np.uint8(1 << coding.bits - 1)).view(np.int8).astype(np.float32)
    skipped = start - first_bit // coding.bits
    return np.ascontiguousarray(values[:, skipped : skipped + stop - start])


def _of_any_width(codes: Array, coding: Coding, positions: Array, first_bit: int) -> Array:
    byte, shift = np.divmod(coding.start_of(positions) - first_bit, 8)  # type: ignore[arg-type]
    wide = codes.take(byte + 1, axis=1, mode="clip").astype(np.uint16)
    wide <<= 8
    wide |= codes.take(byte, axis=1)
    wide >>= shift.astype(np.uint16)
    wide &= (1 << coding.bits) - 1
    values: Array = wide.astype(np.float32) - np.float32(1 << coding.bits - 1)
    return values


@cache
def _pairs(coding: Coding) -> Array:
    """Tabulate the two float32 values of each byte, as one element."""
    high, low = np.divmod(np.arange(256), 16)
    halves = np.stack([high, low] if coding.is_high_first else [low, high], axis=1)
    pairs: Array = np.frombuffer(coding.levels, np.float32)[halves].view(np.uint64)
    return pairs.ravel()


def _values(bits: Array, dtype: DType) -> Array:
    if dtype == FLOAT32:
        return np.ascontiguousarray(bits).view(np.float32)
    if dtype.name == "int8":
        return bits.view(np.int8).astype(np.float32, order="C")
    if bits.size >= _WORTH_PAIRS and bits.shape[-1] % 2 == 0:
        pairs = np.ascontiguousarray(bits).view(np.uint16)
        return _table_of_pairs(dtype).take(pairs, mode="wrap").view(np.float32)
    return _table(dtype).take(bits, mode="wrap")


@cache
def _table_of_pairs(dtype: DType) -> Array:
    """Tabulate the values of each two bytes, as one element. That halves the lookups."""
    return _table(dtype).take(np.arange(1 << 16, dtype=np.uint16).view(np.uint8)).view(np.uint64)


@cache
def _table(dtype: DType) -> Array:
    """Tabulate each byte's value. A scale in a plain byte is a power of two, as in float8_e8m0."""
    if dtype == UINT8:
        powers: Array = np.ldexp(np.float32(1), np.arange(256) - 127)
        return powers.astype(np.float32)
    if dtype.name == "float8_e4m3fn":  # Importing ml_dtypes takes over half a second.
        exponent, fraction = np.divmod(np.arange(127), 8)
        digits = np.where(exponent, fraction + 8.0, fraction)
        sizes = [*np.ldexp(digits, exponent.clip(1) - 10), np.nan]
        return np.outer([1, -1], sizes).astype(np.float32).ravel()
    return np.arange(256, dtype=np.uint8).view(numpy_dtype(dtype)).astype(np.float32)
