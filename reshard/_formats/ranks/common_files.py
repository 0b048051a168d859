"""The files beside the ranks' own, with the tensors that were saved once for all of them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError, some_of
from reshard._formats.common.keys import EMA, TRAINER_STATE
from reshard._formats.common.rank_files import look_alike
from reshard._formats.common.single_files import read_tree_file
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.ranks.contents import first_values, glance_at
from reshard._formats.ranks.names import (
    ADAPTER,
    COMMON_FILES,
    FILES,
    is_common,
    is_optimizers,
    rank_name,
)
from reshard._formats.ranks.sets import RankSet, rank_sets
from reshard._layout.files import LayoutFile
from reshard._storage import files
from reshard._storage.reader import Reader

_TRAINERS = Regex(r"(training_)?args\..*")
_COUNTER = Regex(r"(global_)?(steps?|epoch|iteration)")
_STACK = Regex(r".*?(?=\.\d+\.)")
_PLAIN_WORDS = frozenset(
    re.findall(
        r"\w+",
        "model pytorch weights params state states dict checkpoint ckpt main master global meta "
        "base dense rest extra extras other misc embed embedding embeddings",
    )
)
"""A name made of these does not speak of another model."""


def with_common_files(
    joined: Checkpoint, source_files: SourceFiles, ranks: RankSet, layout: LayoutFile
) -> Checkpoint:
    """Add what the common files have and the ranks lack. Other models are left out."""
    source = source_files.source
    names = _other_files(source, ranks)
    by_name = list(filter(is_common, names)) or [n for n in names if _is_plain(n, ranks)]
    for name in sorted(names, key=lambda name: name not in by_name):
        glance = glance_at(source.path(name))
        if glance is None and name not in by_name:
            joined = joined.warn(f"{name} is left out, since it cannot be read.")
        elif glance is None or glance.has_weights or is_common(name):
            # Until it is known to be a part, the file does not count among the checkpoint's.
            other = read_tree_file(SourceFiles(replace(source, file=name)), name)
            entries = list(map(_as_common, other.entries.values()))
            is_plain = name in by_name and not _has_own_layers(joined, entries)
            is_shown = is_common(name) or is_plain or _is_listed(entries, joined, layout)
            if reason := _why_left_out(joined, source, name, entries, is_shown):
                joined = joined.warn(f"{name} is left out, since {reason}.")
            else:
                joined = _taking(joined, source_files, name, entries)
    return joined


def _why_left_out(
    joined: Checkpoint, source: Source, name: str, entries: Sequence[Entry], is_shown: bool
) -> str | None:
    """`is_shown` is whether its name or the layout file says that it is a common file."""
    weights = [entry for entry in entries if entry.kind is Kind.WEIGHT]
    new = [weight.name for weight in weights if weight.name not in joined.entries]
    differing = list(_differing(joined, weights, source.reader))
    if not new:
        return "the ranks have all its weights" if differing or not is_common(name) else None
    if not is_common(name) and _is_whole_model(joined, weights):
        return "it is a whole model"
    if differing and is_shown:
        raise CheckpointError(
            f"{source.path(name)} has {some_of(new)}, which the ranks lack, but also its own "
            f"{some_of(differing)}. If it is no part of this checkpoint, move it away."
        )
    if differing:
        return f"it has its own {some_of(differing)}"
    if is_shown or _are_of_same_modules(joined, weights):
        return None
    return (
        f"nothing shows that its {some_of(new)} belong to this model. If they do, give them the "
        "first entry of the layout file"
    )


def _taking(
    joined: Checkpoint, source_files: SourceFiles, name: str, entries: Sequence[Entry]
) -> Checkpoint:
    source_files.index(name)
    added = [entry for entry in entries if entry.name not in joined.entries]
    joined = joined.with_source(files=source_files.sizes)
    joined = joined.with_entries([*joined.entries.values(), *added])
    return joined.note(f"Taking {name} as the file that all ranks share")


def _is_plain(name: str, ranks: RankSet) -> bool:
    own, others = (set(re.findall(r"[a-z]+", text.lower())) for text in (name, ranks.pattern))
    return own - others - {name.rpartition(".")[2]} <= _PLAIN_WORDS


def _is_listed(entries: Sequence[Entry], joined: Checkpoint, layout: LayoutFile) -> bool:
    """Whether the layout file has an entry that only these tensors give a use."""
    own = joined.tensors()
    new = [entry for entry in entries if entry.is_tensor and entry.name not in joined.entries]
    return len(layout.unused([*own, *new])) < len(layout.unused(own))


def _is_whole_model(joined: Checkpoint, weights: Sequence[Entry]) -> bool:
    """Whether they are all the ranks' weights and more, or as many values under other names."""
    own = joined.weight_shapes()
    is_as_large = sum(map(prod, own.values())) == sum(w.tensor.box.volume for w in weights)
    return own.keys() <= {weight.name for weight in weights} or (is_as_large and len(own) > 2)


