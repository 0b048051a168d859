"""Fused tensors that some releases cut part by part, and others as one matrix.

Keys and shapes are the same either way, so reshard says in the header which it wrote.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.errors import ConversionError, Problem, some_of
from reshard._core.graph import Damaged
from reshard._formats.contract import Source, Target
from reshard._layout.blocks import Block, Layout, blocks_on
from reshard._layout.grids import Grid, Placement, Split
from reshard._models.matching import MatchedWeights, matched_by
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_tables import Change, all_changes, name_tables, stem_in
from reshard._models.server_keys import ServedWeights

_KEY, _TRAIT = "reshard_fused_cuts", "fused_cuts"
_AS_ONE, _BY_PART, _UNKNOWN = "as_one", "by_part", "unknown"


class _Doubt(NamedTuple):
    table: str
    names: list[str]


def recorded_cuts(source: Source, name_map: NameMap, header: Mapping[str, Any]) -> str | None:
    """Say how the files were cut, by their header or else by the release that --from names."""
    if _KEY in header or source.saved_by is None:
        return header.get(_KEY)
    return _cuts_in(source.saved_by.profile.accepts["name_table"][0], name_map)


def is_cut_as_one(match: Match, name_map: NameMap, cuts: str | None) -> bool:
    return cuts == _AS_ONE and match.rule.modules in _modules(all_changes(name_map.model), name_map)


def with_cuts_noted(
    checkpoint: Checkpoint, name_map: NameMap, cuts: str | None, ranks: int
) -> Checkpoint:
    """Note the cuts for a writer. What ranks may have cut in either way becomes unreadable."""
    if not _modules(all_changes(name_map.model), name_map):
        return checkpoint
    if cuts is not None:
        return checkpoint.with_traits(**{_TRAIT: cuts})
    if (doubt := _doubt(matched_by(checkpoint, name_map))) is None:
        return checkpoint
    checkpoint = checkpoint.with_traits(**{_TRAIT: _UNKNOWN})
    return _unreadable(checkpoint, doubt) if ranks > 1 else checkpoint


def _unreadable(checkpoint: Checkpoint, doubt: _Doubt) -> Checkpoint:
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
    return checkpoint.with_entries(entries.values()).with_source(problems=problems)


def cut_as_one(weights: MatchedWeights, target: Target, ranks: int) -> set[str]:
    """Name the tensors to cut as one: as the named release does, or else as they were."""
    cuts = _wanted_cuts(weights, target) if ranks > 1 else _BY_PART
    if cuts == _UNKNOWN:
        folder = (target.like or weights.checkpoint).folder
        raise ConversionError(
            f"The files in {folder} do not show how ranks share the fused weights, and releases "
            f"differ in that. Name yours with --for{', beside --like' if target.like else ''}."
        )
    return set(_named(weights, all_changes(weights.name_map.model)) if cuts == _AS_ONE else ())


def with_cuts(layout: Layout, as_one: Collection[str]) -> Layout:
    grid, by_rows = Grid((("tp", layout.ranks),)), Placement((Split("tp", 0),))

    def blocks(entry: Entry) -> Sequence[Block]:
        if entry.name in as_one:
            return blocks_on(grid, by_rows, entry.tensor.shape)
        return layout.blocks(entry)

    return layout._replace(blocks=blocks)


def header_for(weights: MatchedWeights, target: Target) -> dict[str, str]:
    """Record the cuts wherever the keys do not tell them, on one rank too, for a recut."""
    cuts = _wanted_cuts(weights, target)
    return {_KEY: cuts} if cuts == _AS_ONE or (cuts == _BY_PART and _doubt(weights)) else {}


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


def _wanted_cuts(weights: MatchedWeights, target: Target) -> str:
    if chosen := target.consumers.choose("name_table", ""):
        return _cuts_in(chosen, weights.name_map)
    if not target.keeps_containers(weights.checkpoint):
        return _BY_PART
    return (target.like or weights.checkpoint).log.traits.get(_TRAIT, (_BY_PART,))[0]


def _cuts_in(table: str, name_map: NameMap) -> str:
    changes = name_tables()[table].changes_for(name_map.model)
    return _AS_ONE if _modules(changes, name_map) else _BY_PART


def _named(weights: MatchedWeights, changes: Iterable[Change]) -> list[str]:
    modules = _modules(changes, weights.name_map)
    return [name for name, match in weights.matches.items() if match.rule.modules in modules]


def _modules(changes: Iterable[Change], name_map: NameMap) -> set[tuple[str, ...]]:
    stems = {stem for change in changes for stem in change.cut_as_one}
    rules = name_map.model.family.rules[name_map.naming.name]
    return {rule.modules for rule in rules if stem_in(rule.pattern) in stems}
