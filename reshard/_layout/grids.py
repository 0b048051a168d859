"""Ranks as a grid of named axes, and where on it a tensor's parts lie."""

import itertools
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from reshard._core.box import Box, Shape


class Split(NamedTuple):
    """A tensor's `axis`, cut as torch.chunk does for the ranks on the grid's axis `along`."""

    along: str
    axis: int
    parts: tuple[int, ...] = ()
    """The lengths in a fused tensor. Each rank has its share of every part."""
    most: tuple[int | None, ...] = ()
    """The most pieces of each part. With more ranks than that, neighbours hold the same one."""

    def boxes(self, box: Box, ranks: int, position: int) -> Iterator[Box]:
        lengths = self.parts or (box.shape[self.axis],)
        starts = itertools.accumulate(lengths, initial=0)
        limits = self.most or itertools.repeat(None)
        for start, length, most in zip(starts, lengths, limits, strict=False):
            pieces = min(ranks, most or ranks)
            step = -(-length // pieces)
            first = min(position * pieces // ranks * step, length)
            yield box.narrowed(self.axis, start + first, min(step, length - first))


class Placement(NamedTuple):
    splits: tuple[Split, ...] = ()  # In the order in which they cut.
    at: tuple[tuple[str, int], ...] = ()
    """The positions that a rank must have to hold the tensor."""


class Grid(NamedTuple):
    axes: tuple[tuple[str, int], ...]
    """Names and sizes. Ranks count through the last axis fastest."""

    @property
    def ranks(self) -> int:
        return prod(size for _, size in self.axes)

    def positions(self) -> Iterator[dict[str, int]]:
        """Yield the position of each rank in turn."""
        names = [name for name, _ in self.axes]
        for position in itertools.product(*(range(size) for _, size in self.axes)):
            yield dict(zip(names, position, strict=True))

    def boxes(self, placement: Placement, shape: Shape, position: Mapping[str, int]) -> list[Box]:
        """List what the rank at `position` holds, in the order of its own tensor."""
        if any(position[axis] != at for axis, at in placement.at):
            return []
        boxes, sizes = [Box.whole(shape)], dict(self.axes)
        for split in placement.splits:
            share = sizes[split.along], position[split.along]
            boxes = [piece for box in boxes for piece in split.boxes(box, *share)]
        return boxes
