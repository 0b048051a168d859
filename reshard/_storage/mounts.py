"""What a mount costs without failing a call, which only Linux's table of mounts tells."""

import os
from contextlib import suppress

_TABLE = "/proc/self/mountinfo"
# Those that upload whole files cannot be listed: some bear only the name of their bucket.
_FUSE_THAT_WRITES_BLOCKS = frozenset(
    {
        *("bindfs", "ceph-fuse", "daos", "fuse-overlayfs", "glusterfs", "hf3fs", "juicefs"),
        *("mergerfs", "mfs", "quobyte", "seaweedfs", "sshfs"),
    }
)


def uploads_whole_files(folder: str) -> bool:
    """Whether each sync or close of a changed file in `folder` may send all of it to a bucket."""
    with suppress(OSError), open(_TABLE, errors="replace") as table:
        device = os.stat(folder).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        for line in table:
            if line.split(" ")[2] == number:
                kind, source = line.partition(" - ")[2].split(" ")[:2]
                system, _, program = kind.partition(".")
                return system == "fuse" and (program or source) not in _FUSE_THAT_WRITES_BLOCKS
    return False
