"""Optimizer state as releases up to 0.15 store it: a grid of equal blocks, each one flat."""

from collections.abc import Iterator
from operator import floordiv
from typing import NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.graph import Mosaic, Node
from reshard._formats.megatron.cuts import GATE_AND_UP, WHOLE, Cut
from reshard._formats.megatron.keys import Key
from reshard._formats.megatron.plan import Plan
from reshard._formats.megatron.stacks import Stack


class Cell(NamedTuple):
    """One block of the grid, and the tensor-parallel rank that has it."""

    box: Box
    key: Key
    rank: int
    ranks: int


def flatten(stack: Stack, plan: Plan) -> tuple[Node, list[Cell]]:
    """Return the stack in the shape (pieces on each axis..., elements of a piece)."""
    shape = next(iter(stack.members.values()))[1].tensor.shape
    cut, ranks = _grid_cut(stack.first_key, shape, plan)
    pieces = list(_pieces(cut, shape, ranks))
    block = pieces[0][1]
    grid = tuple(map(floordiv, shape, block.shape))
    slab = (1,) * (len(stack.counts) + len(shape)) + (block.volume,)
    cells, parts = [], []
    for at, (key, entry) in stack.members.items():
        for rank, box in pieces:
            position = tuple(map(floordiv, box.offset, box.shape))
            cells.append(Cell(Box((*at, *position, 0), slab), key, rank, ranks))
            parts.append(ops.reshape(ops.crop(entry.tensor, box), slab))
    boxes = tuple(cell.box for cell in cells)
    return Mosaic(parts[0].dtype, (*stack.counts, *grid, block.volume), boxes, parts), cells


def _pieces(cut: Cut, shape: Shape, ranks: int) -> Iterator[tuple[int, Box]]:
    return ((rank, box) for rank in range(ranks) for box in cut.boxes(shape, ranks, rank))


def _grid_cut(key: Key, shape: Shape, plan: Plan) -> tuple[Cut, int]:
    """Cut as the job does. A rank asks for gate and up apart, and cannot find both in one block."""
    cut, ranks = plan.cut_of(key)
    # A job finds the blocks by their share of the rows, which is wrong once it pads otherwise.
    is_padded = key.module in ("word_embeddings", "output_layer")
    is_even = cut.parts in (WHOLE.parts, GATE_AND_UP.parts)
    if cut.axis is None or is_padded or not is_even or shape != plan.shapes[key.to_name()]:
        return WHOLE, 1
    return (WHOLE, 1) if shape[cut.axis] % (ranks * len(cut.parts)) else (cut, ranks)
