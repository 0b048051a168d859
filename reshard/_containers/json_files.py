"""JSON as editors and frameworks save it."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from reshard._core.errors import CheckpointError
from reshard._core.sizes import MIB
from reshard._storage.reader import Reader

MOST_JSON_BYTES = 256 * MIB
_SPARE_CONTAINERS, _BYTES_FOR_A_CONTAINER = 100_000, 12


def read_object(path: str, reader: Reader) -> dict[str, Any]:
    return _as_object(read_json(path, reader), path)


def read_json(path: str, reader: Reader) -> Any:
    window = reader.open(path)
    if (size := window.span.length) > MOST_JSON_BYTES:
        raise CheckpointError(f"{path} has {size:,} bytes: too many for JSON.", file=path)
    return _parse(window.read(0, size), path, unique_keys=False, file=path)


def parse_object(
    content: bytes | str, where: str, unique_keys: bool = False, file: str | None = None
) -> dict[str, Any]:
    """Parse a JSON object that messages call `where`. Bytes may be UTF-8, UTF-16 or UTF-32."""
    return _as_object(_parse(content, where, unique_keys, file), where)


def _parse(content: bytes | str, where: str, unique_keys: bool, file: str | None) -> Any:
    text = content.encode(errors="replace") if isinstance(content, str) else content
    most = _SPARE_CONTAINERS + len(text) // _BYTES_FOR_A_CONTAINER
    if text.count(b"[") + text.count(b"{") > most:
        raise CheckpointError(
            f"{where} has far more lists and objects than any real file.", file=file
        )
    try:
        return json.loads(content, object_pairs_hook=_unique if unique_keys else None)
    except (ValueError, RecursionError) as cause:
        raise CheckpointError(f"{where} is not valid JSON: {cause}.", file=file) from cause


def _as_object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise CheckpointError(f"{where} must be a JSON object, not a {type(value).__name__}.")
    return value


def weight_map_in(index: dict[str, Any], path: str) -> dict[str, str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(f) is str for f in weight_map.values()):
        raise CheckpointError(f"{path} has no weight_map of names to files.")
    return weight_map


def nested_items(value: Any) -> Iterator[tuple[str | None, Any]]:
    """Yield `value` and all values within it, in order, each with its key if it has one."""
    pending: list[tuple[str | None, Any]] = [(None, value)]
    while pending:
        key, value = pending.pop()
        yield key, value
        if isinstance(value, dict):
            pending += reversed(value.items())
        elif isinstance(value, list):
            pending += ((None, item) for item in reversed(value))


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated} occurs twice")
    return result
