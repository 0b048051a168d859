"""Finding the keys that a name with placeholders or a star stands for."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import eq

from reshard._core.errors import suggestion
from reshard._rules.syntax import PLACEHOLDER

STAR = "*"
_WILD = re.compile(rf"({PLACEHOLDER.pattern}|\*)")
_DIGITS = re.compile(r"([0-9]+)")
_NUMBER = re.compile(rf"((?:[0-9]|{PLACEHOLDER.pattern}|\*)+)")
_MOST_CANDIDATES = 2000

_Words = tuple[str, ...]
_Table = dict[_Words, list[str]]


class Keys:
    """Keys by the text between their numbers, so that a pattern costs only as much as it finds."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._unindexed = list(keys)
        self._numbers: dict[_Words, dict[str, _Words]] = {}
        self._tables: dict[_Words, dict[tuple[int, ...], _Table]] = {}

    def add(self, keys: Iterable[str]) -> None:
        self._unindexed += keys

    def matching(self, pattern: str) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield each key that matches, with the digits of each placeholder and of the star."""
        self._index()
        parts = _NUMBER.split(pattern)
        texts, numbers = tuple(parts[::2]), parts[1::2]
        fixed = tuple(at for at, number in enumerate(numbers) if _DIGITS.fullmatch(number))
        tables = self._tables.setdefault(texts, {})
        if fixed not in tables:
            tables[fixed] = {}
            for key, found in self._numbers.get(texts, {}).items():
                tables[fixed].setdefault(tuple(found[at] for at in fixed), []).append(key)
        if candidates := tables[fixed].get(tuple(numbers[at] for at in fixed)):
            expression, wilds = _compile(pattern)
            for key in candidates:
                if match := expression.fullmatch(key):
                    yield key, dict(zip(wilds, match.groups(), strict=True))

    def numbers_of(self, pattern: str, placeholders: Sequence[str]) -> list[dict[str, str]]:
        """List the digits that the placeholders take in the matching keys, in ascending order."""
        found = {tuple(ids[name] for name in placeholders) for _, ids in self.matching(pattern)}
        ordered = sorted(found, key=lambda values: tuple(map(in_numeric_order, values)))
        return [dict(zip(placeholders, values, strict=True)) for values in ordered]

    def suggestion(self, name: str) -> str:
        """Suggest the nearest key, by its texts first: 100,000 comparisons would take a minute."""
        self._index()
        parts = _NUMBER.split(name)
        texts, numbers = tuple(parts[::2]), parts[1::2]

        def closest(keys: dict[str, _Words]) -> str:
            return max(keys, key=lambda key: list(map(eq, keys[key], numbers)))

        kinds = [texts] if texts in self._numbers else list(self._numbers)[:_MOST_CANDIDATES]
        return suggestion(name, (closest(self._numbers[kind]) for kind in kinds))

    def _index(self) -> None:
        for key in self._unindexed:
            parts = _DIGITS.split(key)
            texts, numbers = tuple(parts[::2]), tuple(parts[1::2])
            known = self._numbers.setdefault(texts, {})
            if key not in known:
                known[key] = numbers
                for fixed, table in self._tables.get(texts, {}).items():
                    table.setdefault(tuple(numbers[at] for at in fixed), []).append(key)
        self._unindexed = []


def in_numeric_order(digits: str) -> tuple[int, str, str]:
    value = digits.lstrip("0")
    return len(value), value, digits


@lru_cache(maxsize=256)
def _compile(pattern: str) -> tuple[re.Pattern[str], list[str]]:
    wilds: list[str] = []
    expression = ""
    for position, part in enumerate(_WILD.split(pattern)):
        if position % 2 == 0:
            expression += re.escape(part)
        elif part in wilds:
            expression += rf"(?:\{wilds.index(part) + 1})"
        else:
            wilds.append(part)
            expression += "([0-9]+)"
    return re.compile(expression), wilds
