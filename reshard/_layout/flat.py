"""Which elements of each tensor a rank holds, where each rank keeps one flat partition."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple


class Piece(NamedTuple):
    """Some of a tensor's elements in row-major order, which begin at `start` in a partition."""

    rank: int
    start: int
    elements: range


class Partitions(NamedTuple):
    length: int
    """The elements in each rank's partition, padding included."""
    pieces: Iterator[list[Piece]]
    """The pieces of each tensor in turn, by rank. No piece is empty."""


def cut_buffer(sizes: Sequence[int], gaps: Sequence[int], ranks: int, multiple: int) -> Partitions:
    """Lay tensors end to end, each followed by its gap, and cut them into equal partitions.

    The buffer is padded at its end, so that a partition's length is divisible by `multiple`.
    """
    *starts, total = accumulate(map(add, sizes, gaps), initial=0)
    length = multiple * -(-total // (multiple * ranks))
    pieces = (_cut(start, size, length, 0) for start, size in zip(starts, sizes, strict=True))
    return Partitions(length, pieces)


def cut_each(sizes: Sequence[int], ranks: int) -> Partitions:
    """Pad each tensor and cut it into equal pieces, which each rank lays end to end."""
    steps = [-(-size // ranks) for size in sizes]
    *bases, length = accumulate(steps, initial=0)
    return Partitions(length, (_cut(0, *own) for own in zip(sizes, steps, bases, strict=True)))


def _cut(start: int, size: int, step: int, base: int) -> list[Piece]:
    """Cut a tensor at `start` in a buffer, of which each rank keeps `step` elements at `base`."""
    if not size:
        return []
    pieces = []
    for rank in range(start // step, -(-(start + size) // step)):
        first = rank * step - start  # The rank's first element, counted from the tensor's.
        elements = range(max(first, 0), min(first + step, size))
        pieces.append(Piece(rank, base + elements.start - first, elements))
    return pieces
