"""Refusing the methods that --dequantize does not know, by name."""

from collections.abc import Sequence

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError
from reshard._edits.dequantizing import fp8
from reshard._edits.quantization import (
    Method,
    QuantizedWeight,
    known,
    quantized_weights,
    stated_method,
)
from reshard._storage import files


def refuse_other_methods(weights: Sequence[QuantizedWeight], source: Checkpoint) -> None:
    unnamed = [own for own in weights if own.method.title == Method().title]
    if unnamed and (maker := _maker(source)):
        raise _unknown(unnamed[0]._replace(method=Method(maker)))
    for weight in (own for own in weights if not own.decoder):
        if weight.dtype.name.startswith("float8") and not weight.is_packed:
            raise fp8.lacking_scales(weight.codes)
        alone = quantized_weights(source.with_model(config=None)).get(weight.name)
        if alone and alone.decoder and alone.method.title != Method().title:
            raise ConversionError(
                f"{weight}, but the config's quant_method is {stated_method(source)}. Pass the "
                "--config that it was quantized with."
            )
        raise _unknown(weight)


def _maker(source: Checkpoint) -> str | None:
    """Name the quantizer by what else it has left, where the config does not."""
    makers, values = known()["makers"], source.config.values if source.config else {}
    named = [title for key, title in makers["keys"].items() if isinstance(values.get(key), dict)]
    for name, title in makers["files"].items():
        if files.file_size(files.join(source.folder, name)) is not None:
            named.append(title)
    return str(named[0]) if named else None


def _unknown(weight: QuantizedWeight) -> ConversionError:
    parts = ", ".join(map(weight.role_of, weight.companions[:6]))
    return ConversionError(
        f"{weight}, as {weight.dtype} with {parts or 'no scales'}. --dequantize knows only "
        "FP8, MXFP4, bitsandbytes, and compressed-tensors' integers and FP4: leave it out, or "
        "dequantize the model with its own library."
    )
