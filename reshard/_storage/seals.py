"""Recognizing a file that a job wrote or saw earlier, whatever has its name now."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_64

from reshard._core.sizes import KIB
from reshard._storage import files

SAMPLE_BYTES = 4 * KIB
_SAMPLES = 5


class Seal(NamedTuple):
    """What identifies a file, without the inode and ctime that a rename or a mount changes."""

    size: int
    content: str
    """An object's ETag, a link's target, or a digest of samples from all over a file."""
    mtime: str = ""

    def fits(self, path: str) -> bool:
        """Whether `path` has this seal. One without an mtime fits any mtime."""
        found = seal_of(path)
        return found is not None and self.is_like(found) and self.mtime in ("", found.mtime)

    def is_like(self, other: "Seal | None") -> bool:
        """Whether the two differ at most in their mtimes."""
        return other is not None and (self.size, self.content) == (other.size, other.content)


def seal_of(path: str) -> Seal | None:
    """Make the seal of a path, or None if no file or link is there."""
    if (target := files.link_target(path)) is not None:
        return Seal(0, f"link to {target}")
    found = files.info(path)
    if found is None or found.is_folder:
        return None
    if files.is_url(path):
        return Seal(found.size, found.stamp)
    return Seal(found.size, sampled_digest(path, found.size), found.stamp)


def sampled_digest(path: str, size: int) -> str:
    """Digest a local file's start and end, and a few places between them."""
    last = max(size - SAMPLE_BYTES, 0)
    starts = sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)})
    return digest_of_ranges(path, ((start, SAMPLE_BYTES) for start in starts))


def digest_of_ranges(path: str, ranges: Iterable[tuple[int, int]]) -> str:
    """Digest `ranges`, which are offsets with lengths. Empty if the file cannot be read."""
    hasher = xxh3_64()
    try:
        with open(path, "rb", buffering=0) as file:
            for offset, length in ranges:
                hasher.update(os.pread(file.fileno(), length, offset))
    except OSError:
        return ""
    return hasher.hexdigest()
