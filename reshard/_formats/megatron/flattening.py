"""Optimizer state as releases up to 0.15 store it: a grid of equal blocks, each one flat."""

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
    cut, ranks = plan.cut_of(stack.first_key)
    ranks = cut.shares(ranks)
    if _is_one_block(stack.first_key, shape, cut, ranks, plan):
        # The last rank's file is read last, so a master still follows each part of its weight.
        pieces = [(ranks - 1, Box.whole(shape))]
    else:
        pieces = [(rank, box) for rank in range(ranks) for box in cut.boxes(shape, ranks, rank)]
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


def _is_one_block(key: Key, shape: Shape, cut: Cut, ranks: int, plan: Plan) -> bool:
    """Others are cut as the job cuts them. A rank cannot find its gate and up in one block."""
    # A job finds the blocks by their share of the rows, which is wrong once it pads otherwise.
    is_padded = key.module in ("word_embeddings", "output_layer")
    is_even = cut.parts in (WHOLE.parts, GATE_AND_UP.parts)
    if cut.axis is None or is_padded or not is_even or shape != plan.shapes[key.to_name()]:
        return True
    return bool(shape[cut.axis] % (ranks * len(cut.parts)))
