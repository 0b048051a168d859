"""Opening the legacy format's rank files, and finding the layout that they make up."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_load import load_torch
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError
from reshard._core.spans import Window
from reshard._formats.common.rank_files import look_alike
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.detection import rank_folders
from reshard._formats.megatron.keys import parse
from reshard._formats.megatron.origin import refuse_old_order
from reshard._formats.megatron.ranks import MODEL_FILE, Rank, numbers_in, saving_ranks
from reshard._layout.mesh import Mesh
from reshard._storage.reader import absence

_CHUNK_KEYS = Regex(r"model([0-9]{0,3})")
_MOST_RANKS = 1_000_000


class RankFile(NamedTuple):
    folder: str
    chunks: Mapping[int, Mapping[str, Any]]
    """The state dict of each model chunk."""
    values: Mapping[Any, Any]
    """All else in the file."""

    @property
    def name(self) -> str:
        return f"{self.folder}/{MODEL_FILE}"

    def has(self, word: str) -> bool:
        return any(word in key for chunk in self.chunks.values() for key in chunk)


def open_rank_files(source_files: SourceFiles) -> tuple[dict[Rank, RankFile], Args, Mesh, int]:
    """Return the readable files in their ranks' order, the args, the mesh and the experts' TP."""
    source = source_files.source
    folders = rank_folders(source)
    opened: dict[str, RankFile] = {}
    for folder in sorted(folders, key=numbers_in):
        read = partial(_read_rank_file, folder, next(iter(opened.values()), None))
        if file := source_files.parsed(f"{folder}/{MODEL_FILE}", read):
            opened[folder] = file
    if not opened:
        _read_rank_file("", None, source_files.index(f"{min(folders)}/{MODEL_FILE}"))
    args = Args.within(next(iter(opened.values())).values)
    if args.size("tensor_model_parallel_size"):
        mesh, expert_tp = args.mesh, args.expert_tp
    else:
        mesh, expert_tp = _layout_by_contents(folders, opened)
        expert_tp = 1 if _copies_experts(opened, source) else expert_tp
    mesh = mesh._replace(vpp=1 + max(max(file.chunks, default=0) for file in opened.values()))
    if not any(file.has(".experts.") for file in opened.values()):
        expert_tp = mesh.tp
    if mesh.tp % expert_tp or mesh.tp * mesh.pp * mesh.ep > _MOST_RANKS:
        raise CheckpointError(
            f"{source.folder} was saved with {mesh} and expert_tensor_parallel_size {expert_tp}, "
            "which legacy rank folders cannot hold. Have Megatron-LM save it as torch_dist."
        )
    ranks = _match_ranks(source_files, mesh, expert_tp)
    files = {ranks[folder]: file for folder, file in opened.items() if folder in ranks}
    return dict(sorted(files.items())), args, mesh, expert_tp


def _match_ranks(source_files: SourceFiles, mesh: Mesh, expert_tp: int) -> dict[str, Rank]:
    """Return each folder's rank, and record stray and missing folders as damage."""
    source, ranks = source_files.source, {}
    for folder in rank_folders(source):
        if rank := _rank_named(folder, mesh):
            ranks[folder] = rank
        else:
            source_files.damage(
                folder,
                f"{source.path(folder)} is no rank of a checkpoint saved with {mesh}. "
                "It may be left from another save: move it away.",
            )
    for rank in saving_ranks(mesh, expert_tp):
        if (folder := rank.folder(mesh)) not in ranks:
            source_files.damage(folder, absence(source.path(folder, MODEL_FILE), None))
    return ranks


def _read_rank_file(folder: str, first: RankFile | None, window: Window) -> RankFile:
    root, path = load_torch(window), window.span.file
    if not isinstance(root, dict):
        raise CheckpointError(f"{path} is not a Megatron rank file: it holds no dict.")
    chunks = _pop_chunks(root, path)
    refuse_old_order(root, path)
    if first is not None:
        steps = [values.get("iteration") for values in (root, first.values)]
        if steps[0] != steps[1] and all(type(step) is int for step in steps):
            raise CheckpointError(
                f"{path} is of iteration {steps[0]}, but {first.name} of iteration {steps[1]}. "
                "The files come from different saves."
            )
        root.pop("args", None)  # Each has 650 fields, and the first one's serve.
    return RankFile(folder, chunks, root)


def _pop_chunks(root: dict[Any, Any], path: str) -> dict[int, dict[str, Any]]:
    """Take the state dict of each model chunk out of a rank file's dict."""
    numbers = {key: found[1] for key in root if (found := _CHUNK_KEYS.fullmatch(str(key)))}
    chunks = {int(number or 0): root.pop(key) for key, number in numbers.items()}
    if not chunks or not all(
        isinstance(chunk, dict) and all(type(key) is str for key in chunk)
        for chunk in chunks.values()
    ):
        raise CheckpointError(f"{path} is not a Megatron rank file: it has no model state dict.")
    if any(
        key.startswith("language_model") and isinstance(value, dict)
        for chunk in chunks.values()
        for key, value in chunk.items()
    ):
        raise CheckpointError(
            f"{path} holds a model from before Megatron-Core (model.language_model), which reshard "
            "does not read. Megatron-LM's tools/checkpoint/convert.py turns it into a core model."
        )
    return chunks


def _layout_by_contents(folders: list[str], opened: Mapping[str, RankFile]) -> tuple[Mesh, int]:
    """Work out the mesh and the experts' TP of a checkpoint without args."""
    numbers = [numbers_in(folder) for folder in folders]
    sizes = [1 + max(column) for column in zip(*numbers, strict=False)]
    # A lone second number counts expert ranks if all have the embedding and the last norm.
    marks = (".experts.", "word_embeddings", "decoder.final_")
    if len(sizes) == 2 and all(file.has(mark) for file in opened.values() for mark in marks):
        sizes.insert(1, 1)
    tp, pp, ep = (*sizes, 1, 1)[:3]
    with_first_experts = {found[0] for found in numbers if ep == 1 or found[-1] == 0}
    return Mesh(tp=tp, pp=pp, ep=ep), len(with_first_experts) or tp


def _copies_experts(opened: Mapping[str, RankFile], source: Source) -> bool:
    """Whether two ranks have the same experts with biases, which Megatron does not cut."""
    first, *others = (file.chunks.get(0, {}) for file in opened.values())
    keys = {name: parse(name) for name, value in first.items() if isinstance(value, Tensor)}
    biases = (name for name, key in keys.items() if key.experts and key.rest == "linear_fc1.bias")
    if (bias := next(biases, None)) is None or (name := bias.replace("bias", "weight")) not in keys:
        return False
    copies = (other[name] for other in others if isinstance(other.get(name), Tensor))
    return any(look_alike(first[name].node, copy.node, source.reader) for copy in copies)


def _rank_named(folder: str, mesh: Mesh) -> Rank | None:
    tensor, *rest = numbers_in(folder)
    stage = rest[0] if rest and mesh.pp > 1 else 0
    rank = Rank(stage, rest[-1] if rest and mesh.ep > 1 else 0, tensor)
    is_inside = rank.stage < mesh.pp and rank.expert < mesh.ep and tensor < mesh.tp
    return rank if is_inside and rank.folder(mesh) == folder else None
