"""Reading a large `.metadata` into columns, with no object for each chunk."""

from collections.abc import Iterator, Sequence
from itertools import groupby, starmap
from typing import Any, NamedTuple

import numpy as np

from reshard._containers.pickles.abridging import Unusual, require_no_stand_in
from reshard._containers.pickles.inert import Record
from reshard._core.box import Box, Shape
from reshard._core.dtypes import DType
from reshard._core.errors import Error
from reshard._core.lazy import LazySequence
from reshard._core.spans import Window
from reshard._core.tiling import Boxes
from reshard._formats.dcp import index
from reshard._formats.dcp.index import Described, Index, Stored, path_of
from reshard._formats.dcp.index_records import Column, Places, Records, Tensor

_NOWHERE = -1
_ROWS_AT_ONCE = 1 << 16
"""Temporary arrays of this length stay in the cache."""
_LARGEST = (1 << 63) - 1
_PLACE_SAMPLE = {"fqn": 1, "index": 2}, {"relative_path": 3, "offset": 4, "length": 5}


class Table(NamedTuple):
    """Where each chunk lies: those of the first key, then of the second, and so on."""

    names: list[str]
    files: Column
    """Positions in `names`, or `_NOWHERE`."""
    offsets: Column
    lengths: Column
    is_compressed: Column
    is_zip: Column
    """Whether it is stored, uncompressed, in another length than that of its bare elements."""
    starts: Column
    """The first row of each key, and the end."""

    def used_files(self) -> list[int]:
        """List the files in the order in which the chunks first name them."""
        used: dict[int, None] = {}
        is_new = np.append(np.ones(len(self.names), np.bool_), False)
        for at in range(0, len(self.files), _ROWS_AT_ONCE):
            files = self.files[at : at + _ROWS_AT_ONCE]
            used |= dict.fromkeys(files[is_new[files]].tolist())
            is_new[files] = False
        return list(used)

    def longest_chunks(self) -> list[int]:
        """Give the length of each key's longest chunk, which means nothing for a key with none."""
        starts = self.starts[:-1]
        longest: list[int] = np.maximum.reduceat(
            self.lengths, starts[starts < len(self.lengths)]
        ).tolist()
        return longest

    def plain_keys(self, sizes: dict[int, int]) -> list[bool]:
        """Say of each key whether all its chunks are zips within files of these sizes."""
        ends = np.array([sizes.get(number, -1) for number in range(len(self.names) + 1)])
        parts = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(self.files), _ROWS_AT_ONCE))
        fits = [self.offsets[own] <= ends[self.files[own]] - self.lengths[own] for own in parts]
        odd = np.flatnonzero(~(self.is_zip & np.concatenate(fits)))
        plain: list[bool] = (np.diff(np.searchsorted(odd, self.starts)) == 0).tolist()
        return plain


class Rows(LazySequence[tuple[Box, Stored | None]]):
    """The chunks of one key."""

    __slots__ = ("boxes", "number", "table")

    def __init__(self, table: Table, number: int, boxes: Boxes) -> None:
        self.table, self.number, self.boxes = table, number, boxes

    def __len__(self) -> int:
        return len(self.boxes)

    def column(self, values: Column) -> list[Any]:
        start = self.table.starts.item(self.number)
        own: list[Any] = values[start : start + len(self.boxes)].tolist()
        return own

    def made(self) -> Iterator[tuple[Box, Stored | None]]:
        names = self.table.names
        for box, file, *rest in zip(self.boxes, *map(self.column, self.table[1:5]), strict=True):
            yield box, None if file == _NOWHERE else Stored(names[file], *rest)


class _Cut(NamedTuple):
    """What keys with the same record share."""

    dtype: DType | None
    shape: Shape
    boxes: Boxes
    corners: Column
    bare_lengths: Column
    number: int


class _Numbers(dict[Any, int]):
    """Numbers values in the order in which they are asked for."""

    def __missing__(self, value: Any) -> int:
        self[value] = number = len(self)
        return number

    def of(self, values: Sequence[Any]) -> Column:
        return np.fromiter(map(self.__getitem__, values), np.int32, len(values))


