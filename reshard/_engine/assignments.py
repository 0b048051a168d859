"""One process's share of the output files, and producing it from where an earlier run stopped."""

import heapq
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard._core.errors import VerificationError
from reshard._core.output import OutputFile
from reshard._core.sizes import MIB
from reshard._core.spans import Span
from reshard._engine.journal import (
    Journal,
    Partial,
    Record,
    Witness,
    records_by_path,
    records_in,
    withdraw,
)
from reshard._engine.local import Engine
from reshard._engine.plan import Mark
from reshard._engine.positioned import Advance, write_wave
from reshard._engine.sequential import write_in_parts
from reshard._storage import files, sinks, stores, writing
from reshard._storage.reader import Reader
from reshard._storage.seals import Seal, seal_of

_MOST_FILES_IN_A_WAVE = 128
_MOST_FILES_IN_A_RECORD = 128
_WORTH_A_RECORD = MIB
_COMPARED_AT_ONCE = MIB


class Assignment(NamedTuple):
    """All that a process needs, so that it can be sent to another machine."""

    outputs: Mapping[int, tuple[OutputFile, str]]
    """By number: each file, and the path at which to write it."""
    journal: str
    is_sequential: bool
    max_memory: int
    workers: int | None
    verify: bool
    is_staged: bool = True
    """If not, the mount is too plain to be trusted with mtimes either."""
    is_one_of_many: bool = False

    def part(self, numbers: Sequence[int]) -> "Assignment":
        return self._replace(outputs={n: self.outputs[n] for n in numbers}, is_one_of_many=True)

    def done(self, records: Sequence[Record]) -> set[int]:
        """The files that are still what a record says they were when they were finished."""
        stores.forget()
        return {
            number
            for record in records
            for number, seal in record.done.items()
            if number in self.outputs and seal.fits(self.outputs[number][1])
        }

    def lacking(self) -> list[int]:
        """The files that are not there at their full size."""
        stores.forget()
        paths = [path for _, path in self.outputs.values()]
        for folder in {files.parent(path) for path in paths if files.is_url(path)}:
            files.listing(folder)  # One request for all its objects.
        return [n for n, (file, path) in self.outputs.items() if files.file_size(path) != file.size]

    def resumed(self, records: Sequence[Record], done: set[int]) -> Partial | None:
        """The furthest that a wave of these files has come."""
        usable = [
            partial
            for _, partial, *_ in records
            if partial and not self.is_sequential and not done.intersection(partial.files)
            if all(
                number in self.outputs and witness.fits(self.outputs[number][1])
                for number, witness in zip(partial.files, partial.witnesses, strict=True)
            )
        ]
        return max(usable, key=lambda partial: partial.written, default=None)

    def bytes_left(self) -> int:
        records = records_in(self.journal)
        done = self.done(records)
        partial = self.resumed(records, done)
        left = sum(file.size for number, (file, _) in self.outputs.items() if number not in done)
        return left - (partial.written if partial else 0)


def produce(share: Assignment, reader: Reader, advance: Advance) -> None:
    if share.outputs:
        _Production(share, reader, advance).run()


