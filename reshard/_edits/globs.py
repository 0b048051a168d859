"""Patterns for tensor names."""

import fnmatch
import re
from collections.abc import Collection, Sequence

from reshard._core.errors import ConversionError, suggestion


def matched(globs: Sequence[str], names: Collection[str], option: str) -> set[str]:
    """The names that any glob matches. `*` also matches dots, and a name matches itself."""
    found: set[str] = set()
    for glob in globs:
        matches = re.compile(fnmatch.translate(glob)).match
        hits = [name for name in names if name == glob or matches(name)]
        if not hits:
            inside = any(glob in name for name in names)
            hint = (
                f" A glob matches whole names: try '*{glob}*'."
                if inside
                else suggestion(glob, names)
            )
            raise ConversionError(f"{option} {glob!r} matches nothing in the checkpoint.{hint}")
        found.update(hits)
    return found


def matches_any(globs: Sequence[str], name: str) -> bool:
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs)
