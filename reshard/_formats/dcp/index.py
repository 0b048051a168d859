"""Reading `.metadata`."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Global, Record, checked_shape, global_of
from reshard._containers.pickles.load import PickleOptions, load
from reshard._containers.torch_load import dtype_named
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import IntegerKey, KeyPath, dotted
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError
from reshard._core.spans import Window

METADATA_MODULE = "torch.distributed.checkpoint.metadata"
STORAGE_MODULE = "torch.distributed.checkpoint.filesystem"
INTEGER_KEYS = "reshard_integer_keys"
"""An attribute of the index: the flat keys that end in an integer key of a dict, which torch's
paths hold as text."""
_PER_CHUNK = (
    Global(METADATA_MODULE, "ChunkStorageMetadata"),
    Global(METADATA_MODULE, "MetadataIndex"),
    Global(STORAGE_MODULE, "_StorageInfo"),
)
_ZSTD = "stream.zstd/1"
_STEPS = frozenset((str, int))
_HANDED_ON = ("version", "mcore_data")
READ_BESIDE_CHUNKS = ("planner_data", INTEGER_KEYS, *_HANDED_ON)
DAMAGE = (AttributeError, IndexError, KeyError, TypeError, ValueError)
"""What reading the objects of a damaged index raises."""
QUANTIZED_DTYPES = {
    name: DType(name, 4 if name == "qint32" else 1, None)
    for name in ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")
}
"""torch.ao's dtypes, whose chunks hold their scales too."""
_KnownBoxes = dict[tuple[Shape, Shape], Box]


class Stored(NamedTuple):
    """Where one chunk or value lies."""

    file: str
    offset: int
    length: int
    is_compressed: bool


class Described(NamedTuple):
    """A key of the index. A value that is no tensor has no dtype, and one chunk."""

    key: str
    path: KeyPath | None
    dtype: DType | None
    shape: Shape
    chunks: Sequence[tuple[Box, Stored | None]]


Index = tuple[list[Described], dict[str, Any]]
"""The keys, and the index's `version` and `mcore_data` as inert data."""


def read_whole_index(window: Window) -> Index:
    """Read any index, with an object for all that it holds."""
    file = window.span.file
    fields = fields_of(load(window, pickle_options())[0], file)
    try:
        storage_data, places = fields["storage_data"], {}
        while storage_data:  # Frees each pair as it goes.
            index, info = storage_data.popitem()
            chunk, stored = place_of(index, info, file)
            places[chunk] = stored
        paths = fields.get("planner_data")
        described = _describe_keys(fields["state_dict_metadata"], places, paths, window.span.length)
        return finished(described, fields)
    except DAMAGE as cause:
        raise CheckpointError(f"{file} is damaged: {cause}.") from cause


def pickle_options() -> PickleOptions:
    # Classes with no methods let the C unpickler fill the many small objects by itself.
    # They are made anew because a pickle could set their attributes.
    plain: dict[tuple[str, str], Any] = {c: type(c.name, (), {}) for c in _PER_CHUNK}
    # Equal sizes become one object, which saves much of a large index's memory.
    sizes = lru_cache(maxsize=1 << 16)(checked_shape)
    return PickleOptions({**plain, Global("torch", "Size"): sizes})


def fields_of(root: Any, file: str) -> dict[str, Any]:
    fields = root.fields if isinstance(root, Record) else {}
    if "state_dict_metadata" not in fields:
        raise CheckpointError(f"{file} is not the index of a PyTorch DCP checkpoint.")
    return fields


def finished(described: Iterable[Described], fields: dict[str, Any]) -> Index:
    if integers := set(fields.get(INTEGER_KEYS, ())):
        described = (_with_integer_keys(key, integers) for key in described)
    return list(described), {name: fields[name] for name in _HANDED_ON if name in fields}


