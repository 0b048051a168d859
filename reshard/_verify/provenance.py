"""Which stored bytes make up a tensor."""

from collections.abc import Iterator
from contextlib import suppress
from operator import mul
from typing import NamedTuple

from reshard._core.arithmetic import Tile
from reshard._core.box import Box
from reshard._core.errors import CheckpointError
from reshard._core.graph import LazyView, Leaf, Node, View
from reshard._core.spans import Encoded
from reshard._storage.reader import Reader


class Stretch(NamedTuple):
    box: Box
    """The smallest box that holds the elements which come from here."""
    file: str | None
    """The path of the file, or None for padding."""
    start: int
    stop: int
    elements: int


def stretches(tensor: Node, reader: Reader) -> Iterator[Stretch]:
    """Yield the byte ranges behind a tensor, or behind its inputs if it is computed."""
    computed = set()
    try:
        copies = tensor.copies(tensor.box) if tensor.box.volume else []
    except CheckpointError:
        return
    for leaf, source, target, factors, _ in copies:
        if isinstance(leaf, Tile):
            if leaf.whole not in computed:
                computed.add(leaf.whole)
                for part, _ in leaf.whole.inputs(leaf.whole.box):
                    yield from (found._replace(box=tensor.box) for found in stretches(part, reader))
            continue
        shape, elements = [1] * len(target), 1
        for factor in factors:
            shape[factor.axis] += (factor.size - 1) * factor.step
            elements *= factor.size
        view, span = _view(leaf, reader), leaf.span
        while isinstance(span.source, Encoded):
            span = span.source.span
        start, stop = span.offset, span.offset + span.length
        if view is not None and isinstance(view.span.source, str):
            start = view.span.offset + view.offset + sum(map(mul, source, view.strides))
            reach = sum((f.size - 1) * f.leaf_step * view.strides[f.leaf_axis] for f in factors)
            stop = start + reach + view.dtype.itemsize
        file = span.source if isinstance(span.source, str) else None
        yield Stretch(Box(target, tuple(shape)), file, start, stop, elements)


def _view(leaf: Leaf, reader: Reader) -> View | None:
    if isinstance(leaf, LazyView) and isinstance(leaf.span.source, str):
        with suppress(CheckpointError):
            return leaf.unpack(leaf, reader.window(leaf.span))
    return leaf if isinstance(leaf, View) else None
