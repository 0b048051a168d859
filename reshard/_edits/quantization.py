"""Recognizing tensors whose values mean nothing without their companions."""

import re
from collections.abc import Mapping
from typing import Any

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import UINT8, needs_scale

_SURE_SCALE = re.compile(r".*(weight|input|activation)_(global_)?scale(_inv|_2|_ub)?")
_LIKELY_SCALE = re.compile(r".*[._]scales?(_inv)?")
PACKED_SUFFIXES = ("qweight", "qzeros", "scales", "g_idx")


def scale_tensors(checkpoint: Checkpoint) -> set[str]:
    """Name the scales of FP8 and FP4 weights."""
    weights = checkpoint.of_kind(Kind.WEIGHT)
    has_fp8 = any(needs_scale(entry.tensor.dtype) for entry in weights)
    return {
        name
        for name, *_ in weights
        if "scale" in name
        and (_SURE_SCALE.fullmatch(name) or (has_fp8 and _LIKELY_SCALE.fullmatch(name)))
    }


def packed_tensors(checkpoint: Checkpoint) -> dict[str, str]:
    """Find the tensors in a quantization kernel's own packing, each with the method's name."""
    settings = checkpoint.config.values.get("quantization_config") if checkpoint.config else None
    stated = str(settings.get("quant_method", "")).upper() if isinstance(settings, dict) else ""
    entries = checkpoint.entries
    found: dict[str, str] = {}
    for entry in checkpoint.of_kind(Kind.WEIGHT):
        if entry.name.endswith(".qweight"):
            module = entry.name.removesuffix("qweight")
            method = stated or ("GPTQ" if f"{module}g_idx" in entries else "GPTQ or AWQ")
            found |= {module + part: method for part in PACKED_SUFFIXES if module + part in entries}
        elif entry.name.endswith("blocks") and entry.tensor.dtype == UINT8:
            scales = entry.name.removesuffix("blocks") + "scales"
            if scales in entries:
                found |= dict.fromkeys((entry.name, scales), "MXFP4")
        elif entry.name.endswith((".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")):
            found |= dict.fromkeys((entry.name, entry.name.rpartition(".")[0]), "bitsandbytes")
    return found


def without_quantization(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give a config's values without the settings of a quantizer, in any of its parts."""
    return {
        key: without_quantization(own) if key.endswith("_config") and isinstance(own, dict) else own
        for key, own in values.items()
        if key not in ("quantization_config", "compression_config")
    }
