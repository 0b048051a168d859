"""Looking at files and folders."""

import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from posixpath import basename as basename

from reshard._core.errors import CheckpointError, Error, UsageError
from reshard._storage import stores
from reshard._storage.info import Info as Info
from reshard._storage.stores import is_url as is_url


@contextmanager
def explained(action: str, path: str, error: type[Error] = CheckpointError) -> Iterator[None]:
    """Turn the operating system's refusal into a sentence."""
    try:
        yield
    except OSError as cause:
        raise error(f"Cannot {action} {path}: {cause.strerror or cause}.") from cause


def normalized(path: str | os.PathLike[str]) -> str:
    """Spell a path that the user named in one way. The job cannot do without access to it."""
    if not os.fspath(path):
        raise UsageError("A path is empty. Is a shell variable not set?")
    if (url := stores.canonical_url(os.fspath(path))) is not None:
        stores.note_named(url)
        return url
    return os.path.expanduser(os.fspath(path)).rstrip("/") or os.fspath(path)


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *(name for name in names if name))


def parent(path: str) -> str:
    folder, name = posixpath.split(path)
    if is_url(path):
        return path if stores.is_top(path) else folder
    if name in (".", ".."):
        return posixpath.dirname(os.path.realpath(path))
    return folder or "."


def info(path: str) -> Info | None:
    """Describe what is at `path`, following links. None if it is neither file nor folder."""
    if is_url(path):
        return stores.info(path)
    with explained("read", path):
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
    if stat.S_ISDIR(status.st_mode):
        return Info(True, 0)
    return info_from(status) if stat.S_ISREG(status.st_mode) else None


def info_from(status: os.stat_result) -> Info:
    """Describe a regular file."""
    # FUSE mounts of buckets have no device and no ctime, and may renumber a file at any time.
    is_renumbered = os.major(status.st_dev) == 0 and status.st_ctime_ns == status.st_mtime_ns
    inode = 0 if is_renumbered else status.st_ino
    attributes = status.st_nlink, status.st_mode, status.st_uid, status.st_gid
    stamp = str(status.st_mtime_ns)
    return Info(False, status.st_size, stamp, status.st_ctime_ns, inode, attributes)


def exists(path: str) -> bool:
    """Whether the name is taken, if only by a dangling link."""
    return info(path) is not None if is_url(path) else os.path.lexists(path)


def permissions(path: str) -> int | None:
    """Return the permission bits, or None in a store, which has none."""
    if is_url(path):
        return None
    with explained("read", path):
        return os.stat(path).st_mode & 0o777


def file_size(path: str) -> int | None:
    found = info(path)
    return None if found is None or found.is_folder else found.size


def is_folder(path: str) -> bool:
    found = info(path)
    return found is not None and found.is_folder


def may_list(folder: str) -> bool:
    # A mount point has folders such as `lost+found`, which only root may look into.
    return is_url(folder) or os.access(folder, os.R_OK | os.X_OK)


def may_change(folder: str) -> bool:
    return is_url(folder) or os.access(folder, os.W_OK | os.X_OK)


def listing(folder: str) -> dict[str, Info]:
    """List the files and folders in `folder`, sorted by name."""
    if is_url(folder):
        return stores.listing(folder)
    return {
        name: found for name in names_in(folder) if (found := info(join(folder, name))) is not None
    }


def names_in(folder: str) -> list[str]:
    """List the names as they are now, dangling links too. None are in a missing folder."""
    if is_url(folder):
        return list(stores.fresh_listing(folder))
    with explained("list", folder):
        try:
            return sorted(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []


def small_content(path: str, size: int) -> bytes:
    """Read at most `size` bytes of a file that another process may be writing or removing."""
    try:
        if is_url(path):
            return stores.start_of(path, size)
        with open(path, "rb") as file:
            # `read` reserves all that it is asked for.
            return file.read(min(size, os.fstat(file.fileno()).st_size))
    except OSError:
        return b""


def link_target(path: str) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


def resolved(path: str) -> str:
    """Return the path with every link followed."""
    return path if is_url(path) else os.path.realpath(path)


def absolute(path: str) -> str:
    """Make a path absolute. Unlike os.path.abspath, this leaves `link/..` to the file system."""
    return path if is_url(path) else str(Path(path).absolute())


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder`, or lies below it."""
    return f"{resolved(path)}/".startswith(resolved(folder).rstrip("/") + "/")
