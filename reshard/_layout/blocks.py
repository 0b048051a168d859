"""Layouts in which each rank holds boxes of whole tensors."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.graph import Node
from reshard._core.job_caches import job_cache
from reshard._core.shards import Shard

if TYPE_CHECKING:
    from reshard._layout.grids import Grid, Placement


class Block(NamedTuple):
    box: Box
    ranks: tuple[int, ...] | range  # Every rank that holds the box.


class GridPlan(NamedTuple):
    grid: "Grid"
    placement: "Callable[[Entry], Placement]"


class Layout(NamedTuple):
    ranks: int
    blocks: Callable[[Entry], Sequence[Block]]
    """Boxes that tile a tensor. Some may be empty."""
    stores_replicas: bool = False
    """Whether each holder of a block saves it, in a format that leaves the choice."""
    plan: GridPlan | None = None
    """What the blocks were made from, for a format whose files say how each tensor is cut."""


def grid_layout(grid: "Grid", placement_of: "Callable[[Entry], Placement]") -> Layout:
    """Lay each tensor on `grid` as `placement_of` says."""

    def blocks(entry: Entry) -> Sequence[Block]:
        return blocks_on(grid, placement_of(entry), entry.tensor.shape)

    return Layout(grid.ranks, blocks, plan=GridPlan(grid, placement_of))


@job_cache(maxsize=4096)
def blocks_on(grid: "Grid", placement: "Placement", shape: Shape) -> list[Block]:
    holders: dict[Box, list[int]] = {}
    for rank, position in enumerate(grid.positions()):
        for box in dict.fromkeys(grid.boxes(placement, shape, position)):
            holders.setdefault(box, []).append(rank)
    return [Block(box, tuple(ranks)) for box, ranks in holders.items()]


def fsdp_layout(ranks: int) -> Layout:
    """Cut axis 0 of weights and of their state, as torch.chunk does. All ranks hold the rest."""

    def blocks(entry: Entry) -> Sequence[Block]:
        if is_cut_by_fsdp(entry):
            return _rows(entry.tensor.shape, ranks)
        return [Block(entry.tensor.box, range(ranks))]

    return Layout(ranks, blocks)


ONE_RANK = fsdp_layout(1)


def is_cut_by_fsdp(entry: Entry) -> bool:
    if not entry.tensor.shape:
        return False
    if entry.kind is Kind.OPTIMIZER:
        return entry.tensor.box.volume > 1 or len(entry.shards) > 1
    return entry.kind is Kind.WEIGHT or bool(entry.parameter) or len(entry.shards) > 1


def recorded_layout(checkpoint: Checkpoint) -> Layout:
    """Keep the cuts that the entries remember. One that an edit has reshaped is cut on axis 0."""
    fallback = fsdp_layout(checkpoint.source.ranks)

    def blocks(entry: Entry) -> Sequence[Block]:
        return recorded_blocks(entry.shards) if entry.shards else fallback.blocks(entry)

    replicas = any(shard.replica for entry in checkpoint.entries.values() for shard in entry.shards)
    return Layout(checkpoint.source.ranks, blocks, replicas)


def recorded_blocks(shards: Iterable[Shard]) -> list[Block]:
    """List the shards' blocks. Flat ranges become rows: loaders misplace one that ends mid-row."""
    holders: dict[Box, list[int]] = {}
    flat_holders: dict[Box, list[int]] = {}
    for shard in shards:
        if shard.flat is None or len(shard.flat) == shard.box.volume:
            holders.setdefault(shard.box, []).append(shard.rank)
        elif not shard.replica:
            flat_holders.setdefault(shard.box, []).append(shard.rank)
    blocks = [Block(box, tuple(ranks)) for box, ranks in holders.items()]
    for box, ranks in flat_holders.items():
        if box not in holders:
            rows = zip(box.split(0, len(ranks)), sorted(ranks), strict=True)
            blocks += [Block(part, (rank,)) for part, rank in rows]
    return blocks


def even_count(boxes: Iterable[Box], axis: int) -> int | None:
    """Count the equal blocks into which the boxes cut `axis`. None if they are unequal."""
    runs = {(box.offset[axis], box.shape[axis]) for box in boxes if 0 not in box.shape}
    return max(len(runs), 1) if len({length for _, length in runs}) <= 1 else None


def ranks_gather_parts(blocks: Iterable[Block], axis: int) -> bool:
    """Whether each rank holds a block of each part, so the tensor is not in rank order."""
    starts: dict[int, set[int]] = {}
    for box, ranks in blocks:
        for rank in ranks:
            starts.setdefault(rank, set()).add(box.offset[axis])
    return len(starts) > 1 and all(len(held) > 1 for held in starts.values())


