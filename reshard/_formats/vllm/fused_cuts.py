"""Fused tensors that some releases cut part by part, and others as one matrix.

Keys and shapes are the same either way, so reshard says in the header which it wrote.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.errors import some_of
from reshard._formats.contract import Target
from reshard._layout.blocks import Block, Layout
from reshard._layout.grids import Grid, Placement, Split, blocks_on
from reshard._models.matching import MatchedWeights, matched_by
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_tables import LAYER, Change, all_changes, name_tables
from reshard._models.server_keys import ServedWeights

_KEY, _AS_ONE, _BY_PART = "reshard_fused_cuts", "as_one", "by_part"


def is_recorded_as_one(match: Match, name_map: NameMap, header: Mapping[str, Any]) -> bool:
    is_said = header.get(_KEY) == _AS_ONE
    return is_said and match.rule.modules in _modules(all_changes(name_map.model), name_map)


def warn_of_doubt(
    checkpoint: Checkpoint, name_map: NameMap, header: Mapping[str, Any], ranks: int
) -> Checkpoint:
    """Warn if the files may be those of a release that cuts some tensor as one."""
    if ranks == 1 or _KEY in header or not _modules(all_changes(name_map.model), name_map):
        return checkpoint
    served = ServedWeights(matched_by(checkpoint, name_map))
    for table_name, table in name_tables().items():
        names = _named(served.weights, table.changes_for(served.model))
        if names and served.keys(table).extras.keys() <= checkpoint.entries.keys():
            return checkpoint.warn(
                f"The files in {checkpoint.folder} do not show how ranks share {some_of(names, 1)}"
                f". Taking each for its share of every part, which is wrong if they are from "
                f"{table_name.replace('-', ' ')} or later. The manual's section on vLLM has rules "
                "for that."
            )
    return checkpoint


def cut_as_one(weights: MatchedWeights, target: Target, ranks: int) -> set[str]:
    """Name the tensors to cut as one: as the named release does, or else as they were."""
    model = weights.name_map.model
    if ranks == 1:
        return set()
    if chosen := target.consumers.choose("name_table", ""):
        return set(_named(weights, name_tables()[chosen].changes_for(model)))
    if not target.keeps_containers(weights.checkpoint):
        return set()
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
    """Record the cuts where releases differ, unless they are only taken over from the source."""
    if cut_as_one(weights, target, ranks):
        return {_KEY: _AS_ONE}
    is_known = ranks > 1 and target.consumers.choose("name_table", "")
    differs = is_known and _named(weights, all_changes(weights.name_map.model))
    return {_KEY: _BY_PART} if differs else {}


def tables_cutting_so(
    tables: Iterable[str], weights: MatchedWeights, target: Target, ranks: int
) -> list[str]:
    as_one, model = cut_as_one(weights, target, ranks), weights.name_map.model
    return [
        name
        for name in tables
        if ranks == 1 or as_one == set(_named(weights, name_tables()[name].changes_for(model)))
    ]


def _was_one(entry: Entry) -> bool:
    return 1 < len(entry.shards) == len({shard.rank for shard in entry.shards})


def _named(weights: MatchedWeights, changes: Iterable[Change]) -> list[str]:
    modules = _modules(changes, weights.name_map)
    return [name for name, match in weights.matches.items() if match.rule.modules in modules]


def _modules(changes: Iterable[Change], name_map: NameMap) -> set[tuple[str, ...]]:
    patterns = {LAYER + stem for change in changes for stem in change.cut_as_one}
    rules = name_map.model.family.rules[name_map.naming.name]
    return {rule.modules for rule in rules if rule.pattern in patterns}
