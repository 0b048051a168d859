"""Where in a rank's state each of its pieces lies."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from reshard._core.dtypes import FLOAT32
from reshard._core.grouping import group_by
from reshard._core.optimizer import MASTER
from reshard._formats.megatron.training import group_of
from reshard._formats.megatron.unnamed.flats import (
    Buffer,
    NumberedGroup,
    RankState,
    Slots,
    length_of,
)
from reshard._formats.megatron.unnamed.pieces import Piece

_ALIGNMENT = 64


class Placed(NamedTuple):
    piece: Piece
    slots: Slots
    start: int


Placement = list[Placed]


def aligned(position: int) -> int:
    """Round up to where the next parameter of a bucket starts."""
    return position + -position % _ALIGNMENT


def placements(state: RankState, chunks: Sequence[Sequence[Piece]]) -> list[list[Placement]]:
    """List, for each of a rank's buffers, the placements that give it its stored length."""
    if state.groups:
        return [list(_in_groups(state.groups, [piece for pieces in chunks for piece in pieces]))]
    by_dtype = (group_by(pieces, lambda piece: str(piece.weight.dtype)) for pieces in chunks)
    wanted = [own for buffers in by_dtype for own in buffers.items()]
    if [dtype for dtype, _ in wanted] != [buffer.dtype for buffer in state.buffers]:
        return [[]]
    return [
        list((_coalesced if buffer.is_coalesced else _in_buckets)(buffer, pieces[::-1]))
        for buffer, (_, pieces) in zip(state.buffers, wanted, strict=True)
    ]


def _in_buckets(buffer: Buffer, pieces: Sequence[Piece]) -> Iterator[Placement]:
    """Fill each bucket to its length. One before a shared embedding ends with a gap."""
    placed, waiting = [], iter(pieces)
    for slots in buffer.buckets:
        end = 0
        while aligned(end) < length_of(slots) and (piece := next(waiting, None)):
            placed.append(Placed(piece, slots, aligned(end)))
            end = aligned(end) + piece.size
        if length_of(slots) not in (end, aligned(end)):
            return
    if len(placed) == len(pieces):
        yield placed


def _coalesced(buffer: Buffer, pieces: Sequence[Piece]) -> Iterator[Placement]:
    """Try each bucket size that closes other buckets. It matters only where there are gaps."""
    [slots], seen = buffer.buckets, set()
    has_gaps = any(piece.size % _ALIGNMENT for piece in pieces)
    bucket_size = 1 if has_gaps else inf
    while True:
        starts, total, shortest = _walk(pieces, bucket_size)
        if total == length_of(slots) and starts not in seen:
            seen.add(starts)
            yield [Placed(piece, slots, at) for piece, at in zip(pieces, starts, strict=True)]
        if shortest == inf:
            return
        bucket_size = shortest + 1


def _walk(pieces: Sequence[Piece], bucket_size: float) -> tuple[tuple[int, ...], int, float]:
    """Return the pieces' starts, their end, and the shortest bucket that its size closed."""
    starts, before, end, shortest = [], 0, 0, inf
    for piece in pieces:
        end = aligned(end)
        if piece.is_shared:
            before, end = before + end, 0
        starts.append(before + end)
        end += piece.size
        if end >= bucket_size:
            shortest = min(shortest, end)
        if end >= bucket_size or piece.is_shared:
            before, end = before + end, 0
    return tuple(starts), before + end, shortest


def _in_groups(groups: Sequence[NumberedGroup], pieces: Sequence[Piece]) -> Iterator[Placement]:
    """Deal the pieces out to the groups of an optimizer that numbers them, in the model's order."""
    members: list[list[Piece]] = [[] for _ in groups]
    settings = [group.settings for group in groups]
    for piece in pieces:
        members[group_of(piece.name, piece.is_decayed, settings)].append(piece)
    placed = []
    for group, own in zip(groups, members, strict=True):
        narrow = [piece for piece in own if piece.weight.dtype != FLOAT32]
        if (len(own), len(narrow)) != (len(group.states), len(group.masters)):
            return
        masters = iter(group.masters)
        for piece, moments in zip(own, group.states, strict=True):
            master = {} if piece.weight.dtype == FLOAT32 else {MASTER: next(masters)}
            slots = {**master, **moments}
            if any(flat.shape != _local_shape(piece) for flat in slots.values()):
                return
            placed.append(Placed(piece, slots, 0))
    yield placed


def _local_shape(piece: Piece) -> tuple[int, ...]:
    first = piece.boxes[0].shape
    return (sum(box.shape[0] for box in piece.boxes), *first[1:]) if first else ()
