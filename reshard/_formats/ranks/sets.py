"""Grouping a folder's files into the ranks of each checkpoint."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod

from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError, Error, some_of
from reshard._core.grouping import group_by
from reshard._core.job_caches import job_cache
from reshard._formats.common.keys import PARAMETER, TRAINER_STATE
from reshard._formats.common.libraries import library_of
from reshard._formats.common.parts import is_index, is_part
from reshard._formats.contract import Source
from reshard._formats.ranks.contents import Cuts, Glance, glance_at
from reshard._formats.ranks.names import (
    ADAPTER,
    FILES,
    WITHIN_RANK,
    Number,
    RankName,
    is_optimizers,
    rank_name,
    readings_as_rank,
    without_numbers,
)
from reshard._formats.ranks.series import in_stated_order, may_be_of_one_run, shows_ranks
from reshard._layout.limits import MOST_RANKS
from reshard._storage import files
from reshard._storage.reader import Reader

_OTHER_RANKS = Regex(rf"{ADAPTER.pattern}|svd|low.?rank|(best|top)[-_.]?rank", re.IGNORECASE)
_BY_PRODUCTS = Regex(
    r"(?<![a-z])(ema|feat(ure)?s|activations|pred(iction)?s|logits|results|cache|queue|grads)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_UNNUMBERED = r"(?!\.)\D*\.(pt|pth|ckpt)"
_UNUSUAL = r"(?!\.)([^.]*\d[^.]*|.*\.(pkl|pickle|tar|model|state|[^.]*\d))"
_MOST_TRIED = 3


@dataclass(frozen=True)
class RankSet:
    """The files that the ranks of one run saved together, in the order of their numbers."""

    folder: str
    members: Sequence[RankName]

    @property
    def names(self) -> list[str]:
        return [member.path for member in self.members]

    @property
    def pattern(self) -> str:
        return self.members[0].pattern if self.members[0].numbers else some_of(self.names)

    @property
    def axes(self) -> list[tuple[str, list[int]]]:
        """Each axis of the names, with the numbers that the files have on it."""
        columns = zip(*(member.position for member in self.members), strict=True)
        return [
            (number.axis, sorted(set(column)))
            for number, column in zip(self.members[0].numbers, columns, strict=True)
        ]

    @cached_property
    def glance(self) -> Glance | None:
        """That of the first file that can be read."""
        glances = (glance_at(files.join(self.folder, name)) for name in self.names[:_MOST_TRIED])
        return next(filter(None, glances), None)

    @property
    def cuts(self) -> Cuts:
        return self.glance.cuts if self.glance else Cuts.UNRECORDED

    @cached_property
    def is_model(self) -> bool:
        """Whether it has weights, and not the ranks' optimizer, RNG or data loader."""
        if is_optimizers(self.pattern):
            return False
        if TRAINER_STATE.fullmatch(self.pattern) or _BY_PRODUCTS.search(self.pattern):
            return any(map(PARAMETER.fullmatch, self.glance.shapes if self.glance else ())) or (
                self.cuts is not Cuts.UNRECORDED
            )
        if self.glance is None or self.glance.has_weights:
            return True
        last = glance_at(files.join(self.folder, self.names[-1]))  # A stage may have none.
        return last is None or last.has_weights

    def expected_names(self, partner: "RankSet | None" = None) -> list[str]:
        """List the names of all ranks, with those that its numbers or a partner's show missing."""
        first = self.members[0]
        axes = partner.axes if partner and len(partner.axes) == len(self.axes) else self.axes
        spans = [
            _span(number, values) for number, (_, values) in zip(first.numbers, axes, strict=True)
        ]
        if not spans or prod(map(len, spans)) > MOST_RANKS:
            return self.names
        positions: Iterable[tuple[int, ...]] = product(*spans)
        if len(spans) > 1 and first.numbers[-1].axis in WITHIN_RANK and not first.numbers[-1].of:
            # Each rank has as many files as it needs.
            lasts = {member.position[:-1]: member.position[-1] for member in self.members}
            positions = (at for at in positions if at[-1] <= lasts.get(at[:-1], spans[-1].start))
        present = {member.position: member.path for member in self.members}
        return [present.get(position) or first.at(position) for position in positions]

    @property
    def missing(self) -> list[str]:
        present = set(self.names)
        return [name for name in self.expected_names() if name not in present]

    def belongs_with(self, name: str) -> bool:
        """Whether another file may be of the same step, going by the numbers in its name."""
        other = rank_name(name)
        return _digits(other.pattern if other else name) <= _digits(self.pattern)


