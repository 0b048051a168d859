"""What is known of a file without opening it."""

from typing import NamedTuple


class Info(NamedTuple):
    is_folder: bool
    size: int
    stamp: str = ""
    """The mtime or the ETag, which is the same on every machine and in a faithful copy."""
    ctime_ns: int = 0
    inode: int = 0
    """With `ctime_ns`, what no program can set. Both may differ from one mount to the next."""
