"""A machine that loses power at a chosen write, sync or rename, and with it what was not synced."""

import itertools
import os
import shutil
import stat
import threading
from contextlib import suppress
from pathlib import Path

from reshard._engine.journal import records_in

CALLS = ("pwritev", "write", "fsync", "replace", "unlink", "rmdir")


class PowerLoss(BaseException):
    pass


class Machine:
    """Watches the calls that change anything under `root`. What is there at the start is durable.

    A file's bytes are durable as of its last fsync, and a folder's names as of the folder's.
    """

    def __init__(self, root, monkeypatch, fails_at=None):
        self.root, self.calls, self._fails_at = Path(root), 0, fails_at
        self._contents, self._names, self._held = {}, {}, []
        self._lock = threading.RLock()
        self.is_dead = False
        for folder in (self.root, *(path for path in self.root.rglob("*") if path.is_dir())):
            self._sync_names(folder)
        for file in (path for path in self.root.rglob("*") if path.is_file()):
            self._contents[file.stat().st_ino] = file.read_bytes()
        self._now = None
        for name in CALLS:
            monkeypatch.setattr(os, name, self._watched(name, getattr(os, name)))

    def restart(self, keeps_names):
        """A disk may also have kept the latest names, with bytes that never reached it."""
        tree = self._now if keeps_names else self._durable(self.root.stat().st_ino)
        stamps = {path: path.stat().st_mtime_ns for path in self.root.rglob("*")}
        shutil.rmtree(self.root)
        self._restore(self.root, tree)
        for path in stamps.keys() & set(self.root.rglob("*")):
            os.utime(path, ns=(stamps[path], stamps[path]))
        for descriptor in self._held:
            os.close(descriptor)

    def _watched(self, name, real):
        def call(target, *arguments, **keywords):
            path = Path(os.readlink(f"/proc/self/fd/{target}") if type(target) is int else target)
            if not path.is_relative_to(self.root) and "dir_fd" not in keywords:
                return real(target, *arguments, **keywords)
            with self._lock:
                self.calls += 1
                if self.calls == self._fails_at:
                    self.is_dead, self._now = True, self._present(self.root)
                if self.is_dead:
                    raise PowerLoss
                if name != "fsync":
                    return real(target, *arguments, **keywords)
                if path.is_dir():
                    return self._sync_names(path)
                self._hold(path)
                self._contents[path.stat().st_ino] = path.read_bytes()
                return None

        return call

    def _hold(self, path):
        """An open file's inode number is not given to another."""
        self._held.append(os.open(path, os.O_RDONLY))

    def _sync_names(self, folder):
        names = {}
        for path in folder.iterdir():
            self._hold(path)
            names[path.name] = path.stat().st_ino, stat.S_ISDIR(path.stat().st_mode)
        self._names[folder.stat().st_ino] = names

    def _durable(self, folder):
        return {
            name: self._durable(inode) if is_folder else self._contents.get(inode, b"")
            for name, (inode, is_folder) in self._names.get(folder, {}).items()
        }

    def _present(self, folder):
        return {
            path.name: self._present(path)
            if path.is_dir()
            else self._contents.get(path.stat().st_ino, bytes(path.stat().st_size))
            for path in folder.iterdir()
        }

    def _restore(self, path, tree):
        if isinstance(tree, bytes):
            path.write_bytes(tree)
            return
        path.mkdir()
        for name, inner in tree.items():
            self._restore(path / name, inner)


def at_every_call(root, monkeypatch, prepare, job):
    """Yields after each restart. `prepare` fills the empty `root`, and `job` changes it."""
    for keeps_names in (False, True):
        for point in range(1, 10_000):
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
            prepare()
            with monkeypatch.context() as patch:
                machine = Machine(root, patch, point)
                try:
                    job()
                except PowerLoss:
                    assert machine.is_dead
            if not machine.is_dead:
                machine._now = machine._present(root)
            machine.restart(keeps_names)
            yield not machine.is_dead
            if not machine.is_dead:
                assert point > 10
                break


def killed_at_every_call(monkeypatch, prepare, job):
    """Yields after each kill of `job`, and at last after its end. Nothing written is lost."""
    for point in itertools.count(1):
        prepare()
        was_killed = killed(monkeypatch, job, at_call(point))
        yield not was_killed
        if not was_killed:
            return


def killed(monkeypatch, job, is_due):
    """Whether `job` came to a change for which `is_due(count, name of the call, arguments)`."""
    counter, dead = itertools.count(1), []

    def watched(name, real):
        def call(*arguments, **keywords):
            is_change = name != "open" or arguments[1] & os.O_CREAT
            is_change = is_change and not (name == "mkdir" and os.path.isdir(arguments[0]))
            if is_change and (dead or is_due(next(counter), name, arguments)):
                dead.append(name)
                raise PowerLoss
            return real(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch, suppress(PowerLoss):
        for name in {*CALLS, "open", "mkdir", "chmod"} - {"fsync"}:
            patch.setattr(os, name, watched(name, getattr(os, name)))
        job()
    return bool(dead)


def at_call(number):
    """For `killed`."""
    return lambda count, call, arguments: count == number


def at_move_to(name):
    """For `killed`: just before a file is moved to a path with this ending, or one of these."""
    return lambda count, call, arguments: call == "replace" and str(arguments[1]).endswith(name)


def contents_of(folder):
    """Each file's bytes and each link's target, by its relative path. No link is followed."""
    found = {}
    for inner, folders, files in os.walk(folder):
        for path in (Path(inner, name) for name in (*folders, *files)):
            if path.is_symlink() or path.is_file():
                content = os.readlink(path) if path.is_symlink() else path.read_bytes()
                found[path.relative_to(folder).as_posix()] = content
    return found


def written_records(destination):
    """A running job's journal records, with their folders. A record's file is empty at first."""
    folders = {file.parent for file in destination.glob(".*/*/*.record")}
    return [(folder, record) for folder in folders for record in records_in(str(folder))]
