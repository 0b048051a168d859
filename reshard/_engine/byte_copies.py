"""A copy in terms of bytes, and carrying it out between two buffers."""

from functools import cached_property, lru_cache
from math import prod
from operator import mul

from reshard._core.box import Shape
from reshard._core.copies import Copy, Factor
from reshard._core.dtypes import DType
from reshard._core.graph import Leaf, View
from reshard._engine.memory import Workspace
from reshard._kernels.arrays import bits_view
from reshard._kernels.casts import cast
from reshard._kernels.moves import move, transposes


class ByteCopy:
    """The loops of a copy, in the order of the source's bytes: the longest stride first."""

    def __init__(
        self, shape: Shape, source_strides: Shape, target_strides: Shape, dtypes: tuple[DType, ...]
    ) -> None:
        self.shape, self.source_strides, self.target_strides = shape, source_strides, target_strides
        self.dtypes = dtypes
        """The stored type, then that of each cast."""
        itemsize = dtypes[0].itemsize
        self.extent: int = sum(map(mul, shape, source_strides)) - sum(source_strides) + itemsize
        """The source bytes from the first element to the end of the last."""
        self.is_plain = len(dtypes) == 1 and source_strides == (itemsize,) == target_strides
        """Whether this is one run of bytes on both sides."""

    @cached_property
    def working_size(self) -> int:
        """The size of the elements at the widest point of the casts."""
        return prod(self.shape) * max(dtype.itemsize for dtype in self.dtypes)

    @cached_property
    def inner(self) -> "ByteCopy":
        """One step of the outermost loop."""
        shape, source, target = self.shape[1:], self.source_strides[1:], self.target_strides[1:]
        return ByteCopy(shape, source, target, self.dtypes)

    def with_outer(self, steps: int, source_stride: int) -> "ByteCopy":
        shape, source = (steps, *self.shape[1:]), (source_stride, *self.source_strides[1:])
        return ByteCopy(shape, source, self.target_strides, self.dtypes)

    def run(
        self, source: memoryview, start: int, target: memoryview, at: int, workspace: Workspace
    ) -> None:
        """Copy from byte `start` of `source` to byte `at` of `target`. It must fit a block."""
        shape, dtypes = self.shape, self.dtypes
        values = bits_view(source, dtypes[0].itemsize, shape, self.source_strides, start)
        result = bits_view(target, dtypes[-1].itemsize, shape, self.target_strides, at)
        free, taken = workspace.spare, workspace.second_spare
        for step in range(1, len(dtypes)):
            if step == len(dtypes) - 1 and not transposes(result, values):
                cast(result, dtypes[step], values, dtypes[step - 1], free)
                return
            converted = bits_view(free, dtypes[step].itemsize, shape)
            cast(converted, dtypes[step], values, dtypes[step - 1])
            values, free, taken = converted, taken, free
        move(result, values, free)

    def run_in_blocks(
        self, source: memoryview, start: int, target: memoryview, at: int, workspace: Workspace
    ) -> None:
        """Do the same for a copy of any size."""
        steps, stride, target_stride = self.shape[0], self.source_strides[0], self.target_strides[0]
        most = len(workspace.spare) // self.inner.working_size
        for step in range(0, steps, most or 1):
            first, position = start + step * stride, at + step * target_stride
            if most:
                part = self.with_outer(min(most, steps - step), stride)
                part.run(source, first, target, position, workspace)
            else:
                self.inner.run_in_blocks(source, first, target, position, workspace)


def byte_copy_of(copy: Copy[Leaf], view: View, strides: Shape) -> ByteCopy:
    """Give the loops of a copy from `view` to a target with these strides."""
    return plan_byte_copy(copy.factors, view.strides, strides, (view.dtype, *copy.casts))


def first_byte(copy: Copy[Leaf], view: View) -> int:
    """Give the place of the copy's first element in the span of `view`."""
    first: int = view.offset + sum(map(mul, copy.source, view.strides))
    return first


@lru_cache(maxsize=4096)
def plan_byte_copy(
    factors: tuple[Factor, ...], leaf_strides: Shape, strides: Shape, dtypes: tuple[DType, ...]
) -> ByteCopy:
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
    return ByteCopy(shape, source_strides, target_strides, dtypes)
