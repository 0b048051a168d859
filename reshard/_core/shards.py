"""Stored pieces of a tensor, and their assembly into one checked node."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError
from reshard._core.graph import Mosaic, Node
from reshard._core.lazy import LazySequence
from reshard._core.tiling import Boxes, coverage_fault

if TYPE_CHECKING:
    from reshard._core.columns import LazyParts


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


class LazyShards(LazySequence[Shard]):
    """Whole boxes of one dtype, none a replica, that are kept in columns until they are used."""

    __slots__ = ("parts",)

    def __init__(self, parts: "LazyParts") -> None:
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts.boxes)

    def made(self) -> Iterator[Shard]:
        parts, columns = self.parts, self.parts.columns
        for box, file, data in zip(
            parts.boxes, parts.column(columns.files), parts.fresh(), strict=True
        ):
            yield Shard(box, columns.names[file], columns.ranks[file], data)

    def ranks(self) -> list[int]:
        columns = self.parts.columns
        return list(map(columns.ranks.__getitem__, self.parts.column(columns.files)))


def ranks_of(shards: Sequence[Shard]) -> list[int]:
    return shards.ranks() if isinstance(shards, LazyShards) else [shard.rank for shard in shards]


def sole_shard(file: str, tensor: Node) -> list[Shard]:
    """List the shards of a tensor that one file holds whole."""
    return [Shard(tensor.box, file, 0, tensor)]


def assemble(name: str, dtype: DType, shape: Shape, shards: Sequence[Shard]) -> Node:
    """Build the tensor that `shards` make up. They must hold each of its elements exactly once."""
    if isinstance(shards, LazyShards) and shards.parts.dtype == dtype:
        return _tiled(name, dtype, shape, shards.parts.boxes, shards.parts)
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
    name: str, dtype: DType, shape: Shape, boxes: tuple[Box, ...], parts: Sequence[Node]
) -> Node:
    is_sound = isinstance(boxes, Boxes) and not coverage_fault(shape, boxes.in_order)
    if not is_sound and (fault := coverage_fault(shape, boxes)):
        raise CheckpointError(
            f"{name}: {fault}. A rank's part may be missing, or come from another save."
        )
    return parts[0] if len(parts) == 1 else Mosaic(dtype, shape, boxes, parts)
