"""Which elements of a DTensor one rank holds."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple


class Cut(NamedTuple):
    """One mesh axis that shards a tensor axis: torch's `Shard` or `_StridedShard`."""

    axis: int
    parts: int
    position: int  # This rank's coordinate on the mesh axis.
    split_factor: int = 1


def held_ranges(length: int, cuts: Sequence[Cut]) -> list[range]:
    """Find the runs of one axis that make up the local tensor, from its cuts in mesh order."""
    runs = [range(length)]
    for cut in _in_order_of_application(cuts):
        pieces = (_chunk(runs, cut.split_factor, piece) for piece in range(cut.split_factor))
        runs = [run for piece in pieces for run in _chunk(piece, cut.parts, cut.position)]
    return runs


def _in_order_of_application(cuts: Sequence[Cut]) -> list[Cut]:
    """Order the cuts: later ones that account for a split factor came first, as in FSDP over TP."""
    order: list[Cut] = []
    for cut in reversed(cuts):
        products = list(accumulate((later.parts for later in order), mul, initial=1))
        if cut.split_factor in products:
            order.insert(products.index(cut.split_factor), cut._replace(split_factor=1))
        else:
            order.insert(0, cut)
    return order


def _chunk(runs: Sequence[range], parts: int, position: int) -> list[range]:
    """Take one of torch.chunk's parts of the runs, laid end to end."""
    step = -(-sum(map(len, runs)) // parts)
    start, stop, found = position * step, (position + 1) * step, []
    for run in runs:
        if part := run[max(start, 0) : max(stop, 0)]:
            found.append(part)
        start, stop = start - len(run), stop - len(run)
    return found
