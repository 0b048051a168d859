"""Keeping two jobs out of one folder, also where only one of their machines has flock.

Every holder beats, and takes flock if it can. The lock alone decides only between two that have it
on one host: sshfs, virtiofs, gVisor, Lustre's localflock and NFS's nolock grant it once on each.
Any other rival is watched until it beats or counts as dead.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from zlib import crc32

from reshard._core.errors import DestinationError, Error
from reshard._engine.heartbeats import BEAT_SECONDS, Beat, Heartbeat, latest_beats
from reshard._storage import files, links, writing

HOLDER = "holder-"
_LEASE_SECONDS = 6.0
_WITH_FLOCK, _WITHOUT_FLOCK = "locks", "holds"


class BusyError(DestinationError):
    """Another job holds the folder."""


class Lease:
    """Proof that a folder is still this job's. A lock is none: it outlives its file's removal."""

    def __init__(self, token_file: str, what: str) -> None:
        self.token_file, self._what = token_file, what
        self._confirmed = time.monotonic()

    def is_held(self) -> bool:
        return files.basename(self.token_file) in files.names_in(files.parent(self.token_file))

    def require(self) -> None:
        now = time.monotonic()
        if not self.is_held():
            raise DestinationError(
                f"{self._what} was removed, or taken over by another job, while this one wrote to "
                "it. Run the command again."
            )
        self._confirmed = now

    def require_now_and_then(self) -> None:
        """Look only if this job could have stood still for long enough to count as dead."""
        if time.monotonic() - self._confirmed > _LEASE_SECONDS / 2:
            self.require()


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
    with writing.flocked(files.join(folder, "lock"), waits) as has_flock:
        if has_flock is False:
            raise _busy(what)
        state = _WITH_FLOCK if has_flock else _WITHOUT_FLOCK
        leases = files.join(folder, "leases")
        if links.is_link(leases):
            writing.remove(leases)
        sender = f"{_host()}-{os.getpid()}-{os.urandom(6).hex()}"
        while True:
            pause = 2 * BEAT_SECONDS
            heartbeat = Heartbeat(leases, sender, state, pause, may_stand_still=bool(has_flock))
            try:
                if not _has_living_rival(leases, sender, state):
                    yield
                    return
            finally:
                heartbeat.end()
                writing.remove_if_empty(leases)
            if not waits:
                raise _busy(what)
            time.sleep(BEAT_SECONDS * (1 + os.urandom(1)[0] / 16))


def _has_living_rival(folder: str, own: str, state: str) -> bool:
    rivals = {sender: beat for sender, beat in latest_beats(folder).items() if sender != own}
    deadline = time.monotonic() + _LEASE_SECONDS
    watched = {sender for sender, beat in rivals.items() if not _is_known_dead(beat, state)}
    if any(_is_stopped(process) for process in map(_local_process, watched) if process):
        return True
    while watched and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS)
        now = latest_beats(folder)
        if any(now.get(sender, rivals[sender]) != rivals[sender] for sender in watched):
            return True
    for beat in rivals.values():
        writing.remove(files.join(folder, beat.name))
    return False


def _is_known_dead(rival: Beat, own_state: str) -> bool:
    if (process := _local_process(rival.sender)) is None:
        return False
    if rival.state == own_state == _WITH_FLOCK:
        return True
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):
        pass
    return False


def _is_stopped(process: int) -> bool:
    """Whether Ctrl-Z, a scheduler or a debugger holds a process, which then cannot beat."""
    with suppress(OSError), open(f"/proc/{process}/stat", "rb") as status:
        return status.read().rpartition(b") ")[2].startswith((b"T", b"t"))
    return False


def _local_process(sender: str) -> int | None:
    host, _, rest = sender.partition("-")
    process = rest.partition("-")[0]
    return int(process) if host == _host() and process.isdecimal() else None


def _host() -> str:
    """Identify the host and its process ids, which containers of one name do not share."""
    space = files.link_target("/proc/self/ns/pid")
    return f"{crc32(f'{os.uname().nodename} {space}'.encode()):08x}"


def _busy(what: str) -> BusyError:
    return BusyError(f"Another job is writing {what}. Wait for it to end.")
