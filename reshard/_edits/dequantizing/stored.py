"""A quantized weight's stored tensors, as each method takes them."""

import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from reshard._core import ops
from reshard._core.box import Shape, row_major_strides
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.dtypes import BFLOAT16
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node, View
from reshard._edits.quantization import QuantizedWeight, renamed_part

FLOATS = ("bfloat16", "float16", "float32")
_STRUCT_CODES = {"bfloat16": "f", "float16": "e", "float32": "f", "int32": "i", "int64": "q"}
_MOST_SMALL_BYTES = 16 << 20
_ADVICE = "Copy the checkpoint again, or leave the weight out with --exclude."


class Stored(NamedTuple):
    weight: QuantizedWeight
    codes: Node
    parts: Mapping[str, Entry]
    """By role: the name within the module, as if the weight were called `weight`."""
    contents: Mapping[str, bytes]
    """The bytes of the small parts that the method has asked for, by role."""

    @classmethod
    def of(cls, weight: QuantizedWeight, source: Checkpoint) -> "Stored":
        parts = {weight.role_of(name): source.entries[name] for name in weight.parts}
        return cls(weight, source.entries[weight.codes].tensor, parts, {})

    def part(self, role: str, dtypes: Collection[str], shape: Shape | None = None) -> Node:
        """Give a part, which must be there with one of these dtypes, and with this shape."""
        if role not in self.parts:
            name = renamed_part(role, "weight", self.weight.name)
            raise CheckpointError(f"{self.weight}, but {name} is missing. {_ADVICE}")
        tensor = self.parts[role].tensor
        if tensor.dtype.name not in dtypes:
            raise self.damage(role, f"is {tensor.dtype}, not {' or '.join(dtypes)}")
        if shape is not None and tensor.shape != shape:
            raise self.damage(role, f"has the shape {list(tensor.shape)}, not {list(shape)}")
        return tensor

    def content(self, role: str, dtypes: Collection[str], shape: Shape | None = None) -> bytes:
        size = self.part(role, dtypes, shape).nbytes
        if role not in self.contents:
            raise self.damage(role, f"has {size:,} bytes, which is far too many")
        return self.contents[role]

    def numbers(
        self, role: str, dtypes: Collection[str], shape: Shape | None = None
    ) -> Sequence[float]:
        content, dtype = self.content(role, dtypes, shape), self.parts[role].tensor.dtype
        count = len(content) // dtype.itemsize
        if dtype == BFLOAT16:
            content = b"".join(b"\0\0" + content[at : at + 2] for at in range(0, len(content), 2))
        return struct.unpack(f"<{count}{_STRUCT_CODES[dtype.name]}", content)

    def small_parts(self, roles: Sequence[str]) -> dict[str, Entry]:
        found = ((role, self.parts[role]) for role in roles if role in self.parts)
        return {role: part for role, part in found if part.tensor.nbytes <= _MOST_SMALL_BYTES}

    def damage(self, role: str, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.weight}, but {self.parts[role].name} {fault}. {_ADVICE}")


class Decoder(NamedTuple):
    """One method's way back, for the weights of one checkpoint."""

    decode: Callable[[Stored], Node]
    """Describes the plain weight, in the dtype that the method's own library gives it."""
    small_roles: Sequence[str] = ()
    """The parts whose values decide, and so are read beforehand."""


def viewed_as(tensor: Node, shape: Shape) -> Node:
    """Reshape a stored part. One that lies in one piece then costs nothing for each tile."""
    dense = row_major_strides(tensor.shape, tensor.dtype.itemsize)
    if isinstance(tensor, View) and tensor.strides == dense:
        return View(tensor.dtype, shape, tensor.span, tensor.offset)
    return ops.reshape(tensor, shape)


def of_each_matrix(make: Callable[..., Node], values: Node, *others: Node | None) -> Node:
    """Apply `make` to each matrix of a stack, with its share of the others that are stacked too."""
    if len(values.shape) <= 2:
        return make(values, *others)

    def share(own: Node | None, at: int) -> Node | None:
        return ops.select(own, at) if own and own.shape[:1] == values.shape[:1] else own

    return ops.stack(
        [
            of_each_matrix(make, ops.select(values, at), *(share(own, at) for own in others))
            for at in range(values.shape[0])
        ]
    )
