"""Fused tensors that some releases cut part by part, and others as one matrix.

Keys and shapes are the same either way, so reshard says in the header which it wrote.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.errors import ConversionError, Problem, some_of
from reshard._core.graph import Damaged
from reshard._formats.contract import Source, Target
from reshard._layout.blocks import Block, Layout
from reshard._layout.grids import Grid, Placement, Split, blocks_on
from reshard._models.matching import MatchedWeights, matched_by
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_tables import LAYER, Change, all_changes, name_tables
from reshard._models.server_keys import ServedWeights

_KEY = "reshard_fused_cuts"
_AS_ONE, _BY_PART, _UNKNOWN = "as_one", "by_part", "unknown"


class _Doubt(NamedTuple):
    table: str
    names: list[str]


def recorded_cuts(source: Source, name_map: NameMap, header: Mapping[str, Any]) -> str | None:
    """Say how the files were cut, by their header or else by the release that --from names."""
    if _KEY in header or source.saved_by is None:
        return header.get(_KEY)
    table = name_tables()[source.saved_by.profile.accepts["name_table"][0]]
    return _AS_ONE if _modules(table.changes_for(name_map.model), name_map) else _BY_PART


def is_cut_as_one(match: Match, name_map: NameMap, cuts: str | None) -> bool:
    return cuts == _AS_ONE and match.rule.modules in _modules(all_changes(name_map.model), name_map)


def with_doubt_marked(checkpoint: Checkpoint, name_map: NameMap) -> Checkpoint:
    """Make unreadable what a release with the keys of these files may have cut in either way."""
    if not _modules(all_changes(name_map.model), name_map):
        return checkpoint
    if (doubt := _doubt(matched_by(checkpoint, name_map))) is None:
        return checkpoint
    consumer, _, version = doubt.table.rpartition("-")
    reason = (
        f"The files in {checkpoint.folder} do not show how ranks share {some_of(doubt.names, 1)}, "
        f"which {consumer} changed in {version}. Name the release that saved them, as --from "
        f"{consumer}==VERSION."
    )
    entries = dict(checkpoint.entries)
    for name in doubt.names:
        tensor = entries[name].tensor
        entries[name] = entries[name]._replace(content=Damaged(tensor.dtype, tensor.shape, reason))
    problems = (*checkpoint.source.problems, Problem(reason, affected=tuple(doubt.names)))
    checkpoint = checkpoint.with_entries(entries.values()).with_source(problems=problems)
    return checkpoint.with_traits(fused_cuts=_UNKNOWN)


def cut_as_one(weights: MatchedWeights, target: Target, ranks: int) -> set[str]:
    """Name the tensors to cut as one: as the named release does, or else as they were."""
    model = weights.name_map.model
    if ranks == 1:
        return set()
    if chosen := target.consumers.choose("name_table", ""):
        return set(_named(weights, name_tables()[chosen].changes_for(model)))
    if not target.keeps_containers(weights.checkpoint):
        return set()
    if target.like and _UNKNOWN in target.like.log.traits.get("fused_cuts", ()):
        raise ConversionError(
            f"The files in {target.like.folder} do not show how ranks share the fused weights, and "
            "releases differ in that. Name yours with --for, beside --like."
        )
    entries = weights.checkpoint.entries
    return {name for name in _named(weights, all_changes(model)) if _was_one(entries[name])}


def with_cuts(layout: Layout, as_one: Collection[str]) -> Layout:
    grid, by_rows = Grid((("tp", layout.ranks),)), Placement((Split("tp", 0),))

    def blocks(entry: Entry) -> Sequence[Block]:
        if entry.name in as_one:
            return blocks_on(grid, by_rows, entry.tensor.shape)
        return layout.blocks(entry)

    return layout._replace(blocks=blocks)


def header_for(weights: MatchedWeights, target: Target, ranks: int) -> dict[str, str]:
    """Record the cuts wherever a reader could not tell them from the keys."""
    if cut_as_one(weights, target, ranks):
        return {_KEY: _AS_ONE}
    return {_KEY: _BY_PART} if ranks > 1 and _doubt(weights) else {}


def tables_cutting_so(
    tables: Iterable[str], weights: MatchedWeights, target: Target, ranks: int
) -> list[str]:
    as_one, model = cut_as_one(weights, target, ranks), weights.name_map.model
    return [
        name
        for name in tables
        if ranks == 1 or as_one == set(_named(weights, name_tables()[name].changes_for(model)))
    ]


def _doubt(weights: MatchedWeights) -> _Doubt | None:
    """Find a release that has these keys, and cuts some of the tensors as one."""
    if not _named(weights, all_changes(weights.name_map.model)):
        return None
    served, keys = ServedWeights(weights), weights.checkpoint.entries.keys()
    for table_name, table in name_tables().items():
        names = _named(weights, table.changes_for(served.model))
        if names and served.keys(table).extras.keys() <= keys:
            return _Doubt(table_name, names)
    return None


def _was_one(entry: Entry) -> bool:
    return 1 < len(entry.shards) == len({shard.rank for shard in entry.shards})


def _named(weights: MatchedWeights, changes: Iterable[Change]) -> list[str]:
    modules = _modules(changes, weights.name_map)
    return [name for name, match in weights.matches.items() if match.rule.modules in modules]


def _modules(changes: Iterable[Change], name_map: NameMap) -> set[tuple[str, ...]]:
    patterns = {LAYER + stem for change in changes for stem in change.cut_as_one}
    rules = name_map.model.family.rules[name_map.naming.name]
    return {rule.modules for rule in rules if rule.pattern in patterns}
