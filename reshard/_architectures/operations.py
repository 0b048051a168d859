"""What transformers' conversions do to tensors, on the slice graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from reshard._architectures.settings import Settings
from reshard._architectures.table import Json
from reshard._core import ops
from reshard._core.arithmetic.dequantizing import E2M1, Divided, Packed, Scaled, times
from reshard._core.arithmetic.joining import in_one_dtype
from reshard._core.dtypes import BFLOAT16, CASTABLE, UINT8
from reshard._core.errors import ConversionError
from reshard._core.graph import Node

Lanes = list[list[Node]]
"""The tensors under each of a rule's patterns: one, or one for each expert."""
_MX_BLOCK, _FP4_BLOCK = 32, 16


class Context(NamedTuple):
    settings: Settings
    wanted: Sequence[tuple[int | None, ...] | None]
    """The shape of each lane of the result, where it is known."""


def run(steps: Json, lanes: Lanes, context: Context) -> Lanes:
    for name, *args in steps:
        lanes = _OPERATIONS[name](lanes, context, *args)
    return lanes


def only_regroups(steps: Json) -> bool:
    """Whether rows stay in their order and their place, so that blocks of them do too."""
    return all(step[0] in ("stack", "unstack", "join", "chunk") for step in steps)


def _moved(tensor: Node, source: int, destination: int) -> Node:
    axes = list(range(len(tensor.shape)))
    axes.insert(destination, axes.pop(source))
    return ops.permute(tensor, axes)


def _stack(lanes: Lanes, _: Context, axis: int) -> Lanes:
    return [[_moved(ops.stack(in_one_dtype(lane)), 0, axis)] for lane in lanes]


def _unstack(lanes: Lanes, _: Context, axis: int) -> Lanes:
    wholes = (_moved(_with_axis(lane[0], axis), axis, 0) for lane in lanes)
    return [[ops.select(whole, at) for at in range(whole.shape[0])] for whole in wholes]


def _join(lanes: Lanes, _: Context, axis: int) -> Lanes:
    return [[ops.concat(in_one_dtype([tensor for lane in lanes for tensor in lane]), axis)]]


def _chunks(tensor: Node, axis: int, count: int) -> list[Node]:
    return [ops.crop(tensor, box) for box in _with_axis(tensor, axis).box.split(axis, count)]


def _chunk(lanes: Lanes, context: Context, axis: int, count_key: str | None) -> Lanes:
    if count_key is None:
        return [[piece] for piece in _chunks(lanes[0][0], axis, len(context.wanted))]
    pieces = _chunks(lanes[0][0], axis, _size(context.settings.of_text(), count_key))
    return [[piece for piece in pieces if piece.shape[axis]]]


def _split(lanes: Lanes, context: Context, axis: int) -> Lanes:
    whole = _with_axis(lanes[0][0], axis)
    lengths = [(shape[axis] or 0) if shape else 0 for shape in context.wanted]
    if sum(lengths) != whole.shape[axis]:
        raise ConversionError(
            f"Its {whole.shape[axis]:,} rows are not the {' + '.join(map(str, lengths))} of the "
            "weights that it holds."
        )
    return [[piece] for piece in ops.unweave(whole, lengths, axis, 1)]


def _transpose(lanes: Lanes, context: Context, one: int, other: int, by_shape: bool) -> Lanes:
    tensor = _with_axis(lanes[0][0], max(one, other))
    axes = list(range(len(tensor.shape)))
    axes[one], axes[other] = other, one
    turned, wanted = ops.permute(tensor, axes), context.wanted[0]
    stays = by_shape and (tensor.shape == wanted or turned.shape != wanted)
    return [[tensor if stays else turned]]


def _swap_factors(tensor: Node, axis: int, groups: int, inverse: bool) -> Node:
    """In each group along an axis, put the even positions first, and then the odd ones."""
    shape = _with_axis(tensor, axis).shape
    half = shape[axis] // groups // 2
    factors = (groups, 2, half) if inverse else (groups, half, 2)
    apart = ops.reshape(tensor, (*shape[:axis], *factors, *shape[axis + 1 :]))
    return ops.reshape(_moved(apart, axis + 1, axis + 2), shape)


def _interleave(lanes: Lanes, _: Context, axis: int, inverse: bool) -> Lanes:
    return [[_swap_factors(lanes[0][0], axis, 1, inverse)]]


def _rotary(
    lanes: Lanes, context: Context, part: str | None, turned: list[bool], inverse: bool
) -> Lanes:
    own = context.settings.get(part) if part else None
    heads = _size(own if isinstance(own, Settings) else context.settings, "num_attention_heads")
    return [
        [_swap_factors(lane[0], 0, heads, inverse)] if is_turned else lane
        for lane, is_turned in zip(lanes, turned, strict=True)
    ]


