"""A rank's optimizer state as it is stored: one-dimensional tensors that hold many parameters."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.dtypes import DType
from reshard._core.graph import Node
from reshard._core.shards import Shard


class UnnamableError(Exception):
    """The state cannot be given names. The message completes "..., since"."""


class MismatchError(UnnamableError):
    """The lengths fit, but a master is not that of the weight in its place."""


class Flat:
    """A one-dimensional tensor in shards. Its gaps may be in no shard, or reach past its end."""

    def __init__(self, dtype: DType, shape: Shape, shards: Sequence[Shard]) -> None:
        self.dtype, self.length = dtype, prod(shape)
        self.shape = shape
        """As it is stored, which for a single parameter is that of the rank's share."""
        own = (shard for shard in shards if not shard.replica and len(shard.box.shape) == 1)
        self._shards = sorted(own, key=lambda shard: shard.box.offset)
        self._stops = [shard.box.stop[0] for shard in self._shards]

    @staticmethod
    def of(tensor: Node, file: str, rank: int) -> "Flat":
        data = ops.reshape(tensor, (tensor.box.volume,))
        return Flat(tensor.dtype, tensor.shape, [Shard(data.box, file, rank, data)])

    def shards_of(self, box: Box, start: int) -> Iterator[Shard]:
        """Yield the shards of a box whose elements lie here from `start` on."""
        stop = start + box.volume
        for position in range(bisect_right(self._stops, start), len(self._shards)):
            shard = self._shards[position]
            (first,), (last,) = shard.box.offset, shard.box.stop
            if first >= stop:
                return
            low, high = max(first, start), min(last, stop)
            data = ops.narrow(shard.data, 0, low - first, high - low)
            yield Shard(box, shard.file, shard.rank, data, range(low - start, high - start))


Slots = Mapping[str, Flat]
"""The master and the moments of the same parameters, which are equally long."""


def length_of(slots: Slots) -> int:
    return next(iter(slots.values())).length


class Buffer(NamedTuple):
    """The state of those parameters of a model chunk that have one dtype."""

    dtype: str
    """The name of the weights' dtype."""
    buckets: Sequence[Slots]
    is_coalesced: bool = False
    """Whether its one tensor has all buckets end to end, with no mark where each ends."""

    @property
    def length(self) -> int:
        return sum(map(length_of, self.buckets))


class NumberedGroup(NamedTuple):
    """A group of the optimizer that is not distributed."""

    settings: Mapping[str, Any]
    states: Sequence[Slots]
    """The moments of each parameter in turn."""
    masters: Sequence[Flat]
    """One for each of its 16-bit parameters."""


class RankState(NamedTuple):
    """What one optimizer of one model-parallel rank has saved."""

    where: str
    """Its key or its file, for messages."""
    settings: Mapping[Any, Any]
    """Its groups and its loss scaler, as the common state has them beside named state."""
    buffers: Sequence[Buffer] = ()
    groups: Sequence[NumberedGroup] = ()


class Stored(NamedTuple):
    """The state of all ranks, each under its number among those that differ."""

    dense: Mapping[int, RankState]
    """By tensor rank + TP x stage."""
    experts: Mapping[int, RankState]
    """By the experts' tensor rank + their TP x (expert rank + EP x stage)."""
    splits_first_chunk: bool = False
    """Whether the first model chunk had an optimizer of its own."""
