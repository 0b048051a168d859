"""Plain `torch.save` files: one with everything, or one for each rank."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from reshard._containers.torch_load import is_torch_file
from reshard._core.checkpoint import Checkpoint, Entry, Nesting
from reshard._core.deferring import deferred
from reshard._core.errors import ConversionError
from reshard._core.output import OutputFile
from reshard._formats import lightning
from reshard._formats.common.remarks import append_remarks
from reshard._formats.common.single_files import WHOLE_TORCH_FILE, first_bytes
from reshard._formats.common.trees import nest_like_trainer, tree_of, under_flat_keys
from reshard._formats.contract import ANY_LAYOUT, Format, Source, Target, Written
from reshard._formats.registry import format_of
from reshard._formats.torch_framework import TORCH
from reshard._layout.blocks import local_entries

_SUFFIXES = (".pt", ".pth", ".bin")
_RANKS = r"rank_\d{5}\.pt"
_TREE = "tree"
"""The trait of a result whose entries `_fit` has left in their trainer's places."""


def detect(source: Source) -> bool:
    from reshard._formats.ranks.sets import model_sets

    if source.file is None:
        return source.names(_RANKS) or source.layout_file is not None or bool(model_sets(source))
    return source.file.endswith(_SUFFIXES) or is_torch_file(first_bytes(source))


def saves(source: Source) -> Iterator[Collection[str]]:
    """Yield the rank files if they are an unbroken series from rank 0, as they have no index."""
    names = source.matching(_RANKS)
    if names == [_rank_file(rank) for rank in range(len(names))] and all(
        is_torch_file(first_bytes(replace(source, file=name))) for name in names
    ):
        yield names


def _rank_file(rank: int) -> str:
    return f"rank_{rank:05d}.pt"


def takes_trainers_tree(source: Checkpoint, target: Target) -> bool:
    """Whether a job makes one file of a sharded checkpoint, for its own trainer to load."""
    has_tree = format_of(source).has_trainers_tree
    is_one_file = target.format.write is write and target.has_one_rank and not target.merging
    return is_one_file and has_tree is not None and has_tree(source)


def _fit(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    if not takes_trainers_tree(source, target):
        return checkpoint
    if format_of(source).framework is not TORCH:
        checkpoint = lightning.from_engine(checkpoint, source, target)
    elif any(entry.place and entry.place.path is None for entry in source.entries.values()):
        checkpoint = under_flat_keys(checkpoint)
    if lightning.is_lightnings(source):
        checkpoint = lightning.as_one_file(checkpoint)
    return checkpoint.with_traits(**{_TREE: "trainer"})


def write(checkpoint: Checkpoint, target: Target) -> Written:
    from reshard._formats.common.extra_state import as_state_dict

    placed = checkpoint
    if not target.keeps_containers(checkpoint) and _TREE not in checkpoint.log.traits:
        placed = as_state_dict(checkpoint) or nest_like_trainer(checkpoint)
    if target.layout.ranks == 1:
        name, entries = target.file or _name_in_folder(checkpoint, target), placed.entries.values()
        return Written([_file(name, entries, placed.nesting, target)], checkpoint)
    if target.file is not None:
        raise ConversionError(f"One file cannot hold {target.layout.ranks} ranks. Name a folder.")
    values = [entry for entry in placed.entries.values() if not entry.is_tensor]
    files = []
    for rank, local in enumerate(local_entries(placed.tensors(), target.layout)):
        files.append(_file(_rank_file(rank), [*local, *values], placed.nesting, target))
    return Written(files, checkpoint)


def _name_in_folder(checkpoint: Checkpoint, target: Target) -> str:
    """Keep the name of a file that a library may load from a folder with its settings."""
    source, model = checkpoint.source, checkpoint.model
    if not (source.model_file and source.owns_folder and target.has_format_of(checkpoint)):
        return WHOLE_TORCH_FILE
    # litgpt, for one, keeps transformers' config.json beside its own settings.
    has_yaml = Source(source.folder, target.reader).names(r".*config\.ya?ml")
    is_kept = (model.is_of_other_library or has_yaml) and model.given_naming is None
    return source.model_file if is_kept else WHOLE_TORCH_FILE


def _file(name: str, entries: Iterable[Entry], nesting: Nesting, target: Target) -> OutputFile:
    from reshard._containers.torch_save import torch_file

    file = torch_file(name, tree_of(entries, nesting, target.reader), commits=True)
    return append_remarks(file, target.remarks)


FORMAT = Format(
    "torch",
    TORCH,
    detect,
    deferred("reshard._formats.ranks.described:read_plain_files"),
    write,
    index_files=[r"model\.pt", _RANKS],
    consumers=["torch"],
    suffixes=_SUFFIXES,
    suffixes_if_asked=(".ckpt",),
    fit_to_trainer=_fit,
    saves=saves,
    is_plain=True,
    holds_live_model=True,
    needs_layout_file=True,
    axes=ANY_LAYOUT,
)
