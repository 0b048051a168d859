"""Opening the legacy format's rank files, and finding the layout that they make up."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard._containers.torch_load import load_torch
from reshard._core.errors import CheckpointError
from reshard._core.spans import Window
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.origin import refuse_old_order
from reshard._formats.megatron.ranks import FOLDERS, MODEL_FILE, Rank, numbers_in, saving_ranks
from reshard._layout.mesh import Mesh
from reshard._storage.reader import absence

CHUNK_KEYS = re.compile(r"model([0-9]{0,3})")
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


class RankFiles(NamedTuple):
    files: Mapping[Rank, RankFile]
    """Those that can be read, in the order of their ranks."""
    args: Args
    mesh: Mesh
    expert_tp: int


def open_rank_files(source_files: SourceFiles) -> RankFiles:
    source = source_files.source
    folders = [n for n, at in source.listing.items() if at.is_folder and re.fullmatch(FOLDERS, n)]
    opened: dict[str, RankFile] = {}
    for folder in sorted(folders, key=numbers_in):

        def parse(window: Window, folder: str = folder) -> RankFile:
            return _rank_file(folder, window, next(iter(opened.values()), None))

        if file := source_files.parsed(f"{folder}/{MODEL_FILE}", parse):
            opened[folder] = file
    if not opened:
        _rank_file("", source_files.index(f"{min(folders)}/{MODEL_FILE}"), None)
    args = Args.within(next(iter(opened.values())).values)
    if args.size("tensor_model_parallel_size"):
        mesh, expert_tp = args.mesh, args.expert_tp
    else:
        mesh, expert_tp = _layout_by_contents(folders, opened)
    mesh = mesh._replace(vpp=1 + max(max(file.chunks, default=0) for file in opened.values()))
    if not any(file.has(".experts.") for file in opened.values()):
        expert_tp = mesh.tp
    if mesh.tp % expert_tp or mesh.tp * mesh.pp * mesh.ep > _MOST_RANKS:
        raise CheckpointError(
            f"{source.folder} was saved with {mesh} and expert_tensor_parallel_size {expert_tp}, "
            "which legacy rank folders cannot hold. Have Megatron-LM save it as torch_dist."
        )
    ranks = {folder: _rank_named(folder, mesh) for folder in folders}
    for folder, rank in ranks.items():
        if rank is None:
            source_files.damage(
                folder,
                f"{source.path(folder)} is no rank of a checkpoint saved with {mesh}. "
                "It may be left from another save: move it away.",
            )
    for rank in saving_ranks(mesh, expert_tp):
        if (folder := rank.folder(mesh)) not in ranks:
            source_files.damage(folder, absence(source.path(folder, MODEL_FILE), None))
    files = {rank: file for name, file in opened.items() if (rank := ranks[name]) is not None}
    return RankFiles(dict(sorted(files.items())), args, mesh, expert_tp)


def _rank_file(folder: str, window: Window, first: RankFile | None) -> RankFile:
    root, path = load_torch(window), window.span.file
    if not isinstance(root, dict):
        raise CheckpointError(f"{path} is not a Megatron rank file: it holds no dict.")
    numbers = {key: found[1] for key in root if (found := CHUNK_KEYS.fullmatch(str(key)))}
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


def _layout_by_contents(folders: list[str], opened: Mapping[str, RankFile]) -> tuple[Mesh, int]:
    """A lone second number counts expert ranks if all have the embedding and the last norm."""
    numbers = [numbers_in(folder) for folder in folders]
    sizes = [1 + max(column) for column in zip(*numbers, strict=False)]
    marks = (".experts.", "word_embeddings", "decoder.final_layernorm")
    if len(sizes) == 2 and all(file.has(mark) for file in opened.values() for mark in marks):
        sizes.insert(1, 1)
    tp, pp, ep = (*sizes, 1, 1)[:3]
    with_first_experts = {found[0] for found in numbers if ep == 1 or found[-1] == 0}
    return Mesh(tp=tp, pp=pp, ep=ep), len(with_first_experts) or tp


def _rank_named(folder: str, mesh: Mesh) -> Rank | None:
    tensor, *rest = numbers_in(folder)
    stage = rest[0] if rest and mesh.pp > 1 else 0
    rank = Rank(stage, rest[-1] if rest and mesh.ep > 1 else 0, tensor)
    is_inside = rank.stage < mesh.pp and rank.expert < mesh.ep and tensor < mesh.tp
    return rank if is_inside and rank.folder(mesh) == folder else None
