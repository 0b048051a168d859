"""Producing an assignment's files, from where an earlier run stopped."""

import threading
from collections.abc import Iterator

from reshard._core.errors import VerificationError
from reshard._core.output import OutputFile
from reshard._core.sizes import MIB
from reshard._core.spans import Span
from reshard._engine.assignments import Assignment
from reshard._engine.computed import findings_of
from reshard._engine.journal import (
    Journal,
    Partial,
    Record,
    largest_error_in,
    records_by_path,
    withdraw,
)
from reshard._engine.local import Engine
from reshard._engine.plan import Mark, boxes_from
from reshard._engine.positioned import write_batch
from reshard._engine.sequential import write_in_parts
from reshard._engine.threads import Advance
from reshard._storage import files, sinks, stores, writing
from reshard._storage.reader import Reader
from reshard._storage.seals import Seal, seal_of

_MOST_FILES_IN_A_BATCH = 128
_MOST_FILES_IN_A_RECORD = 128
_WORTH_A_RECORD = MIB
_COMPARED_AT_ONCE = MIB
_SHARE_TO_QUANTIZE = 32 * MIB
"""The memory for a worker's buffers, and for a tile of FP8 codes with its input."""


def produce(assignment: Assignment, reader: Reader, advance: Advance) -> None:
    if assignment.outputs:
        _Production(assignment, reader, advance).run()


class _Production:
    """The writing of one assignment, with its records in the journal."""

    def __init__(self, assignment: Assignment, reader: Reader, advance: Advance) -> None:
        self._assignment, self._advance = assignment, advance
        self._outputs, self._paths = assignment.outputs, assignment.paths
        urls = {number: path for number, path in self._paths.items() if files.is_url(path)}
        parts = (sinks.least_part(url, self._outputs[number].size) for number, url in urls.items())
        self._upload_part = max(parts, default=None)
        memory, workers = assignment.settings.max_memory, assignment.settings.workers
        self._findings = findings_of(self._outputs.values())
        share = 0 if self._findings is None else _SHARE_TO_QUANTIZE
        self._engine = Engine(
            reader, memory, workers, self._upload_part, assignment.is_one_of_many, share
        )
        self._lock, self._unrecorded = threading.Lock(), 0
        self._finished, self._seals = Journal(assignment.journal), dict[int, Seal]()
        self._marks = Journal(assignment.journal)
        by_path = {} if assignment.is_new else records_by_path(assignment.journal)
        records = list(by_path.values())
        self._done = assignment.done(records)
        self._resumed = assignment.resume_point(records, self._done)
        if self._findings is not None:
            self._findings.add_error(largest_error_in(records))
        stale = []
        for path, (done, partial, unchecked, *_) in by_path.items():
            is_begun = partial and self._outputs.keys() & partial.files
            if is_begun or self._outputs.keys() & done:
                self._engine.checksums.restore(unchecked)
            if is_begun and partial is not self._resumed:
                stale.append(path)
        withdraw(stale)  # A mark must not outlive its files, which are about to be made anew.

    def run(self) -> None:
        pending = {n: file for n, file in self._outputs.items() if n not in self._done}
        if self._assignment.is_sequential:
            least = self._upload_part or 1
            write_in_parts(self._engine, pending, self._open, self._advance, self._finish, least)
        else:
            for batch in self._batches(list(pending)):
                self._write_batch(batch)
        self._engine.finish_checksums()
        if self._assignment.settings.verify:
            self._compare()

    def _batches(self, pending: list[int]) -> Iterator[Partial]:
        if self._resumed:
            yield self._resumed
            pending = sorted(set(pending) - set(self._resumed.files))
        most = max(min(_MOST_FILES_IN_A_BATCH, writing.most_open_files() * 3 // 8), 1)
        for first in range(0, len(pending), most):
            yield Partial(pending[first : first + most], Mark(), 0)

    def _write_batch(self, batch: Partial) -> None:
        def reached(partial: Partial) -> None:
            self._marks.save(self._with_findings(Record(partial=partial)))

        outputs = [(self._outputs[number], self._paths[number]) for number in batch.files]
        for _, path in outputs:
            if batch is not self._resumed and files.exists(path):
                writing.remove(path)
        with self._engine.about_to_fill(boxes_from([file for file, _ in outputs], batch.mark)):
            write_batch(self._engine, outputs, batch, self._advance, reached)
        self._seals |= {number: self._seal(number) for number in batch.files}
        self._done.update(batch.files)
        self._record()

    def _open(self, number: int, parts: int) -> sinks.Sink:
        return sinks.open_sink(self._paths[number], parts)

    def _finish(self, number: int) -> None:
        """Note, from any thread, that all the parts of a file are written."""
        seal = self._seal(number)
        with self._lock:
            self._seals[number] = seal
            self._done.add(number)
            self._unrecorded += self._outputs[number].size
            if self._unrecorded >= _WORTH_A_RECORD or len(self._done) == len(self._outputs):
                self._unrecorded = 0
                self._record()

    def _seal(self, number: int) -> Seal:
        """Give a file that has been written its permissions, and note how to recognize it."""
        file, path = self._outputs[number], self._paths[number]
        if file.mode is not None:
            writing.set_permissions(path, file.mode)
        stores.forget()
        # NFS may show a new file late. Such a seal fits nothing, so a rerun writes the file again.
        seal = seal_of(path) or Seal(-1, "")
        # A mount of a bucket gives a file another mtime once it has been uploaded.
        return seal._replace(mtime="") if self._assignment.is_sequential else seal

    def _record(self) -> None:
        self._finished.save(self._with_findings(Record(self._seals)))
        if len(self._seals) >= _MOST_FILES_IN_A_RECORD:
            self._finished, self._seals = Journal(self._assignment.journal), {}

    def _with_findings(self, record: Record) -> Record:
        """Add what reading has shown so far, since a later run does not read that again."""
        error = self._findings.largest_error if self._findings else None
        return record._replace(unchecked=self._engine.checksums.snapshot(), largest_error=error)

    def _compare(self) -> None:
        """Make each file again from the source, and compare it with what the disk gives back."""

        def open_sink(number: int, parts: int) -> _Comparison:
            return _Comparison(self._outputs[number], self._paths[number], reader)

        with Reader() as reader:
            write_in_parts(self._engine, self._outputs, open_sink, lambda count: self._advance(0))


class _Comparison(sinks.Sink):
    """A sink that compares its parts with a file, instead of writing them."""

    def __init__(self, file: OutputFile, path: str, reader: Reader) -> None:
        self._name, self._position = file.name, 0
        writing.uncache(path)
        if files.file_size(path) != file.size:
            raise VerificationError(f"--verify: {file.name} does not have its {file.size:,} bytes.")
        self._stored = reader.window(Span(path, 0, file.size))

    def write(self, number: int, part: memoryview) -> None:
        for start in range(0, len(part), _COMPARED_AT_ONCE):
            expected = part[start : start + _COMPARED_AT_ONCE]
            if self._stored.read(self._position, len(expected)) != expected.tobytes():
                raise VerificationError(
                    f"--verify: {self._name} reads back differently after byte {self._position:,}, "
                    "so nothing was published. Check the disk and the memory."
                )
            self._position += len(expected)
