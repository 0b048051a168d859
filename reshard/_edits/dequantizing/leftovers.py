"""What else a quantizer has stored: dropped with a reason, or refused, but never left behind."""

from collections.abc import Collection, Sequence

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.dtypes import needs_scale
from reshard._core.errors import CheckpointError
from reshard._edits.dequantizing import fp8
from reshard._edits.quantization import (
    OF_ACTIVATIONS,
    QuantizedWeight,
    fp8_scales_of,
    known,
    module_of,
    stated_method,
)

_OF_CACHE_OR_INPUT = Regex(
    r".*[._]((input|activation|q|k|v|kv|prob)_(scale(_ub)?|zero_point|global_scale)|scale_input)"
)
_OF_CODES = Regex(
    r".*\.(SCB|weight\.(absmax|quant_map|nested_\w+|quant_state\..+)"
    r"|weight_(packed|shape|zero_point|global_scale|scale_2|g_idx))"
)
_IN_A_WEIGHTS_PLACE = Regex(r"(.*\.)?weight|.*[._]blocks")
_APPLIED, _OF_ACTIVATIONS = "a scale that --dequantize has applied", "a scale of {} activations"


def require_plain(
    result: Checkpoint,
    source: Checkpoint,
    weights: Sequence[QuantizedWeight],
    spared: Collection[str],
) -> bool:
    """Refuse the parts of a weight whose others are lost. Return False if some are spared."""
    parts = {name for weight in weights for name in weight.parts}
    is_quantized = bool(weights) or stated_method(source) is not None
    others = (entry for entry in result.of_kind(Kind.WEIGHT) if entry.name not in parts)
    lone = [entry for entry in others if _is_lone_part(entry, is_quantized)]
    for entry in (own for own in lone if own.name not in spared):
        name, dtype = entry.name, entry.tensor.dtype
        if needs_scale(dtype):
            raise fp8.lacking_scales(name)
        is_named = _OF_CODES.fullmatch(name)
        lost = "lacks its codes or scales" if is_named else f"is {dtype} with no scales"
        raise CheckpointError(
            f"{name}, a part of a quantized weight, {lost} in {source.folder}. Copy the "
            "checkpoint again, or leave it out with --exclude."
        )
    return not lone


def _is_lone_part(entry: Entry, is_quantized: bool) -> bool:
    name, tensor = entry.name, entry.tensor
    if needs_scale(tensor.dtype):
        return not _is_scale(entry) and not _is_mark(name)
    is_integer = tensor.dtype.name in ("int8", "uint8", "int32") and len(tensor.shape) > 1
    is_codes = is_quantized and is_integer and _IN_A_WEIGHTS_PLACE.fullmatch(name)
    return bool(is_codes or _OF_CODES.fullmatch(name))


def without_leftovers(
    result: Checkpoint, weights: Sequence[QuantizedWeight], is_whole: bool
) -> Checkpoint:
    """Drop the companions of plain weights and, once all are, the scales of the whole model."""
    reasons = {name: why for weight in weights for name, why in _reasons(weight).items()}
    scaling = [weight for weight in weights if weight.is_fp8 or "weight_scale" in weight.roles]
    if is_whole and scaling:
        of_activations = _OF_ACTIVATIONS.format(_kind(scaling[0]))
        for entry in result.of_kind(Kind.WEIGHT):
            if _is_mark(entry.name):
                reasons[entry.name] = "a mark of FP8 weights"
            elif _OF_CACHE_OR_INPUT.fullmatch(entry.name) and _is_for_whole_heads(entry):
                reasons[entry.name] = of_activations
    return result.without({name: why for name, why in reasons.items() if name in result.entries})


def _reasons(weight: QuantizedWeight) -> dict[str, str]:
    reasons = {module_of(weight.name) + "weight_format": "the order of quantized values"}
    for name in weight.companions:
        if OF_ACTIVATIONS.fullmatch(weight.role_of(name)):
            reasons[name] = _OF_ACTIVATIONS.format(_kind(weight))
        elif not weight.is_fp8:
            reasons[name] = "a part of a quantized weight, which --dequantize has applied"
        elif name in fp8_scales_of(weight.name):
            reasons[name] = _APPLIED
        elif _is_mark(name):
            reasons[name] = "a mark of FP8 weights"
    return reasons


def _kind(weight: QuantizedWeight) -> str:
    return "FP8" if weight.is_fp8 else "quantized"


def _is_for_whole_heads(entry: Entry) -> bool:
    """Tell one scale, or one for each head, from the gain of a norm, which has the same name."""
    shape = entry.tensor.shape
    return entry.tensor.box.volume == 1 or (len(shape) == 3 and shape[1:] == (1, 1))


def _is_scale(entry: Entry) -> bool:
    return "e8m0" in entry.tensor.dtype.name or entry.name.endswith(
        ("_scale", "_scale_inv", "_zero_point")
    )


def _is_mark(name: str) -> bool:
    return name.rpartition(".")[2] in known()["marks"]
