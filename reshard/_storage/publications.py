"""The record of a job that is moving its files in, so that a crash then can be recognized."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import eq
from typing import TYPE_CHECKING, NamedTuple

from reshard._core.output import STAGING
from reshard._storage import files, writing

if TYPE_CHECKING:
    from reshard._storage.seals import Seal

VERSION = 2
PREFIX = "publication-"
DELTA_RECORDS, DELTA_SWITCH = ".weight_sync", "reshard-next.json"
"""A folder within LOCAL, and the record in it while `delta apply` moves its files in."""
_LONGEST = 1 << 30
_DEEPEST_CHECKPOINT = 3


class Publication(NamedTuple):
    """The files that a job takes out and moves in, by their paths from the destination."""

    removed: "Mapping[str, Seal]"
    staged: "Sequence[tuple[str, Seal]]"
    """The new files, by number. There are none where files are written under their final names."""
    swapped: Collection[str] = ()
    """Files that were there, and that stay until a staged one takes their place."""

    def accounts_for(self, present: "Mapping[str, Seal | None]") -> bool:
        """Whether each file that is present is like the old or the new one of its name."""
        old, new = self.removed, dict(self.staged)
        return all(
            name in self.swapped or seal.is_like(old.get(name)) or seal.is_like(new.get(name))
            for name, seal in present.items()
            if seal is not None
        )


class Progress(NamedTuple):
    """How far a publication has come, by what is in the destination now."""

    publication: Publication
    to_remove: set[str]
    moved_in: set[str]

    @property
    def has_begun(self) -> bool:
        return bool(self.moved_in) or len(self.to_remove) < len(self.publication.removed)

    @property
    def is_all_in(self) -> bool:
        return len(self.moved_in) == len(self.publication.staged)

    @property
    def fragments(self) -> set[str]:
        """The files that are part of no whole checkpoint, old or new."""
        if not self.has_begun:
            return set()
        if self.is_all_in:
            return self.to_remove
        return self.to_remove | (self.moved_in - set(self.publication.swapped))


def staged_path(run: str, number: int) -> str:
    """Name a staged file by number, so that no tool takes an unfinished one for a checkpoint."""
    return files.join(run, f"{number}.part")


def announce(run: str, publication: Publication) -> None:
    """Record a publication durably, in a new file, since a crash could tear a rewritten one."""
    fields = {"version": VERSION, "is_publishing": True, **publication._asdict()}
    path = files.join(run, f"{PREFIX}{os.urandom(6).hex()}.record")
    writing.put(path, json.dumps(fields).encode())
    writing.sync_folder(run)


def progress_of(run: str, destination: str) -> Progress | None:
    """Compare the records in the working folder `run` with the destination, if it has any."""
    from reshard._storage.seals import Seal, seal_of

    if (publication := _publication_in(run)) is None:
        return None
    removed, staged, swapped = publication
    present = {name: seal_of(files.join(destination, name)) for name in {*removed, *dict(staged)}}
    # A copy of the destination has other mtimes. They count once anyone else has written there.
    is_same = Seal.is_like if publication.accounts_for(present) else eq
    moved_in = {
        name
        for number, (name, seal) in enumerate(staged)
        if is_same(seal, present[name])
        # The old file of that name may look just like the new one.
        if not ((name in removed or name in swapped) and files.exists(staged_path(run, number)))
    }
    to_remove = {name for name, seal in removed.items() if is_same(seal, present[name])}
    return Progress(publication, to_remove - moved_in, moved_in)


def unfinished_destination(folder: str, names: Collection[str]) -> str | None:
    """Find the destination, `folder` or one above it, where any of these files is a fragment."""
    if files.is_url(folder):
        return None  # In a store no file is moved in, and none takes another's place.
    destination, prefix = files.resolved(folder), ""
    for _ in range(_DEEPEST_CHECKPOINT):
        for progress in _progresses_in(destination):
            if not progress.fragments.isdisjoint(prefix + name for name in names):
                return destination
        destination, prefix = files.parent(destination), f"{files.basename(destination)}/{prefix}"
    return None


def awaited_files(destination: str) -> set[str]:
    """List the files of a new checkpoint that is not yet whole, if the old one no longer is."""
    return {
        name
        for progress in _progresses_in(destination)
        if len(progress.to_remove) < len(progress.publication.removed) and not progress.is_all_in
        for name, _ in progress.publication.staged
    }


def added_fragments(destination: str) -> set[str]:
    """List the files so far of a checkpoint which is not yet whole, and replaces none."""
    progresses = (p for p in _progresses_in(destination) if not p.publication.removed)
    return {name for progress in progresses for name in progress.fragments}


def _progresses_in(destination: str) -> Iterator[Progress]:
    root = files.join(destination, STAGING)
    if not files.may_list(root):
        return
    for run in files.names_in(root):
        path = files.join(root, run)
        if files.may_list(path) and (progress := progress_of(path, destination)):
            yield progress


def _publication_in(run: str) -> Publication | None:
    """Join the records of a job and of those that resumed it."""
    records = list(_records_in(run))
    removed = {name: seal for record in records for name, seal in record.removed.items()}
    swapped = {name for record in records for name in record.swapped}
    return Publication(removed, records[0].staged, swapped) if records else None


def _records_in(run: str) -> Iterator[Publication]:
    from reshard._storage.seals import Seal

    for name in files.names_in(run):
        if name.startswith(PREFIX):
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                fields = json.loads(files.small_content(files.join(run, name), _LONGEST))
                if fields["version"] == VERSION:
                    yield Publication(
                        {old: Seal(*seal) for old, seal in fields["removed"].items()},
                        [(new, Seal(*seal)) for new, seal in fields["staged"]],
                        fields["swapped"],
                    )
