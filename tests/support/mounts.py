"""Mounts that lack calls, as FUSE mounts of buckets do."""

import ctypes
import errno
import fcntl
import os

from reshard._storage import mounts, writeback

LACKS = {
    "fallocate": [],
    "ftruncate": [(os, "ftruncate"), (os, "truncate")],
    "flock": [(fcntl, "flock")],
    "random writes": [(os, "pwritev"), (os, "pwrite"), (os, "lseek")],
    "rename": [(os, "replace"), (os, "rename")],
}


def without(monkeypatch, *lacks):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    def refuse_in_c(*arguments):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    for lack in lacks:
        for module, name in LACKS[lack]:
            monkeypatch.setattr(module, name, refuse)
    if "fallocate" in lacks:
        monkeypatch.setattr(writeback, "_linux_call", lambda name: refuse_in_c)


def posing_as(monkeypatch, folder, entry):
    """Lists the mount of `folder` with `entry`, which is a type, a source and options."""
    device = folder.stat().st_dev
    lines = [
        "21 1 4095:7 / /other rw - fuse.gcsfuse other rw,nolock",
        f"50 21 {os.major(device)}:{os.minor(device)} / /a\\040b rw,relatime shared:1 - {entry}",
    ]
    (folder / "mountinfo").write_text("".join(f"{line}\n" for line in lines))
    monkeypatch.setattr(mounts, "_TABLE", str(folder / "mountinfo"))
