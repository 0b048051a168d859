"""Layout files, which say how the tensors of any model are cut."""

import re
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from reshard._core import toml
from reshard._core.box import Shape
from reshard._core.checkpoint import Entry
from reshard._core.errors import ConversionError, suggestion
from reshard._core.globs import GlobSet
from reshard._core.text import decode
from reshard._layout.blocks import Block, Layout, blocks_on
from reshard._layout.grids import Grid, Placement, Split
from reshard._layout.limits import MOST_RANKS

VERSION = 1
_MOST_SUGGESTIONS, _MOST_NAMES_SEARCHED = 3, 2000
_Numbers = Mapping[str, int]


class Rule(NamedTuple):
    glob: str
    placement: Placement


class LayoutFile(NamedTuple):
    path: str
    grid: Grid
    rules: Sequence[Rule]
    globs: GlobSet  # Those of the rules.

    def placement(
        self, name: str, parameter: str | None, shape: Shape, is_counter: bool = False
    ) -> Placement:
        """Place a tensor. State goes with its weight, and a counter such as its step is not cut."""
        position = min(self.globs.match(name, parameter), default=None)
        if position is None:
            return Placement()
        rule = self.rules[position]
        if is_counter:
            return Placement(at=rule.placement.at)
        splits = []
        for split in rule.placement.splits:
            if not -len(shape) <= split.axis < len(shape):
                raise ConversionError(
                    f"{self.path}: {rule.glob!r} splits axis {split.axis}, but {name} has the "
                    f"shape {list(shape)}."
                )
            splits.append(split._replace(axis=split.axis % len(shape)))
        return rule.placement._replace(splits=tuple(splits))

    def blocks_along(self, name: str, axis: int) -> int:
        """Count the blocks into which an axis of a matrix is cut."""
        splits = [own for own in self.placement(name, None, (0, 0)).splits if own.axis == axis]
        if any(split.parts for split in splits):
            return 1  # Each rank gathers its own parts, so the whole is not in blocks.
        return prod(dict(self.grid.axes)[split.along] for split in splits)

    def require_parts_fit(self, name: str, placement: Placement, shape: Shape) -> None:
        for _, axis, parts, _ in placement.splits:
            if parts and sum(parts) != shape[axis]:
                raise ConversionError(
                    f"{self.path}: the parts {list(parts)} add up to {sum(parts)}, but axis "
                    f"{axis} of {name} has {shape[axis]} elements."
                )

    def unused(self, entries: Sequence[Entry]) -> list[str]:
        """Warn of each rule that decides nothing, since a typo would replicate silently."""
        used = {min(self.globs.match(e.name, e.parameter), default=None) for e in entries}
        idle = [rule.glob for position, rule in enumerate(self.rules) if position not in used]
        names = [entry.name for entry in entries[:_MOST_NAMES_SEARCHED]]
        return [
            f"{self.path}: {glob!r} matches no tensor that an earlier entry has not taken."
            + (suggestion(glob, names) if number < _MOST_SUGGESTIONS else "")
            for number, glob in enumerate(idle)
        ]

    def layout(self, counters: Collection[str]) -> Layout:
        def blocks(entry: Entry) -> Sequence[Block]:
            name, shape = entry.name, entry.tensor.shape
            placement = self.placement(name, entry.parameter, shape, name in counters)
            self.require_parts_fit(name, placement, shape)
            return blocks_on(self.grid, placement, shape)

        return Layout(self.grid.ranks, blocks)


def parse_layout(content: bytes, path: str) -> LayoutFile:
    try:
        document = toml.loads(re.sub(r"\r\n?", "\n", decode(content)))
    except (ValueError, RecursionError) as cause:
        raise ConversionError(f"{path} is not valid TOML: {cause}.") from cause
    try:
        _allow(document, "the file", ("version", "mesh", "tensors"))
        if (version := document.get("version", VERSION)) != VERSION:
            raise ValueError(f"its version is {version!r}; this reshard reads {VERSION}.")
        sizes = _numbers(document.get("mesh"), "[mesh]")
        grid = Grid(tuple(sizes.items()))
        if not sizes or min(sizes.values()) < 1 or grid.ranks > MOST_RANKS:
            raise ValueError(f"[mesh] needs sizes from 1 up, and at most {MOST_RANKS:,} ranks.")
        tables = document.get("tensors", [])
        if not isinstance(tables, list):
            raise ValueError("each entry must start with [[tensors]], in double brackets.")
        rules = [_parse_rule(table, number, sizes) for number, table in enumerate(tables, 1)]
    except ValueError as cause:
        raise ConversionError(f"{path}: {cause}") from None
    return LayoutFile(path, grid, rules, GlobSet([rule.glob for rule in rules]))


def _parse_rule(table: Any, number: int, sizes: _Numbers) -> Rule:
    if not isinstance(table, dict) or type(glob := table.get("match")) is not str:
        raise ValueError(f'entry {number} of [[tensors]] needs match = "a name or a glob".')
    where = f"the entry for {glob!r}"
    _allow(table, where, ("match", "split", "parts", "at"))
    split, at = (_numbers(table.get(key, {}), f"{key} of {where}") for key in ("split", "at"))
    _check_axes(split, at, sizes, where)
    parts = table.get("parts", [])
    if not isinstance(parts, list) or not all(type(part) is int and part > 0 for part in parts):
        raise ValueError(f"parts of {where} must be a list of lengths.")
    if parts and not split:
        raise ValueError(f"{where} has parts, but no split.")
    splits = [Split(along, split[along]) for along in sizes if along in split]
    if parts:
        fused = next(iter(split))
        first = Split(fused, split[fused], tuple(parts))
        splits = [first, *(other for other in splits if other.along != fused)]
    return Rule(glob, Placement(tuple(splits), tuple(at.items())))


def _check_axes(split: _Numbers, at: _Numbers, sizes: _Numbers, where: str) -> None:
    for axis in (*split, *at):
        if axis not in sizes:
            hint = suggestion(axis, sizes)
            raise ValueError(f"{where} names {axis}, which is not in [mesh].{hint}")
        if axis in at and (axis in split or not 0 <= at[axis] < sizes[axis]):
            raise ValueError(
                f"{where} is at {axis} = {at[axis]}, which must be from 0 to {sizes[axis] - 1}, "
                "on an axis that does not split it."
            )


def _numbers(table: Any, where: str) -> dict[str, int]:
    if not isinstance(table, dict) or not all(type(value) is int for value in table.values()):
        raise ValueError(f"{where} must give a whole number for each mesh axis, such as tp = 2.")
    return table


def _allow(table: Mapping[str, Any], where: str, keys: Sequence[str]) -> None:
    for key in table:
        if key not in keys:
            raise ValueError(
                f"{where} has {key!r}, but takes only {', '.join(keys)}.{suggestion(key, keys)}"
            )
