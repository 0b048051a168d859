"""--dtype and --keep-dtype."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import CASTABLE, DType
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._edits.globs import matched
from reshard._edits.quantization import packed_tensors, scale_tensors

WIDE_WEIGHTS = "wide weights"
"""In `Checkpoint.extras`: weights that the target's framework keeps in float32 in any model."""

_DTYPE_SETTINGS = ("dtype", "torch_dtype")


def cast_weights(checkpoint: Checkpoint, dtype: DType, keep: Sequence[str] = ()) -> Checkpoint:
    spared = matched(keep, checkpoint.entries, "--keep-dtype") | scale_tensors(checkpoint)
    spared |= checkpoint.extras.get(WIDE_WEIGHTS, set())
    for name, method in packed_tensors(checkpoint).items():
        if name not in spared:
            raise ConversionError(
                f"{name} is packed by {method}, so it cannot be cast. Leave out --dtype, or "
                "spare the quantized modules with --keep-dtype."
            )
    casts: dict[Node, Node] = {}  # Tied weights stay one node.
    entries = []
    for entry in checkpoint.entries.values():
        if (
            entry.kind is Kind.WEIGHT
            and entry.name not in spared
            and entry.tensor.dtype in CASTABLE
        ):
            entry = entry._replace(
                content=casts.setdefault(entry.tensor, ops.cast(entry.tensor, dtype))
            )
        entries.append(entry)
    return with_config_dtype(checkpoint.with_entries(entries), dtype)


def with_config_dtype(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    config = checkpoint.config
    if config is None:
        return checkpoint
    values = _with_dtype(config.values, dtype)
    if not any(setting in values for setting in _DTYPE_SETTINGS):
        values |= dict.fromkeys(_DTYPE_SETTINGS, dtype.name)
    if values == config.values:
        return checkpoint
    return replace(checkpoint, config=replace(config, values=values, edited=True))


def _with_dtype(values: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """transformers 5 says `dtype` and 4 `torch_dtype`, in each part of a composite model."""
    result = dict(values)
    for key, value in values.items():
        if key in _DTYPE_SETTINGS:
            result[key] = dtype.name
        elif key.endswith("_config") and key != "quantization_config" and isinstance(value, dict):
            result[key] = _with_dtype(value, dtype)
    return result
