"""Computing tiles from the boxes of their inputs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from reshard._core.arithmetic import Tile
from reshard._core.box import Box
from reshard._core.graph import Node
from reshard._core.sizes import MIB
from reshard._kernels.arithmetic import compute
from reshard._kernels.arrays import Array

ReadBox = Callable[[Node, Box], Array]
"""Gives the bits of a box of a tensor, in a new array."""
_LARGEST_REUSED = 8 * MIB


@cache
def _keep_freed_buffers() -> None:
    """Have glibc reuse the memory of a tile's buffers for the next tile.

    It gives freed memory back to the system, from twice the largest block that it has yet mapped
    and freed. The page faults for new memory would take longer than the arithmetic.
    """
    np.empty(_LARGEST_REUSED, np.uint8)


class TileMaker(threading.local):
    """Computes tiles. A thread keeps each kernel's last one, which the next band may start in."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Tile, memoryview]] = {}

    def contents(self, tiles: Sequence[Tile], read: ReadBox, ahead: int) -> Iterator[memoryview]:
        """Yield each tile's bytes. Neighbours whose inputs fit in `ahead` bytes share the reads."""
        _keep_freed_buffers()
        start = 0
        while start < len(tiles):
            count, shared = _neighbours(tiles, start, ahead) if ahead else (1, {})
            read_input = _from_held(shared, read) if count > 1 else read
            for tile in tiles[start : start + count]:
                yield self._content(tile, read_input)
            start += count

    def _content(self, tile: Tile, read: ReadBox) -> memoryview:
        node, last = tile.whole, self._last.get(tile.whole.kernel)
        if last is None or (last[0].whole, last[0].region) != (node, tile.region):
            inputs = (read(*wanted) for wanted in node.inputs(tile.region))
            last = self._last[node.kernel] = tile, compute(tile, inputs)
        return last[1]


def _neighbours(tiles: Sequence[Tile], start: int, most: int) -> tuple[int, dict[Node, Box]]:
    """Count the tiles from `start` on that can share reads, and give the box of each input."""
    shared: dict[Node, Box] = {}
    for count, tile in enumerate(tiles[start:]):
        wider = dict(shared)
        for node, box in tile.whole.inputs(tile.region):
            wider[node] = Box.around([wider.get(node, box), box])
        size = sum(box.volume * node.dtype.itemsize for node, box in wider.items())
        if count and (size > most or tile.whole is not tiles[start].whole):
            return count, shared
        shared = wider
    return len(tiles) - start, shared


def _from_held(boxes: dict[Node, Box], read: ReadBox) -> ReadBox:
    held: dict[Node, Array] = {}

    def read_part(node: Node, box: Box) -> Array:
        if node not in boxes:
            return read(node, box)
        if node not in held:
            held[node] = read(node, boxes[node])
        part = box.relative_to(boxes[node])
        # This copies it, since a kernel may work in its inputs' memory.
        return np.array(held[node][tuple(map(slice, part.offset, part.stop))])

    return read_part
