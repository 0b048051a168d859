"""Reading and writing `N.metadata`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from reshard._containers.numpy_pickles import INTEGER_SCALARS
from reshard._containers.pickles.emit import Emitter, new
from reshard._containers.pickles.inert import Global, Record, checked_shape
from reshard._containers.pickles.load import PickleOptions, load
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import KeyPath, dotted
from reshard._core.dtypes import DTYPES, DType
from reshard._core.errors import CheckpointError
from reshard._core.spans import Window

USUAL_MODULE = "flex_checkpoint.dcp"
_MODULES = {name: f"paddle.distributed.{name}.metadata" for name in (USUAL_MODULE, "checkpoint")}
"""Where the index's classes are, for each value of the trait `index_module`."""
_Holders = dict[Any, list[tuple[int, str]]]


class Piece(NamedTuple):
    box: Box
    flat: range | None
    files: Sequence[str]
    """The files that hold the piece, the one to read first."""


class Described(NamedTuple):
    key: str
    path: KeyPath | None
    dtype: DType | None
    """The dtype, which Paddle records from 3.0 on."""
    shape: Shape
    pieces: Sequence[Piece]
    may_overlap: bool = False


class Index(NamedTuple):
    keys: Sequence[Described]
    module: str = USUAL_MODULE


def read_index(window: Window) -> Index:
    root, _ = load(window, PickleOptions(INTEGER_SCALARS))
    fields = root.fields if isinstance(root, Record) else {}
    if "storage_metadata" not in fields:
        raise CheckpointError(f"{window.span.file} is not the index of a Paddle checkpoint.")
    try:
        holders, paths = _holders(fields["storage_metadata"]), fields.get("flat_mapping") or {}
        keys = fields["state_dict_metadata"].items()
        described = [_describe(key, records, holders, paths) for key, records in keys]
    except (AttributeError, LookupError, TypeError, ValueError) as cause:
        raise CheckpointError(f"{window.span.file} is damaged: {cause}.") from cause
    modules = (name for name, module in _MODULES.items() if module == root.origin.module)
    return Index(described, next(modules, USUAL_MODULE))


def _holders(storage: Any) -> _Holders:
    holders: _Holders = {}
    for record, file in storage.items():
        index = record.fields
        if type(file) is not str:
            raise ValueError("a file name is not text")
        where = index["tensor_key"], checked_shape(index["global_offset"]), _flat(index)
        shape = None if index.get("local_shape") is None else checked_shape(index["local_shape"])
        holders.setdefault((*where, shape), []).append((index.get("replica_id") or 0, file))
    return holders


def _describe(key: Any, records: Any, holders: _Holders, paths: Any) -> Described:
    parts = [record.fields for record in records]
    if type(key) is not str or not parts:
        raise ValueError(f"the key {key!r} has no name or no shards")
    pieces = {piece[:2]: piece for piece in (_piece(key, part, holders) for part in parts)}
    shapes = {checked_shape(part["global_shape"]) for part in parts if part.get("global_shape")}
    dtypes = {_dtype(part.get("dtype")) for part in parts}
    if len(shapes) > 1 or len(dtypes) > 1:
        raise ValueError(f"the shards of {key} disagree on its shape or dtype")
    shape = shapes.pop() if shapes else Box.around(box for box, _ in pieces).stop
    path = _path(key, paths.get(key))
    may_overlap = "global_shape" in parts[0] and "is_flattened" not in parts[0]
    return Described(key, path, dtypes.pop(), shape, list(pieces.values()), may_overlap)


def _path(key: str, path: Any) -> KeyPath | None:
    return path if type(path) is tuple and path and dotted(path) == key else None


def _piece(key: str, part: dict[str, Any], holders: _Holders) -> Piece:
    box = Box(checked_shape(part["global_offset"]), checked_shape(part["local_shape"]))
    where = key, box.offset, _flat(part)
    found = holders.get((*where, box.shape)) or holders.get((*where, None), [])
    return Piece(box, where[2], [file for _, file in sorted(found)])


def _flat(fields: dict[str, Any]) -> range | None:
    bounds = fields.get("flattened_range")
    if not fields.get("is_flattened") or bounds is None:
        return None
    start, stop = checked_shape(bounds)
    return range(start, stop)


def _dtype(name: Any) -> DType | None:
    if name is None:
        return None
    short = str(name).rpartition(".")[2]
    if short not in DTYPES:
        raise ValueError(f"reshard does not know the dtype {name}")
    return DTYPES["bfloat16" if short == "uint16" else short]


def index_bytes(keys: Sequence[Described], module_name: str) -> bytes:
    """Pickle an index. It has the newest fields, which older releases take on and never read."""
    module = _MODULES[module_name]
    tensors: dict[str, list[Record]] = {}
    storage = {}
    for key, _, dtype, shape, pieces, _ in keys:
        tensors[key] = []
        has_replicas = any(len(piece.files) > 1 for piece in pieces)
        for box, _, files in pieces:
            block = {
                "global_offset": box.offset,
                "local_shape": box.shape,
                "is_flattened": False,
                "flattened_range": None,
            }
            described = {**block, "dtype": str(dtype), "global_shape": shape}
            tensors[key].append(new(Global(module, "LocalTensorMetadata"), described))
            for replica, file in enumerate(files):
                replica_id = replica if has_replicas else None
                index = {"tensor_key": key, **block, "replica_id": replica_id}
                storage[new(Global(module, "LocalTensorIndex"), index)] = file
    state = {
        "state_dict_metadata": tensors,
        "storage_metadata": storage,
        "flat_mapping": {key: tuple(map(str, path or (key,))) for key, path, *_ in keys},
    }
    emitter = Emitter(protocol=4)
    emitter.value(new(Global(module, "Metadata"), state))
    return emitter.finish()