def place_of(index: Any, info: Any, file: str) -> tuple[tuple[str, Any], Stored]:
    """Read a pair of `storage_data`: a chunk's key and corner, and where it lies."""
    index = _attributes(index, ("fqn", "offset"))
    info = _attributes(info, ("relative_path", "offset", "length"))
    name, offset, length = info.relative_path, info.offset, info.length
    if type(name) is not str or type(offset) is not int or type(length) is not int:
        raise ValueError(f"the place of {index.fqn} is not a file and two numbers")
    if offset < 0 or length < 0:
        raise ValueError(f"the place of {index.fqn} is negative")
    transforms = getattr(info, "transform_descriptors", None)
    if transforms and list(transforms) != [_ZSTD]:
        raise CheckpointError(
            f"{file}: {index.fqn} was saved through the extension "
            f"{', '.join(map(str, transforms))}, which reshard does not know."
        )
    corner = getattr(index, "offset", None)
    return (index.fqn, corner), Stored(name, offset, length, bool(transforms))


def _describe_keys(
    entries: dict[Any, Any], places: dict[tuple[str, Any], Stored], paths: Any, size: int
) -> Iterator[Described]:
    known: _KnownBoxes = {}
    count = 0
    for key, entry in entries.items():
        path = path_of(key, paths)
        dtype, shape, boxes = describe_entry(entry, known)
        check_chunk_count(count := count + len(boxes), size)
        chunks = [(box, places.get((key, box.offset if dtype else None))) for box in boxes]
        yield Described(key, path, dtype, shape, chunks)


def check_chunk_count(count: int, index_size: int) -> None:
    """Refuse keys that recall one long list of chunks, which would cost the square of the size."""
    if count > index_size:
        raise ValueError("it lists more chunks than it has bytes")


def is_value(entry: Record) -> bool:
    return "Bytes" in entry.origin.name


def describe_entry(entry: Any, known: _KnownBoxes) -> tuple[DType | None, Shape, list[Box]]:
    if is_value(entry):
        return None, (), [Box((), ())]
    tensor = _attributes(entry, ("properties", "size", "chunks"))
    boxes = [box_of(chunk, known) for chunk in tensor.chunks]
    dtype = _dtype(_attributes(tensor.properties, ("dtype",)).dtype)
    return dtype, checked_shape(tensor.size), boxes


def _dtype(value: object) -> DType:
    origin = global_of(value)
    if origin and origin.module == "torch" and origin.name in QUANTIZED_DTYPES:
        return QUANTIZED_DTYPES[origin.name]
    return dtype_named(value)


def box_of(stored: Any, known: _KnownBoxes) -> Box:
    chunk = _attributes(stored, ("offsets", "sizes"))
    corner = chunk.offsets, chunk.sizes
    return known.get(corner) or known.setdefault(corner, Box(*map(checked_shape, corner)))


def _attributes(value: Any, first_fields: tuple[str, ...]) -> Any:
    """Read an object of torch's class, or of another library's class with the same fields.

    A named tuple, and a class with a state of its own making, keep only the fields' order.
    """
    if not isinstance(value, Record):
        return value
    fields = value.fields or dict(zip(first_fields, value.state or value.args, strict=False))
    if first_fields[0] not in fields:
        raise ValueError(f"its {value.origin} has no {first_fields[0]}")
    return SimpleNamespace(**fields)


def path_of(key: Any, paths: Any) -> KeyPath | None:
    """Return a path only if it spells `key`: a custom planner may keep anything in its data."""
    if type(key) is not str:
        raise ValueError("a key is not text")
    path = paths.get(key) if isinstance(paths, dict) else None
    is_path = type(path) is tuple and _STEPS.issuperset(map(type, path))
    return path if is_path and path and dotted(path) == key else None


def _with_integer_keys(described: Described, integers: set[str]) -> Described:
    if (path := described.path) is None:
        return described
    steps = (
        IntegerKey(str(step)) if dotted(path[: depth + 1]) in integers else step
        for depth, step in enumerate(path)
    )
    return described._replace(path=tuple(steps))
