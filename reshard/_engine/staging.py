"""Making a job's result appear only when it is complete, whenever the job is stopped.

With rename, files are staged under numbers and then moved in. Without, they are written under
their own names, and those that make the folder a checkpoint come last.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from reshard._core.errors import (
    CheckpointError,
    ConversionError,
    Error,
    UsageError,
    VerificationError,
)
from reshard._core.output import STAGING, OutputFile
from reshard._engine.beacons import exclusive
from reshard._engine.destination import Destination
from reshard._engine.journal import Journal, Record, records_in, release_claims
from reshard._engine.share import Share
from reshard._storage import files, sinks, stores, writing

_FINGERPRINT = re.compile(r"[0-9a-f]{32}")
_HOPELESS = (CheckpointError, ConversionError, UsageError, VerificationError)


class Order(NamedTuple):
    """What a job is to deliver."""

    outputs: Sequence[OutputFile]
    survey: Callable[[], Destination]
    """The destination as it is at the time of the call."""
    sources: Collection[str]
    fingerprint: str
    """Equal for two runs that write the same bytes."""
    overwrite: bool
    max_memory: int
    workers: int | None
    verify: bool


class Stage:
    def __init__(self, order: Order) -> None:
        self._order, self._outputs = order, order.outputs
        self.destination = place = order.survey()
        self.root = place.path_of(f".{place.file}{STAGING}" if place.file else STAGING)
        self.folder = files.join(self.root, order.fingerprint)
        self._abilities = writing.Abilities(*[not files.is_url(place.folder)] * 2)
        self._journal = Journal(self.folder)
        self._is_publishing = False
        self._numbers = sorted(range(len(self._outputs)), key=lambda n: self._outputs[n].commits)

    def check(self) -> None:
        """Changes nothing, so it also serves a dry run."""
        order, records = self._order, records_in(self.folder)
        self._is_publishing = any(record.is_publishing for record in records)
        stores.forget()
        own = {name for folder in self._runs() for name in self._claimed(folder)}
        if self._is_publishing:
            own |= {o.name for n, o in enumerate(self._outputs) if not files.info(self._staged(n))}
        self.destination = order.survey().owning(own)
        renames = self._abilities.renames
        self.destination.check(
            self._outputs, order.sources, order.overwrite or self._is_publishing, renames
        )

    def check_space(self) -> None:
        if not self._is_publishing and not files.is_url(self.root):
            held = [files.join(run, name) for run in self._runs() for name in files.names_in(run)]
            held += map(self.destination.path_of, self.destination.own)
            self.destination.check_space(
                sum(o.size for o in self._outputs) - sum(map(writing.allocated, held))
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """For the one process that publishes. Progress stays if the same command could succeed."""
        created = writing.make_folder(self.root)
        is_over = False
        try:
            with exclusive(self.root, str(self.destination)):
                try:
                    self.probe()
                    self.check()
                    self.check_space()
                except Error:
                    is_over = not self._runs()
                    raise
                try:
                    self._prepare(created)
                    yield
                    is_over = True
                except _HOPELESS:
                    is_over = not self._is_publishing
                    with suppress(Error):
                        self._discard([self.folder] * is_over, self._order_of_claims() * is_over)
                    raise
                finally:
                    if is_over:
                        self._clear()
        finally:
            if is_over:
                writing.remove(files.join(self.root, "lock"))
                for folder in dict.fromkeys([self.root, *created]):
                    writing.remove_if_empty(folder)
                writing.sync_folder(files.parent(self.root))

    def probe(self) -> None:
        self._abilities = writing.abilities_of(self.root)

    def shares(self) -> list[Share]:
        """One for each phase. All of one must be complete before the next begins."""
        numbers, order = self._numbers, self._order
        if self._abilities.renames:
            phases = [[] if self._is_publishing else sorted(numbers)]
        else:
            data = sum(not output.commits for output in self._outputs)
            phases = [numbers[:data], numbers[data:-1], numbers[max(data, len(numbers) - 1) :]]
        return [
            Share(
                {n: (self._outputs[n], self._path(n)) for n in phase},
                self.folder,
                not all(self._abilities),
                order.max_memory,
                order.workers,
                order.verify,
            )
            for phase in phases
        ]

    @property
    def last_phase_publishes(self) -> bool:
        return not self._abilities.renames

    def publish(self) -> None:
        """The old index goes, then the data moves in, then the new index appears."""
        if self._abilities.renames:
            self.check()  # Something may have been put there meanwhile.
        place = self.destination
        if not self._abilities.renames:
            place.remove(place.old_indexes)
            place.remove(place.old_data)
            return
        self._journal.save(Record(is_publishing=True))
        self._is_publishing = True
        names = {output.name for output in self._outputs}
        is_one_swap = len(names) == 1 and names.issuperset(place.old_files)
        place.remove([] if is_one_swap else place.old_indexes)
        place.remove([name for name in place.old_data if name not in names])
        folders = {files.parent(place.path_of(name)) for name in names}
        for folder in sorted(folders):
            folders.update(map(files.parent, writing.make_folder(folder)))
        for commits in (False, True):
            for number, output in enumerate(self._outputs):
                if output.commits == commits and output.name not in place.own:
                    writing.move(self._staged(number), place.path_of(output.name))
            for folder in folders:
                writing.sync_folder(folder)

    def _prepare(self, created: Sequence[str]) -> None:
        others = [run for run in self._runs() if run != self.folder]
        self._discard(others, [name for run in others for name in self._claimed(run)])
        if self._is_publishing and not self._is_all_there():
            self._discard([self.folder], [])
            self.check()
        writing.make_folder(self.folder)
        for folder in (self.root, files.parent(self.root), *map(files.parent, created)):
            writing.sync_folder(folder)
        if not self._abilities.renames:
            claims = self._order_of_claims()
            if self.destination.own or records_in(self.folder):
                sinks.abort_uploads(self.destination.folder, set(claims))
            last = self._numbers[-1]
            self._journal.save(
                Record(claimed=claims, last_claimed=(last, self._outputs[last].size))
            )

    def _is_all_there(self) -> bool:
        place = self.destination
        paths = (
            place.path_of(o.name) if o.name in place.own else self._staged(n)
            for n, o in enumerate(self._outputs)
        )
        return [*map(files.file_size, paths)] == [output.size for output in self._outputs]

    def _order_of_claims(self) -> list[str]:
        return [] if self._abilities.renames else [self._outputs[n].name for n in self._numbers]

    def _claimed(self, run: str) -> list[str]:
        """A checkpoint that is complete is the user's, unless this command is known to have
        completed it. It may have been put there by other means since the run stopped."""
        records = records_in(run)
        claim = next((record for record in records if record.claimed), None)
        if claim is None or any(".." in n.split("/") or n[:1] == "/" for n in claim.claimed):
            return []
        (number, size), path = claim.last_claimed, self.destination.path_of(claim.claimed[-1])
        found = files.file_size(path)
        is_complete = found == size or (found is not None and files.is_url(path))
        # On a mount, a file that was never synced may have its size without its bytes.
        is_own = run == self.folder and (
            not files.is_url(path) or any(number in record.done for record in records)
        )
        return [] if is_complete and not is_own else list(claim.claimed)

    def _discard(self, runs: Sequence[str], names: Sequence[str]) -> None:
        if names:
            sinks.abort_uploads(self.destination.folder, set(names))
            self.destination.remove(names[::-1])
        for run in runs:
            writing.remove_tree(run)

    def _clear(self) -> None:
        release_claims(self.folder)
        writing.remove_tree(self.folder)
        for name in files.names_in(self.root):
            if name.startswith("probe-"):
                writing.remove(files.join(self.root, name))
            elif name not in ("lock", "leases"):
                writing.remove_tree(files.join(self.root, name))

    def _runs(self) -> list[str]:
        return [
            files.join(self.root, n) for n in files.names_in(self.root) if _FINGERPRINT.fullmatch(n)
        ]

    def _staged(self, number: int) -> str:
        """A number for a name, so that no tool takes an unfinished file for a checkpoint."""
        return files.join(self.folder, f"{number}.part")

    def _path(self, number: int) -> str:
        if self._abilities.renames:
            return self._staged(number)
        return self.destination.path_of(self._outputs[number].name)
