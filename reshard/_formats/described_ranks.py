"""--from-layout: a folder of plain rank files, put together as a layout file says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.errors import CheckpointError, some_of
from reshard._core.graph import Damaged
from reshard._edits.slots import counters_in
from reshard._formats.contract import Source
from reshard._formats.inventory import Inventory
from reshard._formats.rank_files import (
    Local,
    look_alike,
    read_layout_file,
    shards_of,
    widened_shape,
)
from reshard._formats.single_files import load_tree, tree_checkpoint
from reshard._layout.files import LayoutFile
from reshard._layout.grids import Placement

_RANK_FILES = r"(?!\.).*\d.*\.(pt|pth|bin|safetensors|pdparams)"
_IN_RANK_FOLDERS = r"(?!\.).*\d.*/(?!\.).*\.(pt|pth|bin|safetensors|pdparams)"


def read_described_ranks(source: Source, layout_path: str) -> Checkpoint:
    layout, inventory = read_layout_file(layout_path, source.reader), Inventory(source)
    names = _rank_files(source, layout)
    ranks = [
        tree_checkpoint(inventory, name, load_tree(inventory.index(name)), "torch")
        for name in names
    ]
    firsts = {name: entry for rank in reversed(ranks) for name, entry in rank.entries.items()}
    counters = _counters(ranks)
    entries = []
    for name in dict.fromkeys(name for rank in ranks for name in rank.entries):
        pieces = [
            Local(number, names[number], rank.entries[name].tensor)
            for number, rank in enumerate(ranks)
            if name in rank.entries and rank.entries[name].is_tensor
        ]
        first = firsts[name]
        if first.is_tensor:
            placement = layout.placement(
                name, first.parameter, first.tensor.shape, name in counters
            )
            first = _joined(first, pieces, names, layout, placement, inventory)
        entries.append(first)
    return inventory.checkpoint(
        "torch",
        entries,
        _nesting(ranks),
        ranks=len(names),
        extras=ranks[0].extras,
        warnings=tuple(layout.unused([entry for entry in entries if entry.is_tensor])),
    )


def _nesting(ranks: Sequence[Checkpoint]) -> Nesting:
    """A rank without weights, or without state, does not show their containers."""
    with_weights, with_state = (
        next((rank for rank in ranks if rank.of_kind(kind)), ranks[0]).nesting
        for kind in (Kind.WEIGHT, Kind.OPTIMIZER)
    )
    shells = {path: shell for rank in ranks for path, shell in rank.nesting.shells.items()}
    return replace(with_state, weights=with_weights.weights, shells=shells)


def _counters(ranks: Sequence[Checkpoint]) -> set[str]:
    """The state that each rank has whole. A rank's share of a weight may also be one element."""
    counters, larger = set[str](), set[str]()
    for rank in ranks:
        counters |= counters_in(rank)
        for entry in (entry for entry in rank.tensors() if entry.parameter is not None):
            weight = rank.entries.get(entry.parameter or "", entry)
            if entry.tensor.shape not in ((), (1,)):
                larger.add(entry.name)
            elif weight.is_tensor and weight.tensor.shape != entry.tensor.shape:
                counters.add(entry.name)
    return counters - larger


def _rank_files(source: Source, layout: LayoutFile) -> list[str]:
    found = source.matching(_RANK_FILES) or source.matching(_IN_RANK_FOLDERS)
    numbers = {name: [int(digits[:18]) for digits in re.findall(r"[0-9]+", name)] for name in found}
    if len(found) != layout.grid.ranks:
        raise CheckpointError(
            f"{layout.path} describes {layout.grid.ranks} ranks, but {source.folder} has "
            f"{len(found)} numbered files{': ' * bool(found)}{some_of(found, 8)}."
        )
    return sorted(found, key=numbers.__getitem__)


def _joined(
    entry: Entry,
    pieces: Sequence[Local],
    files: Sequence[str],
    layout: LayoutFile,
    placement: Placement,
    inventory: Inventory,
) -> Entry:
    name, dtype, shape = entry.name, entry.tensor.dtype, entry.tensor.shape
    positions = list(layout.grid.positions())
    for axis in {split.axis for split in placement.splits}:
        along = {split.along for split in placement.splits if split.axis == axis}
        start = _without(positions[pieces[0].rank], along)
        line = [piece for piece in pieces if _without(positions[piece.rank], along) == start]
        shape = widened_shape(shape, axis, line)
    layout.require_parts_fit(name, placement, shape)
    boxes = [layout.grid.boxes(placement, shape, position) for position in positions]
    holders = {piece.rank for piece in pieces}
    for rank, held in enumerate(boxes):
        if bool(held) != (rank in holders):
            fact = "lacks" if held else "has"
            reason = (
                f"{inventory.source.path(files[rank])} {fact} tensors that {layout.path} puts "
                f"{'there' if held else 'elsewhere'}."
            )
            inventory.damage(f"{files[rank]} {fact}", reason, name)
            return entry._replace(content=Damaged(dtype, shape, reason), shards=())
    shards = shards_of([piece._replace(boxes=boxes[piece.rank]) for piece in pieces])
    tensor = inventory.tensor(name, dtype, shape, shards)
    firsts: dict[object, Local] = {}
    for piece in pieces:
        first = firsts.setdefault(tuple(boxes[piece.rank]), piece)
        is_own = entry.kind is Kind.OTHER and entry.parameter is None  # Such as an RNG state.
        if (
            not is_own
            and first is not piece
            and not look_alike(first.data, piece.data, inventory.source.reader)
        ):
            tensor = Damaged(
                dtype,
                shape,
                f"{layout.path} says that {first.file} and {piece.file} hold the same {name}, but "
                "they differ. Give it a split there, or leave it out with --exclude.",
            )
    return entry._replace(content=tensor, shards=shards)


def _without(position: Mapping[str, int], axes: set[str]) -> list[int]:
    return [at for axis, at in position.items() if axis not in axes]
