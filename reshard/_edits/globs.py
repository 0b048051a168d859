"""The globs of an option, each of which must match a name."""

from collections.abc import Collection, Sequence

from reshard._core.errors import ConversionError, suggestion
from reshard._core.globs import GlobSet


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