def _digits(text: str) -> set[str]:
    return {digits.lstrip("0") for digits in re.findall(r"(?<!of[-_])(?<!\d)\d+", text)}


def _span(number: Number, values: Sequence[int]) -> range:
    if len(values) == 1 and not number.of:
        return range(values[0], values[0] + 1)
    ends_at_size = number.of is not None and values[-1] == number.of
    may_count_from_one = number.axis in ("pp", *WITHIN_RANK) and number.stop - number.start == 5
    start = int(values[0] > 0 and (ends_at_size or may_count_from_one or not number.is_sure))
    return range(start, max(values[-1] + 1, start + (number.of or 0)))


def rank_sets(source: Source) -> list[RankSet]:
    """List the sets of a folder: the model's, and those of whatever else each rank saves.

    If SRC is a file, only series like its own are looked into.
    """
    names = source.matching(f"{FILES}|{_UNUSUAL}")
    named = sets_by_name(source.folder, [*names, *_in_rank_folders(source)])
    found = list(filter(_are_containers, named))
    if any(map(is_index, source.listing)):  # It says how plain files beside it belong together.
        return [r for r in found if not r.is_model or r.cuts is not Cuts.UNRECORDED]
    taken = {name for ranks in found for name in ranks.names}
    rest = [name for name in names if name not in taken and _is_like(name, source.file)]
    return [*found, *_sets_by_content(source.folder, rest), *_unnumbered_set(source)]


def _is_like(name: str, file: str | None) -> bool:
    return file is None or without_numbers(name) == without_numbers(file)


def _in_rank_folders(source: Source) -> Iterator[str]:
    for name, found in source.listing.items():
        if found.is_folder and rank_name(name) and files.may_list(source.path(name)):
            yield from (f"{name}/{file}" for file in source.child(name).matching(FILES))


def _are_containers(ranks: RankSet) -> bool:
    """Tell them from the ranks' logs. With a usual suffix, they count even if they are damaged."""
    return bool(re.fullmatch(FILES, ranks.names[0]) or ranks.glance)


def model_sets(source: Source) -> list[RankSet]:
    """List the sets with weights in a folder or, if SRC is a file, the one that has it."""
    if source.file is not None:
        around = sets_in(source.folder, without_numbers(source.file))
        return [ranks for ranks in around if source.file in ranks.names and ranks.is_model]
    # Composer links `latest-rank0.pt` to the last step's file, and so for each rank.
    by_target: dict[str, RankSet] = {}
    for ranks in filter(lambda ranks: ranks.is_model, rank_sets(source)):
        first = source.path(ranks.names[0])
        if files.link_target(first) is None or files.resolved(first) not in by_target:
            by_target[files.resolved(first)] = ranks
    return list(by_target.values())


@job_cache(16)
def sets_in(folder: str, like: str | None = None) -> list[RankSet]:
    """List the sets in a folder that the user did not name, and may have no right to list."""
    try:
        return rank_sets(Source(folder, Reader(), like))
    except Error:
        return []


def only_set(sets: Sequence[RankSet]) -> RankSet:
    """Refuse a folder with the ranks of several checkpoints."""
    if len(sets) > 1:
        first = sets[0]
        layout = " with --from-layout" if first.cuts is Cuts.UNRECORDED else ""
        raise CheckpointError(
            f"{first.folder} has the rank files of {len(sets)} checkpoints: "
            f"{some_of((ranks.pattern for ranks in sets), 20)}. To read all ranks of one, pass its "
            f"first file{layout}, such as {files.join(first.folder, first.names[0])}."
        )
    return sets[0]


def state_beside(source: Source, model: RankSet) -> list[RankSet]:
    """List the other sets of the model's save, such as its optimizer's."""
    sets = rank_sets(replace(source, file=None))
    is_alone = sum(ranks.is_model for ranks in sets) == 1
    others = (r for r in sets if not r.is_model and r.names[0] not in model.names)
    return [ranks for ranks in others if is_alone or model.belongs_with(ranks.names[0])]


