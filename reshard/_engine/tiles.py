"""Computing tiles from the boxes of their inputs."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from itertools import groupby, starmap
from operator import attrgetter

from reshard._core.arithmetic import Tile
from reshard._core.box import Box
from reshard._core.graph import Node
from reshard._core.sizes import MIB
from reshard._kernels.arithmetic import compute
from reshard._kernels.arrays import Array, np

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

    def contents(
        self,
        tiles: Sequence[Tile],
        read: ReadBox,
        is_costly: Callable[[Node, Box], bool],
        room: int,
    ) -> Iterator[memoryview]:
        """Yield each tile's bytes. Neighbours share the costly reads, in up to `room` bytes."""
        _keep_freed_buffers()
        for node, group in groupby(tiles, attrgetter("whole")):
            first, *others = group
            inputs = node.inputs(first.region) if others else ()
            costly = {part for part, box in inputs if is_costly(part, box)}
            for run, boxes in _runs([first, *others], costly, room):
                read_input = _from_held(boxes, read) if len(run) > 1 else read
                yield from (self._content(tile, read_input) for tile in run)

    def _content(self, tile: Tile, read: ReadBox) -> memoryview:
        node, last = tile.whole, self._last.get(tile.whole.kernel)
        if last is None or (last[0].whole, last[0].region) != (node, tile.region):
            inputs = partial(starmap, read, node.inputs(tile.region))
            last = self._last[node.kernel] = tile, compute(tile, inputs)
        return last[1]


def _runs(
    tiles: Sequence[Tile], nodes: Collection[Node], most: int
) -> Iterator[tuple[list[Tile], dict[Node, Box]]]:
    """Group tiles, each group with the boxes of `nodes` that it needs. Those fit `most` bytes."""
    run: list[Tile] = []
    boxes: dict[Node, Box] = {}
    for tile in tiles:
        wider = _widened(boxes, tile, nodes)
        if run and sum(box.volume * node.dtype.itemsize for node, box in wider.items()) > most:
            yield run, boxes
            run, wider = [], _widened({}, tile, nodes)
        run.append(tile)
        boxes = wider
    yield run, boxes


def _widened(boxes: dict[Node, Box], tile: Tile, nodes: Collection[Node]) -> dict[Node, Box]:
    wider = dict(boxes)
    for node, box in tile.whole.inputs(tile.region) if nodes else ():
        if node in nodes:
            wider[node] = Box.around([wider.get(node, box), box])
    return wider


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
