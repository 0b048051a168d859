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
    attributes: tuple[int, ...] = ()
    """The count of links, the mode and the owners."""

    def is_unchanged_since(self, earlier: "Info") -> bool:
        """Whether nothing wrote it. A new ctime means a write, unless a link or a chmod set it."""
        if (self.size, self.stamp) != (earlier.size, earlier.stamp):
            return False
        if self.inode and earlier.inode and self.inode != earlier.inode:
            return False
        return self.ctime_ns == earlier.ctime_ns or self.attributes != earlier.attributes
