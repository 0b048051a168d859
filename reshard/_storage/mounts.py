"""What a mount costs or lacks without failing a call, which only Linux's table of mounts tells."""

import os
from contextlib import suppress
from typing import NamedTuple

_TABLE = "/proc/self/mountinfo"
# Those that upload whole files cannot be listed: some bear only the name of their bucket.
_FUSE_THAT_WRITES_BLOCKS = frozenset(
    {
        *("bindfs", "ceph-fuse", "daos", "fuse-overlayfs", "glusterfs", "hf3fs", "juicefs"),
        *("mergerfs", "mfs", "quobyte", "seaweedfs", "sshfs"),
    }
)
_LOCAL_LOCKS = frozenset({"localflock", "nolock", "local_lock=all", "local_lock=flock"})
"""Options of Lustre and NFS."""


class Mount(NamedTuple):
    uploads_whole_files: bool = False
    """Whether each sync or close of a changed file may send all of it to a bucket again."""
    has_local_locks: bool = False
    """Whether flock may succeed although another machine holds the lock."""


def mount_of(folder: str) -> Mount:
    """Describe the mount of a folder that exists. Without a table, it counts as a disk."""
    with suppress(OSError), open(_TABLE, errors="replace") as table:
        device = os.stat(folder).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        for line in table:
            if line.split(" ")[2] == number:
                kind, source, options = line.rstrip("\n").partition(" - ")[2].split(" ", 2)
                system, _, program = kind.partition(".")
                is_bucket = system == "fuse" and (program or source) not in _FUSE_THAT_WRITES_BLOCKS
                is_local = not _LOCAL_LOCKS.isdisjoint(options.split(","))
                return Mount(is_bucket, is_bucket or is_local)
    return Mount()