def without_rank_state(source: Source, names: Iterable[str]) -> list[str]:
    """Leave out what each rank saves beside the model, of which no file is a checkpoint."""
    state = {name for ranks in rank_sets(source) if not ranks.is_model for name in ranks.names}
    return [name for name in names if name not in state]


def sets_by_name(folder: str, paths: Iterable[str]) -> Iterator[RankSet]:
    for members in group_by(filter(None, map(rank_name, paths)), lambda n: n.pattern).values():
        ranks = RankSet(folder, sorted(members, key=lambda name: name.position))
        if _are_ranks(ranks) and not _are_parts(ranks):
            yield ranks


def _are_parts(ranks: RankSet) -> bool:
    """Whether files such as `shard-1-of-2` share out whole tensors, as an index's parts do."""
    is_of_library = len(ranks.axes) == 1 and library_of(ranks.names[0]) is not None
    may_count_parts = is_of_library or all(axis in WITHIN_RANK for axis, _ in ranks.axes)
    if not may_count_parts or not is_part(ranks.names[0]):
        return False
    one, other = (glance_at(files.join(ranks.folder, name)) for name in ranks.names[:2])
    return not (one and other) or (one.place is None and not one.shapes.keys() & other.shapes)


def _are_ranks(ranks: RankSet) -> bool:
    """Whether the numbers that differ count ranks. Sizes never start at 0."""
    for column in zip(*(member.numbers for member in ranks.members), strict=True):
        values = {number.value for number in column}
        is_axis = len(values) > 1 and column[0].axis != "part"
        if is_axis and (0 in values or not _may_be_sizes(column, ranks)):
            return True
    return False


def _may_be_sizes(column: Sequence[Number], ranks: RankSet) -> bool:
    are_round = all(number.may_be_size for number in column)
    if column[0].of or column[0].axis != "rank":
        return are_round
    if _OTHER_RANKS.search(ranks.pattern):
        return True
    one, other = (glance_at(files.join(ranks.folder, name)) for name in ranks.names[:2])
    if one and other and any(map(ADAPTER.search, one.shapes)):
        return are_round or one.shapes != other.shapes
    return are_round and {number.value for number in column} != {1, 2}


def _sets_by_content(folder: str, names: Sequence[str]) -> Iterator[RankSet]:
    """Find the series whose names have only a number, and whose files show different ranks."""
    readings = (name for path in names for name in readings_as_rank(path))
    series = group_by(readings, lambda name: name.pattern).values()
    taken: set[str] = set()
    for members in sorted(series, key=lambda members: -members[0].numbers[0].start):
        ranks = RankSet(folder, sorted(members, key=lambda name: name.position))
        first = ranks.members[0]
        counts_parts = first.position == (1,) and is_part(first.path)
        if len(members) < 2 or first.position > (1,) or counts_parts or first.path in taken:
            continue
        if TRAINER_STATE.fullmatch(first.path) or not shows_ranks(folder, ranks.members):
            continue
        taken.update(ranks.names)
        yield RankSet(folder, in_stated_order(folder, ranks.members))


def _unnumbered_set(source: Source) -> Iterator[RankSet]:
    """Find files whose names have no number at all, if each records another rank."""
    if source.file is not None and not re.fullmatch(_UNNUMBERED, source.file):
        return
    names = [name for name in source.matching(_UNNUMBERED) if not is_optimizers(name)]
    names = [name for name in names if not TRAINER_STATE.fullmatch(name)]
    glances = []
    for name in names if len(names) > 1 else ():
        glance = glance_at(source.path(name))
        if glance is None or not _records_its_rank(glance):
            return
        glances.append(glance)
    places = {glance.place for glance in glances}
    if len(places) == len(names) > 1 and may_be_of_one_run(*glances[:2]):
        members = [RankName(name, ()) for name in names]
        yield RankSet(source.folder, in_stated_order(source.folder, members))


def _records_its_rank(glance: Glance) -> bool:
    return glance.cuts is not Cuts.UNRECORDED or any(stated.size for stated in glance.stated)
