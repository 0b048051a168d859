"""Making a job's result appear only when it is complete, whenever the job is stopped.

With rename, files are staged under numbers and then moved in. Without, they are written under
their own names, and those that make the folder a checkpoint come last.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from reshard._core.errors import DestinationError, Error, StoreError
from reshard._core.output import STAGING, OutputFile
from reshard._engine.destination import Destination
from reshard._engine.runs import (
    SWITCHED_MARKER,
    Run,
    has_switched,
    leftovers,
    new_run_folder,
    runs_in,
)
from reshard._engine.settings import RunSettings
from reshard._storage import files, publications, stores, writing
from reshard._storage.publications import Publication, staged_path

if TYPE_CHECKING:
    from reshard._core.arithmetic.quantizing import RoundingError
    from reshard._engine.assignments import Assignment
    from reshard._storage.seals import Seal

_RETRYABLE_ERRORS = (DestinationError, StoreError)


class WriteJob(NamedTuple):
    """What a job is to deliver."""

    outputs: Sequence[OutputFile]
    destination: Destination
    settings: RunSettings
    sources: Collection[str] = ()
    """The files that must not be replaced."""
    survey: Callable[[Destination], Destination] = lambda destination: destination
    """A function that adds what the destination holds at the time, beside its `own` files."""
    fingerprint: str = ""
    """A digest that all machines share for runs of one command that seem to have one source."""
    source_identity: str = ""
    """A digest that runs share only if they do have one source, as far as this machine knows."""


class Stage:
    """The working folder of a job, from the first check to publishing."""

    def __init__(self, job: WriteJob) -> None:
        self._job, self._outputs = job, job.outputs
        self.destination = place = job.destination
        self.root = place.path_of(f".{place.file}{STAGING}" if place.file else STAGING)
        if files.is_url(self.root):
            stores.note_named(self.root)  # That of a single file lies beside it.
        self.folder = new_run_folder(self.root, job.fingerprint, job.source_identity)
        self.notes: list[str] = []
        self.replaced: list[str] = []
        """Every file that goes or is written anew, with what an interrupted job has left."""
        is_local = not files.is_url(place.folder)
        self._abilities = writing.Abilities(is_local, is_local)
        self._is_publishing = False
        self._runs: list[Run] = []
        """Those that the last check found."""
        self._is_new = False
        """Whether this process has made the working folder, and so knows what it holds."""
        self._numbers = sorted(range(len(self._outputs)), key=lambda n: self._outputs[n].commits)

    def check(self) -> None:
        """Check the destination. This changes nothing, so it also serves a dry run."""
        stores.forget()
        self._check_with(runs_in(self.root))

    def check_if_untouched(self) -> None:
        """Refuse before anything is written, unless a job has been there. `held` checks again."""
        if not (files.is_folder(self.root) and files.names_in(self.root)):
            self._check_with([])

    def _check_with(self, runs: list[Run]) -> None:
        self._runs, job, place = runs, self._job, self._job.destination
        own = [name for run in runs for name in self._leftovers(run)]
        switched = any(has_switched(run, place.folder, job.fingerprint) for run in runs)
        with stores.unreported():  # Opening an old checkpoint looks for its config above DST.
            self.destination = job.survey(place._replace(own=frozenset(own), has_switched=switched))
        replaced = self.destination.check(
            self._outputs, job.sources, job.settings.overwrite, self._abilities.renames
        )
        names = {output.name for output in self._outputs}
        left_over = [n for n in own if n not in names and files.exists(self.destination.path_of(n))]
        self.replaced = list(dict.fromkeys([*self.replaced, *replaced, *left_over]))

    def check_space(self) -> None:
        if not files.is_url(self.root):
            folders = [run.folder for run in runs_in(self.root)]
            held = [files.join(run, name) for run in folders for name in files.names_in(run)]
            held += map(self.destination.path_of, self.destination.own)
            needed = sum(output.size for output in self._outputs)
            self.destination.check_space(needed - sum(map(writing.allocated, held)))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the destination, to publish. Progress stays if the same command could succeed."""
        from reshard._engine.locks import exclusive

        created = writing.make_folder(self.root)
        is_over = is_done = False
        try:
            with exclusive(self.root, str(self.destination)) as self._lease:
                try:
                    self._abilities = writing.abilities_of(self.root)
                    with stores.at_a_glance(self.own_folders()):
                        self.check()
                    self.check_space()
                except Error:
                    is_over = not runs_in(self.root)
                    raise
                try:
                    self._prepare(created)
                    yield
                    is_done = True
                except Error as error:
                    self._lease.require()
                    is_over = not (isinstance(error, _RETRYABLE_ERRORS) or self._is_publishing)
                    if is_over:
                        with suppress(Error):
                            self._discard([self.folder], self._claims())
                    raise
                finally:
                    # A folder that a job made through a mount has a marker, which no glance shows.
                    folders = [self.root, self.folder] if self._is_new else [self.root]
                    with stores.at_a_glance(folders if is_done else []):
                        is_over = is_over or (is_done and self._lease.is_held())
                        if is_over:
                            self._clear()
        finally:
            if is_over and not files.is_url(self.root):
                writing.remove(files.join(self.root, "lock"))
                for folder in dict.fromkeys([self.root, *created]):
                    writing.remove_if_empty(folder)
                writing.sync_folder(files.parent(self.root))

    def own_folders(self) -> list[str]:
        """List the folders that a check of the lease and of the destination looks into."""
        return [self.root] if self.destination.file else [self.root, self.destination.folder]

    def follow(self, name: str) -> None:
        """Work in the folder that another process, the one which publishes, has chosen."""
        self.folder = files.join(self.root, name)
        self._abilities = writing.abilities_of(self.root)
        self._is_publishing = self._progress() is not None

    def assignments(self) -> "list[Assignment]":
        """List the files of each phase. One must be complete before the next begins."""
        from reshard._engine.assignments import Assignment

        numbers, settings, renames = self._numbers, self._job.settings, self._abilities.renames
        if renames:
            phases = [[] if self._is_publishing else sorted(numbers)]
        else:
            data = sum(not output.commits for output in self._outputs)
            phases = [numbers[:data], numbers[data:-1], numbers[max(data, len(numbers) - 1) :]]
        is_sequential, found = not all(self._abilities), []
        for phase in phases:
            outputs, paths = {n: self._outputs[n] for n in phase}, {n: self._path(n) for n in phase}
            own = Assignment(outputs, paths, self.folder, settings, is_sequential, renames)
            found.append(own._replace(is_new=self._is_new))
        return found

    def largest_error(self) -> "RoundingError | None":
        """Give that of the FP8 codes, whichever processes and runs have written them."""
        from reshard._engine.computed import findings_of
        from reshard._engine.journal import largest_error_in, records_in

        return largest_error_in(records_in(self.folder)) if findings_of(self._outputs) else None

    def notice_takeover(self) -> None:
        """Stop a job that has lost the destination, if it writes under the new holder's names."""
        if not self._abilities.renames:
            self._lease.require_now_and_then()

    def require_written(self, assignment: "Assignment") -> None:
        """Require that the files of a phase that has ended are all still there, and this job's."""
        self._lease.require()
        if lost := assignment.lacking():
            raise DestinationError(
                f"{lost[0]} was removed or changed while this job ran, so nothing was published. "
                "Run the command again."
            )

    def publish(self) -> None:
        """Remove the old index, then the old data; move in the new data, then the new index."""
        from reshard._storage.seals import seal_of

        if self._abilities.renames:
            self.check()  # Something may have been put there meanwhile.
        place, progress = self.destination, self._progress()
        moved_in = progress.moved_in if progress else set()
        names = {output.name for output in self._outputs}
        indexes = place.old_indexes
        data = [*place.old_data, *(progress.to_remove if progress else ())]
        if len(names) == 1 and names.issuperset([*indexes, *data]):
            indexes, data = [], []  # One rename does it all.
        removed = {n: seal for n in (*indexes, *data) if (seal := seal_of(place.path_of(n)))}
        staged = self._seals(moved_in) if self._abilities.renames else []
        swapped = [name for name in place.in_the_way(self._outputs) if name not in removed]
        if removed or staged:
            self._lease.require()
            publications.announce(self.folder, Publication(removed, staged, swapped))
        else:  # The last phase has published, and ended with a look at the lease.
            self._lease.require_now_and_then()
        self._is_publishing = True
        place.remove(indexes)
        place.remove(data)
        if self._abilities.renames:
            self._move_in(moved_in)

    def _seals(self, moved_in: Collection[str]) -> "list[tuple[str, Seal]]":
        from reshard._storage.seals import seal_of

        seals = []
        for number, output in enumerate(self._outputs):
            is_in = output.name in moved_in
            path = self.destination.path_of(output.name) if is_in else self._path(number)
            if (seal := seal_of(path)) is None:
                raise DestinationError(f"{path} was removed while this job ran. Run it again.")
            seals.append((output.name, seal))
        return seals

    def _move_in(self, moved_in: Collection[str]) -> None:
        place = self.destination
        folders = {files.parent(place.path_of(output.name)) for output in self._outputs}
        for folder in sorted(folders):
            folders.update(map(files.parent, writing.make_folder(folder)))
        for commits in (False, True):
            for number, output in enumerate(self._outputs):
                if output.commits == commits and output.name not in moved_in:
                    writing.move(self._path(number), place.path_of(output.name))
            for folder in (*folders, self.folder):
                writing.sync_folder(folder)

    def _prepare(self, created: Sequence[str]) -> None:
        """Go on with the run of this command on this source, if there is one. The others go."""
        resumed = next(filter(self._can_resume, self._runs), None)
        others = [run for run in self._runs if run is not resumed]
        self._is_new = resumed is None
        if resumed is not None:
            self.folder = resumed.folder
            self._is_publishing = self._progress() is not None
        elif others:
            self.notes.append(_why_afresh(others[0]))
        writing.make_folder(self.folder)
        if others and self.destination.has_switched:
            writing.put(files.join(self.folder, SWITCHED_MARKER), b"")
            writing.sync_folder(self.folder)
        for folder in (self.root, files.parent(self.root), *map(files.parent, created)):
            writing.sync_folder(folder)
        left = [name for run in others for name in self._leftovers(run)]
        self._discard([run.folder for run in others], left)
        if not self._abilities.renames:
            self._claim()

    def _claim(self) -> None:
        """Record the names under which files are about to be written."""
        from reshard._engine.journal import Journal, Record, records_in

        claims = self._claims()
        if self.destination.own or (not self._is_new and records_in(self.folder)):
            from reshard._storage import sinks

            sinks.abort_uploads(self.destination.folder, set(claims))
        about = {output.name: (n, output.size) for n, output in enumerate(self._outputs)}
        Journal(self.folder).save(Record(claimed=claims, claimed_as=about))

    def _can_resume(self, run: Run) -> bool:
        if (run.fingerprint, run.source) != (self._job.fingerprint, self._job.source_identity):
            return False
        progress = publications.progress_of(run.folder, self.destination.folder)
        return progress is None or all(
            name in progress.moved_in or seal.fits(staged_path(run.folder, number))
            for number, (name, seal) in enumerate(progress.publication.staged)
        )

    def _progress(self) -> publications.Progress | None:
        if self._is_new:
            return None
        return publications.progress_of(self.folder, self.destination.folder)

    def _leftovers(self, run: Run) -> list[str]:
        return leftovers(run, self.destination.folder, self._job.fingerprint, self._outputs)

    def _claims(self) -> list[str]:
        return [] if self._abilities.renames else [self._outputs[n].name for n in self._numbers]

    def _discard(self, runs: Sequence[str], names: Sequence[str]) -> None:
        if names:
            from reshard._storage import sinks

            sinks.abort_uploads(self.destination.folder, set(names))
            self.destination.remove(names[::-1])
        for run in runs:
            writing.remove_tree(run)

    def _clear(self) -> None:
        from reshard._engine.journal import release_claims
        from reshard._engine.locks import HOLDER

        release_claims(self.folder)
        writing.remove_tree(self.folder)
        for name in files.names_in(self.root):
            path = files.join(self.root, name)
            # In a store, only a job that went through a mount can have left a lock.
            if name.startswith("probe-") or (name == "lock" and files.is_url(path)):
                writing.remove(path)
            elif name not in ("lock", "leases") and not name.startswith(HOLDER):
                writing.remove_tree(path)

    def _path(self, number: int) -> str:
        if self._abilities.renames:
            return staged_path(self.folder, number)
        return self.destination.path_of(self._outputs[number].name)


def _why_afresh(earlier: Run) -> str:
    if earlier.source is None:
        return "Starting afresh: an earlier run's journal, of version 1, cannot prove its source"
    return "Starting afresh: an earlier run may have had another source or other options"
