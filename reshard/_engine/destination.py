"""What a job may do to its destination."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from reshard._core.errors import DestinationError, some_of
from reshard._core.output import OutputFile
from reshard._core.sizes import format_size
from reshard._storage import files, writing


@dataclass(frozen=True)
class Destination:
    folder: str
    file: str | None = None
    """The name of the output, if it is a single file in `folder`."""
    old_indexes: Sequence[str] = ()
    old_data: Sequence[str] = ()
    """With `old_indexes`, the files of a checkpoint that is there already."""
    own: Collection[str] = ()
    """Files that an interrupted job put there."""

    def __str__(self) -> str:
        return files.join(self.folder, self.file or "")

    @property
    def old_files(self) -> list[str]:
        return [*self.old_indexes, *self.old_data]

    def path_of(self, name: str) -> str:
        return files.join(self.folder, name)

    def owning(self, names: Collection[str]) -> Destination:
        indexes, data = (
            [n for n in old if n not in names] for old in (self.old_indexes, self.old_data)
        )
        return replace(self, old_indexes=indexes, old_data=data, own=names)

    def lacking(self, outputs: Sequence[OutputFile]) -> list[OutputFile]:
        """`outputs`, less the copies whose original already is where they would go."""
        return [
            output
            for output in outputs
            if output.copy_of is None
            or files.resolved(output.copy_of) != files.resolved(self.path_of(output.name))
        ]

    def check(
        self,
        outputs: Sequence[OutputFile],
        sources: Collection[str],
        overwrite: bool,
        renames: bool,
    ) -> None:
        """Refuse what would lose a file, or could not be finished."""
        names = [output.name for output in outputs]
        self._check_kinds(names)
        old = self.old_files
        replaced = [
            n for n in names if n not in self.own and files.info(self.path_of(n)) is not None
        ]
        finds = (files.identity, files.resolved) if old or replaced or self.own else ()
        protected = {find(path) for path in sources for find in finds}
        for name in (*old, *replaced, *self.own):
            if files.identity(self.path_of(name)) in protected:
                raise DestinationError(
                    f"Writing to {self} would replace {self.path_of(name)}, which is part of the "
                    "source. Choose another destination."
                )
        if replaced and not renames:
            raise DestinationError(
                f"{self.folder} already holds {some_of(replaced)}, and has no rename, so "
                "--overwrite could not keep that until the new checkpoint is complete. Choose "
                "another destination, or remove the old one first."
            )
        if not overwrite and (old or replaced):
            held = "a checkpoint" if old else "files of the same names"
            what = "exists" if self.file else f"already holds {held} ({some_of(old or replaced)})"
            raise DestinationError(f"{self} {what}. Pass --overwrite to replace it.")

    def check_space(self, needed: int) -> None:
        free = writing.free_space(self.folder)
        if free is not None and needed > free:
            kept = " The old checkpoint stays until the new one is complete." * bool(self.old_data)
            raise DestinationError(
                f"{self} needs {format_size(needed)}, but only {format_size(free)} of disk space "
                f"is free there.{kept}"
            )

    def remove(self, names: Sequence[str]) -> None:
        """Durably, and with the folders that this leaves empty."""
        folders = {name[:at] for name in names for at, char in enumerate(name) if char == "/"}
        for name in names:
            writing.remove(self.path_of(name))
        for folder in [*sorted(folders, reverse=True), ""] if names else ():
            writing.sync_folder(self.path_of(folder))
            if folder:
                writing.remove_if_empty(self.path_of(folder))

    def _check_kinds(self, names: Sequence[str]) -> None:
        for name in names:
            if name.startswith("/") or {"..", "."} & set(name.split("/")):
                raise DestinationError(f"The file {name!r} would lie outside {self.folder}.")
            if files.is_folder(self.path_of(name)):
                raise DestinationError(
                    f"{self.path_of(name)} is a folder, but a file must go there."
                )
        for folder in {files.parent(self.path_of(name)) for name in names}:
            while (found := files.info(folder)) is None and folder != files.parent(folder):
                folder = files.parent(folder)
            if found is not None and not found.is_folder:
                raise DestinationError(f"{folder} is a file, but a folder must go there.")
