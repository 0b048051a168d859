"""Joining weights of which arithmetic has changed only some."""

from collections.abc import Sequence

from reshard._core import ops
from reshard._core.box import Box
from reshard._core.dtypes import CASTABLE
from reshard._core.graph import Node


def in_one_dtype(parts: Sequence[Node]) -> Sequence[Node]:
    """Cast stored parts to the dtype of a computed one, which is rounded for the result already."""
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1 or not dtypes <= CASTABLE:
        return parts
    made = next((part for part in parts if 0 not in part.shape and _is_made(part)), None)
    return parts if made is None else [ops.cast(part, made.dtype) for part in parts]


def _is_made(part: Node) -> bool:
    from reshard._core.arithmetic import Tile

    corner = Box.whole((1,) * len(part.shape))
    return any(copy.casts or isinstance(copy.leaf, Tile) for copy in part.copies(corner))