def _are_of_same_modules(joined: Checkpoint, weights: Sequence[Entry]) -> bool:
    own = {name.partition(".")[0] for name in joined.weight_shapes()}
    names = [weight.name for weight in weights]
    is_other = _has_own_layers(joined, weights) or any(map(ADAPTER.search, names))
    return any(name.partition(".")[0] in own for name in names) and not is_other


def _has_own_layers(joined: Checkpoint, entries: Sequence[Entry]) -> bool:
    """Whether both have numbered layers, under other names, as a renamed merge has."""
    own, others = (
        {found[0] for e in side if e.kind is Kind.WEIGHT and (found := _STACK.match(e.name))}
        for side in (joined.entries.values(), entries)
    )
    return bool(own and others) and own.isdisjoint(others)


def _other_files(source: Source, ranks: RankSet) -> list[str]:
    sets = rank_sets(replace(source, file=None))
    taken = {name for other in (ranks, *sets) for name in other.names}
    linked = set(map(files.resolved, map(source.path, ranks.names)))
    names = [name for name in source.matching(f"{FILES}|{COMMON_FILES}") if name not in taken]
    of_step = [name for name in names if ranks.belongs_with(name) and rank_name(name) is None]
    if sum(other.is_model for other in sets) > 1 or any(map(is_common, of_step)):
        names = of_step
    names = list(filter(_may_be_of_model, names))
    return [name for name in names if files.resolved(source.path(name)) not in linked]


def _may_be_of_model(name: str) -> bool:
    is_state = is_optimizers(name) or TRAINER_STATE.fullmatch(name) or _TRAINERS.fullmatch(name)
    return is_common(name) or not (is_state or EMA.fullmatch(name.partition(".")[0]))


def _as_common(entry: Entry) -> Entry:
    """Put a weight in the ranks' container. A file with no container has its step among them."""
    if entry.kind is not Kind.WEIGHT:
        return entry
    is_state = "." not in entry.name and TRAINER_STATE.fullmatch(entry.name)
    if is_state or _COUNTER.fullmatch(entry.name):
        return entry._replace(kind=Kind.OTHER)
    return entry._replace(place=None)


def _differing(joined: Checkpoint, weights: Sequence[Entry], reader: Reader) -> Iterator[str]:
    """Yield the weights that both have, unless they are copies of what the ranks have."""
    for weight in weights:
        own = joined.entries.get(weight.name)
        if own is not None and own.is_tensor and not _is_copy(weight, own, reader):
            yield weight.name


def _is_copy(whole: Entry, joined: Entry, reader: Reader) -> bool:
    if all(shard.box == joined.tensor.box for shard in joined.shards):
        return look_alike(joined.tensor, whole.tensor, reader)
    return whole.tensor.shape == joined.tensor.shape and all(
        (start := first_values(shard.data, shard.data.box, reader)) is not None
        and start == first_values(whole.tensor, shard.box, reader)
        for shard in joined.shards
    )
