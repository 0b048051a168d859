"""vLLM's and SGLang's sharded_state: each tensor-parallel rank's own state dict, with no index."""

import re

from reshard._containers.safetensors import read_safetensors, safetensors_file
from reshard._core.box import Shape, replaced
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import Damaged, Node
from reshard._core.grouping import groups_within
from reshard._edits.quantization import PACKED_SUFFIXES
from reshard._formats.common.rank_files import Local, shards_of
from reshard._formats.common.side_tensors import drop_other_values
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Format, Framework, Source, Target, Written
from reshard._layout.blocks import Layout, local_entries
from reshard._layout.grids import Grid, Placement
from reshard._layout.mesh import Mesh
from reshard._models.matching import DERIVED
from reshard._models.model import model_of, why_unknown
from reshard._models.name_maps import Match, NameMap
from reshard._models.namings import NAMINGS
from reshard._models.parallel import match_for_layout, model_layout, tensor_split
from reshard._models.roles import SCALES
from reshard._storage.reader import absence

_FILES = r"model-rank-(\d{1,4})-part-(\d{1,5})\.safetensors"


def detect(source: Source) -> bool:
    return source.file is None and source.names(_FILES)


def read(source: Source) -> Checkpoint:
    source_files = SourceFiles(source)
    found = {tuple(map(int, re.findall(r"\d+", name))): name for name in source.matching(_FILES)}
    last_parts = dict(sorted((rank, part) for rank, part in found))
    ranks = 1 + max(last_parts)
    pieces: dict[str, list[Local]] = {}
    for rank in range(ranks):
        for part in range(1 + last_parts.get(rank, 0)):
            file = found.get((rank, part)) or _file_name(rank, part)
            contents = source_files.parsed(file, read_safetensors)
            for name, view in contents.tensors.items() if contents else ():
                pieces.setdefault(name, []).append(Local(rank, file, view))
    model = model_of(source.config)
    if model is None and ranks > 1:
        raise CheckpointError(
            f"The rank files in {source.folder} do not record how they were cut, and "
            f"{why_unknown(source.config)}. Pass --config, or describe them with --from-layout."
        )
    name_map = NameMap(model, NAMINGS["vllm"]) if model else None
    entries = []
    for name, held in pieces.items():
        if lacking := sorted(set(range(ranks)) - {piece.rank for piece in held}):
            lost = source.path(_file_name(lacking[0], last_parts.get(lacking[0], -1) + 1))
            source_files.damage(f"rank {lacking[0]}", absence(lost, None), name)
        entries.append(_join(name, held, ranks, name_map, source_files))
    return source_files.checkpoint(entries, Nesting(), ranks=ranks, layout=f"tp={ranks}")


def _join(
    name: str, pieces: list[Local], ranks: int, name_map: NameMap | None, source_files: SourceFiles
) -> Entry:
    first = pieces[0].data
    shape, placement = first.shape, Placement()
    match = name_map and name_map.match(name)
    if ranks > 1 and not DERIVED.fullmatch(name) and (not match or name.endswith(PACKED_SUFFIXES)):
        reason = f"It is not known how {ranks} ranks share {name}. Leave it out with --exclude."
        return Entry(name, Kind.WEIGHT, Damaged(first.dtype, shape, reason))
    if name_map and match and not name.endswith(PACKED_SUFFIXES):
        shape = _whole_shape(first, match, ranks, name_map)
        try:
            split = tensor_split(match, shape, name_map.model)
        except ConversionError:
            split = None
        placement = Placement((split,) if split else ())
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
        [p._replace(boxes=grid.boxes(placement, shape, {"tp": p.rank})) for p in pieces]
    )
    return Entry(name, Kind.WEIGHT, source_files.tensor(name, first.dtype, shape, shards), shards)


def _whole_shape(local: Node, match: Match, ranks: int, name_map: NameMap) -> Shape:
    model, cut = name_map.model, name_map.model.modules[match.module].tp
    axis = (cut or 0) + match.rule.first_axis
    if cut is None or axis >= len(local.shape):
        return local.shape
    length = local.shape[axis] * ranks
    if "k" in match.rule.modules:  # Key and value heads may be repeated.
        heads, kv_heads = model.size("heads"), model.size("kv_heads")
        length = length * (heads + 2 * kv_heads) // (heads + 2 * max(kv_heads, ranks))
    is_one_scale = match.parameter in SCALES and local.shape[axis] == 1 and not model.scale_block
    return local.shape if is_one_scale else replaced(local.shape, axis, length)


def place(checkpoint: Checkpoint, target: Target) -> Layout:
    """Cut by the model's own plan even for one rank, since the names must be the engine's."""
    recorded = checkpoint.source.ranks if target.keeps_containers(checkpoint) else 1
    asked = f"The format {target.format.name}"
    weights = match_for_layout(checkpoint, asked, target.format.naming, takes_any_naming=False)
    return model_layout(weights, target.mesh or Mesh(tp=recorded), is_local=True)


def write(checkpoint: Checkpoint, target: Target) -> Written:
    if checkpoint.of_kind(Kind.OPTIMIZER):
        raise ConversionError("The format vllm holds only weights. Pass --state model.")
    checkpoint = drop_other_values(checkpoint, target.format, "vLLM's files")
    files = []
    for rank, local in enumerate(local_entries(checkpoint.tensors(), target.layout)):
        groups = groups_within(target.max_shard_size, local, lambda entry: entry.tensor.nbytes)
        for part, group in enumerate(groups):
            name, tensors = _file_name(rank, part), {e.name: e.tensor for e in group}
            files.append(safetensors_file(name, tensors, {}, commits=rank == 0))
    return Written(files[::-1], checkpoint)


def _file_name(rank: int, part: int) -> str:
    return f"model-rank-{rank}-part-{part}.safetensors"


FORMAT = Format(
    "vllm",
    Framework("vllm"),
    detect,
    read,
    write,
    index_files=[r"model-rank-0-part-\d+\.safetensors"],
    data_files=[_FILES],
    consumers=["vllm", "sglang"],
    naming="vllm",
    default_state="model",
    axes=["tp"],
    place=place,
    needs_own_names=True,
)
