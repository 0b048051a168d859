"""Reading plain rank files: one alone, those of one rank, or all that record their cuts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from reshard._containers.torch_load import load_torch
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import CheckpointError, some_of
from reshard._core.grouping import group_by
from reshard._formats.common.single_files import load_tree, tree_checkpoint
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.ranks.advice import undescribed
from reshard._formats.ranks.contents import Cuts, is_reference, shard_metadata_in
from reshard._formats.ranks.flat_shards import read_flat_shards
from reshard._formats.ranks.names import WITHIN_RANK, RankName, is_optimizers
from reshard._formats.ranks.sets import RankSet, model_sets, only_set, state_beside


def read_folder(source: Source) -> Checkpoint:
    sets = model_sets(source)
    if not sets:
        raise CheckpointError(
            f"The rank files in {source.folder} do not record how their tensors were cut. "
            "Describe that with --from-layout."
        )
    return _read_set(source, only_set(sets))


def read_file(source: Source, file: str) -> Checkpoint:
    """Read one file or, if it has only flat shards and says so, those of all its ranks."""
    source_files = SourceFiles(source)
    root = _load(source_files, file)
    if shard_metadata_in(root) is None:
        return tree_checkpoint(source_files, file, root)
    if not (sets := model_sets(source)):
        return read_flat_shards(source_files, [file]).with_source(owns_folder=False)
    return _read_set(source, sets[0])


def _read_set(source: Source, ranks: RankSet) -> Checkpoint:
    if ranks.cuts is Cuts.IN_TENSORS:
        raise records_its_cuts(ranks)
    if ranks.cuts is Cuts.UNRECORDED or len(files_by_rank(ranks)) > 1:
        raise undescribed(ranks, source)
    checkpoint = read_flat_shards(SourceFiles(source), ranks.names)
    return with_state_unread(checkpoint, state_beside(source, ranks))


def records_its_cuts(ranks: RankSet) -> CheckpointError:
    return CheckpointError(
        f"The files {ranks.pattern} in {ranks.folder} record their own cuts. Leave out --from and "
        "--from-layout."
    )


def files_by_rank(ranks: RankSet) -> dict[tuple[int, ...], list[str]]:
    """Group the files that make one state dict: FSDP's shards, or the parts of a large rank."""
    inner = WITHIN_RANK if ranks.cuts is Cuts.UNRECORDED else (*WITHIN_RANK, "rank", "dp", "fsdp")

    def outer_position(name: RankName) -> tuple[int, ...]:
        return tuple(0 if number.axis in inner else number.value for number in name.numbers)

    groups = group_by(ranks.members, outer_position)
    return {position: [name.path for name in names] for position, names in groups.items()}


def with_state_unread(checkpoint: Checkpoint, state: Iterable[RankSet]) -> Checkpoint:
    """Record the files of the ranks' optimizers, RNGs and the like, which no reader joins."""
    sets = list(state)
    optimizers = [f"in {ranks.pattern}" for ranks in sets if is_optimizers(ranks.pattern)]
    return checkpoint.with_source(
        trainer_files=[*checkpoint.source.trainer_files, *(n for r in sets for n in r.names)],
        unread_state=checkpoint.source.unread_state or next(iter(optimizers), ""),
    )


def read_rank(source_files: SourceFiles, names: Sequence[str], cuts: Cuts) -> Checkpoint:
    """Read the state dict of one rank of a layout, which may lie in several files."""
    if cuts is Cuts.IN_METADATA:
        return read_flat_shards(source_files, names)
    first, *others = (tree_checkpoint(source_files, n, _load(source_files, n)) for n in names)
    entries: dict[str, Entry] = dict(first.entries)
    for name, part in zip(names[1:], others, strict=True):
        if twice := [w.name for w in part.of_kind(Kind.WEIGHT) if w.name in entries]:
            raise CheckpointError(
                f"{source_files.source.path(name)} and {names[0]} both have {some_of(twice)}, so "
                "they are the files of different ranks. Add their axis to the layout's [mesh]."
            )
        entries = {**part.entries, **entries}
    return replace(first, entries=entries)


def _load(source_files: SourceFiles, name: str) -> Any:
    """Load a file, with the tensors that torch_xla's `serialization.save` keeps in a file each."""
    root = load_tree(source_files.index(name))
    pending, seen = [root], set[int]()
    while pending:
        container = pending.pop()
        if not isinstance(container, dict) or id(container) in seen:
            continue
        seen.add(id(container))
        for key, value in container.items():
            if is_reference(value):
                file = f"{name}.tensors/tensor_{value.fields.get('tid')!s:.20}.pt"
                container[key] = load_torch(source_files.index(file))
        pending += container.values()
    return root
