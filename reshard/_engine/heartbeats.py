"""Processes that share only a folder tell each other that they are alive, and how far they are.

A heartbeat is a file whose name changes at each beat, so one listing shows all of them, and one
that a killed process left behind is known by standing still.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import NamedTuple
from zlib import crc32

from reshard._core.errors import DestinationError, Error
from reshard._storage import files, links, writing

BEAT_SECONDS = 0.5
HOLDER = "holder-"
_LEASE_SECONDS = 6.0


class Beat(NamedTuple):
    sender: str
    number: int
    state: str

    @property
    def name(self) -> str:
        return f"{self.sender}.{self.number}.{self.state}"


def latest_beats(folder: str) -> dict[str, Beat]:
    """Read the latest beat of each sender."""
    parts = (name.split(".") for name in files.names_in(folder))
    found = [Beat(p[0], int(p[1]), p[2]) for p in parts if len(p) == 3 and p[1].isdecimal()]
    return {beat.sender: beat for beat in sorted(found)}


class Heartbeat:
    """A thread that shows this process to be alive, and in which state, every `pause` seconds."""

    def __init__(
        self,
        folder: str,
        sender: str,
        state: str,
        pause: float,
        on_beat: Callable[[], object] = lambda: None,
    ) -> None:
        self._folder, self._latest = folder, Beat(sender, 0, state)
        self._lock, self._ended = threading.Lock(), threading.Event()
        writing.make_folder(folder)
        self.send(state)
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._keep_beating, pause, on_beat), daemon=True
        )
        self._thread.start()

    def send(self, state: str | None = None, text: str = "") -> None:
        with self._lock:
            old = self._latest
            self._latest = Beat(old.sender, old.number + 1, state or old.state)
            path = files.join(self._folder, self._latest.name)
            writing.put(path, text.encode(errors="replace"), is_durable=False)
            writing.remove(files.join(self._folder, old.name))

    def end(self, state: str | None = None, text: str = "") -> None:
        """Stop beating. With no last state, the file goes."""
        self._ended.set()
        self._thread.join()
        with suppress(Error):
            if state is None:
                writing.remove(files.join(self._folder, self._latest.name))
            else:
                self.send(state, text)

    def _keep_beating(self, pause: float, on_beat: Callable[[], object]) -> None:
        while not self._ended.wait(pause):
            with suppress(Error):  # The others notice a silence that lasts.
                self.send()
                on_beat()


class Lease(NamedTuple):
    """Proof that a folder is still this job's. A lock is none: it outlives its file's removal."""

    token_file: str
    what: str

    def is_held(self) -> bool:
        return files.basename(self.token_file) in files.names_in(files.parent(self.token_file))

    def require(self) -> None:
        if not self.is_held():
            raise DestinationError(
                f"{self.what} was removed, or taken over by another job, while this one wrote to "
                "it. Run the command again."
            )


@contextmanager
def exclusive(folder: str, what: str, waits: bool = False) -> Iterator[Lease]:
    """Keep other jobs out of `folder`, which holds the working files for `what`."""
    if links.is_link(folder):
        raise DestinationError(f"{folder} is a link, and reshard never writes through one.")
    with _locked(folder, what, waits):
        for name in files.names_in(folder):
            if name.startswith(HOLDER):
                writing.remove(files.join(folder, name))
        lease = Lease(files.join(folder, HOLDER + os.urandom(6).hex()), what)
        writing.put(lease.token_file, b"", is_durable=False)
        try:
            yield lease
        finally:
            with suppress(Error):
                writing.remove(lease.token_file)


@contextmanager
def _locked(folder: str, what: str, waits: bool) -> Iterator[None]:
    """Lock `folder` with flock or, where there is none, with a heartbeat."""
    with writing.flocked(files.join(folder, "lock"), waits) as is_held:
        if is_held is False:
            raise _busy(what)
        if is_held:
            yield
            return
        leases = files.join(folder, "leases")
        sender = f"{_host()}-{os.getpid()}-{os.urandom(6).hex()}"
        while True:
            heartbeat = Heartbeat(leases, sender, "holds", 2 * BEAT_SECONDS)
            try:
                if not _has_living_rival(leases, sender):
                    yield
                    return
            finally:
                heartbeat.end()
                writing.remove_if_empty(leases)
            if not waits:
                raise _busy(what)
            time.sleep(BEAT_SECONDS * (1 + os.urandom(1)[0] / 16))


def _has_living_rival(folder: str, own: str) -> bool:
    rivals = {sender: beat for sender, beat in latest_beats(folder).items() if sender != own}
    deadline = time.monotonic() + _LEASE_SECONDS
    watched = {sender for sender in rivals if not _is_known_dead(sender)}
    while watched and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS)
        now = latest_beats(folder)
        if any(now.get(sender, rivals[sender]) != rivals[sender] for sender in watched):
            return True
    for beat in rivals.values():
        writing.remove(files.join(folder, beat.name))
    return False


def _is_known_dead(sender: str) -> bool:
    host, _, rest = sender.partition("-")
    process = rest.partition("-")[0]
    if host != _host() or not process.isdecimal():
        return False
    try:
        os.kill(int(process), 0)
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):
        pass
    return False


def _host() -> str:
    """Identify the host and its process ids, which containers of one name do not share."""
    space = files.link_target("/proc/self/ns/pid")
    return f"{crc32(f'{os.uname().nodename} {space}'.encode()):08x}"


def _busy(what: str) -> DestinationError:
    return DestinationError(f"Another job is writing {what}. Wait for it to end.")
