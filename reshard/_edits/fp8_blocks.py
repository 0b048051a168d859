"""The size of the blocks of an FP8 weight that share a scale."""

from collections.abc import Sequence
from typing import Any

from reshard._containers.json_files import nested_items
from reshard._core.box import is_shape
from reshard._core.checkpoint import Checkpoint

USUAL_BLOCK = 128


def stated_block(checkpoint: Checkpoint) -> Sequence[Any]:
    values = checkpoint.config.values if checkpoint.config else {}
    inner = values.get("text_config")
    settings = values.get("quantization_config") or (
        isinstance(inner, dict) and inner.get("quantization_config")
    )
    groups = set()
    for key, value in nested_items(settings):
        if key in ("weight_block_size", "block_structure") and is_shape(value) and len(value) == 2:
            return tuple(value)
        if key == "weights" and isinstance(value, dict) and is_shape([value.get("group_size")]):
            groups.add(value["group_size"])
    return (1, groups.pop()) if len(groups) == 1 else (None, None)


def block_length(length: int, count: int, stated: int | None) -> int | None:
    """Infer a block size, if it is sure: 200 rows with 2 scales may be blocks of 100 or of 128."""
    if count in (1, length):
        return length // count
    guesses = [USUAL_BLOCK, *(1 << n for n in range(1, 12)), length // max(count, 1)]
    # The last block may be partial.
    fitting = [n for n in ([stated] if stated else guesses) if n and -(-length // n) == count]
    even = {size for size in fitting if size * count == length}
    return fitting[0] if fitting and (fitting[0] == USUAL_BLOCK or even <= {fitting[0]}) else None
