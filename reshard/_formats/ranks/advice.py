"""What to say of rank files that record no cuts, and of one rank's file that stands alone."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError, some_of
from reshard._formats.contract import Source
from reshard._formats.ranks.contents import Cuts, glance_at, stated_ranks, whole_numbers
from reshard._formats.ranks.names import (
    ADAPTER,
    FILES,
    WITHIN_RANK,
    Number,
    RankName,
    is_common,
    rank_name,
    readings_as_rank,
)
from reshard._formats.ranks.sets import RankSet, model_sets, sets_by_name, sets_in
from reshard._storage import files

_MOST_OPENED = 4


def undescribed(ranks: RankSet, source: Source) -> CheckpointError:
    """Refuse a set that only a layout file can put together."""
    start = (
        f"The {len(ranks.members)} files {ranks.pattern} in {ranks.folder} are the ranks of one "
        "checkpoint"
    )
    if ranks.glance and (found := ranks.glance.placeholders):
        return CheckpointError(f"{start}. {ranks.names[0]} has {found.finding}. {found.remedy}")
    missing = ranks.missing
    lacking = f" Their numbers leave out {some_of(missing)}." if missing else ""
    return CheckpointError(
        f"{start}, and do not record how their tensors were cut.{lacking} Describe that with "
        f"--from-layout FILE, whose [mesh] has {mesh_of(ranks)}. Tensors that FILE does not list "
        f"must be the same on all ranks.{_if_merged_before(ranks, source)}"
    )


def _if_merged_before(ranks: RankSet, source: Source) -> str:
    names = (n for n in source.matching(FILES) if n not in ranks.names and rank_name(n) is None)
    own = ranks.glance.shapes if ranks.glance else {}
    for path in map(source.path, islice(names, _MOST_OPENED if own else 0)):
        if (glance := glance_at(path)) and own.keys() <= glance.shapes.keys():
            return f" If {path} is their merge, pass that instead."
    return ""


def refuse_rank_folders(folder: str, paths: Iterable[str]) -> None:
    """Refuse checkpoints of any format that lie in a folder for each rank."""
    inner = (path.removeprefix(folder).strip("/") for path in paths)
    for ranks in sets_by_name(folder, filter(_is_rank_folder, inner)):
        raise CheckpointError(
            f"The folders {ranks.pattern} in {folder} are the ranks of one checkpoint. Merge each "
            f"into a file of a new folder, such as NEW/{files.basename(ranks.names[0])}.pt, and "
            "pass that folder with --from-layout."
        )


def if_they_are_ranks(paths: Sequence[str]) -> str:
    """Give the other way on for rivals that are one series from 0, with no word for it."""
    for name in readings_as_rank(min(paths)):
        if set(paths) == {name.at([rank]) for rank in range(len(paths))}:
            return " If they are the files of one model's ranks, pass --from-layout."
    return ""


def mesh_of(ranks: RankSet) -> str:
    """Spell the mesh that the names show."""
    axes = [(axis, len(values)) for axis, values in ranks.axes if len(values) > 1]
    if len(axes) > 1 and (axes[-1][0] == "part" or _are_joined_within(ranks, axes)):
        axes.pop()
    if len({axis for axis, _ in axes}) < max(len(axes), 1):
        return f"{len(ranks.members)} ranks"
    return " and ".join(f"{axis} = {size}" for axis, size in axes)


def _are_joined_within(ranks: RankSet, axes: list[tuple[str, int]]) -> bool:
    """Whether the last axis counts FSDP's shards, or the files of a stage as ColossalAI does."""
    counts_files = ranks.cuts is Cuts.IN_METADATA or ranks.axes[-1][1][0] == 1
    return axes[-1][0] in WITHIN_RANK and counts_files


def check_one_rank(checkpoint: Checkpoint, source: Source, is_plain: bool) -> Checkpoint:
    """Warn if a model that was read from plain files may be only what one rank had."""
    if source.file is not None and (ranks_read := checkpoint.source.ranks) > 1:
        is_data = source.names(FILES) and bool(model_sets(source))
        warning = f"{source.file} is only one rank's file, so those of all {ranks_read} are read."
        return checkpoint.warn(warning) if is_data else checkpoint
    if not (is_plain or source.file) or source.layout_file or checkpoint.source.ranks > 1:
        return checkpoint
    if source.file is None:
        checkpoint = _check_for_common_file(checkpoint, source)
    reason = _why_partial(checkpoint, source)
    return checkpoint.warn(reason) if reason else checkpoint


