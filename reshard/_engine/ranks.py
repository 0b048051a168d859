"""--engine ranks: processes that torchrun or Slurm started, and that share only the destination.

Rank 0 holds the destination and publishes. Each rank's beacon has the token of rank 0's, so
whatever an earlier run left behind, and whenever it shows up, is not taken for this run's. The
token starts with the name of the working folder, which only rank 0 may choose.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from reshard._core.errors import DestinationError, Error, UsageError, some_of
from reshard._engine.assignments import Assignment, balanced
from reshard._engine.heartbeats import BEAT_SECONDS, Beacon, Signal, signals_in
from reshard._engine.staging import Stage
from reshard._storage import files

_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))
_TIMEOUT, _USUAL_TIMEOUT = "RESHARD_RANK_TIMEOUT", 45.0
_POLL_SECONDS = 0.05
_BEATS_OF_ABSENCE = 20
_JOINED, _PUBLISHED, _GONE, _FAILED = "joined", "published", "gone", "failed"


def place_in_launch() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    for rank, count in _LAUNCHERS:
        values = os.environ.get(rank, ""), os.environ.get(count, "")
        if all(value.isdecimal() for value in values) and int(values[0]) < int(values[1]):
            return int(values[0]), int(values[1])
    raise UsageError(
        "--engine ranks needs RANK and WORLD_SIZE, or SLURM_PROCID and SLURM_NTASKS. Start it as "
        "torchrun -m reshard ... or srun reshard ..."
    )


class RankGroup:
    """One rank's view of the others."""

    def __init__(self, stage: Stage, job: str, planning_seconds: float) -> None:
        """`job` is a digest on which all ranks must agree."""
        self._stage = stage
        self.rank, self._count = place_in_launch()
        self._folder = files.join(stage.root, "ranks")
        self._job = f"{job[:12]}x{self._count}"
        self._timeout = _timeout(planning_seconds)
        self._pause = BEAT_SECONDS * max(1, self._count / 32)
        self._poll = (
            self._pause if files.is_url(self._folder) or self._count > 32 else _POLL_SECONDS
        )
        self._heard: dict[int, tuple[Signal | None, float]] = {}
        self._failure: Error | None = None

    def own(self, share: Assignment) -> Assignment:
        sizes = {number: file.size for number, (file, _) in share.outputs.items()}
        return share.part(balanced(sizes, self._count)[self.rank])

    @contextmanager
    def joined(self) -> Iterator[None]:
        """A rank other than 0 leaves this only once the checkpoint is published."""
        if self.rank == 0:
            self._token = f"{files.basename(self._stage.folder)}_{os.urandom(6).hex()}"
        else:
            self._token = self._living_token()
        watched = range(1, self._count) if self.rank == 0 else [0]
        self._leader_seen = time.monotonic()
        self._heard = dict.fromkeys(watched, (None, self._leader_seen))
        self._beacon = Beacon(
            self._folder,
            f"{self._token}-{self._job}-{self.rank}",
            _JOINED,
            self._pause,
            self._listen,
        )
        try:
            self.meet("start")
            if self.rank != 0:
                self._stage.follow(self._token.rpartition("_")[0])
            yield
            if self.rank != 0:
                self._wait(lambda state: state == _PUBLISHED)
        except BaseException as error:
            self._beacon.end(_FAILED, str(error) or "It was interrupted.")
            if self.rank == 0 and isinstance(error, Error):
                with suppress(Error):
                    self._await_stops()
            raise
        if self.rank != 0:
            self._beacon.end(_GONE)
            return
        self._beacon.say(_PUBLISHED)
        with suppress(Error):  # The checkpoint is whole, whatever has become of the others.
            self._wait(lambda state: state == _GONE)
        self._beacon.end()

    def meet(self, point: str) -> None:
        """Go on when all ranks have come to this point."""
        if self.rank == 0:
            self._wait(lambda state: state == point)
            self._beacon.say(point)
        else:
            self._beacon.say(point)
            self._wait(lambda state: state in (point, _PUBLISHED))

    def await_files(self, share: Assignment) -> None:
        """On NFS, another machine's file may show up late."""
        deadline = time.monotonic() + self._timeout
        while self.rank == 0 and (lacking := share.lacking()):
            if time.monotonic() > deadline:
                path = share.outputs[lacking[0]][1]
                raise DestinationError(f"{path}, which another rank wrote, is not there.")
            time.sleep(self._pause)

    def require_well(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _living_token(self) -> str:
        first: dict[str, Signal] = {}
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            for sender, signal in signals_in(self._folder).items():
                if sender.endswith("-0") and first.setdefault(sender, signal).beat < signal.beat:
                    return sender.partition("-")[0]
            time.sleep(self._poll)
        raise self._silence([0])

    def _listen(self) -> None:
        now, signals = time.monotonic(), signals_in(self._folder).values()
        for signal in (signal for signal in signals if signal.sender.startswith(f"{self._token}-")):
            _, job, number = signal.sender.split("-")
            rank, known = int(number), self._heard.get(int(number), (None, 0))[0]
            if job != self._job:
                self._fail(f"Rank {rank} has another source, other options or another world size.")
                continue
            if signal.state == _FAILED:
                reason = files.small_content(files.join(self._folder, signal.name), 2000)
                self._fail(f"Rank {rank} failed: {reason.decode(errors='replace')}")
            if rank in self._heard and (known is None or known.beat < signal.beat):
                self._heard[rank] = signal, now
        if any(signal.sender == f"{self._token}-{self._job}-0" for signal in signals):
            self._leader_seen = now
        elif self.rank and now - self._leader_seen > _BEATS_OF_ABSENCE * self._pause:
            self._fail("Rank 0 has given the job up, and says why in its own output.")
        silent = [
            rank
            for rank, (signal, when) in self._heard.items()
            if now - when > self._timeout and not (signal and signal.state == _GONE)
        ]
        if silent:
            self._failure = self._failure or self._silence(silent)

    def _wait(self, is_there: Callable[[str], bool]) -> None:
        while True:
            self._listen()
            if all(signal and is_there(signal.state) for signal, _ in self._heard.values()):
                return
            self.require_well()
            time.sleep(self._poll)

    def _await_stops(self) -> None:
        """Clearing up too early would take the others' files from them, and the reason too."""
        deadline = time.monotonic() + self._timeout
        while (now := time.monotonic()) < deadline and any(
            signal and signal.state != _FAILED and now - when <= self._timeout
            for signal, when in self._heard.values()
        ):
            time.sleep(self._poll)
            self._listen()

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or DestinationError(reason)

    def _silence(self, ranks: list[int]) -> DestinationError:
        return DestinationError(
            f"Rank {some_of(map(str, ranks))} of {self._count} has not been heard from for "
            f"{self._timeout:g} s, so nothing was published. Run this again, on any number of "
            f"ranks, to finish. {_TIMEOUT} sets the wait."
        )


def _timeout(planning_seconds: float) -> float:
    try:
        return float(os.environ.get(_TIMEOUT) or max(_USUAL_TIMEOUT, round(2 * planning_seconds)))
    except ValueError:
        raise UsageError(f"{_TIMEOUT} must be a number of seconds.") from None
