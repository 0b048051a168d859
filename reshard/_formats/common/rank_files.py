"""Putting together tensors from the files of ranks that record no cuts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from reshard._core import ops
from reshard._core.box import Box, replaced
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node, View
from reshard._core.shards import Shard
from reshard._core.sizes import KIB, MIB
from reshard._layout.blocks import axis_along
from reshard._storage import files
from reshard._storage.reader import Reader

if TYPE_CHECKING:
    from reshard._layout.files import LayoutFile

_SAMPLE = 64 * KIB
_LONGEST_LAYOUT = 16 * MIB


class Local(NamedTuple):
    """One rank's own tensor."""

    rank: int
    file: str
    data: Node
    boxes: Sequence[Box] = ()
    """The parts of the whole tensor that it holds, end to end."""


def shards_of(pieces: Sequence[Local]) -> list[Shard]:
    """Make a shard for each box. `assemble` later refuses a tensor that does not fit its boxes."""
    shards, seen = [], set()
    for rank, file, data, boxes in pieces:
        parts = [data] * len(boxes)
        if len(boxes) > 1:
            axis = axis_along(boxes)
            lengths = [box.shape[axis] for box in boxes]
            if data.shape == replaced(boxes[0].shape, axis, sum(lengths)):
                parts = ops.unweave(data, lengths, axis, 1)
        for box, part in zip(boxes, parts, strict=True):
            shards.append(Shard(box, file, rank, part, None, box in seen))
            seen.add(box)
    return shards


def look_alike(one: Node, other: Node, reader: Reader) -> bool:
    """Whether two tensors have the same CRC or, without one of their own, the same first bytes."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if not isinstance(one, View) or not isinstance(other, View) or one.strides != other.strides:
        return True
    if all(view.span.crc and view.span.length == view.nbytes for view in (one, other)):
        return one.span.crc == other.span.crc
    size = max(0, min(one.end - one.offset, one.nbytes, _SAMPLE))
    return len({reader.window(view.span).read(view.offset, size) for view in (one, other)}) == 1


def read_layout_file(path: str, reader: Reader) -> "LayoutFile":
    from reshard._layout.files import parse_layout

    size = files.file_size(path)
    if size is None or size > _LONGEST_LAYOUT:
        fault = "is too long" if size else "does not exist"
        raise CheckpointError(f"The layout file {path} {fault}.")
    return parse_layout(reader.open(path).read(0, size), path)
