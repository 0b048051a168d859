"""Reading `.metadata`."""

from collections.abc import Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Global, Record, checked_shape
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
    chunks: list[tuple[Box, Stored | None]]


def read_index(window: Window) -> tuple[list[Described], dict[str, Any]]:
    """Return the keys, and the other attributes of the pickled `Metadata` as inert data."""
    # Classes with no methods let the C unpickler fill the many small objects by itself.
    # They are made anew because a pickle could set their attributes.
    plain: dict[tuple[str, str], Any] = {c: type(c.name, (), {}) for c in _PER_CHUNK}
    # Equal sizes become one object, which saves much of a large index's memory.
    sizes = lru_cache(maxsize=1 << 16)(checked_shape)
    root, _ = load(window, PickleOptions({**plain, Global("torch", "Size"): sizes}))
    attributes = root.fields if isinstance(root, Record) else {}
    if "state_dict_metadata" not in attributes:
        raise CheckpointError(f"{window.span.file} is not the index of a PyTorch DCP checkpoint.")
    try:
        places = _places(attributes.pop("storage_data"), window.span.file)
        paths = attributes.pop("planner_data", None)
        described = _describe_keys(attributes.pop("state_dict_metadata"), places, paths)
        if integers := set(attributes.pop(INTEGER_KEYS, ())):
            described = (_with_integer_keys(key, integers) for key in described)
        return list(described), attributes
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as cause:
        raise CheckpointError(f"{window.span.file} is damaged: {cause}.") from cause


def _places(storage_data: dict[Any, Any], file: str) -> dict[tuple[str, Any], Stored]:
    places = {}
    while storage_data:  # Frees each pair as it goes.
        index, info = storage_data.popitem()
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
        places[index.fqn, corner] = Stored(name, offset, length, bool(transforms))
    return places


def _describe_keys(
    entries: dict[Any, Any], places: dict[tuple[str, Any], Stored], paths: Any
) -> Iterator[Described]:
    boxes: dict[tuple[Shape, Shape], Box] = {}
    for key, entry in entries.items():
        if type(key) is not str:
            raise ValueError("a key is not text")
        path = _path(key, paths.get(key)) if isinstance(paths, dict) else None
        if "Bytes" in entry.origin.name:
            yield Described(key, path, None, (), [(Box((), ()), places.get((key, None)))])
            continue
        tensor, chunks = _attributes(entry, ("properties", "size", "chunks")), []
        for stored in tensor.chunks:
            chunk = _attributes(stored, ("offsets", "sizes"))
            corner = chunk.offsets, chunk.sizes
            box = boxes.get(corner) or boxes.setdefault(corner, Box(*map(checked_shape, corner)))
            chunks.append((box, places.get((key, box.offset))))
        dtype = dtype_named(_attributes(tensor.properties, ("dtype",)).dtype)
        yield Described(key, path, dtype, checked_shape(tensor.size), chunks)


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


def _path(key: str, path: Any) -> KeyPath | None:
    """Return `path` if it spells `key`: a custom planner may keep anything in `planner_data`."""
    is_path = type(path) is tuple and all(type(step) in (str, int) for step in path)
    return path if is_path and path and dotted(path) == key else None


def _with_integer_keys(described: Described, integers: set[str]) -> Described:
    if (path := described.path) is None:
        return described
    steps = (
        IntegerKey(str(step)) if dotted(path[: depth + 1]) in integers else step
        for depth, step in enumerate(path)
    )
    return described._replace(path=tuple(steps))
