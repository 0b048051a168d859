"""Comparing a plain weight with its counterpart in FP8 blocks."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from reshard._core import ops
from reshard._core.arithmetic.dequantizing import Scaled
from reshard._core.arithmetic.quantizing import BLOCK, E4M3, Findings, in_fp8
from reshard._core.checkpoint import Entry
from reshard._core.dtypes import CASTABLE, FLOAT32
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import Node
from reshard._edits.quantization import fp8_scales_of
from reshard._engine.local import Engine
from reshard._engine.scan import measure_difference


def quantized_pairs(
    plain: Mapping[str, Entry], other: Mapping[str, Entry]
) -> Iterator[tuple[str, str]]:
    """Name each weight that only `other` has in the form of --quantize fp8, and its scales."""
    for name in (name for name in plain if name in other and other[name].tensor.dtype == E4M3):
        weight, scales = plain[name].tensor, fp8_scales_of(name)[0]
        is_matrix = weight.dtype in CASTABLE and len(weight.shape) > 1 and weight.box.volume
        if is_matrix and scales in other and scales not in plain:
            made, stored = in_fp8(name, weight, Findings()), (other[name], other[scales])
            if list(map(_form, made)) == [_form(own.tensor) for own in stored]:
                yield name, scales


def _form(tensor: Node) -> tuple[object, object]:
    return tensor.dtype, tensor.shape


def compare_quantized(name: str, weight: Node, codes: Node, scales: Node, engine: Engine) -> str:
    """Say whether codes and scales are the weight's own, and else how far they are from it."""
    with suppress(CheckpointError, ConversionError):  # NaN has no codes, and damage is reported.
        tensors = (*in_fp8(name, weight, Findings()), codes, scales)
        digests = [engine.digests([(name, tensor)]) for tensor in tensors]
        if digests[:2] == digests[2:]:
            return "exactly as --quantize fp8 makes it"
    with suppress(CheckpointError, ConversionError):
        _, gap = measure_difference(engine, name, ops.cast(weight, FLOAT32), _values(codes, scales))
        return f"not as --quantize fp8 makes it: the values differ by at most {gap:.6g}"
    return "which cannot be compared"


def _values(codes: Node, scales: Node) -> Node:
    if len(codes.shape) == 2:
        return Scaled(codes, scales, (BLOCK, BLOCK))
    steps = range(codes.shape[0])
    return ops.stack([_values(ops.select(codes, at), ops.select(scales, at)) for at in steps])
