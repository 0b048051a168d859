"""Paddle 3.2.0 and 3.2.1 save a flat range as the box around it, so neighbours share rows."""

from collections.abc import Sequence

from reshard._core import ops
from reshard._core.box import Box, replaced
from reshard._core.shards import Shard


def without_overlaps(shards: Sequence[Shard]) -> list[Shard]:
    """Leave each element to one shard. The widest go first, so that the rest of each is a box."""
    kept: list[Shard] = []
    for shard in sorted(shards, key=lambda shard: shard.box.shape[::-1], reverse=True):
        rest: Box | None = shard.box
        for other in kept:
            rest = rest and _rest_of(rest, other.box)
        if rest is None:
            continue
        if shard.data.shape == shard.box.shape:  # If not, assembly names the file.
            shard = shard._replace(box=rest, data=ops.crop(shard.data, rest.relative_to(shard.box)))
        kept.append(shard)
    return sorted(kept, key=lambda shard: shard.rank)


def _rest_of(box: Box, other: Box) -> Box | None:
    """Cut off an end that `other` covers. Any other overlap stays, for assembly to refuse."""
    shared = box.intersect(other)
    if shared is None or not shared.volume:
        return box
    axes = [axis for axis, size in enumerate(shared.shape) if size < box.shape[axis]]
    if len(axes) != 1:
        return box if axes else None
    [axis] = axes
    length = box.shape[axis] - shared.shape[axis]
    if shared.offset[axis] == box.offset[axis]:
        return Box(replaced(box.offset, axis, shared.stop[axis]), replaced(box.shape, axis, length))
    if shared.stop[axis] == box.stop[axis]:
        return Box(box.offset, replaced(box.shape, axis, length))
    return box
