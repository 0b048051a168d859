"""The file in which a trainer saves all but its modules and optimizers: Lightning's `meta.pt`."""

from dataclasses import replace

from reshard._containers.torch_load import load_torch
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._core.output import OutputFile
from reshard._edits.selection import Selection
from reshard._formats.common.trees import flatten, top_key, tree_of
from reshard._formats.contract import Target
from reshard._formats.registry import format_of
from reshard._storage import files
from reshard._storage.reader import Reader


def with_side_state(
    checkpoint: Checkpoint, reader: Reader, is_required: bool = False
) -> Checkpoint:
    """Add what the file holds as other values. Unless it `is_required`, damage is a warning."""
    name = _file_of(checkpoint)
    if name is None or name in checkpoint.source.files:
        return checkpoint
    path = files.join(checkpoint.folder, name)
    checkpoint = checkpoint.with_source(
        files={**checkpoint.source.files, name: files.file_size(path)}
    )
    try:
        root = load_torch(reader.open(path))
        if not isinstance(root, dict):
            raise CheckpointError(f"{path} holds no dict.")
        items, containers = flatten(root, name)
    except CheckpointError as error:
        if is_required:
            raise CheckpointError(f"{error} {WEIGHTS_ALONE}") from error
        return checkpoint.warn(f"{error} Its values are left out.")
    taken = {top_key(checkpoint, entry) for entry in checkpoint.entries.values()}
    entries, repeated = dict(checkpoint.entries), {}
    for place, content, shards in items:
        label = f"{name}/{place.key}"
        if place.path and place.path[0] in taken:
            repeated[label] = "the sharded state has the same key"
        else:
            own = label if place.key in entries else place.key
            entries[own] = Entry(own, Kind.OTHER, content, shards, place)
    kinds = {path: empty for path, empty in containers.items() if path and path[0] not in taken}
    nesting = checkpoint.nesting._replace(empty_containers=kinds)
    return replace(checkpoint, entries=entries, nesting=nesting).without(repeated)


def with_side_state_file(
    result: Checkpoint, source: Checkpoint, target: Target, selection: Selection
) -> tuple[Checkpoint, list[OutputFile]]:
    """Put the values that --like has no key for in such a file, if the template has one."""
    name = target.like and format_of(target.like) is target.format and _file_of(target.like)
    if not name or target.has_format_of(source):
        return result, []
    sharded = {top_key(source, e) for e in source.entries.values() if e.kind is not Kind.OTHER}
    values = [
        entry
        for entry in source.of_kind(Kind.OTHER)
        if entry.name in result.log.dropped and top_key(source, entry) not in sharded
        if not selection.excludes(entry.name)
    ]
    saved = {entry.name for entry in values}
    dropped = {own: why for own, why in result.log.dropped.items() if own not in saved}
    from reshard._containers.torch_save import torch_file

    file = torch_file(name, tree_of(values, source.nesting, target.reader))
    return replace(result, log=result.log._replace(dropped=dropped)), [file]


def _file_of(checkpoint: Checkpoint) -> str | None:
    name = format_of(checkpoint).side_state
    is_there = name and files.file_size(files.join(checkpoint.folder, name)) is not None
    return name if is_there else None
