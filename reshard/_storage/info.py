"""What is known of a file without opening it."""

from typing import NamedTuple


class Info(NamedTuple):
    is_folder: bool
    size: int
    stamp: str = ""
    """Changes when the file is written to or replaced."""
