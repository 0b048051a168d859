"""Sequences whose items exist only while they are used."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")


class LazySequence(Sequence[T]):
    """Makes its items anew for each pass. To index it in a loop, make a list of it first."""

    __slots__ = ()

    @abstractmethod
    def made(self) -> Iterator[T]: ...

    def __iter__(self) -> Iterator[T]:
        return self.made()

    def __reversed__(self) -> Iterator[T]:
        return reversed(list(self))

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return list(self)[at]
        return next(islice(self.made(), range(len(self))[at], None))

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel as a list: a Ray task needs its own items, and not all that they come from."""
        return list, (list(self),)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Sequence) and list(self) == list(other))

    __hash__ = None  # type: ignore[assignment]
