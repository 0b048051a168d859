"""What a job may do to its destination."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from reshard._core.errors import DestinationError, some_of
from reshard._core.output import OutputFile
from reshard._core.sizes import format_size
from reshard._storage import files, links, writing

_LONGEST_NAME = 255


class Destination(NamedTuple):
    """The folder or file that a job writes, and what is there already."""

    folder: str
    file: str | None = None
    """The name of the output, if it is a single file in `folder`."""
    old_indexes: Sequence[str] = ()
    old_data: Sequence[str] = ()
    """The files of the checkpoint that is being replaced, other than `old_indexes`."""
    own: Collection[str] = ()
    """Files that an interrupted job put there, or had begun to remove."""
    has_switched: bool = False
    """Whether such a job has already taken the old checkpoint, so that the rest is bystanders."""
    warnings: Sequence[str] = ()
    """Warnings about what stays beside the result."""

    def __str__(self) -> str:
        return files.join(self.folder, self.file or "")

    def path_of(self, name: str) -> str:
        return files.join(self.folder, name)

    def in_the_way(self, outputs: Sequence[OutputFile]) -> list[str]:
        """List the files that have the names of outputs, and are not this job's own."""
        names = (output.name for output in outputs if output.name not in self.own)
        return [name for name in names if files.exists(self.path_of(name))]

    def lacking(self, outputs: Sequence[OutputFile]) -> list[OutputFile]:
        """Return `outputs`, less the copies whose original already is where they would go."""
        return [
            output
            for output in outputs
            if output.copy_of is None
            or files.resolved(output.copy_of) != files.resolved(self.path_of(output.name))
        ]

    def check(
        self, outputs: Sequence[OutputFile], inputs: Collection[str], overwrite: bool, renames: bool
    ) -> list[str]:
        """Refuse what would lose a file, or could not be finished. Returns the files that go."""
        self.check_names([output.name for output in outputs])
        old, replaced = [*self.old_indexes, *self.old_data], self.in_the_way(outputs)
        self.protect(inputs, [*old, *replaced, *self.own])
        if replaced and not renames:
            raise DestinationError(
                f"{self.folder} already holds {some_of(replaced)}, and has no rename, so "
                "--overwrite could not keep that until the new checkpoint is complete. Choose "
                "another destination, or remove the old one first."
            )
        if not overwrite and (old or replaced):
            held = "a checkpoint" if old else "files of the same names"
            what = "exists" if self.file else f"already holds {held} ({some_of(old or replaced)})"
            raise DestinationError(f"{self} {what}.", hint="Pass --overwrite to replace it.")
        for folder in sorted({files.parent(self.path_of(name)) for name in (*old, *replaced)}):
            if not files.may_change(folder):
                raise DestinationError(
                    f"{folder} is write-protected, so --overwrite cannot replace its files."
                )
        return [*old, *replaced]

    def protect(self, sources: Collection[str], names: Sequence[str]) -> None:
        """Refuse to change a file of `sources`, or a link on the way to one."""
        protected = links.places_leading_to(sources) if names else set()
        for path in map(self.path_of, names):
            if links.place_of(path) in protected:
                raise DestinationError(
                    f"Writing to {self} would replace {path}, which is part of the source. Choose "
                    "another destination."
                )

    def check_space(self, needed: int) -> None:
        free = writing.free_space(self.folder)
        if free is not None and needed > free:
            kept = " The old checkpoint stays until the new one is complete."
            raise DestinationError(
                f"{self} needs {format_size(needed)}, but only {format_size(free)} of disk space "
                f"is free there.{kept if self.old_data else ''}"
            )

    def remove(self, names: Sequence[str]) -> None:
        """Durably remove files, and the folders that this leaves empty. Never outside `folder`."""
        inside = filter(links.stays_inside, names)
        names = [name for name in inside if not links.linked_folder(self.folder, name)]
        if not names:
            return
        folders = {folder for name in names for folder in links.folders_of(name)}
        for name in names:
            writing.remove(self.path_of(name))
        for folder in [*sorted(folders, reverse=True), ""]:
            writing.sync_folder(self.path_of(folder))
            if folder:
                writing.remove_if_empty(self.path_of(folder))

    def check_names(self, names: Sequence[str]) -> None:
        """Require that files of these names can be put in the folder, and nowhere else."""
        if files.is_url(self.folder) and not self.file:
            files.listing(self.folder)  # One request answers for all the names.
        for name in names:
            if not links.stays_inside(name) or "." in name.split("/"):
                raise DestinationError(f"The file {name!r} would lie outside {self.folder}.")
            if not _is_file_name(name, self.folder):
                raise DestinationError(f"{self.folder} cannot hold a file named {name!r:.300}.")
            if files.is_folder(path := self.path_of(name)):
                raise DestinationError(f"{path} is a folder, but a file must go there.")
        self._check_folders(names)

    def _check_folders(self, names: Sequence[str]) -> None:
        for inner in sorted({folder for name in names for folder in links.folders_of(name)}):
            if links.is_link(self.path_of(inner)):
                raise DestinationError(
                    f"{self.path_of(inner)} is a link, and reshard never writes through one. "
                    "Remove the link, or choose another destination."
                )
        for folder in {files.parent(self.path_of(name)) for name in names}:
            while (found := files.info(folder)) is None and folder != files.parent(folder):
                if files.is_url(folder) and folder == self.folder:
                    break  # A key needs no folders, and those above may not be the user's to see.
                folder = files.parent(folder)
            if found is not None and not found.is_folder:
                raise DestinationError(f"{folder} is a file, but a folder must go there.")


def _is_file_name(name: str, folder: str) -> bool:
    try:
        encoded = name.encode() if files.is_url(folder) else os.fsencode(name)
    except UnicodeError:
        return False
    return all(len(part) <= _LONGEST_NAME for part in encoded.split(b"/"))
