"""Folding names that differ only in layer and expert numbers."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

from reshard._core.deferring import Regex
from reshard._core.grouping import consecutive

T = TypeVar("T", bound=Hashable)

_NUMBER = Regex(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")


class Folded(NamedTuple):
    pattern: str  # Such as `layers.{0..60}.experts.{0..255}.weight`.
    names: list[str]


def without_numbers(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(name)[::2])


def fold(named: Iterable[tuple[str, T]]) -> list[tuple[Folded, T]]:
    """Fold the names whose details are equal. A pattern stands for exactly its names."""
    groups: dict[tuple[tuple[str, ...], T], dict[tuple[int, ...], str]] = {}
    for name, detail in named:
        parts = _NUMBER.split(name)
        groups.setdefault((tuple(parts[::2]), detail), {})[tuple(map(int, parts[1::2]))] = name
    return [
        (Folded(_pattern(texts, axes), [names[n] for n in members]), detail)
        for (texts, detail), names in groups.items()
        for axes, members in _products(sorted(names))
    ]


def fold_names(names: Iterable[str]) -> list[str]:
    return [folded.pattern for folded, _ in fold((name, None) for name in names)]


_Product = tuple[tuple[tuple[int, ...], ...], list[tuple[int, ...]]]


def _products(numbers: Sequence[tuple[int, ...]]) -> list[_Product]:
    """Express sorted tuples as a union of Cartesian products, each with its members."""
    if not numbers[0]:
        return [((), [()])]
    by_rest: dict[tuple[tuple[int, ...], ...], tuple[list[int], list[tuple[int, ...]]]] = {}
    for first, group in groupby(numbers, key=lambda members: members[0]):
        for axes, members in _products([member[1:] for member in group]):
            firsts, whole = by_rest.setdefault(axes, ([], []))
            firsts.append(first)
            whole += [(first, *member) for member in members]
    return [((tuple(firsts), *axes), whole) for axes, (firsts, whole) in by_rest.items()]


def _pattern(texts: Sequence[str], axes: Sequence[Sequence[int]]) -> str:
    return "".join(t + _numbers(a) for t, a in zip(texts, axes, strict=False)) + texts[-1]


def _numbers(values: Sequence[int]) -> str:
    if len(values) == 1:
        return str(values[0])
    runs = consecutive(values)
    return "{" + ",".join(f"{r[0]}..{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs) + "}"
