"""The output files of one process, and how far earlier runs have come with them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reshard._core.output import OutputFile
from reshard._engine.journal import (
    Partial,
    Record,
    records_in,
)
from reshard._engine.settings import RunSettings
from reshard._storage import files, stores


class Assignment(NamedTuple):
    """Files for one process to write, with all that it needs, even on another machine."""

    outputs: Mapping[int, OutputFile]
    """The files, by their numbers in the job."""
    paths: Mapping[int, str]
    journal: str
    settings: RunSettings
    is_sequential: bool
    is_staged: bool = True
    """Whether the files are renamed later."""
    is_one_of_many: bool = False
    is_new: bool = False
    """Whether nothing can have begun these files, so that the journal need not be read."""

    @property
    def sizes(self) -> dict[int, int]:
        return {number: file.size for number, file in self.outputs.items()}

    def part(self, numbers: Sequence[int]) -> "Assignment":
        outputs, paths = {n: self.outputs[n] for n in numbers}, {n: self.paths[n] for n in numbers}
        return self._replace(outputs=outputs, paths=paths, is_one_of_many=True, is_new=False)

    def done(self, records: Sequence[Record]) -> set[int]:
        """Find the files that are still what a record says they were when they were finished."""
        stores.forget()
        seals = (item for record in records for item in record.done.items())
        return {n for n, seal in seals if n in self.paths and seal.fits(self.paths[n])}

    def lacking(self) -> list[str]:
        """List the paths of the files that are not there at their full size."""
        stores.forget()
        for folder in {files.parent(path) for path in self.paths.values() if files.is_url(path)}:
            files.listing(folder)  # One request for all its objects.
        return [p for n, p in self.paths.items() if files.file_size(p) != self.outputs[n].size]

    def resume_point(self, records: Sequence[Record], done: set[int]) -> Partial | None:
        """Find the furthest that a batch of these files has come."""

        def is_usable(partial: Partial) -> bool:
            return done.isdisjoint(partial.files) and all(
                number in self.paths and synced.fits(self.paths[number])
                for number, synced in zip(partial.files, partial.ranges, strict=True)
            )

        partials = [] if self.is_sequential else [r.partial for r in records if r.partial]
        return max(filter(is_usable, partials), key=lambda partial: partial.written, default=None)

    def bytes_left(self) -> int:
        records = records_in(self.journal) if self.outputs and not self.is_new else []
        done = self.done(records)
        partial = self.resume_point(records, done)
        left = sum(size for number, size in self.sizes.items() if number not in done)
        return left - (partial.written if partial else 0)
