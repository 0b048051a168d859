"""Refusing a number of ranks that a model cannot be shared by."""

from collections.abc import Iterable
from typing import NamedTuple

from reshard._core.errors import ConversionError

MOST_RANKS = 100_000
_MOST_SUGGESTED = 1024


class Shared(NamedTuple):
    """Things of which each rank must get equally many."""

    amount: int
    what: str
    may_repeat: bool = False
    """Whether a multiple of `amount` ranks works too."""

    def suits(self, ranks: int) -> bool:
        return self.amount % ranks == 0 or (self.may_repeat and ranks % self.amount == 0)


def require_shareable(flag: str, ranks: int, things: Iterable[Shared]) -> None:
    things = list(dict.fromkeys(things))
    if unfit := next((thing for thing in things if not thing.suits(ranks)), None):
        sizes = (n for n in range(1, _MOST_SUGGESTED + 1) if all(t.suits(n) for t in things))
        raise ConversionError(
            f"{flag} {ranks} cannot share {unfit.amount:,} {unfit.what} evenly. "
            f"These sizes would work: {', '.join(map(str, sizes))}."
        )
