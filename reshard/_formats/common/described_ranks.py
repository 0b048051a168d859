"""--from-layout: a folder of plain rank files, put together as a layout file says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.errors import CheckpointError, some_of
from reshard._core.graph import Damaged
from reshard._formats.common.rank_files import (
    Local,
    look_alike,
    read_layout_file,
    shards_of,
    widened_shape,
)
from reshard._formats.common.single_files import load_tree, tree_checkpoint
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._layout.files import LayoutFile
from reshard._layout.grids import Placement
from reshard._optimizer.slots import counters_in

_RANK_FILES = r"(?!\.).*\d.*\.(pt|pth|bin|safetensors|pdparams)"
_IN_RANK_FOLDERS = r"(?!\.).*\d.*/(?!\.).*\.(pt|pth|bin|safetensors|pdparams)"


def read_described_ranks(source: Source, layout_path: str) -> Checkpoint:
    layout, source_files = read_layout_file(layout_path, source.reader), SourceFiles(source)
    names = _rank_files(source, layout)
    ranks = [
        tree_checkpoint(source_files, name, load_tree(source_files.index(name))) for name in names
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
            first = _joined(first, pieces, names, layout, placement, source_files)
        entries.append(first)
    return source_files.checkpoint(
        entries,
        _nesting(ranks),
        ranks=len(names),
        header=ranks[0].source.header,
    ).warn(*layout.unused([entry for entry in entries if entry.is_tensor]))


def _nesting(ranks: Sequence[Checkpoint]) -> Nesting:
    """A rank without weights, or without state, does not show their containers."""
    with_weights, with_state = (
        next((rank for rank in ranks if rank.of_kind(kind)), ranks[0]).nesting
        for kind in (Kind.WEIGHT, Kind.OPTIMIZER)
    )
    empty_containers = {
        path: shell for rank in ranks for path, shell in rank.nesting.empty_containers.items()
    }
    return replace(with_state, weights=with_weights.weights, empty_containers=empty_containers)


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
    source_files: SourceFiles,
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
                f"{source_files.source.path(files[rank])} {fact} tensors that {layout.path} puts "
                f"{'there' if held else 'elsewhere'}."
            )
            source_files.damage(f"{files[rank]} {fact}", reason, name)
            return entry._replace(content=Damaged(dtype, shape, reason), shards=())
    shards = shards_of([piece._replace(boxes=boxes[piece.rank]) for piece in pieces])
    tensor = source_files.tensor(name, dtype, shape, shards)
    firsts: dict[object, Local] = {}
    for piece in pieces:
        first = firsts.setdefault(tuple(boxes[piece.rank]), piece)
        is_own = entry.kind is Kind.OTHER and entry.parameter is None  # Such as an RNG state.
        if (
            not is_own
            and first is not piece
            and not look_alike(first.data, piece.data, source_files.source.reader)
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
