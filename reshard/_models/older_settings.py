"""The settings of a config that transformers 5 saved, as transformers 4 spells them.

Older servers pin transformers 4, which passes over the new spelling without a word, and then
takes its own defaults. A config may have both spellings.
"""

from collections.abc import Mapping
from typing import Any

from reshard._models.model import Model

_OLDER_KEYS = {"torch_dtype": "dtype"}
_BESIDE_ROPE = ("rope_theta", "partial_rotary_factor")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def older_settings(model: Model) -> dict[str, Any]:
    """Give the keys that the config lacks in the older spelling."""
    values, keys = model.config.values, {**_OLDER_KEYS, **model.family.file.older_keys}
    older = {old: values.get(new) for old, new in keys.items()}
    if isinstance(rope := values.get("rope_parameters"), dict) and "rope_theta" in rope:
        older |= _older_rope(rope)
    return {key: own for key, own in older.items() if own and values.get(key) is None}


def _older_rope(rope: Mapping[str, Any]) -> dict[str, Any]:
    beside = {key: rope[key] for key in _BESIDE_ROPE if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in beside}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "default":
        return beside
    if kind == "longrope":  # transformers 4 takes only its type and its two lists there.
        beside[_ORIGINAL_LENGTH] = scaling.pop(_ORIGINAL_LENGTH, None)
        scaling.pop("rope_type", None)
        scaling["type"] = kind
    return {**beside, "rope_scaling": scaling}
