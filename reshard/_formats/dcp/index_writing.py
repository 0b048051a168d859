"""Writing `.metadata`. Its size is known before the opcodes of its many chunks are."""

import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from reshard._containers.pickles.emit import Emitter, integer, integers, new, text
from reshard._containers.pickles.inert import Global, stand_in
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import IntegerKey, Place, dotted
from reshard._core.dtypes import DType
from reshard._formats.dcp.index import INTEGER_KEYS, METADATA_MODULE, STORAGE_MODULE

_POSITION = struct.Struct("<cBq")
"""Always eight bytes, so that the size of the index does not depend on it."""


class Chunks(NamedTuple):
    """The chunks of one key. Keys that are cut alike share the object."""

    dtype: DType | None
    """The dtype, or None for a value that is no tensor."""
    shape: Shape
    boxes: Sequence[Box]
    files: Sequence[str]
    sizes: Sequence[int]


class IndexWriter(Emitter):
    """An emitter that pastes together from opcodes the objects that each chunk has."""

    def __init__(self, keys: Sequence[tuple[Place, Chunks]], attributes: Mapping[str, Any]) -> None:
        super().__init__(protocol=4)
        self._keys, self._parts = keys, list[bytes]()
        self._size_class = self.shared(Global("torch", "Size"))
        self._size = lru_cache(maxsize=1 << 16)(self._size_opcodes)
        self._index = self._opening(METADATA_MODULE, "MetadataIndex") + self.shared("fqn")
        self._no_hint = self.shared("index") + pickle.NONE + self.shared("offset")
        self._places: dict[int, list[tuple[bytes, bytes]]] = {}
        opening = self._opening(METADATA_MODULE, "Metadata")
        self.out += opening + text("state_dict_metadata") + pickle.EMPTY_DICT
        self._describe()
        self.out += text("storage_data") + pickle.EMPTY_DICT
        self._before = [*self._parts, self._take()]
        paths = {place.key: _path(place) for place, _ in keys}
        usual = {"planner_data": paths, "storage_meta": None, "version": "1.0.0"}
        if numbered := _integer_keys(place for place, _ in keys):
            attributes = {**attributes, INTEGER_KEYS: numbered}
        for field, value in {**usual, **attributes}.items():
            self.value(field)
            self.value(value)
        self.out += _CLOSING
        self._after = self.finish()

    @property
    def size(self) -> int:
        lengths = {
            n: sum(len(a) + _POSITION.size + len(b) for a, b in own)
            for n, own in self._places.items()
        }
        located = (len(self._start(at)) * len(c.files) + lengths[id(c)] for at, c in self._keys)
        return sum(map(len, self._before)) + sum(located) + len(self._after)

    def content(self) -> bytes:
        """Return the index, for files that hold their chunks in the order of the keys."""
        return b"".join([*self._before, *self._locate_chunks(), self._after])

    def _locate_chunks(self) -> Iterator[bytes]:
        ends: dict[str, int] = {}
        for place, chunks in self._keys:
            start, parts = self._start(place), list[bytes]()
            around = self._places[id(chunks)]
            for (before, after), file, size in zip(around, chunks.files, chunks.sizes, strict=True):
                position = ends.get(file, 0)
                ends[file] = position + size
                parts += start, before, _POSITION.pack(pickle.LONG1, 8, position), after
            yield b"".join(parts)

    def _start(self, place: Place) -> bytes:
        return self._index + self.shared(place.key) + self._no_hint

    def _describe(self) -> None:
        tensor = self._opening(METADATA_MODULE, "TensorStorageMetadata") + self.shared("properties")
        properties: Callable[[DType], object] = lru_cache(maxsize=None)(_properties)
        described: dict[int, bytes] = {}
        for place, chunks in self._keys:
            if id(chunks) not in described:
                described[id(chunks)] = self._chunk_list(chunks)
                self._places[id(chunks)] = list(self._around_positions(chunks))
            key = self.shared(place.key)
            self.out += key
            if chunks.dtype is None:
                self.value(new(Global(METADATA_MODULE, "BytesStorageMetadata"), None))
            else:
                self.out += tensor
                self.value(properties(chunks.dtype))
                self._parts += self._take(), described[id(chunks)]
            self.out += pickle.SETITEM

    def _chunk_list(self, chunks: Chunks) -> bytes:
        chunk = self._opening(METADATA_MODULE, "ChunkStorageMetadata") + self.shared("offsets")
        size, sizes, field = map(self.shared, ("size", "sizes", "chunks"))
        listed = (
            chunk + self._size(box.offset) + sizes + self._size(box.shape) + _CLOSING
            for box in sorted(chunks.boxes)
        )
        start = size + self._size(chunks.shape) + field + pickle.EMPTY_LIST + pickle.MARK
        return b"".join([start, *listed, pickle.APPENDS, _CLOSING])

    def _around_positions(self, chunks: Chunks) -> Iterator[tuple[bytes, bytes]]:
        info = self._opening(STORAGE_MODULE, "_StorageInfo") + self.shared("relative_path")
        offset, length = self.shared("offset"), self.shared("length")
        for box, file, size in zip(chunks.boxes, chunks.files, chunks.sizes, strict=True):
            corner = pickle.NONE if chunks.dtype is None else self._size(box.offset)
            yield (
                corner + _CLOSING + info + self.shared(file) + offset,
                length + integer(size) + _CLOSING + pickle.SETITEM,
            )

    def _take(self) -> bytes:
        content = bytes(self.out)
        self.out.clear()
        return content

    def _opening(self, module: str, name: str) -> bytes:
        """Return the opcodes of a new object, up to the first key of its state."""
        kind = self.shared(Global(module, name))
        return kind + pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK

    def _size_opcodes(self, sizes: Shape) -> bytes:
        return self._size_class + integers(sizes) + pickle.TUPLE1 + pickle.REDUCE


_CLOSING = pickle.SETITEMS + pickle.BUILD


def _path(place: Place) -> tuple[str | int, ...]:
    """Spell a path for torch's loader, which reads a number as a position in a list."""
    path = place.path or (place.key,)
    return tuple(
        step if type(step) is int and before != "state" else str(step)
        for before, step in zip((None, *path), path, strict=False)
    )


def _integer_keys(places: Iterable[Place]) -> list[str]:
    paths = (place.path for place in places if place.path and IntegerKey in map(type, place.path))
    keys: set[str] = set()
    for path in paths:
        keys |= {dotted(path[: at + 1]) for at, step in enumerate(path) if type(step) is IntegerKey}
    return sorted(keys)


def _properties(dtype: DType) -> object:
    strided = stand_in("torch.serialization", "_get_layout")("torch.strided")
    contiguous = stand_in(METADATA_MODULE, "_MEM_FORMAT_ENCODING")(0)
    state = stand_in("torch", dtype.name), strided, False, contiguous, False
    return new(Global(METADATA_MODULE, "TensorProperties"), state)
