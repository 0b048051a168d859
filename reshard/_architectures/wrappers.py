"""Finding the prefix that a wrapper gave a model's names, whatever the wrapper is called."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from reshard._core.errors import ConversionError

_DEEPEST, _MOST_TRIED, _SAMPLE = 5, 24, 64


def find_prefix(names: Collection[str], known_among: Callable[[list[str]], Collection[str]]) -> str:
    """Give the shortest prefix without which most names are known. It may be empty.

    A second copy of the model, such as a teacher, is an error unless one has no prefix.
    """
    starts = Counter(start for name in names for start in _starts(name))
    held: dict[str, set[str]] = {}
    for start, count in starts.most_common(_MOST_TRIED):
        inside = [name.removeprefix(start) for name in names if name.startswith(start)]
        if known_among(inside[:: -(-count // _SAMPLE)]):
            held[start] = {start + name for name in known_among(inside)}
    copies: list[str] = []
    for start in sorted(held, key=lambda own: (-len(held[own]), len(own))):
        is_large = not copies or 2 * len(held[start]) > len(held[copies[0]])
        if is_large and all(held[start].isdisjoint(held[other]) for other in copies):
            copies.append(start)
    _refuse_twice({start: len(held[start]) for start in copies}, starts)
    return min(copies, key=len, default="")


def _refuse_twice(known: Mapping[str, int], names: Mapping[str, int]) -> None:
    """Both count names by prefix. A module with just a `norm.weight` among others is no model."""
    is_model = all(count > 1 or names[start] == 1 for start, count in known.items())
    if len(known) > 1 and "" not in known and is_model:
        one, other = sorted(known)[:2]
        raise ConversionError(
            f"The weights hold the model twice, under {one} and under {other}",
            hint=f"Choose one, as with --include '{one}*'.",
        )


def _starts(name: str) -> list[str]:
    words = name.split(".")[:-1][:_DEEPEST]
    return ["".join(f"{word}." for word in words[:count]) for count in range(len(words) + 1)]
