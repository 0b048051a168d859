"""--dequantize: FP8 weights times their scales."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reshard._containers.json_files import nested_items
from reshard._core import ops
from reshard._core.arithmetic import Scaled
from reshard._core.box import Shape, is_shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE, FLOAT32, DType, needs_scale
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._edits.casting import with_config_dtype
from reshard._edits.globs import match_globs
from reshard._edits.quantization import packed_tensors

_OF_ACTIVATIONS = re.compile(r".*[._](input|activation|q|k|v|kv|prob)_scale(_ub)?")
_OF_OTHER_METHODS = re.compile(r".*\.weight_(packed|zero_point|global_scale|scale_2)")
_USUAL_BLOCK = 128


def dequantize(
    checkpoint: Checkpoint, source: Checkpoint, dtype: DType, keep: Sequence[str]
) -> Checkpoint:
    """`source` has the scales even if a glob took only their weights."""
    for name, method in packed_tensors(checkpoint).items():
        raise ConversionError(f"{name} is packed by {method}. --dequantize knows only FP8.")
    for name in filter(_OF_OTHER_METHODS.fullmatch, checkpoint.entries):
        raise ConversionError(
            f"{name} is no part of plain FP8, which is all that --dequantize knows."
        )
    spared = match_globs(keep, checkpoint.entries, "--keep-dtype")
    quantized = [
        weight
        for weight in checkpoint.of_kind(Kind.WEIGHT)
        if needs_scale(weight.tensor.dtype) and "e8m0" not in weight.tensor.dtype.name
        if not weight.name.endswith(("_scale", "_scale_inv"))
    ]
    if not quantized:
        return checkpoint.warn(f"{checkpoint.folder} has no FP8 weights to dequantize.")
    entries, used, shapes = dict(checkpoint.entries), {}, list[tuple[Shape, Shape]]()
    for weight in (weight for weight in quantized if weight.name not in spared):
        scale = _scale_of(weight, source)
        scaled = _scaled(weight, scale, _stated_block(checkpoint))
        shapes.append((weight.tensor.shape[-2:], scale.tensor.shape[-2:]))
        entries[weight.name] = weight._replace(content=ops.cast(scaled, dtype))
        used[scale.name] = "a scale that --dequantize has applied"
    result = replace(checkpoint, entries=entries).without(
        {n: why for n, why in used.items() if n in entries}
    )
    if len(used) < len(quantized) and spared & {weight.name for weight in quantized}:
        return result
    modules = {weight.name.rpartition(".")[0] for weight in quantized}
    unused = [
        weight.name
        for weight in result.of_kind(Kind.WEIGHT)
        if _OF_ACTIVATIONS.fullmatch(weight.name)
        if weight.tensor.box.volume == 1 or weight.name.rpartition(".")[0] in modules
    ]
    for name in (
        name for name in result.entries if name.endswith((".weight_scale", ".weight_scale_inv"))
    ):
        owner = result.entries.get(name.rpartition("_scale")[0])
        if owner is not None and owner.tensor.dtype not in CASTABLE:
            raise ConversionError(
                f"{owner.name} is {owner.tensor.dtype}. --dequantize knows only FP8."
            )
    if _stated_block(checkpoint) == (None, None) and any(map(_has_assumed_block, shapes)):
        result = result.note(f"No config gives the size of the FP8 blocks. Taking {_USUAL_BLOCK}")
    result = result.without(dict.fromkeys(unused, "a scale of FP8 activations"))
    if (config := result.config) is not None:
        result = result.with_model(
            config=replace(config, values=_unquantized(config.values), edited=True)
        )
    return with_config_dtype(result, dtype)


def _has_assumed_block(shapes: tuple[Shape, Shape]) -> bool:
    """Whether equal blocks of another size would also fit a weight and its scales."""
    return any(
        1 < count < n
        and n % count == 0
        and n % _USUAL_BLOCK
        and _block(n, count, None) == _USUAL_BLOCK
        for n, count in zip(*shapes, strict=False)
    )


def _unquantized(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _unquantized(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in values.items()
        if key not in ("quantization_config", "compression_config")
    }


def _scale_of(weight: Entry, source: Checkpoint) -> Entry:
    name = weight.name
    if weight.tensor.dtype.name.startswith("float4"):
        raise ConversionError(f"{name} is FP4. --dequantize knows only FP8.")
    names = f"{name}_scale_inv", f"{name}_scale", name.removesuffix("weight") + "scale"
    found = [
        source.entries[n] for n in names if n in source.entries and source.entries[n].is_tensor
    ]
    if len(found) != 1:
        raise ConversionError(
            f"{name} is FP8, so it needs exactly one of {', '.join(names)}, but {source.folder} "
            f"has {len(found)}. Spare it with --keep-dtype."
        )
    return found[0]


def _stated_block(checkpoint: Checkpoint) -> Sequence[Any]:
    values = checkpoint.config.values if checkpoint.config else {}
    inner = values.get("text_config")
    settings = values.get("quantization_config") or (
        isinstance(inner, dict) and inner.get("quantization_config")
    )
    groups = set()
    for key, value in nested_items(settings):
        if key in ("weight_block_size", "block_structure") and is_shape(value) and len(value) == 2:
            return tuple(value)
        if key == "weights" and isinstance(value, dict) and is_shape([value.get("group_size")]):
            groups.add(value["group_size"])
    return (1, groups.pop()) if len(groups) == 1 else (None, None)


def _scaled(weight: Entry, scale: Entry, stated: Sequence[int | None]) -> Node:
    def matrix(values: Node, scales: Node) -> Node:
        if len(values.shape) > 2:
            is_stacked = scales.shape[:1] == values.shape[:1]
            parts = (
                matrix(ops.select(values, n), ops.select(scales, n) if is_stacked else scales)
                for n in range(values.shape[0])
            )
            return ops.stack(list(parts))
        if len(values.shape) < 2:
            return ops.reshape(
                matrix(ops.reshape(values, (values.box.volume, 1)), scales), values.shape
            )
        if scales.box.volume == 1 or scales.shape == values.shape[:1]:
            scales = ops.reshape(scales, (scales.box.volume, 1))
        sizes = [_block(*axis) for axis in zip(values.shape, scales.shape, stated, strict=False)]
        if len(scales.shape) != 2 or not (sizes[0] and sizes[1]):
            raise ConversionError(
                f"{scale.name} {list(scale.tensor.shape)} does not say which elements of "
                f"{weight.name} {list(weight.tensor.shape)} share a scale. Pass a --config with "
                "the right weight_block_size."
            )
        return Scaled(values, scales, (sizes[0], sizes[1]))

    scales = scale.tensor
    if scales.dtype not in CASTABLE and scales.dtype.name not in ("uint8", "float8_e8m0fnu"):
        raise ConversionError(f"{scale.name} is {scales.dtype}, which is no kind of scale.")
    if not weight.tensor.box.volume:
        return ops.zeros(FLOAT32, weight.tensor.shape)
    return matrix(weight.tensor, ops.cast(scales, FLOAT32) if scales.dtype in CASTABLE else scales)


def _block(length: int, count: int, stated: int | None) -> int | None:
    """200 rows with 2 scales may be blocks of 100, or of 128 with a partial last one."""
    if count in (1, length):
        return length // count
    candidates = (
        [stated]
        if stated
        else [_USUAL_BLOCK, *(1 << n for n in range(1, 12)), length // max(count, 1)]
    )
    fitting = list(
        dict.fromkeys(size for size in candidates if size and -(-length // size) == count)
    )
    is_even = [size for size in fitting if size * count == length]
    if fitting and (fitting[0] == _USUAL_BLOCK or not is_even or is_even == fitting[:1]):
        return fitting[0]
    return None
