"""The working folders of jobs, and the files that unfinished ones have left in the destination."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from reshard._core.deferring import Regex
from reshard._core.output import OutputFile
from reshard._storage import files, links, publications

if TYPE_CHECKING:
    from reshard._engine.journal import Record

_NAME = Regex(r"([0-9a-f]{32})(?:_([0-9a-f]{32})_[0-9a-f]{12})?")
SWITCHED_MARKER = "heir"
"""A file in the folder of a run that has cleared away another's unfinished publication."""


class Run(NamedTuple):
    """A working folder. No name is used twice, so a job cannot take a later one's files."""

    folder: str
    fingerprint: str
    source: str | None
    """The local identity of the source. A version 1 journal has none."""


def new_run_folder(root: str, fingerprint: str, source: str) -> str:
    return files.join(root, f"{fingerprint}_{source}_{os.urandom(6).hex()}")


def runs_in(root: str) -> list[Run]:
    found = filter(None, map(_NAME.fullmatch, files.names_in(root)))
    return [Run(files.join(root, name[0]), name[1], name[2]) for name in found]


def leftovers(
    run: Run, destination: str, fingerprint: str, outputs: Sequence[OutputFile]
) -> list[str]:
    """List the files in `destination` that are `run`'s to remove, those that commit last.

    A checkpoint that is complete is the user's, unless it is the result of this very command,
    which has `fingerprint` and writes `outputs`.
    """
    from reshard._engine.journal import records_in

    is_same_job = run.fingerprint == fingerprint
    names = _claimed_files(records_in(run.folder), destination, is_same_job)
    if run.source is None:
        names += _moved_in_by_version_1(run, destination, outputs)
    if progress := publications.progress_of(run.folder, destination):
        own = progress.fragments
        if is_same_job and progress.is_all_in:
            own = own | progress.moved_in
        commits = {output.name for output in outputs if output.commits}
        names += sorted(own, key=lambda name: (name in commits, name))
    return list(filter(links.stays_inside, names))


def has_switched(run: Run, destination: str, fingerprint: str) -> bool:
    """Whether the checkpoint that `run` was to replace is gone, or nothing but `leftovers`."""
    if files.exists(files.join(run.folder, SWITCHED_MARKER)):
        return True
    progress = publications.progress_of(run.folder, destination)
    if progress is None or not progress.has_begun:
        return False
    return run.fingerprint == fingerprint or not progress.is_all_in


def _claimed_files(records: "Sequence[Record]", destination: str, is_same_job: bool) -> list[str]:
    """List a run's files where there is no rename, less any that have been replaced since."""
    claim = next((record for record in records if record.claimed), None)
    if claim is None:
        return []

    def may_be_own(name: str) -> bool:
        path = files.join(destination, name)
        found = files.file_size(path)
        if found is None or name not in claim.claimed_as:
            return True
        number, size = claim.claimed_as[name]
        if found < size:
            return not files.is_url(path)  # An object appears whole.
        return found == size and _is_recorded(records, number, path) is not False

    last = claim.claimed[-1]
    path = files.join(destination, last)
    found = files.file_size(path)
    if found is not None and (found >= claim.claimed_as[last][1] or files.is_url(path)):
        # On a mount, a file that was never synced may have its size without its bytes.
        number, _ = claim.claimed_as[last]
        is_own = _is_recorded(records, number, path) if files.is_url(path) else may_be_own(last)
        if not (is_same_job and is_own):
            return []
    return list(filter(may_be_own, claim.claimed))


def _is_recorded(records: "Sequence[Record]", number: int, path: str) -> bool | None:
    """Whether a file holds what a record says. None if no record says."""
    seals = [record.done[number] for record in records if number in record.done]
    return any(seal.fits(path) for seal in seals) if seals else None


def _moved_in_by_version_1(run: Run, destination: str, outputs: Sequence[OutputFile]) -> list[str]:
    """List what it moved in, if all its files are this job's, since its record names none."""
    from reshard._engine.journal import records_by_path

    record = next((p for p, r in records_by_path(run.folder).items() if r.is_publishing), None)
    announced = record and files.info(record)
    if not announced:
        return []
    moved = []
    for number, output in enumerate(outputs):
        found = files.info(publications.staged_path(run.folder, number))
        if found is None:
            found = files.info(files.join(destination, output.name))
            moved.append(output.name)
        if found is None or found.size != output.size or int(found.stamp) > int(announced.stamp):
            return []
    return moved if len(moved) < len(outputs) else []
