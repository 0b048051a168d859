"""A config's `quantization_config`, which must be there if and only if the weights need it."""

from contextlib import suppress

from reshard._architectures.true_configs import read_as_stated
from reshard._containers.json_files import nested_items
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE, DType, needs_scale
from reshard._core.errors import ConversionError
from reshard._edits.companions import or_dequantize
from reshard._edits.quantization import (
    SETTINGS_KEYS,
    QuantizedWeight,
    quantized_weights,
    scale_tensors,
    without_quantization,
)

_OF_QUANTIZERS = Regex(
    r"[._](qweight|qzeros|codebooks?|codes|W_q|SCB|weight_(packed|zero_point|format)|(k|v|kv)_scale)$"
)


def with_true_quantization(checkpoint: Checkpoint, whole: Checkpoint) -> Checkpoint:
    """Drop the settings over plain weights, and warn of quantized ones that lack them."""
    config = checkpoint.config
    if config is None or not whole.of_kind(Kind.WEIGHT):
        return checkpoint
    settings, quantized = list(nested_items(config.values)), quantized_weights(whole).values()
    if not any(key in SETTINGS_KEYS and own for key, own in settings):
        weight = next(filter(_needs_settings, quantized), None)
        # MLX has a key of its own.
        if weight is None or "quantization" in config.values or _is_dequantized_on_loading(whole):
            return checkpoint
        return checkpoint.warn(
            f"{weight.codes} is quantized, but {config.path or 'the config'} has no "
            "quantization_config, so transformers would take the weights for plain ones. Pass the "
            f"--config of the quantized model{or_dequantize(weight)}."
        )
    # This mode quantizes plain weights at each step, and is a part of the model.
    if ("quantization_mode", "online") in settings or quantized or not _are_plain(whole):
        return checkpoint
    plain = config._replace(values=without_quantization(config.values), edited=True)
    return checkpoint.with_model(config=plain).note(
        "Changed the config: no quantization_config, since the weights are plain"
    )


def _needs_settings(weight: QuantizedWeight) -> bool:
    is_narrow = weight.dtype not in CASTABLE or weight.method.fixes_dtype
    return is_narrow and not weight.method.has_own_loader


def _is_dequantized_on_loading(checkpoint: Checkpoint) -> bool:
    """Whether the model's own conversions apply the scales, so that it needs no quantizer."""
    reading = None
    with suppress(ConversionError):
        reading = read_as_stated(checkpoint.config, checkpoint.weight_shapes(), True)
    return bool(reading and any(own.rule and own.rule.takes_scales for own in reading.packings))


def _are_plain(checkpoint: Checkpoint) -> bool:
    return not scale_tensors(checkpoint) and not any(
        _OF_QUANTIZERS.search(weight.name) or _is_narrow(weight.name, weight.tensor.dtype)
        for weight in checkpoint.of_kind(Kind.WEIGHT)
    )


def _is_narrow(name: str, dtype: DType) -> bool:
    return needs_scale(dtype) or (dtype not in CASTABLE and "weight" in name.rpartition(".")[2])
