"""Computing one tile of a computed node with its kernel."""

from collections.abc import Callable, Iterator

from reshard._core.arithmetic import CheckedMaster, Tile
from reshard._core.arithmetic.offsets import Offset
from reshard._core.box import Box
from reshard._core.deferring import resolve
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._kernels.arrays import Array, np
from reshard._kernels.casts import float_values, rounds_to

Inputs = Callable[[], Iterator[Array]]
"""Reads the bits of each input of a tile."""


def compute(tile: Tile, inputs: Inputs) -> memoryview:
    """Return the tile's row-major bytes."""
    node = tile.whole
    kernel = resolve(f"{__package__}.{node.kernel}")
    arguments = [inputs] if node.streams_inputs else list(inputs())
    with np.errstate(all="ignore"):
        result: Array = kernel(node, tile.region, *arguments)
        if result.dtype.kind == "f" and np.isnan(result.max()):
            result[np.isnan(result)] = np.nan
    return result.ravel().view(np.uint8).data


def check_master(node: CheckedMaster, box: Box, master: Array, weight: Array) -> Array:
    if not rounds_to(master, weight, node.weight.dtype):
        raise CheckpointError(
            f"within {box}, this master does not round to its weight. The files may come from "
            f"different saves. {WEIGHTS_ALONE}"
        )
    return master


def add_offset(node: Offset, box: Box, inner: Array) -> Array:
    return float_values(inner, node.inner.dtype) + node.amount