def _why_partial(checkpoint: Checkpoint, source: Source) -> str | None:
    path = source.path(source.file or "")
    if ranks := _set_around(source):
        return (
            f"{path} is only one rank of {len(ranks.members)} ({ranks.pattern}), so it may be a "
            f"part of the model. For all of it, pass {ranks.folder} with --from-layout."
        )
    if ranks := _set_sharing(source):
        return (
            f"{path} may have only what the ranks {ranks.pattern} share. For all of the model, "
            f"pass {ranks.folder} with --from-layout."
        )
    if sign := _sign_of_rank(checkpoint, source):
        return (
            f"{path} is one rank's by {sign}, so it may be a part of the model. If other ranks "
            "saved files too, put them all in one folder, and pass that with --from-layout."
        )
    return None


def _check_for_common_file(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Refuse model.safetensors if the ranks beside it have weights that it lacks."""
    for ranks in model_sets(source):
        if ranks.glance and ranks.glance.shapes.keys() - checkpoint.entries.keys():
            is_described = checkpoint.config and "model_type" in checkpoint.config.values
            if not is_described and (rank_name(ranks.names[0]) or ranks.glance.place):
                raise undescribed(ranks, source)
            # The config shows whether the file is a whole model, of which the ranks are an export.
            return checkpoint.warn(
                f"The rank files {ranks.pattern} in {ranks.folder} are left out. --from-layout "
                "takes them."
            )
    return checkpoint


def _set_around(source: Source) -> RankSet | None:
    if source.file and re.search(r"\d", source.file) and (own := model_sets(source)):
        return own[0]
    folder = files.absolute(source.folder)
    if rank_name(files.basename(folder)) is None:
        return None
    inside = f"{files.basename(folder)}/"
    found = (r for r in sets_in(files.parent(folder)) if _is_rank_folder(folder) and r.is_model)
    return next((r for r in found if any(name.startswith(inside) for name in r.names)), None)


def _set_sharing(source: Source) -> RankSet | None:
    """Find the ranks whose common file SRC is."""
    if source.file is None or not is_common(source.file):
        return None
    sets = sets_in(source.folder)
    return next((r for r in sets if r.is_model and r.belongs_with(source.file)), None)


def _is_rank_folder(folder: str) -> bool:
    """Whether its name is a rank and no more. A run may well be called `run_tp2_gpu0`."""
    name = rank_name(files.basename(folder))
    if name is None:
        return False
    words = set(re.findall(r"[a-z]+", name.pattern.lower())) - {"model", "ckpt", "checkpoint"}
    return len(words - {"rank", "of", "local", "global", "step"}) <= sum(
        number.axis != "rank" for number in name.numbers
    )


def _sign_of_rank(checkpoint: Checkpoint, source: Source) -> str | None:
    numbers = whole_numbers(checkpoint.entries.values(), checkpoint.source.header)
    if stated := next((own for own in stated_ranks(numbers) if own.size), None):
        return f"its content ({stated.key} {stated.rank} of {stated.size})"
    mapping = checkpoint.config.values.get("mapping") if checkpoint.config else None
    if isinstance(mapping, dict) and mapping.get("world_size") == 1:  # TensorRT-LLM's.
        return None
    if source.file and _shows_rank(rank_name(source.file), checkpoint):
        return "its name"
    folder = files.absolute(source.folder)
    name = rank_name(files.basename(folder)) if _is_rank_folder(folder) else None
    # Users call a folder `tp2` for the layout that it has.
    if name and not all(n.may_be_size for n in name.numbers) and _shows_rank(name, checkpoint):
        return "the name of its folder"
    return None


def _shows_rank(name: RankName | None, checkpoint: Checkpoint) -> bool:
    if name is None:
        return False
    is_adapter = any(map(ADAPTER.search, (name.path, *checkpoint.entries)))
    return any(_counts_ranks(number, is_adapter) for number in name.numbers)


def _counts_ranks(number: Number, is_adapter: bool) -> bool:
    is_position = number.value == 0 or number.is_padded or bool(number.of)
    if not number.is_sure:  # With a total, a shard is one of an index's parts.
        return number.axis == "shard" and is_position and not number.of
    return number.of != 1 and (is_position or not (is_adapter and number.axis == "rank"))
