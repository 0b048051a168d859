"""Finding the prefix that a wrapper gave a model's names, whatever the wrapper is called."""

from collections import Counter
from collections.abc import Callable, Collection

from reshard._core.errors import ConversionError

_DEEPEST, _MOST_TRIED, _SAMPLE = 5, 24, 64


def find_prefix(names: Collection[str], count_known: Callable[[list[str]], int]) -> str:
    """Give the shortest prefix without which most names are known. It may be empty.

    `count_known` counts the different weights of the model among some names.
    """
    starts = Counter(start for name in names for start in _starts(name))
    scores = {}
    for start, count in starts.most_common(_MOST_TRIED):
        inside = [name.removeprefix(start) for name in names if name.startswith(start)]
        sample = inside[:: -(-count // _SAMPLE)]
        share = count_known(sample) / len(sample)
        scores[start] = count_known(inside) if share > 0.25 else 0
    best = max(scores.values(), default=0)
    winners = sorted((start for start in scores if scores[start] == best), key=len)
    if not best:
        return ""
    inner = [own for own in winners if not any(o != own and o.startswith(own) for o in winners)]
    if len(inner) > 1:
        raise ConversionError(
            f"The weights hold the model twice, under {inner[0]} and under {inner[1]}",
            hint=f"Choose one, as with --include '{inner[0]}*'.",
        )
    return winners[0]


def _starts(name: str) -> list[str]:
    words = name.split(".")[:-1][:_DEEPEST]
    return ["".join(f"{word}." for word in words[:count]) for count in range(len(words) + 1)]
