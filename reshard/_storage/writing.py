"""Creating, syncing, moving and removing files."""

import errno
import fcntl
import os
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from reshard._core.errors import DestinationError
from reshard._core.sizes import KIB
from reshard._storage import files, stores

Buffer = bytes | bytearray | memoryview

_MOST_BUFFERS = 1024  # IOV_MAX on Linux and macOS.
_WORTH_EARLY_WRITEBACK = 256 * KIB


_explained = partial(files.explained, error=DestinationError)


class _OpenFile:
    def __init__(self, path: str, flags: int = 0) -> None:
        from reshard._storage.writeback import writeback_of_job

        self.path, self._writeback, self._is_open = path, writeback_of_job(), True
        with _explained("create", path):
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666)

    def sync(self) -> None:
        with _explained("sync", self.path):
            _sync(self._descriptor)
            # A missing file is left to whoever needs it next, since NFS may show a new one late.
            if not _is_at(self._descriptor, self.path, if_missing=True):
                raise DestinationError(
                    f"{self.path} was replaced while this job wrote it. Run the command again."
                )

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._writeback.forget(self._descriptor)
            with _explained("write", self.path):
                os.close(self._descriptor)

    def _write_back(self, offset: int, length: int) -> None:
        if length >= _WORTH_EARLY_WRITEBACK:
            self._writeback.add(self._descriptor, offset, length)


class FileWriter(_OpenFile):
    """A file of known size, which threads write at their own offsets. What it holds stays."""

    def __init__(self, path: str, size: int) -> None:
        from reshard._storage.huge_pages import HugePages
        from reshard._storage.writeback import is_in_memory, preallocate

        super().__init__(path)
        self.last_write = 0, 0
        """The offset and the length of the latest write that is complete."""
        self._pages = HugePages(path, size) if size and is_in_memory(self._descriptor) else None
        if size and self._pages is None:
            preallocate(self._descriptor, size)

    def write(self, offset: int, buffers: Sequence[Buffer]) -> None:
        """Write `buffers` one after another from `offset`."""
        position = offset
        with _explained("write", self.path):
            for first in range(0, len(buffers), _MOST_BUFFERS):
                position = self._write_all(position, buffers[first : first + _MOST_BUFFERS])
            self.last_write = offset, position - offset
            self._write_back(*self.last_write)

    def close(self) -> None:
        if self._pages is not None:
            self._pages.close()
        super().close()

    def _write_back(self, offset: int, length: int) -> None:
        if self._pages is None:
            super()._write_back(offset, length)

    def _write_all(self, position: int, buffers: Sequence[Buffer]) -> int:
        end = position + sum(map(len, buffers))
        if self._pages is not None:
            self._pages.fetch(position, end - position)
        while position < end:
            written = os.pwritev(self._descriptor, buffers, position)
            position += written
            if position < end:
                buffers = _after(buffers, written)
        return end


class SequentialWriter(_OpenFile):
    """A new file, written front to back, as the plainest mounts require."""

    def __init__(self, path: str) -> None:
        remove(path)
        super().__init__(path, os.O_EXCL)
        self._size = 0

    def append(self, content: Buffer) -> None:
        rest = memoryview(content)
        with _explained("write", self.path):
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
            self._write_back(self._size, len(content))
        self._size += len(content)

    def discard(self) -> None:
        """Close the file and remove it, unless another job has put its own in that place."""
        with closing(self), _explained("remove", self.path):
            is_own = not self._is_open or _is_at(self._descriptor, self.path)
        if is_own:
            remove(self.path)


def put(path: str, content: bytes, is_durable: bool = True) -> None:
    """Write a small file."""
    if files.is_url(path):
        stores.put(path, content)
        return
    with closing(SequentialWriter(path)) as writer:
        writer.append(content)
        if is_durable:
            writer.sync()


def replace_file(path: str, content: bytes) -> None:
    """Write a small file so that it is whole at every moment, where the mount has rename."""
    if files.is_url(path):
        stores.put(path, content)
        return
    make_folder(files.parent(path))
    draft = files.join(files.parent(path), f".{files.basename(path)}.tmp")
    put(draft, content)
    try:
        move(draft, path)
    except DestinationError:
        remove(draft)
        put(path, content)
    sync_folder(files.parent(path))


