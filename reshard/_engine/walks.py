"""A copy in terms of bytes, and carrying it out between two buffers."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._core.copies import Factor
from reshard._core.dtypes import DType
from reshard._engine.memory import Workspace
from reshard._kernels.arrays import bits_view
from reshard._kernels.casts import cast
from reshard._kernels.moves import move, transposes


class Walk(NamedTuple):
    """The loops of a copy, in the order of the source's bytes: the longest stride first."""

    shape: Shape
    source_strides: Shape
    target_strides: Shape
    dtypes: tuple[DType, ...]
    """The stored type, then that of each cast."""

    @property
    def extent(self) -> int:
        """The source bytes from the first element to the end of the last."""
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.source_strides, strict=True))
        return reach + self.dtypes[0].itemsize

    @property
    def working_size(self) -> int:
        """The size of the elements at the widest point of the casts."""
        return prod(self.shape) * max(dtype.itemsize for dtype in self.dtypes)

    @property
    def is_plain(self) -> bool:
        """Whether this is one run of bytes on both sides."""
        unit = (self.dtypes[0].itemsize,)
        return len(self.dtypes) == 1 and self.source_strides == unit == self.target_strides

    @property
    def inner(self) -> Walk:
        """One step of the outermost loop."""
        return Walk(self.shape[1:], self.source_strides[1:], self.target_strides[1:], self.dtypes)

    def with_outer(self, steps: int, source_stride: int) -> Walk:
        return self._replace(
            shape=(steps, *self.shape[1:]), source_strides=(source_stride, *self.source_strides[1:])
        )


@lru_cache(maxsize=4096)
def walk_of(
    factors: tuple[Factor, ...], leaf_strides: Shape, strides: Shape, dtypes: tuple[DType, ...]
) -> Walk:
    loops = sorted(
        (f.leaf_step * leaf_strides[f.leaf_axis], f.step * strides[f.axis], f.size) for f in factors
    )
    merged = loops[:1] or [(dtypes[0].itemsize, dtypes[-1].itemsize, 1)]
    for loop in loops[1:]:
        source, target, size = merged[-1]
        if loop[:2] == (source * size, target * size):
            merged[-1] = source, target, size * loop[2]
        else:
            merged.append(loop)
    source_strides, target_strides, shape = zip(*reversed(merged), strict=True)
    return Walk(shape, source_strides, target_strides, dtypes)


def carry_out(
    walk: Walk, source: memoryview, start: int, target: memoryview, at: int, workspace: Workspace
) -> None:
    """Copy from byte `start` of `source` to byte `at` of `target`. The walk fits a block."""
    shape, source_strides, target_strides, dtypes = walk
    values = bits_view(source, dtypes[0].itemsize, shape, source_strides, start)
    result = bits_view(target, dtypes[-1].itemsize, shape, target_strides, at)
    free, taken = workspace.spare, workspace.second_spare
    for step in range(1, len(dtypes)):
        if step == len(dtypes) - 1 and not transposes(result, values):
            cast(result, dtypes[step], values, dtypes[step - 1], free)
            return
        converted = bits_view(free, dtypes[step].itemsize, shape)
        cast(converted, dtypes[step], values, dtypes[step - 1])
        values, free, taken = converted, taken, free
    move(result, values, free)
