"""Finding the files that a layout file describes, and the rank of each."""

import re
from collections.abc import Sequence

from reshard._core.errors import CheckpointError, UsageError, some_of
from reshard._core.grouping import group_by
from reshard._formats.common.keys import TRAINER_STATE
from reshard._formats.contract import Source
from reshard._formats.ranks.advice import mesh_of
from reshard._formats.ranks.contents import Cuts
from reshard._formats.ranks.names import (
    SUFFIXES,
    RankName,
    axis_named,
    is_optimizers,
    without_numbers,
)
from reshard._formats.ranks.reading import files_by_rank, records_its_cuts
from reshard._formats.ranks.sets import RankSet, model_sets, only_set
from reshard._layout.files import LayoutFile

_NUMBERED = rf"(?!\.).*\d.*{SUFFIXES}"
_IN_NUMBERED_FOLDERS = rf"(?!\.).*\d.*/(?!\.).*{SUFFIXES}"


def described_set(source: Source, layout: LayoutFile) -> RankSet:
    """Go by the words for ranks in the names, and else by any numbers in them."""
    sets = model_sets(source)
    if source.file is not None and not sets:
        raise UsageError(f"--from-layout describes a folder of rank files. Pass {source.folder}.")
    if len(sets) == 1 and sets[0].cuts is Cuts.IN_TENSORS:
        raise records_its_cuts(sets[0])
    # The names may also count an axis that has no word, as `layer0_rank1` does.
    named = [name for ranks in sets for name in ranks.names]
    if len(sets) == 1 or (sets and len(named) != layout.grid.ranks):
        return only_set(sets)
    names = sorted(named or _numbered_files(source, layout), key=_numbers)
    return RankSet(source.folder, [RankName(name, ()) for name in names])


def _numbered_files(source: Source, layout: LayoutFile) -> list[str]:
    """Take the one series that has a file for each rank, or else all files with a number."""
    found = source.matching(_NUMBERED) or source.matching(_IN_NUMBERED_FOLDERS)
    of_model = [n for n in found if not is_optimizers(n) and not TRAINER_STATE.fullmatch(n)]
    series = group_by(of_model, without_numbers).values()
    fitting = [names for names in series if len(names) == layout.grid.ranks]
    for names in (fitting[0] if len(fitting) == 1 else of_model, found):
        if len(names) == layout.grid.ranks:
            return names
    _refuse_steps(source, found)
    listed = f": {some_of(found, 8)}" if found else ""
    raise CheckpointError(
        f"{layout.path} describes {layout.grid.ranks} ranks, but {source.folder} has "
        f"{len(found)} numbered files{listed}."
    )


def _refuse_steps(source: Source, names: Sequence[str]) -> None:
    folders = dict.fromkeys(name.rpartition("/")[0] for name in names)
    if steps := [source.path(f) for f in folders if f and model_sets(source.child(f))]:
        raise CheckpointError(
            f"{source.folder} has rank files in each of {some_of(steps, 20)}. Pass the folder of "
            "the step that you want."
        )


def _numbers(name: str) -> list[int]:
    return [int(digits[:18]) for digits in re.findall(r"[0-9]+", name)]


def files_of_each_rank(ranks: RankSet, layout: LayoutFile) -> list[list[str]]:
    """Order the files as the layout counts its ranks. Axes that both name are matched by name."""
    if not ranks.axes:
        return [[name] for name in ranks.names]
    if any(number.of for number in ranks.members[0].numbers):
        _require_all_files(ranks)
    by_position = {member.position: [member.path] for member in ranks.members}
    if len(by_position) != layout.grid.ranks or ranks.cuts is Cuts.IN_METADATA:
        by_position = files_by_rank(ranks)
    if len(by_position) != layout.grid.ranks:
        raise _other_mesh(ranks, layout)
    columns = [sorted(set(column)) for column in zip(*by_position, strict=True)]
    named = _named_columns([axis for axis, _ in ranks.axes], columns, layout)
    groups = group_by(
        by_position, lambda at: tuple(columns[c].index(at[c]) for c in named.values())
    )
    ordered = []
    for position in layout.grid.positions():
        if not (group := groups.get(tuple(position[axis] for axis in named))):
            raise _other_mesh(ranks, layout)
        ordered.append(by_position[group.pop(0)])
    return ordered


def _named_columns(
    axes: Sequence[str], columns: Sequence[Sequence[int]], layout: LayoutFile
) -> dict[str, int]:
    """Find the number in the names that counts each of the mesh's axes, where one has its size."""
    named: dict[str, int] = {}
    for axis, size in layout.grid.axes:
        same = [at for at, own in enumerate(axes) if own == axis_named(axis)]
        if len(same) == 1 and len(columns[same[0]]) == size and same[0] not in named.values():
            named[axis] = same[0]
    return named


def _require_all_files(ranks: RankSet) -> None:
    if missing := ranks.missing:
        raise CheckpointError(
            f"{ranks.folder} lacks {some_of(missing)}. Copy the files of all ranks into it."
        )


def _other_mesh(ranks: RankSet, layout: LayoutFile) -> CheckpointError:
    if ranks.cuts is Cuts.IN_METADATA and len(files_by_rank(ranks)) == 1:
        return records_its_cuts(ranks)
    missing = ranks.missing
    way_on = f"Their names give a [mesh] with {mesh_of(ranks)}."
    return CheckpointError(
        f"{layout.path} describes {layout.grid.ranks} ranks, but {ranks.folder} has "
        f"{len(ranks.members)} numbered files: {some_of(ranks.names, 8)}. "
        + (f"It lacks {some_of(missing)}." if missing else way_on)
    )


def gaps_in(ranks: RankSet) -> list[str]:
    """Warn of numbers that no file has, though the layout needs no more files."""
    if missing := ranks.missing:
        return [
            f"{ranks.folder} has no {some_of(missing)}. If a rank saved that, the result lacks it."
        ]
    size = max((own.size or 0 for own in ranks.glance.stated), default=0) if ranks.glance else 0
    warning = (
        f"{ranks.names[0]} is of a run with {size} ranks, but {ranks.folder} has the files of "
        f"{len(ranks.members)}. If the others saved files too, the result lacks them."
    )
    return [warning] if size > len(ranks.members) else []
