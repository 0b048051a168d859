"""--engine ranks: processes that a launcher started, and that share only the destination.

Rank 0 holds the destination and publishes. Each rank's heartbeat has the token of rank 0's, so
whatever an earlier run left behind, and whenever it shows up, is not taken for this run's. The
token starts with the name of the working folder, which only rank 0 may choose.
"""

import heapq
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from reshard._core.errors import DestinationError, Error, UsageError, some_of
from reshard._engine.assignments import Assignment
from reshard._engine.heartbeats import BEAT_SECONDS, Beat, Heartbeat, latest_beats
from reshard._engine.launchers import own_launch
from reshard._engine.locks import BusyError
from reshard._engine.staging import Stage
from reshard._storage import files
from reshard._storage.remote.outages import working_time

_TIMEOUT, _USUAL_TIMEOUT = "RESHARD_RANK_TIMEOUT", 45.0
_POLL_SECONDS = 0.05
_BEATS_OF_ABSENCE = 20
_JOINED, _PUBLISHED, _GONE, _FAILED = "joined", "published", "gone", "failed"
_INHERITED = "a RANK inherited from the shell or the container"


class RankGroup:
    """One rank's view of the others."""

    def __init__(self, stage: Stage, job: str, planning_seconds: float) -> None:
        """Prepare to join the ranks that have the same `job`, which is a digest."""
        if (launch := own_launch()) is None:
            raise UsageError(
                "--engine ranks needs RANK and WORLD_SIZE, or the variables of Slurm, Open MPI or "
                "PMI. Start it as torchrun -m reshard ..., srun reshard ... or mpirun reshard ..."
            )
        self._stage, self._launch = stage, launch
        self.rank, self._count = launch.rank, launch.ranks
        self._folder = files.join(stage.root, "ranks")
        self._job = f"{job[:12]}x{self._count}"
        self._timeout = _timeout(planning_seconds)
        self._pause = BEAT_SECONDS * max(1, self._count / 32)
        is_costly = files.is_url(self._folder) or self._count > 32
        self._poll = self._pause if is_costly else _POLL_SECONDS
        self._heard: dict[int, tuple[Beat | None, float]] = {}
        self._failure: Error | None = None

    def own_part(self, assignment: Assignment) -> Assignment:
        """Deal the files out, the largest first to the least loaded rank, and keep this rank's."""
        loads, own = [(0, rank) for rank in range(self._count)], []
        for number, size in sorted(assignment.sizes.items(), key=lambda item: -item[1]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + size, rank))
            if rank == self.rank:
                own.append(number)
        return assignment.part(sorted(own))

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold the destination, as rank 0 does. Several processes may take themselves for it."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._stage.held())
            except BusyError as error:
                raise DestinationError(
                    f"{error} If it is a rank of this job, both are {self._launch}. The usual "
                    f"cause is {_INHERITED}."
                ) from None
            yield

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Take part in the job. A rank other than 0 leaves only once the result is published."""
        if self.rank == 0:
            self._token = f"{files.basename(self._stage.folder)}_{os.urandom(6).hex()}"
        else:
            self._token = self._await_leader()
        watched = range(1, self._count) if self.rank == 0 else [0]
        self._leader_seen = working_time()
        self._heard = dict.fromkeys(watched, (None, self._leader_seen))
        sender = f"{self._token}-{self._job}-{self.rank}"
        self._heartbeat = Heartbeat(self._folder, sender, _JOINED, self._pause, self._listen)
        try:
            self._barrier("start")
            if self.rank != 0:
                self._stage.follow(self._token.rpartition("_")[0])
            yield
            if self.rank != 0:
                self._wait(lambda state: state == _PUBLISHED)
        except BaseException as error:
            self._heartbeat.end(_FAILED, str(error) or "It was interrupted.")
            if self.rank == 0 and isinstance(error, Error):
                with suppress(Error):
                    self._await_stops()
            raise
        if self.rank != 0:
            self._heartbeat.end(_GONE)
            return
        self._heartbeat.send(_PUBLISHED)
        with suppress(Error):  # The checkpoint is whole, whatever has become of the others.
            self._wait(lambda state: state == _GONE)
        self._heartbeat.end()

    def _barrier(self, point: str) -> None:
        """Go on when all ranks have come to this point."""
        if self.rank == 0:
            self._wait(lambda state: state == point)
            self._heartbeat.send(point)
        else:
            self._heartbeat.send(point)
            self._wait(lambda state: state in (point, _PUBLISHED))

    def end_phase(self, number: int, assignment: Assignment) -> None:
        """Wait for all ranks, and on rank 0 for their files, which NFS may show late."""
        self._barrier(f"phase{number}")
        deadline = working_time() + self._timeout
        while self.rank == 0 and (lacking := assignment.lacking()):
            if working_time() > deadline:
                raise DestinationError(f"{lacking[0]}, which another rank wrote, is not there.")
            time.sleep(self._pause)

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _await_leader(self) -> str:
        first: dict[str, Beat] = {}
        deadline = working_time() + self._timeout
        while working_time() < deadline:
            for sender, beat in latest_beats(self._folder).items():
                if sender.endswith("-0") and first.setdefault(sender, beat).number < beat.number:
                    return sender.partition("-")[0]
            time.sleep(self._poll)
        raise self._silence([0])

    def _listen(self) -> None:
        now, beats = working_time(), latest_beats(self._folder)
        for sender, beat in beats.items():
            if sender.startswith(f"{self._token}-"):
                self._hear(beat, now)
        if f"{self._token}-{self._job}-0" in beats:
            self._leader_seen = now
        elif self.rank and now - self._leader_seen > _BEATS_OF_ABSENCE * self._pause:
            self._fail("Rank 0 has given the job up, and says why in its own output.")
        silent = [
            rank
            for rank, (beat, when) in self._heard.items()
            if now - when > self._timeout and not (beat and beat.state == _GONE)
        ]
        if silent:
            self._failure = self._failure or self._silence(silent)

    def _hear(self, beat: Beat, now: float) -> None:
        _, job, number = beat.sender.split("-")
        rank, known = int(number), self._heard.get(int(number), (None, 0))[0]
        if job != self._job:
            self._fail(f"Rank {rank} has another source, other options or another world size.")
            return
        if beat.state == _FAILED:
            reason = files.small_content(files.join(self._folder, beat.name), 2000)
            self._fail(f"Rank {rank} failed: {reason.decode(errors='replace')}")
        if rank in self._heard and (known is None or known.number < beat.number):
            self._heard[rank] = beat, now

    def _wait(self, is_there: Callable[[str], bool]) -> None:
        while True:
            self._listen()
            if all(beat and is_there(beat.state) for beat, _ in self._heard.values()):
                return
            self.raise_if_failed()
            time.sleep(self._poll)

    def _await_stops(self) -> None:
        """Wait for the others to stop, or clearing up would take their files and the reason."""
        deadline = working_time() + self._timeout
        while (now := working_time()) < deadline and any(
            beat and beat.state != _FAILED and now - when <= self._timeout
            for beat, when in self._heard.values()
        ):
            time.sleep(self._poll)
            self._listen()

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or DestinationError(reason)

    def _silence(self, ranks: list[int]) -> DestinationError:
        advice = "Run this again, on any number of ranks, to finish."
        if not any(beat for beat, _ in self._heard.values()):
            advice = (
                f"This process is {self._launch}, and has met no other. Unless they have printed "
                f"errors of their own, the usual causes are sbatch without srun, {_INHERITED}, and "
                "a DST that the machines do not share."
            )
        return DestinationError(
            f"Rank {some_of(map(str, ranks))} of {self._count} has not been heard from for "
            f"{self._timeout:g} s, so nothing was published. {advice} {_TIMEOUT} sets the wait."
        )


def _timeout(planning_seconds: float) -> float:
    try:
        return float(os.environ.get(_TIMEOUT) or max(_USUAL_TIMEOUT, round(2 * planning_seconds)))
    except ValueError:
        raise UsageError(f"{_TIMEOUT} must be a number of seconds.") from None
