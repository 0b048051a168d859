"""Reading what `torch.save` wrote, in its zip form and its legacy one."""

from collections.abc import Callable
from functools import cache
from typing import Any

from reshard._containers import zips
from reshard._containers.pickles.inert import (
    Builder,
    Global,
    Record,
    Sealed,
    Tensor,
    checked_shape,
    global_of,
    stand_in,
)
from reshard._containers.pickles.load import LONG_RUNS, PickleOptions, builders, load
from reshard._containers.special_tensors import is_pending
from reshard._core.dtypes import DTYPES, DType
from reshard._core.errors import CheckpointError
from reshard._core.graph import View
from reshard._core.sizes import MIB
from reshard._core.spans import Span, Window, start_of
from reshard._storage.reader import MemoryWindow

LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
"""What follows the pickle protocol's own first bytes in the legacy form."""

_FEW_MEMBERS = 8
_LARGEST_EXPANSION = 1 << 30
_LARGE_PICKLE = MIB
"""The size from which a pickle may hold numpy arrays, which stay in the file as tensors do."""

STORAGE_DTYPES = {
    "FloatStorage": DTYPES["float32"],
    "HalfStorage": DTYPES["float16"],
    "BFloat16Storage": DTYPES["bfloat16"],
    "DoubleStorage": DTYPES["float64"],
    "LongStorage": DTYPES["int64"],
    "IntStorage": DTYPES["int32"],
    "ShortStorage": DTYPES["int16"],
    "CharStorage": DTYPES["int8"],
    "ByteStorage": DTYPES["uint8"],
    "BoolStorage": DTYPES["bool"],
    "ComplexFloatStorage": DTYPES["complex64"],
    "ComplexDoubleStorage": DTYPES["complex128"],
}
_STORAGE_CONTENTS = STORAGE_DTYPES | {
    "QInt32Storage": DTYPES["int32"],
    **dict.fromkeys(
        ("UntypedStorage", "QInt8Storage", "QUInt8Storage", "QUInt4x2Storage", "QUInt2x4Storage"),
        DTYPES["uint8"],
    ),
}


class Storage(Sealed):
    """The bytes under a tensor. Only the record of one that reshard cannot read keeps this."""

    __slots__ = ("dtype", "kind", "span")

    def __init__(self, kind: Global, dtype: DType, span: Span) -> None:
        self.kind, self.dtype, self.span = kind, dtype, span


def is_torch_file(start: bytes) -> bool:
    return start.startswith(zips.MAGIC) or (start.startswith(b"\x80") and LEGACY_MAGIC in start)


def load_torch(window: Window) -> Any:
    """Return the saved object, with `Tensor` leaves whose data stays in the file."""
    start = start_of(window, 32)
    if not is_torch_file(start):
        file, offset = window.span.file, window.span.offset
        raise CheckpointError(
            f"{file} is not a torch.save file: at byte {offset:,} it has {start[:16]!r}.", file=file
        )
    if not start.startswith(zips.MAGIC):
        return _load_legacy(window)
    archive = zips.Archive(window)
    if len(archive.members) > _FEW_MEMBERS:
        archive.expect_headers()
    return load_archive(archive)


def load_archive(archive: zips.Archive) -> Any:
    folder = next(iter(archive.members), "").partition("/")[0]
    if f"{folder}/constants.pkl" in archive.members:
        raise CheckpointError(
            f"{archive.window.span.file} is a TorchScript module. Save its state_dict() instead."
        )
    byteorder = f"{folder}/byteorder"
    if byteorder in archive.members and archive.read(byteorder) != b"little":
        raise _big_endian(archive.window)

    def locate(key: str, size: int) -> Span:
        span = archive.span(f"{folder}/data/{key}")
        if span.length != size:
            raise archive.damaged(f"data/{key} has {span.length:,} bytes, not {size:,}")
        return span

    name = f"{folder}/data.pkl"
    member = archive.members.get(name)
    if member is not None and member.is_stored and member.size >= _LARGE_PICKLE:
        start, stop = archive.checked_range(name)
        root, end = load(
            archive.window, _options(archive.window.span.file, locate, leaves_runs=True), start
        )
        if end > stop:
            raise archive.damaged(f"{name} does not end")
        return root
    pickled = archive.read(name)
    where = Span(archive.window.span.file, archive.window.span.offset, len(pickled))
    return load(MemoryWindow(where, memoryview(pickled)), _options(where.file, locate))[0]


def dtype_named(value: object) -> DType:
    """Return the dtype that a pickled `torch.float32` or the like stands for."""
    origin = global_of(value)
    if origin is None or origin.module != "torch" or origin.name not in DTYPES:
        raise ValueError(f"reshard does not know the dtype {origin or repr(value)}")
    return DTYPES[origin.name]


