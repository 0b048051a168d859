"""Operations on tensors of the slice graph. They check shapes and move no data."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from math import prod

from reshard._core.box import Box, Shape, replaced
from reshard._core.dtypes import CASTABLE, FLOAT32, UINT8, DType
from reshard._core.errors import ConversionError
from reshard._core.graph import Cast, Mosaic, Node, Permute, Reshape, Slice, View
from reshard._core.spans import Span


def raw_bytes(span: Span) -> View:
    return View(UINT8, (span.length,), span)


def zeros(dtype: DType, shape: Shape) -> View:
    return View(dtype, shape, Span.of(bytes(dtype.itemsize)), 0, (0,) * len(shape))


def filled(value: float, shape: Shape = ()) -> View:
    """Make a float32 tensor with one value throughout."""
    return View(FLOAT32, shape, Span.of(struct.pack("<f", value)), 0, (0,) * len(shape))


def crop(tensor: Node, box: Box) -> Node:
    if box == tensor.box:
        return tensor
    if not tensor.box.contains(box):
        raise ConversionError(f"{box} does not lie inside the shape {list(tensor.shape)}.")
    if isinstance(tensor, Slice):
        return Slice(tensor.inner, box.shifted(tensor.region.offset))
    return Slice(tensor, box)


def narrow(tensor: Node, axis: int, start: int, length: int) -> Node:
    _check_axis(tensor, axis)
    return crop(tensor, tensor.box.narrowed(axis, start, length))


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    _check_axis(first, axis)
    for part in parts:
        if part.dtype != first.dtype:
            raise ConversionError(f"Cannot join {first.dtype} and {part.dtype} tensors.")
        has_axes = len(part.shape) == len(first.shape)
        if not has_axes or replaced(part.shape, axis, 0) != replaced(first.shape, axis, 0):
            raise ConversionError(
                f"Cannot join the shapes {list(first.shape)} and {list(part.shape)} on axis {axis}."
            )
    if len(parts) == 1:
        return first
    *starts, total = accumulate((part.shape[axis] for part in parts), initial=0)
    boxes = tuple(
        part.box.narrowed(axis, start, part.shape[axis])
        for part, start in zip(parts, starts, strict=True)
    )
    return Mosaic(first.dtype, replaced(first.shape, axis, total), boxes, tuple(parts))


def permute(tensor: Node, axes: Sequence[int]) -> Node:
    unchanged = list(range(len(tensor.shape)))
    if sorted(axes) != unchanged:
        raise ConversionError(
            f"{list(axes)} is not a permutation of the axes of the shape {list(tensor.shape)}."
        )
    if isinstance(tensor, Permute):
        return permute(tensor.inner, [tensor.axes[axis] for axis in axes])
    return tensor if list(axes) == unchanged else Permute(tensor, tuple(axes))


def reshape(tensor: Node, shape: Shape) -> Node:
    if min(shape, default=0) < 0 or prod(shape) != prod(tensor.shape):
        raise ConversionError(f"Cannot reshape {list(tensor.shape)} to {list(shape)}.")
    if isinstance(tensor, Reshape):
        tensor = tensor.inner
    return tensor if shape == tensor.shape else Reshape(tensor, shape)


def cast(tensor: Node, dtype: DType) -> Node:
    if dtype == tensor.dtype:
        return tensor
    if not {tensor.dtype, dtype} <= CASTABLE:
        raise ConversionError(
            f"Cannot cast {tensor.dtype} to {dtype}: "
            "only bfloat16, float16, float32 and float64 are cast."
        )
    return Cast(tensor, dtype)


def uncast(tensor: Node) -> Node:
    """Return the node that any casts were applied to."""
    while isinstance(tensor, Cast):
        tensor = tensor.inner
    return tensor


def transpose(tensor: Node) -> Node:
    """Reverse all axes."""
    return permute(tensor, range(len(tensor.shape))[::-1])


def stack(parts: Sequence[Node]) -> Node:
    return concat([reshape(part, (1, *part.shape)) for part in parts], 0)


def select(tensor: Node, position: int) -> Node:
    """Take one step of axis 0, without that axis."""
    return reshape(narrow(tensor, 0, position, 1), tensor.shape[1:])


def take(tensor: Node, axis: int, runs: Sequence[range]) -> Node:
    """Join these runs of `axis`, end to end."""
    return concat([narrow(tensor, axis, run.start, len(run)) for run in runs or [range(0)]], axis)


def with_rows(tensor: Node, rows: int) -> Node:
    """Cut axis 0 short, or pad it with zeros."""
    if rows <= tensor.shape[0]:
        return narrow(tensor, 0, 0, rows)
    return concat([tensor, zeros(tensor.dtype, (rows - tensor.shape[0], *tensor.shape[1:]))], 0)


def weave(parts: Sequence[Node], axis: int, rounds: int) -> Node:
    """Interleave parts of `rounds` equal blocks: the first of every part, then the second, ..."""
    joined = concat(parts, axis)
    if rounds == 1:
        return joined
    blocks = [_in_rounds(part, axis, rounds) for part in parts]
    return reshape(concat(blocks, axis + 1), joined.shape)


def unweave(tensor: Node, lengths: Sequence[int], axis: int, rounds: int) -> list[Node]:
    runs = list(zip(accumulate(lengths, initial=0), lengths, strict=False))
    if rounds == 1:
        return [narrow(tensor, axis, *run) for run in runs]
    for length in lengths:
        _check_rounds(length, axis, rounds)
    blocks = _in_rounds(tensor, axis, rounds)
    parts = [narrow(blocks, axis + 1, start // rounds, length // rounds) for start, length in runs]
    shapes = [replaced(tensor.shape, axis, length) for length in lengths]
    return list(map(reshape, parts, shapes))


def every_nth(tensor: Node, axis: int, step: int) -> Node:
    """Take elements 0, `step`, 2 x `step` and so on along `axis`."""
    length = tensor.shape[axis]
    if step == 1 or length <= 1:
        return tensor
    groups = (length - 1) // step
    before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
    grouped = reshape(narrow(tensor, axis, 0, groups * step), (*before, groups, step, *after))
    firsts = reshape(narrow(grouped, axis + 1, 0, 1), (*before, groups, *after))
    return concat([firsts, narrow(tensor, axis, groups * step, 1)], axis)


def _check_axis(tensor: Node, axis: int) -> None:
    if not 0 <= axis < len(tensor.shape):
        raise ConversionError(f"The shape {list(tensor.shape)} has no axis {axis}.")


def _in_rounds(tensor: Node, axis: int, rounds: int) -> Node:
    shape = tensor.shape
    _check_rounds(shape[axis], axis, rounds)
    return reshape(tensor, (*shape[:axis], rounds, shape[axis] // rounds, *shape[axis + 1 :]))


def _check_rounds(length: int, axis: int, rounds: int) -> None:
    if length % rounds:
        raise ConversionError(
            f"A part of {length} along axis {axis} cannot be shared evenly by {rounds} shards."
        )
