"""Stored pieces of a tensor, and their assembly into one checked node."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError
from reshard._core.graph import Mosaic, Node
from reshard._core.lazy import LazySequence
from reshard._core.sizes import KIB
from reshard._core.tiling import Boxes, coverage_fault

_SMALL_TENSOR = 32 * KIB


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

    __slots__ = ("boxes", "dtype")
    boxes: Boxes
    dtype: DType

    def __len__(self) -> int:
        return len(self.boxes)

    @abstractmethod
    def ranks(self) -> list[int]: ...

    @abstractmethod
    def parts(self) -> Iterator[Node]: ...


class _Parts(LazySequence[Node]):
    """The data of lazy shards.

    A large tensor keeps them once made, since the engine remembers a header by its leaf.
    """

    __slots__ = ("_kept", "_shards")

    def __init__(self, shards: LazyShards, is_large: bool) -> None:
        self._shards = shards
        self._kept: list[Node] | None = [] if is_large else None

    def __len__(self) -> int:
        return len(self._shards)

    def made(self) -> Iterator[Node]:
        return self._shards.parts() if self._kept is None else iter(self._all())

    def __getitem__(self, at: Any) -> Any:
        return self._all()[at]

    def _all(self) -> list[Node]:
        self._kept = self._kept or list(self._shards.parts())
        return self._kept


def ranks_of(shards: Sequence[Shard]) -> list[int]:
    return shards.ranks() if isinstance(shards, LazyShards) else [shard.rank for shard in shards]


def sole_shard(file: str, tensor: Node) -> list[Shard]:
    """List the shards of a tensor that one file holds whole."""
    return [Shard(tensor.box, file, 0, tensor)]


def assemble(name: str, dtype: DType, shape: Shape, shards: Sequence[Shard]) -> Node:
    """Build the tensor that `shards` make up. They must hold each of its elements exactly once."""
    if isinstance(shards, LazyShards) and shards.dtype == dtype:
        is_large = prod(shape) * dtype.itemsize > _SMALL_TENSOR
        return _tiled(name, dtype, shape, shards.boxes, _Parts(shards, is_large))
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
