"""The files that a job reads, and how it knows that they are still the same ones."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from reshard._core.errors import CheckpointError, StoreError
from reshard._core.job_caches import job_scope
from reshard._storage import files, stores

_CLOCK_TICK_NS = 12_000_000
"""Linux stamps files with a clock that may stand still for 10 ms."""
_MOST_SAMPLED_FILES = 8
_WORTH_A_LISTING = 4


class Sources:
    """The files that were read, each by the path under which it was first asked for."""

    def __init__(self) -> None:
        self.seen: dict[str, files.Info] = {}
        """Each file as it was before any of it was read."""
        self._checked: dict[str, files.Info] = {}
        self._real_paths: dict[str, str] = {}
        self._real_folders: dict[str, str] = {}
        self._parsed: dict[str, int] = {}

    def note(self, path: str) -> files.Info | None:
        """Note a file, and return what it was when first noted. None if there is no such file."""
        found = files.info(path)
        if found is None or found.is_folder:
            return None
        if path not in self.seen:
            age = time.time_ns() - found.ctime_ns
            if 0 <= age < _CLOCK_TICK_NS:  # A write within the same tick would leave no trace.
                time.sleep((_CLOCK_TICK_NS - age) / 1e9)
            self._real_paths[path] = self._resolve(path)
        return self.seen.setdefault(path, found)

    def note_parsed(self, path: str, offset: int, content: bytes) -> None:
        """Count bytes of an index or a header, in any order, towards the file's identity."""
        self._parsed[path] = self._parsed.get(path, 0) + xxh3_64_intdigest(content, offset)

    def real_path(self, path: str) -> str:
        """Return where `path` led when noted, whatever links and the working folder are now."""
        return self._real_paths.get(path, path)

    def forget(self, folder: str) -> None:
        for path in [path for path in self.seen if path.startswith(f"{folder}/")]:
            del self.seen[path]
            self._real_paths.pop(path, None)
            self._checked.pop(path, None)

    @job_scope()
    def require_unchanged(self, paths: Iterable[str]) -> None:
        paths = list(paths)
        stores.forget()
        for folder in folders_to_list(paths):
            with suppress(StoreError):
                files.listing(folder)
        for path in paths:
            self.require_same(path, files.info(path))

    def require_in_place(self, path: str) -> None:
        """Require that a noted local file is still at its real path."""
        if path in self.seen:
            self.require_same(path, files.info(self.real_path(path)))

    def require_same(self, path: str, now: files.Info | None) -> None:
        """Require that `now` describes the file that was noted, with the bytes that it had."""
        if now is None or not now.is_unchanged_since(self._checked.get(path, self.seen[path])):
            raise changed(path)
        if now != self.seen[path]:
            self._checked[path] = now

    def shared_identity(self) -> str:
        """Digest what every machine sees alike: sizes, mtimes, ETags and the indexes."""
        return _digest(
            (path, found.size, found.stamp, self._parsed.get(path))
            for path, found in self.seen.items()
        )

    def local_identity(self) -> str:
        """Digest what tells apart the files that `shared_identity` does not."""
        return _digest(
            (path, self.real_path(path), found.ctime_ns, found.inode)
            for path, found in self.seen.items()
        )

    def sampled_content(self) -> str:
        """Digest samples from a few local files, by which machines compare their copies."""
        from reshard._storage.seals import sampled_digest

        paths = sorted(path for path in self.seen if not files.is_url(path))
        paths.sort(key=lambda path: -self.seen[path].size)
        return _digest(
            (path, sampled_digest(self.real_path(path), self.seen[path].size))
            for path in paths[:_MOST_SAMPLED_FILES]
        )

    def _resolve(self, path: str) -> str:
        if files.is_url(path) or os.path.islink(path):
            return files.resolved(path)
        folder, name = os.path.split(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = files.resolved(folder)
        return os.path.join(self._real_folders[folder], name)


def folders_to_list(paths: Iterable[str]) -> set[str]:
    """Give the folders in stores whose listings spare a request for each of `paths`."""
    urls = list(filter(files.is_url, paths))
    return set(map(files.parent, urls)) if len(urls) >= _WORTH_A_LISTING else set()


def changed(path: str) -> CheckpointError:
    return CheckpointError(
        f"{path} changed while it was being read. Let whatever writes it finish, then run this "
        "again."
    )


def _digest(facts: Iterable[tuple[object, ...]]) -> str:
    return xxh3_128_hexdigest(ascii(sorted(facts)).encode())