def read_columns(window: Window) -> Index | None:
    """Return what `read_whole_index` would, or None for an unusual index or a damaged one."""
    try:
        return _Joiner(window).index()
    except (Unusual, Error, OverflowError, *index.DAMAGE):
        return None


class _Joiner:
    """Finds each chunk's place by its key and its corner."""

    def __init__(self, window: Window) -> None:
        self._records = Records(window)
        self._file, self._size = window.span.file, window.span.length
        self._keys, self._corners, self._names = _Numbers(), _Numbers(), _Numbers()
        self._boxes: dict[tuple[Shape, Shape], Box] = {}

    def index(self) -> Index:
        options = index.pickle_options()
        classes = {kind: set(vars(kind)) for kind in options.known.values() if type(kind) is type}
        root = self._records.abridged.load(self._file, options)
        if any(set(vars(kind)) != names for kind, names in classes.items()):
            raise Unusual
        self._require_usual_frames()
        fields = index.fields_of(root, self._file)
        entries, storage_data = fields["state_dict_metadata"], fields["storage_data"]
        left = [entry for entry in entries.values() if type(entry) is not Tensor]
        left += [pair for pair in storage_data.items() if type(pair[0]) is not Places]
        left += [fields.get(name) for name in index.READ_BESIDE_CHUNKS]
        require_no_stand_in([*left, *self._records.abridged.pieces])
        cuts = self._cuts(entries)
        if not any(cut.boxes for cut in cuts):
            raise Unusual
        self._keys.update(zip(entries, range(len(cuts)), strict=True))
        table = self._table(cuts, storage_data)
        paths = fields.get("planner_data")
        described = (
            Described(key, path_of(key, paths), cut.dtype, cut.shape, Rows(table, at, cut.boxes))
            for at, (key, cut) in enumerate(zip(entries, cuts, strict=True))
        )
        return index.finished(described, fields)

    def _require_usual_frames(self) -> None:
        for piece in self._records.samples:
            pair = self._records.abridged.pieces[piece]
            for found, usual in zip(pair, _PLACE_SAMPLE, strict=True):
                fields = found.fields if isinstance(found, Record) else vars(found)
                if fields not in (usual, {**usual, "transform_descriptors": None}):
                    raise Unusual

    def _cuts(self, entries: dict[Any, Any]) -> list[_Cut]:
        records, known = self._records, dict[int, _Cut]()
        heads = records.heads.objects()
        if not all(isinstance(head, Record) and _ends_in_chunks(head) for head in heads):
            raise Unusual
        forms = [index.describe_entry(head, self._boxes) for head in heads]
        boxes = [index.box_of(own, self._boxes) for own in records.boxes.objects()]
        cuts, count = [], 0
        for entry in entries.values():
            if (cut := known.get(id(entry))) is None:
                if type(entry) is Tensor:
                    (dtype, shape, _), own = forms[entry.head], [boxes[at] for at in entry.boxes]
                else:
                    dtype, shape, own = index.describe_entry(entry, self._boxes)
                cut = known[id(entry)] = self._cut(dtype, shape, own, len(known))
            index.check_chunk_count(count := count + len(cut.boxes), self._size)
            cuts.append(cut)
        return cuts

    def _cut(self, dtype: DType | None, shape: Shape, boxes: list[Box], number: int) -> _Cut:
        corners = self._corners.of([box.offset if dtype else None for box in boxes])
        itemsize = dtype.itemsize if dtype else 0
        bare = np.array([min(box.volume * itemsize, _LARGEST) for box in boxes], np.int64)
        return _Cut(dtype, shape, Boxes(boxes), corners, bare, number)

    def _runs(self, storage_data: dict[Any, Any]) -> Iterator[Sequence[Column]]:
        """Yield the keys, the corners and the columns of `Stored`, from the last place back."""
        records = self._records
        corners = records.corners.objects()
        if any(corner.keys() - {"offset"} for corner in corners):
            raise Unusual
        keys = self._keys.of(records.keys.objects())
        corner_numbers = self._corners.of([corner.get("offset") for corner in corners])
        files = self._names.of(records.files.objects())
        for kind, pairs in groupby(reversed(storage_data.items()), lambda pair: type(pair[0])):
            if kind is not Places:
                yield list(np.array(list(starmap(self._row, pairs)), np.int64).T)
                continue
            for run, _ in pairs:
                numbers = keys[run.keys], corner_numbers[run.corners], files[run.files]
                columns = *numbers, run.offsets, run.lengths, np.zeros(len(run.keys), np.bool_)
                yield [column[::-1] for column in columns]
                del run.keys, run.corners, run.files, run.offsets, run.lengths
        if any(type(name) is not str for name in self._names):
            raise Unusual

    def _row(self, key: Any, value: Any) -> tuple[int, ...]:
        (name, corner), (file, *rest) = index.place_of(key, value, self._file)
        return self._keys[name], self._corners[corner], self._names[file], *rest

    def _table(self, cuts: list[_Cut], storage_data: dict[Any, Any]) -> Table:
        """Put each place in its chunk's row. Of two for one chunk, the first is put last."""
        starts = np.cumsum([0, *(len(cut.boxes) for cut in cuts)])
        distinct = list({cut.number: cut for cut in cuts}.values())
        cut_of_key = np.array([cut.number for cut in cuts])
        codes = np.concatenate([_codes(np.int64(cut.number), cut.corners) for cut in distinct])
        codes, firsts = np.unique(codes, return_index=True)
        positions = np.concatenate([np.arange(len(cut.boxes)) for cut in distinct])[firsts]
        files = np.full(starts[-1], _NOWHERE, np.int32)
        columns = files, *(np.zeros(len(files), kind) for kind in (np.int64, np.int64, np.bool_))
        for keys, corners, *stored in self._runs(storage_data):
            wanted = _codes(cut_of_key.take(keys, mode="clip"), corners)
            at = np.searchsorted(codes, wanted).clip(max=len(codes) - 1)
            is_known = (keys < len(cuts)) & (codes[at] == wanted)
            rows = starts[keys[is_known]] + positions[at[is_known]]
            for column, values in zip(columns, stored, strict=True):
                column[rows] = values[is_known]
        _, _, lengths, is_compressed = columns
        is_zip = np.empty(len(files), np.bool_)
        for cut, rows in _rows_of_cuts(distinct, cut_of_key, starts):
            # Empty chunks may share a corner, and so a place.
            own = positions[np.searchsorted(codes, _codes(np.int64(cut.number), cut.corners))]
            if (own != np.arange(len(own))).any():
                for column in columns:
                    column[rows] = column[rows[:, own]]
            is_zip[rows] = lengths[rows] != cut.bare_lengths
        is_zip &= (files != _NOWHERE) & ~is_compressed
        return Table(list(self._names), files, columns[1], lengths, is_compressed, is_zip, starts)


def _rows_of_cuts(
    cuts: list[_Cut], cut_of_key: Column, starts: Column
) -> Iterator[tuple[_Cut, Column]]:
    """Yield each cut with the rows of some of its keys, a line for each, until all have come."""
    order = np.argsort(cut_of_key, kind="stable")
    groups = np.split(starts[order], np.cumsum(np.bincount(cut_of_key))[:-1])
    for cut, firsts in zip(cuts, groups, strict=True):
        step = _ROWS_AT_ONCE // (len(cut.boxes) + 1) + 1
        for at in range(0, len(firsts), step):
            yield cut, firsts[at : at + step, None] + np.arange(len(cut.boxes))


def _ends_in_chunks(head: Record) -> bool:
    """Whether the list that the records were taken from is the one that holds the chunks."""
    return list(head.fields) == ["properties", "size", "chunks"] and not index.is_value(head)


def _codes(cuts: Any, corners: Column) -> Column:
    codes: Column = cuts.astype(np.int64) << 32 | corners
    return codes
