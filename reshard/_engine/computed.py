"""What the engine does for the sake of computed tensors: their order, bands and findings."""

from collections.abc import Iterable, Iterator
from itertools import chain
from math import prod
from typing import TypeVar

from reshard._core.arithmetic import Computed, first_source
from reshard._core.arithmetic.quantizing import E4M3, Findings, Fp8Codes, codes_of
from reshard._core.box import Box, Shape
from reshard._core.graph import Node
from reshard._core.output import OutputFile

T = TypeVar("T")
_SCALES_AT_ONCE = 1 << 14


def findings_of(outputs: Iterable[OutputFile]) -> Findings | None:
    """Give those of the job, if these files have any of its FP8 codes."""
    tensors = (p.tensor for file in outputs for p in file.payloads if p.tensor.dtype == E4M3)
    sources = map(first_source, tensors)
    return next((own.findings for own in sources if isinstance(own, Fp8Codes)), None)


def scales_after_codes(groups: dict[Node, T]) -> Iterator[tuple[Node, T]]:
    """Put off FP8 scales until their codes have found them, so that a weight is read once.

    Many wait together, since the latest codes are still under way when their turn comes.
    """
    waiting: dict[Node, list[Node]] = {}  # Each rank may have a part of the same codes.
    for tensor in groups:
        if (codes := codes_of(tensor)) is not None:
            waiting.setdefault(codes, []).append(tensor)
    later, due, count = set(chain(*waiting.values())), list[Node](), 0
    for tensor, group in groups.items():
        if tensor in later:
            continue
        yield tensor, group
        if later and (scales := waiting.get(first_source(tensor))):
            due.append(scales.pop(0))
            count += due[-1].box.volume
        if count >= _SCALES_AT_ONCE:
            yield from ((own, groups[own]) for own in due)
            due, count = [], 0
    yield from ((own, groups[own]) for own in chain(due, *waiting.values()))


def bands_of_tiles(tensor: Node, box: Box, usual: int, most: int) -> Iterator[Box] | None:
    """Cut between the rows of a computed matrix's tiles, so that no two bands compute one.

    A band has `usual` elements or, if one row of tiles has more, up to `most`.
    """
    source = first_source(tensor)
    tile: Shape = getattr(source, "tile", ()) if isinstance(source, Computed) else ()
    if len(tile) != 2 or len(box.shape) < 2 or not 0 < tile[0] * box.shape[-1] <= most:
        return None
    step, axis = max(usual // (tile[0] * box.shape[-1]), 1) * tile[0], len(box.shape) - 2

    def cut(matrices: Box) -> Iterator[Box]:
        if matrices.volume <= usual:
            yield matrices
            return
        top, bottom = matrices.offset[axis], matrices.stop[axis]
        for start in range(top - top % tile[0], bottom, step):
            first = max(start, top)
            yield matrices.narrowed(axis, first - top, min(start + step, bottom) - first)

    return (band for own in box.bands(max(usual, prod(box.shape[-2:]))) for band in cut(own))
