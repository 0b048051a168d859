"""A look at a few values, to tell the copies of a tensor from others of its shape."""

import struct
from math import inf
from operator import mul

from reshard._core import ops
from reshard._core.box import Box, row_major_strides
from reshard._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node, View
from reshard._storage.reader import Reader

_ROUNDING = 2**-7
"""The largest `distance` between a master and its 16-bit weight, with room to spare."""
_LENGTH = 64
_CODES = {BFLOAT16: "H", FLOAT16: "e", FLOAT32: "f", FLOAT64: "d"}


def sample(tensor: Node, reader: Reader) -> dict[int, float]:
    """Read the start of the middle row, by column. It is empty if that cannot be read."""
    shape, found = tensor.shape, dict[int, float]()
    if tensor.dtype not in _CODES or 0 in shape:
        return found
    row = (*(1 for _ in shape[:-1]), *(min(size, _LENGTH) for size in shape[-1:]))
    corner = (*(size // 2 for size in shape[:-1]), *(0 for _ in shape[-1:]))
    try:
        for leaf, source, target, factors, _ in tensor.copies(Box(corner, row)):
            if isinstance(leaf, View):
                is_dense = leaf.strides == row_major_strides(leaf.shape, leaf.dtype.itemsize)
                count = factors[0].size if is_dense and len(factors) == 1 else 1
                start = leaf.offset + sum(map(mul, source, leaf.strides))
                found |= enumerate(_read(leaf, start, count, reader), sum(target[-1:]))
    except CheckpointError:
        return {}  # Whoever reads the tensor itself reports the damage.
    return found


def distance(one: Node, other: Node, reader: Reader) -> float:
    """Give the difference of two samples as a share of their size. 0 if there are no samples."""
    if one.shape != other.shape:
        return inf
    left, right = sample(one, reader), sample(other, reader)
    pairs = [(value, right[at]) for at, value in left.items() if right.get(at, value) != value]
    gap = sum(abs(a - b) for a, b in pairs)
    return gap / sum(map(abs, (*left.values(), *right.values()))) * 2 if gap > 0 else 0.0


def rounds_to(master: Node, weight: Node, reader: Reader) -> bool:
    """Whether a master, which may be flat, looks like that of this weight."""
    if master.shape not in (weight.shape, (weight.box.volume,)):
        return False
    return distance(ops.reshape(master, weight.shape), weight, reader) <= _ROUNDING


def _read(view: View, start: int, count: int, reader: Reader) -> tuple[float, ...]:
    content = reader.window(view.span).read(start, count * view.dtype.itemsize)
    values = struct.unpack(f"<{count}{_CODES[view.dtype]}", content)
    if view.dtype == BFLOAT16:
        return struct.unpack(f"<{count}f", struct.pack(f"<{count}I", *(n << 16 for n in values)))
    return values
