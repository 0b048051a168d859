"""Joining the ranks' files by the model's own plan, since they record no cuts."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from reshard._containers.safetensors import read_safetensors
from reshard._core.box import Shape, replaced
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import Damaged, Node
from reshard._edits.quantization import PACKED_SUFFIXES, SCALES
from reshard._formats.common.rank_files import Local, shards_of
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.vllm.files import FILES, STAGED_FILES, file_name, position_of
from reshard._formats.vllm.fused_cuts import is_cut_as_one, recorded_cuts, with_cuts_noted
from reshard._formats.vllm.shared_slot import with_shared_apart
from reshard._formats.vllm.summed_biases import is_summed
from reshard._layout.grids import Grid, Placement, Split
from reshard._layout.mesh import Mesh
from reshard._models.buffers import is_buffer
from reshard._models.model import Model, model_of, why_unknown
from reshard._models.moved_names import with_moved_names
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_tables import layer_of
from reshard._models.namings import NAMINGS
from reshard._models.parallel import cut_axis, tensor_split
from reshard._storage.reader import absence

_MADE_AFTER_LOADING = Regex(r".*\.mla_attn\.W_\w+")


def read(source: Source) -> Checkpoint:
    source_files = SourceFiles(source)
    found = {position_of(name): name for name in source.matching(FILES)}
    is_staged = _is_staged(source)
    last_parts = dict(sorted(((stage, rank), part) for stage, rank, part in found))
    stages, ranks = (1 + max(numbers) for numbers in zip(*last_parts, strict=True))
    pieces: dict[str, list[Local]] = {}
    header: dict[str, Any] = {}
    for stage, rank in product(range(stages), range(ranks)):
        for part in range(1 + last_parts.get((stage, rank), 0)):
            file = found.get((stage, rank, part)) or file_name(rank, part, stage, is_staged)
            contents = source_files.parsed(file, read_safetensors)
            header |= contents.metadata if contents else {}
            for name, view in contents.tensors.items() if contents else ():
                pieces.setdefault(name, []).append(Local(stage * ranks + rank, file, view))
    made = [name for name in pieces if _MADE_AFTER_LOADING.fullmatch(name)]
    pieces = {name: held for name, held in pieces.items() if name not in made}
    in_a_row = ranks  # Of the ranks that one run of numbers in the files' names counts.
    if not is_staged:
        ranks = _ranks_per_stage(pieces, ranks)
        stages = in_a_row // ranks
    name_map, entries = _name_map(source, pieces, ranks), []
    stored, pieces = len(pieces), with_shared_apart(pieces, name_map) if name_map else pieces
    cuts = recorded_cuts(source, name_map, header) if name_map else None
    for name, held in pieces.items():
        if (lacking := _first_rank_without(held, ranks)) is not None:
            row, number = divmod(lacking, in_a_row)
            lost = file_name(number, last_parts.get((row, number), -1) + 1, row, is_staged)
            source_files.damage(f"rank {lacking}", absence(source.path(lost), None), name)
        entries.append(_join(name, held, ranks, name_map, cuts, source_files))
    mesh = Mesh(tp=ranks, pp=stages)
    layout = f"tp={ranks} pp={stages}" if is_staged or stages > 1 else f"tp={ranks}"
    checkpoint = source_files.checkpoint(
        entries, Nesting(), ranks=stages * ranks, layout=layout, native=mesh
    )
    if name_map:
        checkpoint = with_cuts_noted(checkpoint, name_map, cuts, ranks)
    if ranks < in_a_row:
        checkpoint = checkpoint.with_traits(rank_files="numbered_on")
    if len(pieces) > stored:
        checkpoint = checkpoint.with_traits(shared_experts="in_slot")
    return checkpoint.without(dict.fromkeys(made, "a copy that the server makes after loading"))


def _first_rank_without(held: list[Local], ranks: int) -> int | None:
    """Find a rank that lacks a tensor which others of its stage have."""
    holders = {piece.rank for piece in held}
    stages = {holder // ranks for holder in holders}
    peers = {stage * ranks + rank for stage in stages for rank in range(ranks)}
    return min(peers - holders, default=None)


def _is_staged(source: Source) -> bool:
    staged = source.matching(STAGED_FILES)
    if staged and staged != source.matching(FILES):
        raise CheckpointError(
            f"{source.folder} has rank files of two saves, one with pipeline stages and one "
            "without. Move one of them to another folder."
        )
    return bool(staged)


def _ranks_per_stage(pieces: Mapping[str, list[Local]], ranks: int) -> int:
    """Find where a second stage starts, since SGLang numbers its ranks on from the first's."""
    layers: dict[int, set[int]] = {}
    for name, held in pieces.items():
        if (layer := layer_of(name)) is not None:
            for piece in held:
                layers.setdefault(piece.rank, set()).add(layer)
    first = layers.get(0)
    later = (rank for rank in sorted(layers) if first and first.isdisjoint(layers[rank]))
    start = next(later, ranks)
    return ranks if ranks % start else start


