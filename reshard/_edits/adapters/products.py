"""A weight plus the product of an adapter's two matrices, rescaled if the adapter is DoRA."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from reshard._core import ops
from reshard._core.arithmetic.adapters import (
    ColumnsRescaled,
    LowRankSum,
    RowsRescaled,
    column_squares,
)
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import ConversionError
from reshard._core.graph import Node, View
from reshard._core.spans import Span
from reshard._edits.adapters.names import MATRICES, TABLES, Layer, is_vocabulary
from reshard._edits.adapters.settings import Settings

Read = Callable[[Sequence[tuple[str, Node]]], list[bytes]]
"""Gives the bytes of small named tensors."""


class Product(NamedTuple):
    """The matrix `(left @ right) * factor`."""

    left: Node
    right: Node
    factor: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    def transposed(self) -> "Product":
        return Product(ops.transpose(self.right), ops.transpose(self.left), self.factor)

    def added_to(self, name: str, weight: Node) -> LowRankSum:
        """Add it to a weight, whose axes after the first count as one."""
        matrix = as_matrix(weight)
        if matrix.shape != self.shape:
            raise ConversionError(
                f"{name} is {list(weight.shape)}, but its adapter makes {list(self.shape)}. Check "
                "that this is the model that the adapter was trained on."
            )
        return LowRankSum(matrix, self.left, self.right, self.factor)


def matrices(layer: Layer) -> tuple[Node, Node]:
    """Give a layer's B and A as they are stored."""
    names = TABLES if layer.parts.keys() & set(TABLES) else MATRICES
    for part in names:
        if part not in layer.parts:
            raise ConversionError(f"The adapter of {layer.module} lacks its matrix {part}.")
        tensor = layer.parts[part].tensor
        if len(tensor.shape) < 2 or 0 in tensor.shape or tensor.dtype not in CASTABLE:
            raise ConversionError(
                f"The adapter of {layer.module} lacks its matrix {part}: that is {tensor.dtype} "
                f"{list(tensor.shape)}. If a sharded run saved it, pass the run's own checkpoint."
            )
    return layer.parts[names[1]].tensor, layer.parts[names[0]].tensor


def factors(layer: Layer, key: str, settings: Settings, experts: int = 1) -> Product:
    """Give a layer's product as [out, in]. `key` is what the patterns of ranks and alphas see."""
    stored = matrices(layer)
    left, right = map(as_matrix, stored)
    rank = settings.rank(key)
    if rank > 0 and settings.values.get("ensure_weight_tying") and is_vocabulary(f"{key}.weight"):
        rank = right.shape[0]  # A head takes the embedding's matrices, and keeps its own factor.
    if len(stored[0].shape) > 2 and right.shape[0] == rank != left.shape[1]:
        raise ConversionError(
            f"{key} is a convolution in groups, whose adapter no weight of that shape can hold. "
            "--lora adapter writes the adapter alone, for peft."
        )
    if not rank * experts == left.shape[1] == right.shape[0]:
        each = f" for each of {experts} experts" if experts > 1 else ""
        raise ConversionError(
            f"{settings.path} gives {key} the rank {rank}{each}, but its matrices are "
            f"{list(left.shape)} and {list(right.shape)}. It is the config of another adapter."
        )
    return Product(left, right, settings.factor(key))


def rescaled(name: str, total: LowRankSum, magnitudes: Node, axis: int, read: Read) -> Node:
    """Give each row (axis 0) or column (axis 1) the length that DoRA has learnt for it."""
    if prod(magnitudes.shape) != total.shape[axis]:
        raise ConversionError(
            f"{name} needs {total.shape[axis]} of DoRA's magnitudes, but the adapter has "
            f"{list(magnitudes.shape)}."
        )
    if axis == 0:
        return RowsRescaled(total, ops.reshape(magnitudes, (total.shape[0], 1)))
    # No tile has a whole column, so their lengths take a pass of their own.
    squares = column_squares(total)
    found = View(squares.dtype, squares.shape, Span.of(read([(name, squares)])[0]))
    return ColumnsRescaled(total, ops.reshape(magnitudes, squares.shape), found)


def as_matrix(tensor: Node) -> Node:
    return ops.reshape(tensor, (prod(tensor.shape[:1]), prod(tensor.shape[1:])))
