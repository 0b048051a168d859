"""The slice graph: a tensor as an expression over stored bytes.

A node answers one question: which copies fill this box of me? Build nodes with `ops`,
which checks the arguments; the classes here trust theirs.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from operator import mul, neg

from reshard._core.box import Box, Shape, row_major_strides
from reshard._core.copies import Copy, box_factors
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError
from reshard._core.spans import Span, Window
from reshard._core.tiling import box_index


class Node:  # No ABC, since that makes each `isinstance` a call into Python.
    __slots__ = ("dtype", "shape")
    dtype: DType
    shape: Shape

    @property
    def box(self) -> Box:
        return Box.whole(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def copies(self, box: Box) -> list[Copy[Leaf]]:
        """List copies that fill `box` exactly once. It lies inside the node and is not empty."""


class Leaf(Node):
    """A node whose elements are read from a span, and not from other nodes."""

    __slots__ = ("span",)
    span: Span

    def copies(self, box: Box) -> list[Copy[Leaf]]:
        return [Copy(self, box.offset, box.offset, box_factors(box.shape))]


class View(Leaf):
    """A strided view of a span. `offset` and `strides` count bytes; the default is row-major."""

    __slots__ = ("offset", "strides")

    def __init__(
        self, dtype: DType, shape: Shape, span: Span, offset: int = 0, strides: Shape | None = None
    ) -> None:
        self.dtype, self.shape, self.span, self.offset = dtype, shape, span, offset
        self.strides = row_major_strides(shape, dtype.itemsize) if strides is None else strides

    @property
    def end(self) -> int:
        """How many bytes the span must have for this view."""
        if 0 in self.shape:
            return 0
        reach = sum(map(mul, self.shape, self.strides)) - sum(self.strides)
        return self.offset + reach + self.dtype.itemsize


class LazyView(Leaf):
    """A stored block whose span has a header of its own, which `unpack` reads on first use.

    The view that `unpack` returns lies inside the span.
    """

    __slots__ = ("unpack",)

    def __init__(
        self, dtype: DType, shape: Shape, span: Span, unpack: Callable[[LazyView, Window], View]
    ) -> None:
        self.dtype, self.shape, self.span, self.unpack = dtype, shape, span, unpack


class Damaged(Node):
    """A tensor that an index lists but that cannot be read, so that it can still be shown."""

    __slots__ = ("reason",)

    def __init__(self, dtype: DType, shape: Shape, reason: str) -> None:
        self.dtype, self.shape, self.reason = dtype, shape, reason

    def copies(self, box: Box) -> list[Copy[Leaf]]:
        raise CheckpointError(self.reason)


class Mosaic(Node):
    """Parts laid at boxes that tile the shape: stored shards, or a concatenation."""

    __slots__ = ("index", "parts")

    def __init__(
        self, dtype: DType, shape: Shape, boxes: tuple[Box, ...], parts: Sequence[Node]
    ) -> None:
        self.dtype, self.shape, self.index, self.parts = dtype, shape, box_index(boxes), parts

    def copies(self, box: Box) -> list[Copy[Leaf]]:
        boxes = self.index.boxes
        if box.shape == self.shape:
            return self._all_copies()
        return [
            copy.shifted(boxes[position].offset)
            for position, overlap in self.index.meeting(box)
            for copy in self.parts[position].copies(overlap.relative_to(boxes[position]))
        ]

    def _all_copies(self) -> list[Copy[Leaf]]:
        found: list[Copy[Leaf]] = []
        origin = (0,) * len(self.shape)
        for (offset, shape), part in zip(self.index.boxes, self.parts, strict=True):
            if 0 in shape:
                continue
            if type(part) is LazyView or type(part) is View:
                found.append(Copy(part, origin, offset, box_factors(shape)))
            else:
                found += [copy.shifted(offset) for copy in part.copies(Box.whole(shape))]
        return found


class Slice(Node):
    __slots__ = ("inner", "region")

    def __init__(self, inner: Node, region: Box) -> None:
        self.dtype, self.shape, self.inner, self.region = inner.dtype, region.shape, inner, region

    def copies(self, box: Box) -> list[Copy[Leaf]]:
        back = tuple(map(neg, self.region.offset))
        return [copy.shifted(back) for copy in self.inner.copies(box.shifted(self.region.offset))]


class Permute(Node):
    __slots__ = ("axes", "inner")

    def __init__(self, inner: Node, axes: Shape) -> None:
        self.dtype, self.inner, self.axes = inner.dtype, inner, axes
        self.shape = tuple(inner.shape[axis] for axis in axes)

    def copies(self, box: Box) -> list[Copy[Leaf]]:
        undo = [self.axes.index(axis) for axis in range(len(self.axes))]
        wanted = Box(tuple(box.offset[i] for i in undo), tuple(box.shape[i] for i in undo))
        return [copy.permuted(self.axes) for copy in self.inner.copies(wanted)]


class Reshape(Node):
    __slots__ = ("inner",)

    def __init__(self, inner: Node, shape: Shape) -> None:
        self.dtype, self.shape, self.inner = inner.dtype, shape, inner

    def copies(self, box: Box) -> list[Copy[Leaf]]:
        copies = [
            piece
            for copy in self.inner.copies(self._inner_bounds(box))
            for piece in copy.reshaped(self.inner.shape, self.shape)
        ]
        if box.shape == self.shape:
            return copies
        return [piece for copy in copies for piece in copy.clipped(box)]

    def _inner_bounds(self, box: Box) -> Box:
        """Return a box of the inner node that holds every element of `box`."""
        strides = row_major_strides(self.shape)
        first = sum(map(mul, box.offset, strides))
        last = sum(map(mul, box.stop, strides)) - sum(strides)
        starts, stops = [], []
        settled = True
        for size, stride in zip(self.inner.shape, row_major_strides(self.inner.shape), strict=True):
            # Where both shapes have a border between axes, what follows it is a range of its own.
            settled = settled or size * stride in strides
            low, high = first // stride % size, last // stride % size
            starts.append(low if settled else 0)
            stops.append(high + 1 if settled else size)
            settled = settled and low == high
        return Box.between(starts, stops)


class Cast(Node):
    __slots__ = ("inner",)

    def __init__(self, inner: Node, dtype: DType) -> None:
        self.dtype, self.shape, self.inner = dtype, inner.shape, inner

    def copies(self, box: Box) -> list[Copy[Leaf]]:
        return [
            Copy(leaf, source, target, factors, (*casts, self.dtype))
            for leaf, source, target, factors, casts in self.inner.copies(box)
        ]


def is_damaged(node: Node) -> bool:
    """Whether any element would come from a `Damaged` node."""
    if isinstance(node, Leaf) or not node.box.volume:
        return False
    try:
        node.copies(node.box)
    except CheckpointError:
        return True
    return False
