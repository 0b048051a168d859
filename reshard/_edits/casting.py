"""--dtype and --keep-dtype."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import CASTABLE, DType
from reshard._core.errors import ConversionError
from reshard._core.globs import match_globs
from reshard._core.graph import Node
from reshard._edits.quantization import (
    SETTINGS_KEYS,
    QuantizedWeight,
    quantized_parts,
    quantized_weights,
    scale_tensors,
)

_DTYPE_SETTINGS = ("dtype", "torch_dtype")


class Casting(NamedTuple):
    """The dtype that weights are to have, if any, and the globs of those that keep theirs."""

    dtype: DType | None = None
    keep: Sequence[str] = ()

    def spared_in(self, checkpoint: Checkpoint) -> set[str]:
        """Name what the globs match. A quantized weight's plain name stands for its codes."""
        weights = quantized_weights(checkpoint) if self.keep else {}
        found = match_globs(self.keep, {*checkpoint.entries, *weights}, "--keep-dtype")
        named = (own for own in weights.values() if own.name in found or own.codes in found)
        return {part for own in named for part in own.parts} | (found & checkpoint.entries.keys())

    def dtypes_of(self, checkpoint: Checkpoint) -> dict[str, DType]:
        """Give the dtype that each weight will have."""
        spared = self.spared_in(checkpoint)
        return {
            w.name: self.dtype if self.dtype and w.name not in spared else w.tensor.dtype
            for w in checkpoint.of_kind(Kind.WEIGHT)
        }


def cast_weights(
    checkpoint: Checkpoint, casting: Casting, before_rules: Checkpoint | None = None
) -> Checkpoint:
    if (dtype := casting.dtype) is None:
        return checkpoint
    spared = casting.spared_in(checkpoint) | set(checkpoint.model.keep_fp32)
    quantized = quantized_weights(checkpoint).values()
    fixed = [w for w in quantized if w.method.fixes_dtype and not spared.issuperset(w.parts)]
    spared |= {*scale_tensors(checkpoint), *quantized_parts(checkpoint)}
    spared |= _renamed_parts(checkpoint, before_rules) if before_rules else set()
    plain = [w for w in checkpoint.of_kind(Kind.WEIGHT) if w.name not in spared]
    dtypes = {weight.tensor.dtype for weight in plain} & CASTABLE
    if fixed and dtypes != {dtype}:
        raise _uncastable(fixed)
    if dtypes - {dtype}:
        _require_runnable(quantized, dtype)
    casts: dict[Node, Node] = {}  # Tied weights stay one node.
    entries = dict(checkpoint.entries)
    for weight in plain:
        if weight.tensor.dtype in CASTABLE:
            cast = casts.setdefault(weight.tensor, ops.cast(weight.tensor, dtype))
            entries[weight.name] = weight._replace(content=cast)
    return with_config_dtype(replace(checkpoint, entries=entries), dtype)


def _require_runnable(weights: Iterable[QuantizedWeight], dtype: DType) -> None:
    for weight in weights:
        if weight.method.fixes_models_dtype:
            raise ConversionError(
                f"{weight}, whose layers run only in the dtype that the model has now. Leave out "
                "--dtype."
            )
        if (own := weight.method.unpacks_to) not in (None, dtype.name):
            raise ConversionError(
                f"{weight}, whose layers run only in {own}. Leave out --dtype, or pass "
                f"--dtype {own}."
            )


def _renamed_parts(checkpoint: Checkpoint, source: Checkpoint) -> set[str]:
    """Find the source's scales, which rules may have given names that no longer tell them."""
    parts = {*scale_tensors(source), *quantized_parts(source)}
    floats = {name for name in parts if source.entries[name].tensor.dtype in CASTABLE}
    return {name for name, old in checkpoint.log.origins.items() if floats.intersection(old)}


def _uncastable(weights: Sequence[QuantizedWeight]) -> ConversionError:
    globs = dict.fromkeys(_glob_for(weight.name) for weight in weights)
    options = " ".join(f"--keep-dtype '{glob}'" for glob in globs)
    plain = "pass --dequantize, " if all(weight.decoder for weight in weights) else ""
    return ConversionError(
        f"{weights[0]}, so it cannot be cast. Leave out --dtype, {plain}or cast only the rest with "
        f"{options}."
    )


def _glob_for(weight: str) -> str:
    """Match the parts of a quantized weight, and of its like in other layers."""
    if "." not in weight:
        return "*"
    *outer, word = weight.removesuffix(".weight").split(".")
    return ("*." if outer else "") + word + (".*" if weight.endswith(".weight") else "*")


def with_config_dtype(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    config = checkpoint.config
    if config is None:
        return checkpoint
    values = _with_dtype(config.values, dtype)
    # Other libraries pass each key of their config to the model's constructor.
    if config.is_of_transformers and not any(setting in values for setting in _DTYPE_SETTINGS):
        values |= dict.fromkeys(_DTYPE_SETTINGS, dtype.name)
    if values == config.values:
        return checkpoint
    return checkpoint.with_model(config=config._replace(values=values, edited=True))


def _with_dtype(values: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """Set transformers 5's `dtype` and 4's `torch_dtype`, in each part of a composite model."""
    result = dict(values)
    for key, value in values.items():
        if key in _DTYPE_SETTINGS:
            result[key] = dtype.name
        elif key.endswith("_config") and key not in SETTINGS_KEYS and isinstance(value, dict):
            result[key] = _with_dtype(value, dtype)
    return result
