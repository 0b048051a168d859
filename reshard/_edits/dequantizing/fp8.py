"""FP8 weights, with a scale for the tensor, for each row or for each block."""

from collections.abc import Iterable, Sequence
from functools import partial

from reshard._core import ops
from reshard._core.arithmetic.dequantizing import Scaled
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE, FLOAT32
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._edits.dequantizing.stored import Decoder, Stored, of_each_matrix
from reshard._edits.fp8_blocks import USUAL_BLOCK, block_length, stated_block
from reshard._edits.quantization import Method, QuantizedWeight, fp8_scales_of


def decoder(source: Checkpoint) -> Decoder:
    return Decoder(partial(_decode, source, stated_block(source)))


def with_odd_names(weights: Iterable[QuantizedWeight], source: Checkpoint) -> list[QuantizedWeight]:
    """Add the FP8 tensors with a scale that are named like no weight, such as `pos_embed`."""
    found = {weight.codes: weight for weight in weights}
    for name, entry in source.entries.items():
        is_fp8 = entry.kind is Kind.WEIGHT and entry.tensor.dtype.name.startswith("float8")
        if is_fp8 and not (name in found and found[name].is_fp8):
            named = filter(None, map(source.entries.get, fp8_scales_of(name)))
            if scales := tuple(own.name for own in named if own.is_tensor):
                dtype = entry.tensor.dtype
                found[name] = QuantizedWeight(
                    name, Method("FP8"), name, dtype, scales, False, "fp8"
                )
    return list(found.values())


def assumptions(weights: Sequence[QuantizedWeight], source: Checkpoint) -> list[str]:
    """Give the note that a block size was assumed, if one was."""
    is_assumed = stated_block(source) == (None, None) and any(
        _has_assumed_block(source.entries[own.codes].tensor, _scale_of(own, source).tensor)
        for own in weights
        if own.is_fp8
    )
    note = f"No config gives the size of the FP8 blocks. Taking {USUAL_BLOCK}"
    return [note] if is_assumed else []


def lacking_scales(name: str, found: int = 0) -> ConversionError:
    return ConversionError(
        f"{name} is FP8, so it needs exactly one of {', '.join(fp8_scales_of(name))}, but has "
        f"{found}. Leave it out with --exclude, or leave out --dequantize."
    )


def _scale_of(weight: QuantizedWeight, source: Checkpoint) -> Entry:
    found = [name for name in fp8_scales_of(weight.name) if name in weight.companions]
    if len(found) != 1:
        raise lacking_scales(weight.name, len(found))
    return source.entries[found[0]]


def _has_assumed_block(weight: Node, scales: Node) -> bool:
    """Whether equal blocks of another size would also fit a weight and its scales."""
    return any(
        1 < count < n
        and n % count == 0
        and n % USUAL_BLOCK
        and block_length(n, count, None) == USUAL_BLOCK
        for n, count in zip(weight.shape[-2:], scales.shape[-2:], strict=False)
    )


def _decode(source: Checkpoint, stated: Sequence[int | None], stored: Stored) -> Node:
    codes, scale = stored.codes, _scale_of(stored.weight, source)

    def matrix(values: Node, scales: Node) -> Node:
        if len(values.shape) < 2:
            column = ops.reshape(values, (values.box.volume, 1))
            return ops.reshape(matrix(column, scales), values.shape)
        if scales.box.volume == 1 or scales.shape == values.shape[:1]:
            scales = ops.reshape(scales, (scales.box.volume, 1))
        sizes = [
            block_length(*axis) for axis in zip(values.shape, scales.shape, stated, strict=False)
        ]
        if len(scales.shape) != 2 or not (sizes[0] and sizes[1]):
            raise ConversionError(
                f"{scale.name} {list(scale.tensor.shape)} does not say which elements of "
                f"{stored.weight.name} {list(codes.shape)} share a scale. The config must have "
                "the right weight_block_size."
            )
        return Scaled(values, scales, (sizes[0], sizes[1]))

    scales = scale.tensor
    if scales.dtype not in CASTABLE and scales.dtype.name not in ("uint8", "float8_e8m0fnu"):
        raise ConversionError(f"{scale.name} is {scales.dtype}, which is no kind of scale.")
    if not codes.box.volume:
        return ops.zeros(FLOAT32, codes.shape)
    return of_each_matrix(matrix, codes, scales)