def balanced(sizes: Mapping[int, int], count: int) -> list[list[int]]:
    """The numbers in `count` groups of about equal bytes: the largest first, to the lightest."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, group) for group in range(count)]
    for number in sorted(sizes, key=lambda number: -sizes[number]):
        load, group = loads[0]
        groups[group].append(number)
        heapq.heapreplace(loads, (load + sizes[number], group))
    return [sorted(group) for group in groups]


class _Production:
    def __init__(self, share: Assignment, reader: Reader, advance: Advance) -> None:
        self._share, self._advance = share, advance
        parts = [
            sinks.least_part(path, file.size)
            for file, path in share.outputs.values()
            if files.is_url(path)
        ]
        self._least_part = max(parts, default=1)
        self._engine = Engine(
            reader, share.max_memory, share.workers, max(parts, default=None), share.is_one_of_many
        )
        self._lock, self._unrecorded = threading.Lock(), 0
        self._finished, self._seals = Journal(share.journal), dict[int, Seal]()
        self._marks = Journal(share.journal)
        by_path = records_by_path(share.journal)
        records = list(by_path.values())
        self._done = share.done(records)
        self._resumed = share.resumed(records, self._done)
        for record in records:
            if share.outputs.keys() & {
                *record.done,
                *(record.partial.files if record.partial else ()),
            }:
                self._engine.checksums.recall(record.unchecked)
        # A mark must not outlive its files, which are about to be made anew.
        withdraw(
            [
                path
                for path, (_, partial, *_) in by_path.items()
                if partial and partial is not self._resumed and share.outputs.keys() & partial.files
            ]
        )

    def run(self) -> None:
        outputs, engine = self._share.outputs, self._engine
        pending = [number for number in outputs if number not in self._done]
        engine.filler.fetch_headers(p.tensor for n in pending for p in outputs[n][0].payloads)
        if self._share.is_sequential:
            self._write_in_parts(pending)
        else:
            for wave in self._waves(pending):
                self._write_wave(wave)
        engine.finish_checksums()
        if self._share.verify:
            self._compare()

    def _waves(self, pending: list[int]) -> Iterator[Partial]:
        if self._resumed:
            yield self._resumed
            pending = sorted(set(pending) - set(self._resumed.files))
        most = max(min(_MOST_FILES_IN_A_WAVE, writing.most_open_files() * 3 // 8), 1)
        for first in range(0, len(pending), most):
            yield Partial(pending[first : first + most], Mark(), 0)

    def _write_wave(self, wave: Partial) -> None:
        def reached(mark: Mark, written: int, witnesses: Sequence[Witness]) -> None:
            partial = Partial(wave.files, mark, wave.written + written, witnesses)
            self._marks.save(Record(partial=partial, unchecked=self._engine.checksums.remembered()))

        outputs, paths = zip(*(self._share.outputs[number] for number in wave.files), strict=True)
        if wave is not self._resumed:
            for path in filter(files.exists, paths):
                writing.remove(path)
        write_wave(self._engine, outputs, paths, self._advance, wave, reached)
        self._seals |= {number: self._sealed(number) for number in wave.files}
        self._done.update(wave.files)
        self._record()

    def _write_in_parts(self, pending: list[int]) -> None:
        outputs = [self._share.outputs[number] for number in pending]

        def finished(position: int) -> None:
            seal = self._sealed(pending[position])
            with self._lock:
                self._seals[pending[position]] = seal
                self._done.add(pending[position])
                self._unrecorded += outputs[position][0].size
                is_due = self._unrecorded >= _WORTH_A_RECORD or len(self._done) == len(
                    self._share.outputs
                )
                if is_due:
                    self._unrecorded = 0
                    self._record()

        write_in_parts(
            self._engine,
            [file for file, _ in outputs],
            lambda position, parts: sinks.open_sink(outputs[position][1], parts),
            self._advance,
            finished,
            self._least_part,
        )

    def _sealed(self, number: int) -> Seal:
        """Give a file that has been written its permissions, and note how to recognize it."""
        file, path = self._share.outputs[number]
        if file.mode is not None:
            writing.set_permissions(path, file.mode)
        stores.forget()
        # NFS may show a new file late. Such a seal fits nothing, so a rerun writes the file again.
        seal = seal_of(path) or Seal(-1, "")
        return seal if self._share.is_staged else seal._replace(mtime="")

    def _record(self) -> None:
        self._finished.save(Record(self._seals, unchecked=self._engine.checksums.remembered()))
        if len(self._seals) >= _MOST_FILES_IN_A_RECORD:
            self._finished, self._seals = Journal(self._share.journal), {}

    def _compare(self) -> None:
        """Make each file again from the source, and compare it with what the disk gives back."""
        outputs = list(self._share.outputs.values())
        with Reader() as reader:
            write_in_parts(
                self._engine,
                [file for file, _ in outputs],
                lambda position, parts: _Comparison(*outputs[position], reader),
                lambda count: self._advance(0),
                lambda position: None,
            )


class _Comparison:
    needs_order = True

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

    def finish(self) -> None:
        pass

    def abandon(self) -> None:
        pass
