"""JSON as editors and frameworks save it."""

import json
from collections import Counter
from typing import Any

from reshard._core.errors import CheckpointError
from reshard._core.sizes import MIB
from reshard._storage.reader import Reader

MOST_JSON_BYTES = 256 * MIB
_SPARE_CONTAINERS, _BYTES_FOR_A_CONTAINER = 100_000, 12


def read_object(path: str, reader: Reader) -> dict[str, Any]:
    window = reader.open(path)
    if window.span.length > MOST_JSON_BYTES:
        raise CheckpointError(f"{path} has {window.span.length:,} bytes: too many for JSON.")
    return parse_object(window.read(0, window.span.length), path)


def parse_object(content: bytes | str, where: str, unique_keys: bool = False) -> dict[str, Any]:
    """Bytes may have a byte-order mark, and be UTF-16."""
    text = content.encode(errors="replace") if isinstance(content, str) else content
    if (
        text.count(b"[") + text.count(b"{")
        > _SPARE_CONTAINERS + len(text) // _BYTES_FOR_A_CONTAINER
    ):
        raise CheckpointError(f"{where} has far more lists and objects than any real file.")
    try:
        value = json.loads(content, object_pairs_hook=_unique if unique_keys else None)
    except (ValueError, RecursionError) as cause:
        raise CheckpointError(f"{where} is not valid JSON: {cause}.") from cause
    if not isinstance(value, dict):
        raise CheckpointError(f"{where} must be a JSON object, not a {type(value).__name__}.")
    return value


def weight_map_in(index: dict[str, Any], path: str) -> dict[str, str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(f) is str for f in weight_map.values()):
        raise CheckpointError(f"{path} has no weight_map of names to files.")
    return weight_map


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated} occurs twice")
    return result
