"""Rectangular regions of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod
from operator import add, sub
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    offset: Shape
    shape: Shape

    @staticmethod
    @lru_cache(maxsize=4096)
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), shape)

    @staticmethod
    def between(start: Iterable[int], stop: Iterable[int]) -> Box:
        offset = tuple(start)
        return Box(offset, tuple(map(sub, stop, offset)))

    @staticmethod
    def around(boxes: Iterable[Box]) -> Box:
        """Return the smallest box that holds all of `boxes`."""
        starts, stops = zip(*((box.offset, box.stop) for box in boxes), strict=True)
        return Box.between(map(min, zip(*starts, strict=True)), map(max, zip(*stops, strict=True)))

    @property
    def stop(self) -> Shape:
        return tuple(map(add, self.offset, self.shape))

    @property
    def volume(self) -> int:
        return prod(self.shape)

    def intersect(self, other: Box) -> Box | None:
        """Return the elements in both boxes, or None if there are none."""
        offset, shape = [], []
        for own, own_size, start, size in zip(*self, *other, strict=False):
            stop = min(own + own_size, start + size)
            start = own if own > start else start
            if stop <= start:
                return None
            offset.append(start)
            shape.append(stop - start)
        return Box(tuple(offset), tuple(shape))

    def contains(self, other: Box) -> bool:
        return len(other.offset) == len(other.shape) == len(self.shape) and all(
            start <= inner <= inner + size <= stop
            for start, stop, inner, size in zip(self.offset, self.stop, *other, strict=True)
        )

    def shifted(self, by: Shape) -> Box:
        return Box(tuple(map(add, self.offset, by)), self.shape)

    def relative_to(self, outer: Box) -> Box:
        """Return the same elements, counted from the first corner of `outer`."""
        return Box(tuple(map(sub, self.offset, outer.offset)), self.shape)

    def narrowed(self, axis: int, start: int, length: int) -> Box:
        """Keep `length` steps along `axis`, from `start` steps inside this box."""
        return Box(
            replaced(self.offset, axis, self.offset[axis] + start),
            replaced(self.shape, axis, length),
        )

    def split(self, axis: int, parts: int) -> list[Box]:
        """Cut as torch.chunk does, which rounds up: the last parts are short or empty."""
        length = self.shape[axis]
        step = -(-length // parts)
        starts = [min(part * step, length) for part in range(parts)]
        return [self.narrowed(axis, start, min(step, length - start)) for start in starts]

    def bands(self, most: int) -> Iterator[Box]:
        """Cut this box into consecutive row-major runs, each a box of at most `most` elements."""
        if self.volume <= most:
            yield self
            return
        axis = next(axis for axis in range(len(self.shape)) if prod(self.shape[axis + 1 :]) <= most)
        length, inner = self.shape[axis], self.shape[axis + 1 :]
        count = -(-length // (most // prod(inner)))
        step = -(-length // count)
        for outer in itertools.product(*map(range, self.offset[:axis], self.stop[:axis])):
            for start in range(0, length, step):
                yield Box(
                    (*outer, self.offset[axis] + start, *self.offset[axis + 1 :]),
                    (*(1,) * axis, min(step, length - start), *inner),
                )

    def runs(self, start: int, stop: int) -> Iterator[Box]:
        """Cover the row-major elements `start` to `stop` of this box with few boxes."""
        strides = row_major_strides(self.shape) or (1,)
        while start < stop:
            axis = next(a for a, n in enumerate(strides) if start % n == 0 and n <= stop - start)
            if not self.shape:
                yield self
                return
            corner = [start // n % size for n, size in zip(strides, self.shape, strict=True)]
            steps = min((stop - start) // strides[axis], self.shape[axis] - corner[axis])
            shape = (*(1,) * axis, steps, *self.shape[axis + 1 :])
            yield Box(tuple(map(add, self.offset, corner)), shape)
            start += steps * strides[axis]

    def __str__(self) -> str:
        return f"[{', '.join(map('{}:{}'.format, self.offset, self.stop))}]"


def replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


@lru_cache(maxsize=4096)
def row_major_strides(shape: Shape, itemsize: int = 1) -> Shape:
    return tuple(prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def is_shape(value: object) -> bool:
    """Whether an untrusted value is a sequence of sizes that a tensor could have."""
    return (
        isinstance(value, tuple | list)
        and len(value) <= 32
        and all(type(size) is int and 0 <= size < 1 << 63 for size in value)
    )
