"""The errors that reshard raises on purpose."""

import difflib
from collections.abc import Iterable

WEIGHTS_ALONE = "Pass --state model for the weights alone."
"""The way out of any refusal of optimizer state."""


class Error(Exception):
    """The base of every error that reshard raises on purpose."""


class CheckpointError(Error):
    """A source is damaged, incomplete, or not what it claims to be."""


class ConversionError(Error):
    """The source is sound, but what was asked cannot be made from it."""


class DestinationError(Error):
    """The output cannot be written where it was asked for."""


class VerificationError(Error):
    """What was written does not read back as it should."""


class StoreError(Error):
    """An object store, or the way to it, failed. The same command may succeed later."""


class UsageError(Error, ValueError):
    """An option is wrong whatever the checkpoint holds."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence, led by a space, that names the nearest known word; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some_of(names: Iterable[str], shown: int = 3) -> str:
    """The first few names and a count of the rest."""
    listed = list(names)
    rest = f" and {len(listed) - shown:,} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest
