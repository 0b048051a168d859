"""Reading a large `.metadata` into columns, with no object for each chunk."""

from collections.abc import Iterator, Sequence
from itertools import groupby, starmap
from math import prod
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
from reshard._formats.dcp.index import Described, Index, Stored
from reshard._formats.dcp.index_records import Column, Places, Records, Tensor

_NOWHERE = -1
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
        first = np.full(len(self.names) + 1, len(self.files))
        np.minimum.at(first, self.files, np.arange(len(self.files)))
        return [n for n in np.argsort(first[:-1]).tolist() if first[n] < len(self.files)]

    def longest_chunks(self) -> list[int]:
        """Give the length of each key's longest chunk. A key with none has an arbitrary one."""
        longest: list[int] = np.maximum.reduceat(np.append(self.lengths, 0), self.starts).tolist()
        return longest

    def plain_keys(self, sizes: dict[int, int]) -> list[bool]:
        """Say of each key whether all its chunks are zips within files of these sizes."""
        ends = np.array([sizes.get(number, -1) for number in range(len(self.names) + 1)])
        odd = np.flatnonzero(~self.is_zip | (self.offsets > ends[self.files] - self.lengths))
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
        self._records, self._file = Records(window), window.span.file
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
        table = self._table(self._keys.of(list(entries)), cuts, self._places(storage_data))
        paths = fields.get("planner_data")
        described = (
            Described(key, index.path_of(key, paths), dtype, shape, Rows(table, number, boxes))
            for number, (key, (dtype, shape, boxes, _, _)) in enumerate(
                zip(entries, cuts, strict=True)
            )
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
        for entry in entries.values():
            if id(entry) in known:
                continue
            if type(entry) is Tensor:
                (dtype, shape, _), own = forms[entry.head], [boxes[at] for at in entry.boxes]
            else:
                dtype, shape, own = index.describe_entry(entry, self._boxes)
            corners = self._corners.of([box.offset if dtype else None for box in own])
            bare = [
                min(prod(box.shape) * (dtype.itemsize if dtype else 0), _LARGEST) for box in own
            ]
            known[id(entry)] = _Cut(dtype, shape, Boxes(own), corners, np.array(bare, np.int64))
        return [known[id(entry)] for entry in entries.values()]

    def _places(self, storage_data: dict[Any, Any]) -> list[Column]:
        """Return a code for each key and corner, and the columns of `Stored`, in stored order."""
        records = self._records
        corners = records.corners.objects()
        if any(corner.keys() - {"offset"} for corner in corners):
            raise Unusual
        keys = self._keys.of(records.keys.objects())
        corner_numbers = self._corners.of([corner.get("offset") for corner in corners])
        files = self._names.of(records.files.objects())
        runs: list[Sequence[Column]] = []
        for kind, pairs in groupby(storage_data.items(), lambda pair: type(pair[0])):
            if kind is not Places:
                runs.append(list(np.array(list(starmap(self._row, pairs)), np.int64).T))
                continue
            for run, _ in pairs:
                codes = _codes(keys[run.keys], corner_numbers[run.corners])
                is_compressed = np.zeros(len(codes), np.bool_)
                runs.append((codes, files[run.files], run.offsets, run.lengths, is_compressed))
                del run.offsets, run.lengths, run.corners
        if not runs or any(type(name) is not str for name in self._names):
            raise Unusual
        kinds = np.int64, np.int32, np.int64, np.int64, np.bool_
        columns: list[Column] = [
            np.concatenate(parts, dtype=kind, casting="unsafe")
            for parts, kind in zip(zip(*runs, strict=True), kinds, strict=True)
        ]
        if min(columns[2].min(), columns[3].min()) < 0:
            raise Unusual
        return columns

    def _row(self, key: Any, value: Any) -> tuple[int, ...]:
        (name, corner), (file, *rest) = index.place_of(key, value, self._file)
        return self._keys[name] << 32 | self._corners[corner], self._names[file], *rest

    def _table(self, keys: Column, cuts: list[_Cut], places: list[Column]) -> Table:
        counts = np.fromiter((len(cut.boxes) for cut in cuts), np.int64, len(cuts))
        wanted = _codes(np.repeat(keys, counts), np.concatenate([cut.corners for cut in cuts]))
        codes = places.pop(0)
        order = np.argsort(codes, kind="stable")  # Of two places for one chunk, the first counts.
        rows = order.take(np.searchsorted(codes[order], wanted), mode="clip")
        is_found = codes[rows] == wanted
        del order, codes, wanted
        files, offsets, lengths, is_compressed = (places.pop(0)[rows] for _ in range(4))
        files[~is_found] = _NOWHERE
        is_bare = lengths == np.concatenate([cut.bare_lengths for cut in cuts])
        is_zip, starts = is_found & ~is_compressed & ~is_bare, np.append(0, np.cumsum(counts))
        return Table(list(self._names), files, offsets, lengths, is_compressed, is_zip, starts)


def _ends_in_chunks(head: Record) -> bool:
    """Whether the list that the records were taken from is the one that holds the chunks."""
    return list(head.fields) == ["properties", "size", "chunks"] and not index.is_value(head)


def _codes(keys: Column, corners: Column) -> Column:
    codes: Column = keys.astype(np.int64) << 32 | corners
    return codes
