"""Cutting a sequence into runs of neighbours, or into groups by a key."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def groups_within(most: int, items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group neighbours up to a size of `most`. A larger item gets a group of its own."""
    group: list[T] = []
    size = 0
    for item in items:
        own = size_of(item)
        if group and size + own > most:
            yield group
            group, size = [], 0
        group.append(item)
        size += own
    if group:
        yield group


def groups_reaching(
    least: float, items: Iterable[T], size_of: Callable[[T], int]
) -> Iterator[list[T]]:
    """Group neighbours until their size is `least`. Only the last group may be smaller."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= least:
            yield group
            group, size = [], 0
    if group:
        yield group


def consecutive(ascending: Iterable[int]) -> Iterator[range]:
    for _, pairs in groupby(enumerate(ascending), lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in pairs]
        yield range(numbers[0], numbers[-1] + 1)