def _deal(lanes: Lanes, context: Context, stack_axis: int, join_axis: int) -> Lanes:
    """Share one list of experts among several blocks."""
    blocks = len(context.wanted)
    if (each := len(lanes[0]) // blocks) * blocks != len(lanes[0]):
        raise ConversionError(f"{len(lanes[0])} experts cannot be shared by {blocks} blocks.")
    shares = ([lane[at * each : (at + 1) * each] for lane in lanes] for at in range(blocks))
    return [_join(_stack(share, context, stack_axis), context, join_axis)[0] for share in shares]


def _gather(lanes: Lanes, context: Context, stack_axis: int, join_axis: int) -> Lanes:
    blocks = [_chunk([lane], context, join_axis, None) for lane in lanes]
    apart = [_unstack(block, context, stack_axis) for block in blocks]
    return [[own for block in apart for own in block[at]] for at in range(len(context.wanted))]


def _nest(lanes: Lanes, _: Context) -> Lanes:
    """Put each pair of the second tensor's rows between those of a pair of the first's."""
    outer, inner = (
        ops.reshape(own, (_with_axis(own, 0).shape[0] // 2, 2, *own.shape[1:])) for [own] in lanes
    )
    return [[ops.concat([ops.narrow(outer, 1, 0, 1), inner, ops.narrow(outer, 1, 1, 1)], 1)]]


def _unnest(lanes: Lanes, _: Context) -> Lanes:
    whole = _with_axis(lanes[0][0], 1)
    parts = ops.take(whole, 1, [range(1), range(3, 4)]), ops.narrow(whole, 1, 1, 2)
    return [[ops.reshape(part, (2 * whole.shape[0], *whole.shape[2:]))] for part in parts]


def _rows(lanes: Lanes, context: Context, key: str) -> Lanes:
    """Cut the vocabulary's padding, or put zeros in its place."""
    rows = context.settings.of_text().size(key)
    is_fitting = rows is None or _with_axis(lanes[0][0], 0).shape == context.wanted[0]
    return lanes if is_fitting else [[ops.with_rows(lanes[0][0], rows)]]


def _dequantize(lanes: Lanes, context: Context) -> Lanes:
    """Apply the scales of experts in MXFP8 or NVFP4, if they have any."""
    if not any(lanes[1:]):
        return lanes[:1]
    tensors = [lane[0] for lane in lanes if lane]
    if len(tensors) not in (2, 4) or not all(lanes[:2]) or len(tensors[0].shape) != 3:
        raise ConversionError("It is quantized, but some of its scales are missing.")
    experts = [_scaled_expert(tensors, at) for at in range(tensors[0].shape[0])]
    stated = context.settings.stated.get("dtype") or context.settings.stated.get("torch_dtype")
    dtype = next((own for own in CASTABLE if own.name == stated), BFLOAT16)
    return [[ops.cast(ops.stack(experts), dtype)]]


def _scaled_expert(tensors: Sequence[Node], expert: int) -> Node:
    values, scales, *factors = (ops.select(t, expert) if t.box.volume > 1 else t for t in tensors)
    width = _FP4_BLOCK // 2 if factors else _MX_BLOCK
    is_sound = scales.shape == (values.shape[0], values.shape[1] / width)
    if not is_sound or values.dtype.itemsize != 1 or any(own.box.volume != 1 for own in factors):
        raise ConversionError("Its scales do not fit it, as either MXFP8 or NVFP4.")
    if not factors:
        if scales.dtype != UINT8:
            raise ConversionError(f"Its scales are {scales.dtype}, not the bytes of MXFP8.")
        return Scaled(values, scales, (1, _MX_BLOCK))
    blocks = Scaled(Packed(values, E2M1, 2 * values.shape[1]), scales, (1, _FP4_BLOCK))
    return times(blocks, Divided(*(ops.reshape(own, (1,)) for own in factors)))


def _unknown(_: Lanes, __: Context, name: str) -> Lanes:
    raise ConversionError(f"transformers converts it with {name}, which reshard cannot do.")


def _with_axis(tensor: Node, axis: int) -> Node:
    if axis >= len(tensor.shape):
        raise ConversionError(f"The shape {list(tensor.shape)} has no axis {axis}.")
    return tensor


def _size(settings: object, key: str) -> int:
    size = settings.size(key) if isinstance(settings, Settings) else None
    if size is None:
        raise ConversionError(f"The config does not give {key}, on which its packing depends.")
    return size


_OPERATIONS: dict[str, Callable[..., Lanes]] = {
    "stack": _stack,
    "unstack": _unstack,
    "join": _join,
    "chunk": _chunk,
    "split": _split,
    "transpose": _transpose,
    "interleave": _interleave,
    "rotary": _rotary,
    "deal": _deal,
    "gather": _gather,
    "nest": _nest,
    "unnest": _unnest,
    "rows": _rows,
    "dequantize": _dequantize,
    "unknown": _unknown,
}
