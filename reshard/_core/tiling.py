"""Sets of boxes: which of them meet a given box, and whether they cover a shape exactly."""

import itertools
from collections import Counter
from functools import cached_property
from math import prod
from typing import NamedTuple

from reshard._core.box import Box, Shape
from reshard._core.job_caches import job_cache

_LEAF_SIZE = 8
_MOST_CUT_AXES = 10


class Boxes(tuple[Box, ...]):
    """Boxes that many tensors share, so that they are hashed once."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    @cached_property
    def largest_volume(self) -> int:
        return max((box.volume for box in self), default=0)

    @cached_property
    def in_order(self) -> "Boxes":
        """The same for tensors that differ only in which replicas saved their boxes."""
        return Boxes(sorted(self))


class _Branch(NamedTuple):
    bounds: Box
    members: list[int]
    children: tuple["_Branch", ...]


class BoxIndex:
    """Finds the boxes that meet a query through a tree of bounding boxes."""

    def __init__(self, boxes: tuple[Box, ...]) -> None:
        self.boxes = boxes

    def meeting(self, query: Box) -> list[tuple[int, Box]]:
        """List the position of each box that shares elements with `query`, and those elements."""
        found = []
        pending = [self._root] if self.boxes else []
        while pending:
            branch = pending.pop()
            pending += [child for child in branch.children if child.bounds.intersect(query)]
            for member in branch.members:
                if (overlap := self.boxes[member].intersect(query)) is not None:
                    found.append((member, overlap))
        return found

    @cached_property
    def _root(self) -> _Branch:
        return self._branch(sorted(range(len(self.boxes)), key=self.boxes.__getitem__))

    def _branch(self, members: list[int]) -> _Branch:
        if len(members) <= _LEAF_SIZE:
            return _Branch(Box.around(self.boxes[member] for member in members), members, ())
        half = len(members) // 2
        children = self._branch(members[half:]), self._branch(members[:half])
        return _Branch(Box.around(child.bounds for child in children), [], children)


@job_cache(maxsize=1024)
def box_index(boxes: tuple[Box, ...]) -> BoxIndex:
    """Return one index for all tensors that are cut alike, as most of a checkpoint's are."""
    return BoxIndex(boxes)


@job_cache(maxsize=1024)
def coverage_fault(shape: Shape, boxes: tuple[Box, ...]) -> str | None:
    """Say why `boxes` do not hold every element of `shape` exactly once. None if they do.

    The number of boxes over an element is the prefix sum of their signed corners. So they tile
    the shape exactly when those corners cancel, and the first one left over is the first fault.
    """
    whole = Box.whole(shape)
    corners: Counter[Shape] = Counter({whole.offset: -1} if whole.volume else {})
    for box in boxes:
        if not whole.contains(box):
            return f"its shard {box} does not lie inside its shape {list(shape)}"
        if not box.volume:
            continue
        ends = [
            ((start, 1), (stop, -1)) if stop < size else ((start, 1),)
            for start, stop, size in zip(box.offset, box.stop, shape, strict=True)
        ]
        if sum(len(end) == 2 for end in ends) > _MOST_CUT_AXES:
            return f"its shard {box} is cut on more than {_MOST_CUT_AXES} axes"
        for corner in itertools.product(*ends):
            corners[tuple(position for position, _ in corner)] += prod(sign for _, sign in corner)
    return _first_fault(shape, boxes, corners)


def _first_fault(shape: Shape, boxes: tuple[Box, ...], corners: Counter[Shape]) -> str | None:
    first = min((corner for corner, excess in corners.items() if excess), default=None)
    if first is None:
        return None
    if corners[first] < 0:
        held = sum(box.volume for box in boxes)
        return (
            f"there is a gap: no shard covers element {list(first)} of {list(shape)} "
            f"(the shards hold {held:,} of {prod(shape):,} elements)"
        )
    element = Box(first, (1,) * len(shape))
    one, other, *_ = (box for box in boxes if box.contains(element))
    return f"its shards {one} and {other} overlap"
