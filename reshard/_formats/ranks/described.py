"""--from-layout: a folder of plain rank files, put together as a layout file says."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard._core.box import Shape, replaced
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.graph import Damaged
from reshard._formats.common.headers import join_headers
from reshard._formats.common.rank_files import Local, look_alike, read_layout_file, shards_of
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.ranks.arranging import described_set, files_of_each_rank, gaps_in
from reshard._formats.ranks.common_files import with_common_files
from reshard._formats.ranks.reading import read_file, read_folder, read_rank, with_state_unread
from reshard._formats.ranks.sets import state_beside
from reshard._layout.files import LayoutFile
from reshard._layout.grids import Placement
from reshard._optimizer.slots import counters_in
from reshard._storage.reader import Reader


def read_described_ranks(source: Source, layout_path: str) -> Checkpoint:
    layout, source_files = read_layout_file(layout_path, source.reader), SourceFiles(source)
    found = described_set(source, layout)
    by_rank = files_of_each_rank(found, layout)
    ranks = [read_rank(source_files, own, found.cuts) for own in by_rank]
    names = [own[0] for own in by_rank]
    counters, entries = _counters(ranks), []
    for name in dict.fromkeys(name for rank in ranks for name in rank.entries):
        held = {at: rank.entries[name] for at, rank in enumerate(ranks) if name in rank.entries}
        first = held[min(held)]
        if first.is_tensor:
            is_counter = name in counters
            placement = layout.placement(name, first.parameter, first.tensor.shape, is_counter)
            first = _join(first, held, names, layout, placement, source_files)
        entries.append(first)
    headers = [rank.source.header for rank in ranks if rank.source.header is not None]
    checkpoint = source_files.checkpoint(
        entries,
        _nesting(ranks),
        ranks=len(names),
        header=join_headers(headers) if headers else None,
        unread_state=ranks[0].source.unread_state,
    )
    checkpoint = replace(checkpoint, log=ranks[0].log)
    checkpoint = with_common_files(checkpoint, source_files, found, layout)
    checkpoint = checkpoint.warn(*layout.unused(checkpoint.tensors()), *gaps_in(found))
    return with_state_unread(checkpoint, state_beside(source, found))


def _piece(rank: int, entry: Entry, first_file: str) -> Local:
    return Local(rank, entry.shards[0].file if entry.shards else first_file, entry.tensor)


def _nesting(ranks: Sequence[Checkpoint]) -> Nesting:
    """Combine the ranks' containers, since a rank without weights or state lacks theirs."""
    weights = next((rank for rank in ranks if rank.of_kind(Kind.WEIGHT)), ranks[0]).nesting.weights
    with_state = next((rank for rank in ranks if rank.of_kind(Kind.OPTIMIZER)), ranks[0]).nesting
    empty = {path: one for rank in ranks for path, one in rank.nesting.empty_containers.items()}
    return with_state._replace(weights=weights, empty_containers=empty)


def _counters(ranks: Sequence[Checkpoint]) -> set[str]:
    """Find the state that each rank has whole, though a rank's share may be one element too."""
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


def _join(
    entry: Entry,
    own: Mapping[int, Entry],
    files: Sequence[str],
    layout: LayoutFile,
    placement: Placement,
    source_files: SourceFiles,
) -> Entry:
    name, dtype, positions = entry.name, entry.tensor.dtype, list(layout.grid.positions())
    pieces = [_piece(rank, one, files[rank]) for rank, one in own.items() if one.is_tensor]
    shape = _whole_shape(entry.tensor.shape, pieces, placement, positions)
    layout.require_parts_fit(name, placement, shape)
    boxes = [layout.grid.boxes(placement, shape, position) for position in positions]
    source, holders = source_files.source, {piece.rank for piece in pieces}
    for rank, held in enumerate(boxes):
        if bool(held) != (rank in holders):
            fact, where = ("lacks", "there") if held else ("has", "elsewhere")
            reason = f"{source.path(files[rank])} {fact} tensors that {layout.path} puts {where}."
            source_files.damage(f"{files[rank]} {fact}", reason, name)
            return entry._replace(content=Damaged(dtype, shape, reason), shards=())
    shards = shards_of([piece._replace(boxes=boxes[piece.rank]) for piece in pieces])
    tensor = source_files.tensor(name, dtype, shape, shards)
    if entry.kind is Kind.OTHER and entry.parameter is None:  # Each rank's own, as an RNG state is.
        return entry._replace(content=tensor, shards=shards)
    firsts: dict[object, Local] = {}
    for piece in pieces:
        first = firsts.setdefault(tuple(boxes[piece.rank]), piece)
        if first is not piece and not _are_alike(own[first.rank], own[piece.rank], source.reader):
            reason = (
                f"{layout.path} says that {first.file} and {piece.file} hold the same {name}, but "
                "they differ. Give it a split there, or leave it out with --exclude."
            )
            tensor = Damaged(dtype, shape, reason)
    return entry._replace(content=tensor, shards=shards)


def _are_alike(one: Entry, other: Entry, reader: Reader) -> bool:
    first, second = (e.shards[0].data if e.shards else e.tensor for e in (one, other))
    return one.tensor.shape == other.tensor.shape and look_alike(first, second, reader)


def _whole_shape(
    shape: Shape, pieces: Sequence[Local], placement: Placement, positions: list[dict[str, int]]
) -> Shape:
    """Add up the lengths of one line of ranks along each axis that is cut."""
    for axis in {split.axis for split in placement.splits}:
        along = {split.along for split in placement.splits if split.axis == axis}
        start = _without(positions[pieces[0].rank], along)
        line = [p.data.shape for p in pieces if _without(positions[p.rank], along) == start]
        shape = replaced(shape, axis, sum(own[axis] for own in line if len(own) == len(shape)))
    return shape


def _without(position: Mapping[str, int], axes: set[str]) -> list[int]:
    return [at for axis, at in position.items() if axis not in axes]


def read_plain_files(source: Source) -> Checkpoint:
    if source.layout_file is not None:
        return read_described_ranks(source, source.layout_file)
    return read_folder(source) if source.file is None else read_file(source, source.file)
