"""compressed-tensors: integers, packed into int32 or not, and NVFP4 and MXFP4."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from math import isfinite
from typing import NamedTuple

from reshard._core import ops
from reshard._core.arithmetic.dequantizing import E2M1, Coding, Divided, Packed, Scaled, times
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import BFLOAT16, CASTABLE, UINT8
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._edits.dequantizing.schemes import Scheme, Schemes
from reshard._edits.dequantizing.stored import FLOATS, Decoder, Stored, of_each_matrix

_SCALE, _ZEROS, _GLOBAL = "weight_scale", "weight_zero_point", "weight_global_scale"
_SHAPE, _GROUPS, _INTEGERS = "weight_shape", "weight_g_idx", ("int64", "int32")


class _Layout(NamedTuple):
    coding: Coding | None
    """None for int8, with a value in each element."""
    block: tuple[int, int]


def decoder(source: Checkpoint) -> Decoder:
    return Decoder(partial(_decode, Schemes(source)), (_SHAPE, _GLOBAL, _GROUPS))


def _decode(schemes: Schemes, stored: Stored) -> Node:
    codes, is_float = stored.codes, stored.codes.dtype == UINT8
    if len(codes.shape) < 2 or not codes.box.volume:
        role = stored.weight.role_of(stored.weight.codes)
        raise stored.damage(role, f"has the shape {list(codes.shape)}, and is no matrix")
    shape = _shape_of(stored)
    scales = stored.part(_SCALE, (*FLOATS, "float8_e4m3fn", "uint8") if is_float else FLOATS)
    coding, block = _layout_of(stored, shape, schemes)
    grid = _grid(shape, block)
    # For floats, the library passes over the zero points that some of its releases saved.
    zeros = None if is_float else _zero_points(stored, coding, grid)
    groups = _groups(stored, shape[-1], block[1])

    def matrix(codes: Node, scales: Node, zeros: Node | None) -> Node:
        values = Packed(codes, coding, shape[-1]) if coding else codes
        return Scaled(values, scales, block, zeros, groups)

    factors = _with_global_scale(stored, ops.reshape(scales, grid))
    # The library computes in the scales' dtype, and unpacks four-bit floats to bfloat16.
    return ops.cast(
        of_each_matrix(matrix, codes, factors, zeros), BFLOAT16 if is_float else scales.dtype
    )


def _shape_of(stored: Stored) -> Shape:
    codes = stored.codes
    if codes.dtype.itemsize == 1:
        return (*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == UINT8 else 1))
    shape = tuple(map(int, stored.numbers(_SHAPE, _INTEGERS, (len(codes.shape),))))
    if shape[:-1] != codes.shape[:-1] or shape[-1] < 1:
        raise stored.damage(_SHAPE, f"is {list(shape)}, which its {list(codes.shape)} cannot hold")
    return shape


def _layout_of(stored: Stored, shape: Shape, schemes: Schemes) -> _Layout:
    """Find the one way to read a weight that both the config and the shapes allow."""
    module = stored.weight.name.removesuffix(".weight")
    for pool in schemes.candidates(module) if schemes.all else [list(_implied(stored, shape))]:
        fitting = {own: found for own in pool if (found := _layouts(stored, shape, own))}
        if fitting:
            break
    layouts = {layout for found in fitting.values() for layout in found}
    if len(layouts) == 1:
        if not any(scheme.is_symmetric for scheme in fitting):
            stored.part(_ZEROS, ("int8", "int32"))
        return layouts.pop()
    facts = (
        f"{stored.weight}: {list(shape)} in {list(stored.codes.shape)} of {stored.codes.dtype}, "
        f"with {list(stored.parts[_SCALE].tensor.shape)} scales."
    )
    if not schemes.all:
        fault = "That does not settle its bits and groups, and there are no config_groups"
    elif layouts:
        fault = f"That can be read in {len(layouts)} ways by {schemes.path}"
    else:
        fault = f"That does not fit {' or '.join(map(str, schemes.all[:3]))} of {schemes.path}"
    raise ConversionError(f"{facts} {fault}. Pass the --config that it was quantized with.")


def _implied(stored: Stored, shape: Shape) -> Iterator[Scheme]:
    """List the schemes that need no config. Groups divide a row, but blocks may be of any size."""
    scales, is_float = stored.parts[_SCALE].tensor, stored.codes.dtype == UINT8
    blocks: list[tuple[int | None, int | None]] = [(None, None)]
    # Other quantizers pack two values into each int8, with a vector of scales.
    if len(scales.shape) == len(shape) and scales.shape[-1] and not shape[-1] % scales.shape[-1]:
        blocks.append((1, shape[-1] // scales.shape[-1]))
    for bits in range(1, 9):
        yield from (Scheme("", is_float, bits, block, True) for block in blocks)


def _layouts(stored: Stored, shape: Shape, scheme: Scheme) -> list[_Layout]:
    codes, scales, (rows, columns) = stored.codes, stored.parts[_SCALE].tensor, shape[-2:]
    block = min(scheme.block[0] or rows, rows), min(scheme.block[1] or columns, columns)
    if _squeezed(scales.shape) != _squeezed(_grid(shape, block)):
        return []
    if scheme.is_float or codes.dtype == UINT8:
        is_fp4 = scheme.is_float and codes.dtype == UINT8 and scheme.bits == 4
        return [_Layout(E2M1, block)] if is_fp4 else []
    if codes.dtype.itemsize == 1:
        return [_Layout(None, block)]
    codings = [Coding(scheme.bits)]
    if scheme.name and 32 % scheme.bits and columns > 32 // scheme.bits:
        codings.append(Coding(scheme.bits, pads_words=True))  # As older releases packed them.
    return [_Layout(own, block) for own in codings if _words(own, columns) == codes.shape[-1]]


def _grid(shape: Shape, block: tuple[int, int]) -> Shape:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _words(coding: Coding, count: int) -> int:
    return len(coding.units(0, count, 4))


def _zero_points(stored: Stored, coding: Coding | None, grid: Shape) -> Node | None:
    if _ZEROS not in stored.parts:
        return None
    zeros = stored.part(_ZEROS, ("int8", "int32") if coding else ("int8",))
    if coding is None or zeros.dtype.itemsize == 1:
        if _squeezed(zeros.shape) != _squeezed(grid):
            stored.part(_ZEROS, ("int8",), grid)
        return ops.reshape(zeros, grid)
    rows = grid[-2]
    stored.part(_ZEROS, ("int32",), (*grid[:-2], _words(coding, rows), grid[-1]))

    def unpacked(words: Node) -> Node:  # They are packed down the columns.
        return ops.transpose(times(Packed(ops.transpose(words), coding, rows), ops.filled(1)))

    return of_each_matrix(unpacked, zeros)


def _groups(stored: Stored, columns: int, size: int) -> Node | None:
    """Give each column's group, where they were quantized in the order of their activations."""
    if _GROUPS not in stored.parts:
        return None
    counts = Counter(stored.numbers(_GROUPS, ("int32",), (columns,)))
    if -1 in counts:  # The library's mark of an order that was never set.
        return None
    if columns % size or counts != dict.fromkeys(range(columns // size), size):
        raise stored.damage(_GROUPS, f"does not put {size:,} columns into each group")
    return stored.parts[_GROUPS].tensor


def _with_global_scale(stored: Stored, scales: Node) -> Node:
    """NVFP4's scales are FP8, and were multiplied by one number to fill its range."""
    if stored.codes.dtype != UINT8 or scales.dtype == UINT8:
        if _GLOBAL in stored.parts:
            raise stored.damage(_GLOBAL, "belongs to NVFP4, which its other parts are not")
        return scales
    divisor, numbers = stored.part(_GLOBAL, FLOATS), stored.numbers(_GLOBAL, FLOATS)
    if len(numbers) != 1 or not isfinite(numbers[0]) or not numbers[0]:
        raise stored.damage(_GLOBAL, f"is {list(numbers[:3])}, not one number to divide by")
    narrow = ops.cast(scales, BFLOAT16) if scales.dtype in CASTABLE else scales
    quotients = Divided(narrow, ops.filled(numbers[0]))
    # torch widens bfloat16 only for a tensor of another dtype that has an axis.
    is_widened = divisor.dtype != BFLOAT16 and divisor.shape
    return quotients if is_widened else ops.cast(quotients, BFLOAT16)