def _name_map(source: Source, pieces: Mapping[str, list[Local]], ranks: int) -> NameMap | None:
    model = model_of(source.config)
    if model is None or not model.family.is_for("vllm"):
        if ranks == 1:
            return None
        option = "--family" if source.config else "--config"
        raise CheckpointError(
            f"The rank files in {source.folder} do not record how they were cut, and "
            f"{why_unknown(source.config)}. Pass {option}, or describe them with --from-layout."
        )
    usual = NameMap(model, NAMINGS["vllm"])

    def fits(name: str, match: Match) -> bool:
        shape = _whole_shape(pieces[name][0].data, match, ranks, usual)
        return usual.fits(match.rule, match.parameter, shape)

    return with_moved_names(usual, pieces, fits)


def _join(
    name: str,
    pieces: list[Local],
    ranks: int,
    name_map: NameMap | None,
    cuts: str | None,
    source_files: SourceFiles,
) -> Entry:
    first = pieces[0].data
    shape, placement = first.shape, Placement()
    match = name_map and name_map.match(name, shape)
    is_known = not name.endswith(PACKED_SUFFIXES) if match else is_buffer(name, name_map)
    if ranks > 1 and not is_known:
        reason = f"It is not known how {ranks} ranks share {name}. Leave it out with --exclude."
        return Entry(name, Kind.WEIGHT, Damaged(first.dtype, shape, reason))
    if name_map and match and not name.endswith(PACKED_SUFFIXES):
        shape = _whole_shape(first, match, ranks, name_map)
        try:
            split = tensor_split(match, shape, name_map.model)
        except ConversionError:
            split = None
        if split and is_cut_as_one(match, name_map, cuts):
            split = Split(split.along, split.axis)
        placement = Placement((split,) if split else ())
        if is_summed(match, name_map.model):
            pieces = [piece for piece in pieces if piece.rank % ranks == 0] or pieces
    grid = Grid((("tp", ranks),))
    if name_map and match and not name_map.fits(match.rule, match.parameter, shape):
        reason = (
            f"The {ranks} ranks in {source_files.source.folder} do not make up the "
            f"{name_map.model}. The files of the last ranks may be missing, or the config may be "
            "another model's."
        )
        source_files.damage("ranks", reason, name)
        return Entry(name, Kind.WEIGHT, Damaged(first.dtype, shape, reason))
    shards = shards_of(
        [p._replace(boxes=grid.boxes(placement, shape, {"tp": p.rank % ranks})) for p in pieces]
    )
    return Entry(name, Kind.WEIGHT, source_files.tensor(name, first.dtype, shape, shards), shards)


def _whole_shape(local: Node, match: Match, ranks: int, name_map: NameMap) -> Shape:
    model, cut = name_map.model, cut_axis(match, name_map.model)
    axis = (cut or 0) + match.rule.first_axis
    if cut is None or axis >= len(local.shape):
        return local.shape
    length = local.shape[axis] * ranks
    if cut == 0:
        length = _without_repeats(length, match, ranks, model)
    is_one_scale = match.parameter in SCALES and local.shape[axis] == 1 and not model.scale_block
    return local.shape if is_one_scale else replaced(local.shape, axis, length)


def _without_repeats(length: int, match: Match, ranks: int, model: Model) -> int:
    """Count the whole tensor's rows, from those of all ranks. These may repeat heads or groups."""
    distinct = held = 0
    for name in match.rule.modules:
        rows, units = model.shapes[name][0] or 0, model.repeated_units(name) or ranks
        distinct += rows
        held += rows * max(units, ranks) // units
    return length * distinct // held if held else length
