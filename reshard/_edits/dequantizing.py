"""--dequantize: FP8 weights times their scales."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from reshard._containers.json_files import nested_items
from reshard._core import ops
from reshard._core.arithmetic.dequantizing import Scaled
from reshard._core.box import is_shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import BFLOAT16, CASTABLE, FLOAT32, needs_scale
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._edits.casting import Casting, with_config_dtype
from reshard._edits.quantization import (
    fp8_scales_of,
    known,
    quantized_weights,
    stated_method,
    without_quantization,
)

_OF_ACTIVATIONS = re.compile(r".*[._]((input|activation|q|k|v|kv|prob)_scale(_ub)?|scale_input)")
_OF_OTHER_METHODS = re.compile(r".*\.weight_(packed|zero_point|global_scale|scale_2)")
_USUAL_BLOCK = 128

Read = Callable[[Sequence[tuple[str, Node]]], list[bytes]]
"""Gives the bytes of small named tensors: `Job.contents`."""


def dequantize(
    checkpoint: Checkpoint, source: Checkpoint, casting: Casting, read: Read
) -> Checkpoint:
    """Apply the scales of FP8 weights. `source` has them even if a glob took only the weights."""
    spared, dtype = casting.spared_in(checkpoint), casting.dtype or BFLOAT16
    _refuse_other_methods(checkpoint, spared)
    quantized = {w.name: w for w in checkpoint.of_kind(Kind.WEIGHT) if _is_quantized(w)}
    if not quantized:
        return checkpoint.warn(f"{checkpoint.folder} has no FP8 weights to dequantize.")
    entries, block = dict(checkpoint.entries), stated_block(checkpoint)
    used, is_assumed = {}, False
    for name, weight in quantized.items():
        if name in spared:
            continue
        scale = _scale_of(weight, source)
        entries[name] = weight._replace(content=ops.cast(_scale(weight, scale, block), dtype))
        is_assumed |= block == (None, None) and _has_assumed_block(weight.tensor, scale.tensor)
        if scale.name in entries:
            used[scale.name] = "a scale that --dequantize has applied"
    result = replace(checkpoint, entries=entries).without(used)
    if spared & quantized.keys():
        return _warn_of_settings(result, [name for name in quantized if name not in spared])
    if is_assumed:
        result = result.note(f"No config gives the size of the FP8 blocks. Taking {_USUAL_BLOCK}")
    return with_config_dtype(_drop_quantization(result, quantized), dtype)


def _warn_of_settings(result: Checkpoint, widened: Sequence[str]) -> Checkpoint:
    """Say that a config which must stay for the spared weights is wrong for the others."""
    if not widened or (method := stated_method(result)) is None:
        return result
    key = known()["plain_modules"].get(method, "modules_to_not_convert")
    return result.warn(
        f"The quantization_config stays for the weights that --keep-dtype spares, so a loader will "
        f"still want scales for {some_of(widened)}. List their modules under its `{key}`."
    )


def _refuse_other_methods(checkpoint: Checkpoint, spared: set[str]) -> None:
    for weight in quantized_weights(checkpoint).values():
        is_float = weight.dtype in CASTABLE or needs_scale(weight.dtype)
        is_plain = is_float and weight.codes == weight.name and not weight.method.fixes_dtype
        if not is_plain and weight.codes not in spared:
            raise ConversionError(
                f"{weight}, as {weight.dtype}. --dequantize knows only FP8: leave it out."
            )
    for name in filter(_OF_OTHER_METHODS.fullmatch, checkpoint.entries):
        raise ConversionError(
            f"{name} is no part of plain FP8, which is all that --dequantize knows."
        )


def _is_quantized(weight: Entry) -> bool:
    is_scale = "e8m0" in weight.tensor.dtype.name or weight.name.endswith(("_scale", "_scale_inv"))
    return needs_scale(weight.tensor.dtype) and not is_scale and not _is_mark(weight.name)


def _is_mark(name: str) -> bool:
    return name.rpartition(".")[2] in known()["marks"]


def _drop_quantization(result: Checkpoint, weights: Iterable[str]) -> Checkpoint:
    """Drop the scales of activations and the config's settings, once no weight needs them."""
    for name in result.entries:
        if name.endswith((".weight_scale", ".weight_scale_inv")):
            owner = result.entries.get(name.rpartition("_scale")[0])
            if owner is not None and (dtype := owner.tensor.dtype) not in CASTABLE:
                raise ConversionError(f"{owner.name} is {dtype}. --dequantize knows only FP8.")
    modules = {name.rpartition(".")[0] for name in weights}
    unused = {
        weight.name: "a scale of FP8 activations"
        for weight in result.of_kind(Kind.WEIGHT)
        if _OF_ACTIVATIONS.fullmatch(weight.name)
        if weight.tensor.box.volume == 1 or weight.name.rpartition(".")[0] in modules
    }
    of_outputs = {f"{module}.output_scale" for module in modules} & result.entries.keys()
    unused |= dict.fromkeys(sorted(of_outputs), "a scale of FP8 activations")
    unused |= {name: "a mark of FP8 weights" for name in result.entries if _is_mark(name)}
    if (config := result.config) is not None:
        config = replace(config, values=without_quantization(config.values), edited=True)
    return result.without(unused).with_model(config=config)


def _has_assumed_block(weight: Node, scales: Node) -> bool:
    """Whether equal blocks of another size would also fit a weight and its scales."""
    return any(
        1 < count < n
        and n % count == 0
        and n % _USUAL_BLOCK
        and block_length(n, count, None) == _USUAL_BLOCK
        for n, count in zip(weight.shape[-2:], scales.shape[-2:], strict=False)
    )


def _scale_of(weight: Entry, source: Checkpoint) -> Entry:
    name = weight.name
    if weight.tensor.dtype.name.startswith("float4"):
        raise ConversionError(f"{name} is FP4. --dequantize knows only FP8.")
    names = fp8_scales_of(name)
    found = [entry for entry in map(source.entries.get, names) if entry and entry.is_tensor]
    if len(found) != 1:
        raise ConversionError(
            f"{name} is FP8, so it needs exactly one of {', '.join(names)}, but {source.folder} "
            f"has {len(found)}. Leave it out with --exclude, or leave out --dequantize."
        )
    return found[0]


def stated_block(checkpoint: Checkpoint) -> Sequence[Any]:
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


def _scale(weight: Entry, scale: Entry, stated: Sequence[int | None]) -> Node:
    def matrix(values: Node, scales: Node) -> Node:
        if len(values.shape) > 2:
            is_stacked = scales.shape[:1] == values.shape[:1]
            parts = (
                matrix(ops.select(values, n), ops.select(scales, n) if is_stacked else scales)
                for n in range(values.shape[0])
            )
            return ops.stack(list(parts))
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


def block_length(length: int, count: int, stated: int | None) -> int | None:
    """Infer a block size, if it is sure: 200 rows with 2 scales may be blocks of 100 or of 128."""
    if count in (1, length):
        return length // count
    guesses = [_USUAL_BLOCK, *(1 << n for n in range(1, 12)), length // max(count, 1)]
    # The last block may be partial.
    fitting = [n for n in ([stated] if stated else guesses) if n and -(-length // n) == count]
    even = {size for size in fitting if size * count == length}
    return fitting[0] if fitting and (fitting[0] == _USUAL_BLOCK or even <= {fitting[0]}) else None
