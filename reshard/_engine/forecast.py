"""Which ranges of objects the filling of some boxes will read, in order."""

from collections.abc import Iterator, Sequence
from math import prod

from reshard._core.box import Box, row_major_strides
from reshard._core.copies import Copy
from reshard._core.graph import LazyView, Leaf, Node, View
from reshard._engine.byte_copies import first_byte
from reshard._engine.fill import Filler
from reshard._storage.files import is_url
from reshard._storage.remote.read_ahead import Need, largest_request
from reshard._storage.remote_reads import NEAR


class Forecast:
    """Foresees the unbroken runs of large spans. Small ones share their requests anyway.

    A chunk that is read whole and at once comes with its header. The others' are fetched here.
    """

    def __init__(self, boxes: Sequence[tuple[Node, Box]], filler: Filler, room: int) -> None:
        self._filler, self._largest = filler, largest_request(room)
        self._boxes = [(tensor, box) for tensor, box in boxes if tensor.nbytes > NEAR]
        copies = [
            (copy, _reach(copy, box) * tensor.dtype.itemsize <= room // 2)
            for tensor, box in self._boxes
            for copy in tensor.copies(box)
            if copy.leaf.span.length > NEAR and _is_in_store(copy.leaf)
        ]
        self._whole = {c.leaf for c, is_at_once in copies if is_at_once and self._is_whole(c)}
        filler.fetch_headers_of({copy.leaf for copy, _ in copies} - self._whole)
        foreseen = sum(_size(c) for c, _ in copies if c.leaf in self._whole or self._run_of(c))
        self.is_most = 2 * foreseen > sum(box.volume * t.dtype.itemsize for t, box in boxes)
        """Whether it has most of the bytes, and so is worth the memory that the workers lose."""

    def needs(self) -> Iterator[Need]:
        for tensor, box in self._boxes:
            begun: set[Leaf] = set()
            for band in box.bands(self._largest // 4 // tensor.dtype.itemsize):
                for copy in tensor.copies(band):
                    leaf = copy.leaf
                    if leaf not in self._whole:
                        yield from filter(None, [self._run_of(copy)])
                    elif leaf not in begun:
                        begun.add(leaf)
                        _, start, length, _ = leaf.span
                        yield Need(leaf.span.file, start, start + length, leaf.nbytes)

    def _is_whole(self, copy: Copy[Leaf]) -> bool:
        leaf = copy.leaf
        fits = isinstance(leaf, LazyView) and leaf.span.length <= self._largest
        return fits and _size(copy) == leaf.nbytes

    def _run_of(self, copy: Copy[Leaf]) -> Need | None:
        """Give the range that a copy reads, if it leaves none of that out."""
        leaf = copy.leaf
        view = leaf if isinstance(leaf, View) else self._filler.unpacked.get(leaf)
        if view is None or leaf.span.length <= NEAR or not _is_in_store(view):
            return None
        reach = sum((f.size - 1) * f.leaf_step * view.strides[f.leaf_axis] for f in copy.factors)
        if reach + view.dtype.itemsize != (size := _size(copy)):
            return None
        start = view.span.offset + first_byte(copy, view)
        return Need(view.span.file, start, start + size, size)


def _is_in_store(leaf: Leaf) -> bool:
    return isinstance(leaf.span.source, str) and is_url(leaf.span.source)


def _size(copy: Copy[Leaf]) -> int:
    return prod(factor.size for factor in copy.factors) * copy.leaf.dtype.itemsize


def _reach(copy: Copy[Leaf], box: Box) -> int:
    """Count the elements of `box` from the copy's first to its last."""
    strides = row_major_strides(box.shape)
    return sum((f.size - 1) * f.step * strides[f.axis] for f in copy.factors) + 1