class Owners(NamedTuple):
    """Who stores each block of a tensor. Tensors that are cut alike have the same object."""

    boxes: tuple[Box, ...]
    ranks: tuple[int, ...]


def choose_owners(entries: Sequence[Entry], layout: Layout) -> list[Owners]:
    """Choose for each entry the one rank that stores each block.

    Shared blocks go to the holder with the fewest bytes, largest first, which balances the files.
    """
    filled = [_filled(tuple(layout.blocks(entry)), entry.tensor.shape) for entry in entries]
    loads, shared = [0] * layout.ranks, []
    repeats = Counter(
        (id(own), entry.tensor.dtype.itemsize) for own, entry in zip(filled, entries, strict=True)
    )
    for number, (entry, (owners, choices)) in enumerate(zip(entries, filled, strict=True)):
        itemsize = entry.tensor.dtype.itemsize
        for at, ranks in choices.items():
            shared.append((owners.boxes[at].volume * itemsize, number, at, ranks))
        if count := repeats.pop((id(filled[number]), itemsize), 0):
            for at, (box, rank) in enumerate(zip(*owners, strict=True)):
                if at not in choices:
                    loads[rank] += box.volume * itemsize * count
    chosen: dict[int, list[int]] = {}
    for size, number, at, ranks in sorted(shared, key=lambda item: -item[0]):
        rank = min(ranks, key=loads.__getitem__)
        if number not in chosen:
            chosen[number] = list(filled[number][0].ranks)
        chosen[number][at] = rank
        loads[rank] += size
    result = [owners for owners, _ in filled]
    for number, own in chosen.items():
        result[number] = Owners(result[number].boxes, tuple(own))
    return result


@job_cache(maxsize=4096)
def _filled(blocks: tuple[Block, ...], shape: Shape) -> tuple[Owners, dict[int, Sequence[int]]]:
    """Return the blocks that have elements, and the holders of those that have several."""
    filled = [block for block in blocks if 0 not in block.box.shape]
    filled = filled or [Block(Box.whole(shape), blocks[0].ranks)]
    owners = Owners(tuple(block.box for block in filled), tuple(block.ranks[0] for block in filled))
    return owners, {at: block.ranks for at, block in enumerate(filled) if len(block.ranks) > 1}


def deal(entries: Sequence[Entry], layout: Layout) -> list[list[tuple[Entry, Box]]]:
    """List what each rank's file gets, when each block is stored once."""
    by_rank: list[list[tuple[Entry, Box]]] = [[] for _ in range(layout.ranks)]
    for entry, (boxes, ranks) in zip(entries, choose_owners(entries, layout), strict=True):
        for box, rank in zip(boxes, ranks, strict=True):
            by_rank[rank].append((entry, box))
    return by_rank


def holdings(entries: Iterable[Entry], layout: Layout) -> list[list[tuple[Entry, Box]]]:
    """List all that each rank holds, replicas and empty blocks too."""
    by_rank: list[list[tuple[Entry, Box]]] = [[] for _ in range(layout.ranks)]
    for entry in entries:
        for box, ranks in layout.blocks(entry):
            for rank in ranks:
                by_rank[rank].append((entry, box))
    return by_rank


def local_entries(entries: Iterable[Entry], layout: Layout) -> list[list[Entry]]:
    """List each rank's own tensors. Its shares of a fused tensor's parts are joined."""
    ranks = []
    for pieces in holdings(entries, layout):
        held: dict[str, tuple[Entry, list[Box]]] = {}
        for entry, box in pieces:
            held.setdefault(entry.name, (entry, []))[1].append(box)
        ranks.append([e._replace(content=join_boxes(e.tensor, own)) for e, own in held.values()])
    return ranks


def join_boxes(tensor: Node, boxes: Sequence[Box]) -> Node:
    """Join boxes that lie along one axis, end to end."""
    parts = [ops.crop(tensor, box) for box in sorted(boxes)]
    return parts[0] if len(parts) == 1 else ops.concat(parts, axis_along(boxes))


def axis_along(boxes: Sequence[Box]) -> int:
    starts = zip(*(box.offset for box in boxes), strict=True)
    return next((axis for axis, along in enumerate(starts) if len(set(along)) > 1), 0)


@job_cache(maxsize=1024)
def _rows(shape: Shape, ranks: int) -> list[Block]:
    return [Block(box, (rank,)) for rank, box in enumerate(Box.whole(shape).split(0, ranks))]
