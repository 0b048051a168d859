"""Single numbers that checkpoints keep as tensors, such as a step count."""

import struct
from collections.abc import Hashable
from operator import mul
from typing import Any

from reshard._containers.pickles.inert import Record, Tensor
from reshard._core.checkpoint import Entry
from reshard._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._core.graph import LazyView, Node, View
from reshard._formats.common.trees import value_of
from reshard._storage.reader import Reader

_FLOAT_CODES = {BFLOAT16: "<f", FLOAT16: "<e", FLOAT32: "<f", FLOAT64: "<d"}
_NUMPY_CODES = {"f4": "f", "f8": "d", "i4": "i", "i8": "q"}
_MOST_STEPS = 1 << 53


def plain(value: Any, reader: Reader) -> Any:
    """Turn a one-element tensor or a numpy scalar into a number, and leave any other value."""
    if isinstance(value, Tensor) and value.node.box.volume == 1:
        number = _read_element(value.node, reader)
        return value if number is None else number
    if isinstance(value, Record) and value.origin.name == "scalar" and len(value.args) == 2:
        dtype, content = value.args
        code = _NUMPY_CODES.get(str(next(iter(getattr(dtype, "args", ())), "")))
        if code and isinstance(content, bytes) and len(content) == struct.calcsize(code):
            return struct.unpack(f"<{code}", content)[0]
    return value


def scalar_of(reader: Reader, entry: Entry) -> Hashable | None:
    """Return the `repr` of an entry that is a single value, and None for any other."""
    try:
        value = plain(value_of(entry, reader), reader)
    except CheckpointError:
        return None  # Whoever reads the value itself reports the damage.
    return repr(value) if isinstance(value, int | float | str | None) else None


def number_in(entry: Entry, reader: Reader) -> float:
    number: float = plain(value_of(entry, reader), reader)
    if type(number) not in (int, float):
        raise CheckpointError(f"{entry.name} should be one number, but is not. {WEIGHTS_ALONE}")
    return number


def is_step(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _MOST_STEPS


def count_in(entry: Entry, reader: Reader) -> int:
    number = number_in(entry, reader)
    if not is_step(number) or number % 1:
        raise CheckpointError(
            f"{entry.name} is {number}, which is no count of steps. {WEIGHTS_ALONE}"
        )
    return int(number)


def _read_element(node: Node, reader: Reader) -> float | None:
    [copy] = node.copies(node.box)
    leaf = copy.leaf
    view = leaf.unpack(leaf, reader.window(leaf.span)) if isinstance(leaf, LazyView) else leaf
    is_integer = view.dtype.name.startswith(("int", "uint"))
    if not isinstance(view, View) or not (is_integer or view.dtype in _FLOAT_CODES):
        return None
    start = view.offset + sum(map(mul, copy.source, view.strides))
    content = reader.window(view.span).read(start, view.dtype.itemsize)
    if is_integer:
        return int.from_bytes(content, "little", signed=view.dtype.name.startswith("int"))
    if view.dtype == BFLOAT16:
        content = b"\0\0" + content
    number: float = struct.unpack(_FLOAT_CODES[view.dtype], content)[0]
    return number
