"""Stored pieces of a tensor, and their assembly into one checked node."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError
from reshard._core.graph import Mosaic, Node
from reshard._core.tiling import coverage_fault


class Shard(NamedTuple):
    box: Box
    file: str
    """The path from the checkpoint's folder."""
    rank: int
    data: Node
    flat: range | None = None
    """The row-major elements of `box` that a 1-D `data` holds. None if it holds the box."""
    replica: bool = False
    """Whether this is a further copy of what another shard holds."""


def sole_shard(file: str, tensor: Node) -> list[Shard]:
    """List the shards of a tensor that one file holds whole."""
    return [Shard(tensor.box, file, 0, tensor)]


def assemble(name: str, dtype: DType, shape: Shape, shards: Sequence[Shard]) -> Node:
    """Build the tensor that `shards` make up. They must hold each of its elements exactly once."""
    boxes, parts = [], []
    flat_blocks: dict[Box, list[Shard]] = {}
    for shard in shards:
        box, _, _, data, flat, replica = shard
        expected = box.shape if flat is None else (len(flat),)
        if data.dtype != dtype or data.shape != expected:
            raise CheckpointError(
                f"{name}: {shard.file} holds {data.dtype} {list(data.shape)} where {dtype} "
                f"{list(expected)} is expected. The files may come from different saves."
            )
        if replica:
            continue
        if flat is None:
            boxes.append(box)
            parts.append(data)
        else:
            flat_blocks.setdefault(box, []).append(shard)
    for block, pieces in flat_blocks.items():
        runs = tuple(Box((p.flat.start,), (len(p.flat),)) for p in pieces if p.flat is not None)
        label = f"{name} (block {block}, flattened)"
        flattened = _tiled(label, dtype, (block.volume,), runs, [piece.data for piece in pieces])
        boxes.append(block)
        parts.append(ops.reshape(flattened, block.shape))
    return _tiled(name, dtype, shape, tuple(boxes), parts)


def _tiled(
    name: str, dtype: DType, shape: Shape, boxes: tuple[Box, ...], parts: list[Node]
) -> Node:
    if fault := coverage_fault(shape, boxes):
        raise CheckpointError(
            f"{name}: {fault}. A rank's part may be missing, or come from another save."
        )
    return parts[0] if len(parts) == 1 else Mosaic(dtype, shape, boxes, parts)
