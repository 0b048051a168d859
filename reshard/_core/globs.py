"""Many globs at once, at a cost for each name that does not grow with their number."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError, suggestion

_PIECE = 5
_WORTH_AN_INDEX = 16
_WILDCARD = Regex(r"[*?[]")
_NOT_LITERAL = Regex(r"[*?]|\[.*\]", re.DOTALL)


class GlobSet:
    """Globs, known by their positions. `*` also matches dots, and any name matches itself."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._globs = globs
        self._by_text: dict[str, list[int]] = {}
        for position, glob in enumerate(globs):
            self._by_text.setdefault(glob, []).append(position)
        self._matchers: dict[int, Callable[[str], object]] = {}
        # A name can match a glob only if it has each piece of its literal text, so also the rarest.
        pieces = {at: _literal_pieces(g) for at, g in enumerate(globs) if _WILDCARD.search(g)}
        uses = Counter(piece for own in pieces.values() for piece in own)
        self._by_piece: dict[str, list[int]] = {}
        self._always: list[int] = []
        for position, own in pieces.items():
            if own and len(pieces) >= _WORTH_AN_INDEX:
                self._by_piece.setdefault(min(own, key=uses.__getitem__), []).append(position)
            else:
                self._always.append(position)

    def match(self, *names: str | None) -> set[int]:
        """Return the globs that match any of the names."""
        return {position for name in names if name is not None for position in self._fitting(name)}

    def _fitting(self, name: str) -> Iterator[int]:
        yield from self._by_text.get(name, ())
        candidates = self._always
        if self._by_piece:
            found = self._by_piece.keys() & _pieces(name)
            candidates = [*candidates, *(at for piece in found for at in self._by_piece[piece])]
        for position in candidates:
            if position not in self._matchers:
                pattern = fnmatch.translate(self._globs[position])
                self._matchers[position] = re.compile(pattern).match
            if self._matchers[position](name):
                yield position


def match_globs(globs: Sequence[str], names: Collection[str], option: str) -> set[str]:
    """Return the names that any glob matches, and refuse a glob that matches none."""
    if not globs:
        return set()
    patterns = GlobSet(globs)
    hits = {name: positions for name in names if (positions := patterns.match(name))}
    used = set[int]().union(*hits.values())
    for position, glob in enumerate(globs):
        if position in used:
            continue
        is_inside = any(glob in name for name in names)
        whole = f" A glob matches whole names: try '*{glob}*'."
        hint = whole if is_inside else suggestion(glob, names)
        raise ConversionError(f"{option} {glob!r} matches nothing in the checkpoint.{hint}")
    return set(hits)


def _literal_pieces(glob: str) -> set[str]:
    return {piece for text in _NOT_LITERAL.split(glob) for piece in _pieces(text)}


def _pieces(text: str) -> set[str]:
    return {text[start : start + _PIECE] for start in range(len(text) - _PIECE + 1)}
