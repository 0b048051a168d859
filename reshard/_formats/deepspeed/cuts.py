"""Joining the slices that tensor-parallel ranks hold of a weight, and of its state."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape, replaced
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.shards import Shard, assemble
from reshard._formats.deepspeed.model_states import Sharded, Slicing


class UnknownCut(CheckpointError):
    """Why the slices of one weight cannot be joined."""


class WrongAccount(UnknownCut):
    """The slices contradict the user's config or layout file."""


class Piece(NamedTuple):
    """The same elements in a rank's slice and in the whole weight."""

    rank: int
    local: Box
    whole: Box


class Cut(NamedTuple):
    shape: Shape
    pieces: Sequence[Piece]
    slicing: Slicing | None = None
    claimed_by: str = ""
    """The user's file that it was worked out from, which the values may show to be wrong."""
    is_exact: bool = True
    """Whether that file gives the very shape that the pieces make."""


def replicated(shapes: Sequence[Shape]) -> Cut:
    if len(set(shapes)) > 1:
        raise UnknownCut(f"each rank should have all of it, but they have {_listed(shapes)}")
    box = Box.whole(shapes[0])
    return Cut(box.shape, [Piece(rank, box, box) for rank in range(len(shapes))])


def lengths_along(shapes: Sequence[Shape], axis: int) -> list[int]:
    if (
        not all(axis < len(own) for own in shapes)
        or len({replaced(s, axis, 0) for s in shapes}) > 1
    ):
        raise UnknownCut(f"the slices {_listed(shapes)} cannot be joined on axis {axis}")
    return [own[axis] for own in shapes]


def in_shares(shapes: Sequence[Shape], axis: int, parts: Sequence[int] = ()) -> Cut:
    """Cut on `axis`. Of a fused weight, a rank has the same share of each of the `parts`."""
    lengths, total = lengths_along(shapes, axis), sum(parts)
    if len(parts) < 2:
        return in_widths(shapes, axis, [lengths])
    if total != sum(lengths) or any(part * n % total for part in parts for n in lengths):
        raise UnknownCut(f"the slices {_listed(shapes)} are no shares of the parts {list(parts)}")
    return in_widths(shapes, axis, [[part * n // total for n in lengths] for part in parts])


def in_widths(shapes: Sequence[Shape], axis: int, widths: Sequence[Sequence[int]]) -> Cut:
    """Cut on `axis`, where `widths` has each rank's length of each part."""
    lengths = lengths_along(shapes, axis)
    if any(len(own) != len(shapes) for own in widths) or lengths != [
        sum(own[rank] for own in widths) for rank in range(len(shapes))
    ]:
        raise UnknownCut(f"the slices {_listed(shapes)} do not have the widths {widths!s:.100}")
    whole, pieces = Box.whole(replaced(shapes[0], axis, sum(lengths))), []
    starts = accumulate((width for own in widths for width in own), initial=0)
    taken = [0] * len(shapes)
    for own in widths:
        for rank, width in enumerate(own):
            local = Box.whole(shapes[rank]).narrowed(axis, taken[rank], width)
            pieces.append(Piece(rank, local, whole.narrowed(axis, next(starts), width)))
            taken[rank] += width
    parts = tuple(map(sum, widths)) if len(widths) > 1 else ()
    return Cut(whole.shape, pieces, Slicing(axis, parts))


def with_vocabulary(cut: Cut, rows: int) -> Cut:
    if cut.slicing is None or cut.slicing.axis or cut.slicing.parts or len(cut.shape) != 2:
        return cut
    return cut._replace(slicing=cut.slicing._replace(vocabulary=min(rows, cut.shape[0])))


def copies_in(cut: Cut, slices: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """Pair the first and the last copy of each part that several ranks hold."""
    holders: dict[Box, list[Piece]] = {}
    for piece in cut.pieces:
        holders.setdefault(piece.whole, []).append(piece)
    for first, *_, last in (own for own in holders.values() if len(own) > 1):
        yield ops.crop(slices[first.rank], first.local), ops.crop(slices[last.rank], last.local)


def join_slices(name: str, cut: Cut, slices: Sequence[Sharded]) -> Sharded:
    parts, shards, seen = [], list[Shard](), set()
    for piece in (piece for piece in cut.pieces if piece.whole.volume):
        (tensor, own), is_copy = slices[piece.rank], piece.whole in seen
        seen.add(piece.whole)
        file = own[0].file if own else f"tensor rank {piece.rank}"
        data = ops.crop(tensor, piece.local)
        parts.append(Shard(piece.whole, file, piece.rank, data, None, is_copy))
        moved = (part for shard in own for part in _within(shard, piece))
        shards += (shard._replace(replica=shard.replica or is_copy) for shard in moved)
    return assemble(name, slices[0][0].dtype, cut.shape, parts), shards


def _within(shard: Shard, piece: Piece) -> Iterator[Shard]:
    """Yield what a shard of a rank's slice has of one piece, placed in the whole weight."""
    if shard.box == piece.local:
        yield shard._replace(box=piece.whole)
        return
    run, start = shard.flat, 0
    for box in [shard.box] if run is None else shard.box.runs(run.start, run.stop):
        if overlap := box.intersect(piece.local):
            data = shard.data if run is None else ops.narrow(shard.data, 0, start, box.volume)
            data = ops.crop(ops.reshape(data, box.shape), overlap.relative_to(box))
            whole = overlap.relative_to(piece.local).shifted(piece.whole.offset)
            yield shard._replace(box=whole, data=data, flat=None)
        start += box.volume


def _listed(shapes: Sequence[Shape]) -> str:
    return ", ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
