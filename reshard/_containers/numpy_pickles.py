"""Pickles that hold numpy arrays, as `paddle.save` writes them."""

import pickle
from math import prod
from typing import Any, TypeGuard

from reshard._containers.pickles.emit import Emitter, bytes_head, integers
from reshard._containers.pickles.inert import (
    Global,
    Record,
    Tensor,
    Unread,
    checked_shape,
    stand_in,
)
from reshard._containers.pickles.load import LONG_RUNS, PickleOptions, builders
from reshard._containers.pickles.scan import BYTES
from reshard._core.box import row_major_strides
from reshard._core.dtypes import DTYPES, DType
from reshard._core.errors import ConversionError
from reshard._core.graph import Node, View
from reshard._core.output import OutputFile, Payload
from reshard._core.spans import Encoded, Span, Window, start_of

_MULTIARRAY = ("numpy.core.multiarray", "numpy._core.multiarray")
_RECONSTRUCT = [Global(module, "_reconstruct") for module in _MULTIARRAY]
_BY_CODE = {
    "b1": DTYPES["bool"],
    **{f"i{size}": DTYPES[f"int{8 * size}"] for size in (1, 2, 4, 8)},
    **{f"u{size}": DTYPES[f"uint{8 * size}"] for size in (1, 2, 4, 8)},
    **{f"f{size}": DTYPES[f"float{8 * size}"] for size in (2, 4, 8)},
    **{f"c{size}": DTYPES[f"complex{8 * size}"] for size in (8, 16)},
}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
_PICKLED_AS = {
    DTYPES["bfloat16"]: DTYPES["uint16"],
    DTYPES["float8_e4m3fn"]: DTYPES["int8"],
    DTYPES["float8_e5m2"]: DTYPES["int8"],
}


def pickled_as(dtype: DType) -> DType:
    """Return the dtype to pickle: an integer for the bits of a Paddle type that numpy lacks."""
    return _PICKLED_AS.get(dtype, dtype)


def is_array(value: object) -> TypeGuard[Record]:
    return isinstance(value, Record) and value.origin in _RECONSTRUCT


def array_view(array: Record) -> View:
    """Locate an array's elements. Raise ValueError or TypeError if it is malformed."""
    _, sizes, kind, is_fortran, payload = array.state
    dtype, shape = _dtype(kind), checked_shape(sizes)
    size = prod(shape) * dtype.itemsize
    span = _payload_span(payload, size)
    if span.length != size:
        raise ValueError(f"a {dtype} array of shape {list(shape)} has {span.length:,} bytes")
    strides = row_major_strides(shape[::-1], dtype.itemsize)[::-1] if is_fortran else None
    return View(dtype, shape, span, 0, strides)


def _payload_span(payload: Any, size: int) -> Span:
    if isinstance(payload, bytes):
        return Span.of(payload)
    if isinstance(payload, Unread) and not payload.is_text:
        return payload.span
    if isinstance(payload, Record) and payload.origin == Global("_codecs", "encode"):
        text = payload.args[0]
        if isinstance(text, Unread):
            return Span.decoding(Encoded(text.span, "latin1-in-utf8", size))
    raise ValueError("an array holds objects, not numbers")


def _dtype(kind: Any) -> DType:
    if not isinstance(kind, Record) or kind.origin != Global("numpy", "dtype") or not kind.args:
        raise ValueError("an array has no dtype")
    if str(kind.args[0]) not in _BY_CODE:
        raise ValueError(f"reshard does not know the numpy dtype {kind.args[0]}")
    if isinstance(kind.state, tuple) and ">" in kind.state[1:2]:
        raise ValueError("an array is big-endian, which reshard does not read")
    return _BY_CODE[kind.args[0]]


def _integer_scalar(kind: Any, content: Any) -> int:
    name = _dtype(kind).name
    if "int" not in name or not isinstance(content, bytes):
        raise ValueError(f"it has a {name} where an integer belongs")
    return int.from_bytes(content, "little", signed=not name.startswith("u"))


ARRAYS = PickleOptions(left_from=LONG_RUNS | dict.fromkeys(BYTES, 0))
INTEGER_SCALARS = builders({f"{module}.scalar": _integer_scalar for module in _MULTIARRAY})


def arrays_file(name: str, root: Any, commits: bool = False) -> OutputFile:
    """Lay out a pickle of `root`, with each `Tensor` in it as an array."""
    emitter = _ArrayEmitter(name)
    emitter.value(root)
    return OutputFile(name, payloads=emitter.payloads, footer=emitter.finish(), commits=commits)


def is_own_file(window: Window) -> bool:
    """Whether `arrays_file` laid it out. With this protocol, pickle itself starts with a frame."""
    start = start_of(window, 3)
    return start[:2] == pickle.PROTO + b"\x04" and start[2:] != pickle.FRAME


class _ArrayEmitter(Emitter):
    def __init__(self, file: str) -> None:
        super().__init__(protocol=4)
        self._file = file
        self._dtypes: dict[DType, Record] = {}

    def tensor(self, tensor: Tensor) -> None:
        name, node = tensor.name or self._file, tensor.node
        # numpy 2 still loads this spelling, and early numpy 1 knows no other.
        self.name(_RECONSTRUCT[0])
        self.name(Global("numpy", "ndarray"))
        self.out += integers((0,)) + pickle.SHORT_BINBYTES + b"\x01b" + pickle.TUPLE3
        self.out += pickle.REDUCE + pickle.MARK + pickle.BININT1 + b"\x01" + integers(node.shape)
        self.value(self._dtype_record(name, node))
        self.out += pickle.NEWFALSE
        self.splice(Payload(name, node, bytes_head(node.nbytes)))
        self.out += pickle.TUPLE + pickle.BUILD

    def _dtype_record(self, name: str, node: Node) -> Record:
        dtype = pickled_as(node.dtype)
        if dtype not in _CODES:
            raise ConversionError(f"Paddle's files cannot hold {name} ({dtype}). --exclude it.")
        if dtype not in self._dtypes:
            record = stand_in("numpy", "dtype")(_CODES[dtype], False, True)
            record.state = (3, "<" if dtype.itemsize > 1 else "|", None, None, None, -1, -1, 0)
            self._dtypes[dtype] = record
        return self._dtypes[dtype]
