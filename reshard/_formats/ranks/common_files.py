"""The files beside the ranks' own, with the tensors that were saved once for all of them."""

import re
from collections.abc import Iterator
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import CheckpointError, some_of
from reshard._formats.common.keys import EMA, TRAINER_STATE
from reshard._formats.common.rank_files import look_alike
from reshard._formats.common.single_files import read_tree_file
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.ranks.contents import glance_at
from reshard._formats.ranks.names import FILES, is_optimizers, rank_name
from reshard._formats.ranks.sets import RankSet, rank_sets
from reshard._storage import files

_COMMON = re.compile(r"common|shared|replicated", re.IGNORECASE)
_TRAINERS = re.compile(r"(training_)?args\..*")
_COUNTER = re.compile(r"(global_)?(steps?|epoch|iteration)")


def with_common_files(joined: Checkpoint, source_files: SourceFiles, ranks: RankSet) -> Checkpoint:
    """Add what the other files have and the ranks lack. A whole model beside them is left out."""
    source = source_files.source
    for name in _other_files(source, ranks):
        glance, is_common = glance_at(source.path(name)), _COMMON.search(name)
        if glance is not None and not (glance.has_weights or is_common):
            continue
        # Until it is known to be a part, the file does not count among the checkpoint's.
        other = read_tree_file(SourceFiles(replace(source, file=name)), name)
        added = [_as_common(e) for e in other.entries.values() if e.name not in joined.entries]
        differing = list(_differing(joined, other, source))
        new_weights = [entry.name for entry in added if entry.kind is Kind.WEIGHT]
        if differing and new_weights:
            raise CheckpointError(
                f"{source.path(name)} has {some_of(new_weights)}, which the ranks lack, but also "
                f"its own {some_of(differing)}. If it is no part of this checkpoint, move it away."
            )
        if differing or _is_renamed_copy(joined, other) or not (new_weights or is_common):
            joined = joined.warn(f"{name} is left out, since the ranks have all its weights.")
            continue
        source_files.index(name)
        joined = joined.with_source(files=source_files.sizes)
        joined = joined.with_entries([*joined.entries.values(), *added])
        joined = joined.note(f"Taking {name} as the file that all ranks share")
    return joined


def _is_renamed_copy(joined: Checkpoint, other: Checkpoint) -> bool:
    own, others = (sorted(side.weight_shapes().values()) for side in (joined, other))
    return own == others and len(own) > 2


def _other_files(source: Source, ranks: RankSet) -> Iterator[str]:
    sets = rank_sets(replace(source, file=None))
    taken = {name for other in (ranks, *sets) for name in other.names}
    linked = set(map(files.resolved, map(source.path, ranks.names)))
    names = [name for name in source.matching(FILES) if name not in taken]
    if sum(other.is_model for other in sets) > 1:
        names = [name for name in names if ranks.belongs_with(name) and rank_name(name) is None]
    for name in filter(_may_be_of_model, names):
        if files.resolved(source.path(name)) not in linked:
            yield name


def _may_be_of_model(name: str) -> bool:
    is_state = is_optimizers(name) or TRAINER_STATE.fullmatch(name) or _TRAINERS.fullmatch(name)
    return bool(_COMMON.search(name)) or not (is_state or EMA.fullmatch(name.partition(".")[0]))


def _as_common(entry: Entry) -> Entry:
    """Put a weight in the ranks' container. A file with no container has its step among them."""
    if entry.kind is not Kind.WEIGHT:
        return entry
    is_state = "." not in entry.name and TRAINER_STATE.fullmatch(entry.name)
    if is_state or _COUNTER.fullmatch(entry.name):
        return entry._replace(kind=Kind.OTHER)
    return entry._replace(place=None)


def _differing(joined: Checkpoint, other: Checkpoint, source: Source) -> Iterator[str]:
    """Yield the weights that both have, unless they are copies of what each rank has whole."""
    for weight in map(_as_common, other.of_kind(Kind.WEIGHT)):
        own = joined.entries.get(weight.name)
        if own is not None and own.is_tensor and weight.kind is Kind.WEIGHT:
            is_whole = all(shard.box == own.tensor.box for shard in own.shards)
            if not (is_whole and look_alike(own.tensor, weight.tensor, source.reader)):
                yield weight.name