def _load_legacy(window: Window) -> Any:
    """Load five pickles, then place the storages by their sizes in the fourth."""
    position = 0
    for _ in range(3):
        header, position = load(window, PickleOptions(), position)
    if not isinstance(header, dict) or header.get("little_endian") is not True:
        raise _big_endian(window)
    sizes: dict[str, int] = {}

    def measure(key: str, size: int) -> Span:
        sizes[key] = size
        return window.span.part(0, size)

    end = load(window, _options(window.span.file, measure, leaves_runs=True), position)[1]
    keys, at = load(window, PickleOptions(), end)
    if not isinstance(keys, list) or sorted(map(str, keys)) != sorted(sizes):
        raise CheckpointError(f"{window.span.file} is damaged: its list of storages is wrong.")
    spans = {}
    for key in map(str, keys):
        spans[key] = window.span.part(at + 8, sizes[key])  # After the element count.
        at += 8 + sizes[key]
    if at > window.span.length:
        raise CheckpointError(
            f"{window.span.file} has {window.span.length:,} bytes, but its tensors end at byte "
            f"{at:,}. Copy the file again."
        )
    is_large = end - position >= _LARGE_PICKLE
    options = _options(window.span.file, lambda key, size: spans[key], leaves_runs=is_large)
    return load(window, options, position)[0]


def _big_endian(window: Window) -> CheckpointError:
    return CheckpointError(f"{window.span.file} is not little-endian, which reshard does not read.")


def _options(
    file: str, locate: Callable[[str, int], Span], leaves_runs: bool = False
) -> PickleOptions:
    locate = cache(locate)  # Many tensors may share a storage.

    def persistent_load(reference: Any) -> Any:
        if reference[0] == "module":  # The legacy form's way to name a module's class.
            return reference[1]
        _, kind, key, _, count, *view = reference
        origin = global_of(kind) or Global("", "")
        if (dtype := _STORAGE_CONTENTS.get(origin.name)) is None:
            raise ValueError(f"reshard does not know the storage type {origin.name}")
        if any(view):
            raise ValueError("it has a view of a storage, as torch wrote before 0.4")
        return Storage(origin, dtype, locate(str(key), checked_shape([count])[0] * dtype.itemsize))

    return PickleOptions(_BUILDERS, persistent_load, LONG_RUNS if leaves_runs else {})


def _view(storage: Any, start: Any, size: Any, stride: Any, dtype: DType) -> View:
    if not isinstance(storage, Storage):
        raise ValueError("a tensor has no storage")
    shape = checked_shape(size)
    start, *strides = (count * dtype.itemsize for count in checked_shape([start, *stride]))
    view = View(dtype, shape, storage.span, start, tuple(strides))
    if len(strides) != len(shape) or view.end > storage.span.length:
        raise ValueError(f"a tensor of shape {list(shape)} does not fit its storage")
    if view.nbytes > storage.span.length + _LARGEST_EXPANSION:
        raise ValueError(f"a tensor of shape {list(shape)} repeats a storage beyond all reason")
    return view


def _rebuild_v2(storage: Any, offset: Any, size: Any, stride: Any, *rest: Any) -> Tensor | Record:
    """Rebuild a tensor. Later releases added `requires_grad`, hooks and flags, as `rest`."""
    if len(rest) > 2 and is_pending(rest[2]):
        return stand_in("torch._utils", "_rebuild_tensor_v2")(storage, offset, size, stride, *rest)
    return Tensor(_view(storage, offset, size, stride, storage.dtype), requires_grad=any(rest[:1]))


def _rebuild_v3(storage: Any, offset: Any, size: Any, stride: Any, *rest: Any) -> Tensor | Record:
    requires_grad, _hooks, dtype, *flags = rest
    origin = global_of(dtype)
    if (origin and origin.name not in DTYPES) or any(map(is_pending, flags)):
        return stand_in("torch._utils", "_rebuild_tensor_v3")(storage, offset, size, stride, *rest)
    view = _view(storage, offset, size, stride, dtype_named(dtype))
    return Tensor(view, requires_grad=bool(requires_grad))


def _rebuild_parameter(data: Any, requires_grad: Any, *rest: Any) -> Any:
    if isinstance(data, Tensor):
        return Tensor(data.node, True, bool(requires_grad))
    if not isinstance(data, Record) or data.origin.name.startswith("_rebuild_from_type"):
        return data
    name = "_rebuild_parameter_with_state" if len(rest) > 1 else "_rebuild_parameter"
    return stand_in("torch._utils", name)(data, requires_grad, *rest)


def _rebuild_from_type(rebuild: Any, kind: Any, args: Any, state: Any) -> Tensor | Record:
    """Rebuild a tensor with attributes as that tensor, and a wrapper like DTensor as a record."""
    if isinstance(rebuild, Builder) and isinstance(tensor := rebuild(*args), Tensor):
        return tensor
    return stand_in("torch._tensor", "_rebuild_from_type_v2")(rebuild, kind, args, state)


def _attribute(owner: Any, name: Any, *rest: Any) -> Any:
    """Stand in for getattr, by which protocol 2 names a nested class such as ShardedTensor's."""
    origin = global_of(owner)
    if origin and type(name) is str and name[:1].isupper() and origin.name.count(".") < 8:
        return stand_in(origin.module, f"{origin.name}.{name}")
    return stand_in("__builtin__", "getattr")(owner, name, *rest)


_BUILDERS = builders(
    {
        "__builtin__.getattr": _attribute,
        "builtins.getattr": _attribute,
        "torch._utils._rebuild_tensor": _rebuild_v2,
        "torch._utils._rebuild_tensor_v2": _rebuild_v2,
        "torch._utils._rebuild_tensor_v3": _rebuild_v3,
        "torch._utils._rebuild_parameter": _rebuild_parameter,
        "torch._utils._rebuild_parameter_with_state": _rebuild_parameter,
        "torch._tensor._rebuild_from_type": _rebuild_from_type,
        "torch._tensor._rebuild_from_type_v2": _rebuild_from_type,
    }
)