class Abilities(NamedTuple):
    renames: bool
    writes_anywhere: bool
    """Whether a file can be written at any offset, and synced on the way at no further cost."""


def abilities_of(folder: str) -> Abilities:
    """Find what a mount can do by trying, since it does not say."""
    from reshard._storage.mounts import uploads_whole_files

    if files.is_url(folder):
        return Abilities(False, False)
    first, second = (files.join(folder, f"probe-{os.urandom(8).hex()}") for _ in range(2))

    def works(action: Callable[[], object]) -> bool:
        try:
            action()
        except OSError as cause:
            if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise
            return False
        return True

    def write_backwards() -> None:
        descriptor = os.open(second, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            for offset in (4 * KIB, 0):
                os.pwritev(descriptor, [b"x"], offset)
        finally:
            os.close(descriptor)

    try:
        put(first, b"x", is_durable=False)
        with _explained("write in", folder):
            writes_anywhere = not uploads_whole_files(folder) and works(write_backwards)
            remove(second)
            return Abilities(works(lambda: os.replace(first, second)), writes_anywhere)
    finally:
        remove(first)
        remove(second)


def _sync(descriptor: int) -> None:
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's own cache.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    except OSError as cause:
        # Some network and FUSE mounts cannot sync, and make a file durable when it is closed.
        if cause.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def _after(buffers: Sequence[Buffer], count: int) -> list[Buffer]:
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [memoryview(buffer)[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


def make_folder(path: str) -> list[str]:
    """Create `path`, and return the folders that this took, innermost first."""
    if files.is_url(path):
        return []
    missing = []
    folder = path
    while files.info(folder) is None and folder not in missing:
        missing.append(folder)
        folder = files.parent(folder)
    with _explained("create the folder", path):
        os.makedirs(path, exist_ok=True)
    return missing


@contextmanager
def flocked(path: str, waits: bool) -> Iterator[bool | None]:
    """Lock a file, and yield whether this process has the lock. None if the mount has no locks."""
    while not files.is_url(path):
        make_folder(files.parent(path))
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except FileNotFoundError:
            continue  # The last holder has just removed the folder.
        except OSError:
            break
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
                is_held = True
            except BlockingIOError:
                is_held = False
            except OSError:
                break
            if not is_held or _is_at(descriptor, path):
                yield is_held
                return
        finally:
            with suppress(OSError):  # rclone refuses on closing to have an old file written.
                os.close(descriptor)
    yield None


def _is_at(descriptor: int, path: str, if_missing: bool = False) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return if_missing


def set_permissions(path: str, mode: int) -> None:
    """Set the permissions, where the mount has any."""
    if not files.is_url(path):
        with suppress(OSError):
            os.chmod(path, mode)


def allocated(path: str) -> int:
    try:
        return os.stat(path).st_blocks * 512
    except OSError:
        return 0


def uncache(path: str, offset: int = 0, length: int = 0) -> None:
    """Free a synced file's pages, so that its next read comes from the disk. By default all."""
    if not files.is_url(path) and hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


def most_open_files() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if limit > 0 else 1 << 20


def free_space(path: str) -> int | None:
    """Return the bytes free where `path` is or will be. None if the mount does not tell."""
    if files.is_url(path):
        return None
    while not files.is_folder(path):
        path = files.parent(path)
    with _explained("use", path):
        usage = os.statvfs(path)
    return usage.f_bavail * usage.f_frsize if usage.f_blocks * usage.f_frsize else None


def move(source: str, target: str) -> None:
    with _explained("move the result to", target):
        os.replace(source, target)


def remove(path: str) -> None:
    if files.is_url(path):
        stores.remove(path)
        return
    with _explained("remove", path), suppress(FileNotFoundError):
        os.unlink(path)


def remove_tree(path: str) -> None:
    import shutil

    if files.is_url(path):
        stores.remove_tree(path)
    elif os.path.islink(path):
        remove(path)
    else:
        shutil.rmtree(path, ignore_errors=True)


def remove_if_empty(folder: str) -> None:
    if not files.is_url(folder):
        with suppress(OSError):
            os.rmdir(folder)


def sync_folder(path: str) -> None:
    """Make the names in a folder durable."""
    if files.is_url(path):
        return
    with _explained("sync", path), suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
