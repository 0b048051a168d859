"""Copies, the answers of the slice graph, and the arithmetic that carries them through its nodes.

A copy moves a lattice of elements from a leaf to a node. The lattice is a product of factors,
each of which steps along one axis of the leaf and one axis of the node. The factors of one axis
nest like the digits of a number. So a regular interleaving is one more factor, not one copy a row.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import gcd
from operator import add, attrgetter, mul
from typing import Generic, TypeVar

from reshard._core.backports import NamedTuple
from reshard._core.box import Box, Shape, replaced, row_major_strides
from reshard._core.dtypes import DType
from reshard._core.job_caches import job_cache

LeafT = TypeVar("LeafT", covariant=True)


class Factor(NamedTuple):
    """A loop of a copy: `size` steps along an axis of the leaf and an axis of the node."""

    size: int
    leaf_axis: int
    leaf_step: int
    axis: int
    step: int


class Copy(NamedTuple, Generic[LeafT]):
    leaf: LeafT
    source: Shape
    """The first element, in the leaf's coordinates."""
    target: Shape
    """The same element, in the coordinates of the node that was asked."""
    factors: tuple[Factor, ...]
    """The loops of the lattice. None has size 1, so a single element has no factors."""
    casts: tuple[DType, ...] = ()

    def shifted(self, by: Shape) -> Copy[LeafT]:
        leaf, source, target, factors, casts = self
        return Copy(leaf, source, tuple(map(add, target, by)), factors, casts)

    def permuted(self, axes: Shape) -> Copy[LeafT]:
        leaf, source, target, factors, casts = self
        moved = tuple(map(target.__getitem__, axes))
        return Copy(leaf, source, moved, _permuted(factors, axes), casts)

    def reshaped(self, old: Shape, new: Shape) -> list[Copy[LeafT]]:
        """Return the same elements once the node, of shape `old`, is read row-major as `new`."""
        leaf, source, target, factors, casts = self
        pieces = _reshaped(source, target, factors, old, new)
        return [Copy(leaf, own.source, own.target, own.factors, casts) for own in pieces]

    def clipped(self, box: Box) -> list[Copy[LeafT]]:
        """Return the part that lands inside `box`."""
        copies = [self]
        for axis, (start, stop) in enumerate(zip(box.offset, box.stop, strict=True)):
            copies = [piece for copy in copies for piece in copy._clip_axis(axis, start, stop)]
        return copies

    def _clip_axis(self, axis: int, start: int, stop: int) -> Iterator[Copy[LeafT]]:
        factors = [f for f in self.factors if f.axis == axis]
        low, high = start - self.target[axis], stop - self.target[axis]
        reach = _reach(factors)
        if low <= 0 and reach < high:
            yield self
        elif low <= reach and high > 0:
            outer = max(factors, key=attrgetter("step"))
            inner_reach = reach - (outer.size - 1) * outer.step

            def steps_below(position: int) -> int:
                return min(max(-(-position // outer.step), 0), outer.size)

            whole = range(steps_below(low), steps_below(high - inner_reach))
            touched = range(steps_below(low - inner_reach), steps_below(high))
            if whole:
                yield self._narrowed(outer, whole.start, len(whole))
            for edge in sorted({*touched[:1], *touched[-1:]}):
                if edge not in whole:
                    yield from self._narrowed(outer, edge, 1)._clip_axis(axis, start, stop)

    def _fold(self, row: int) -> Iterator[Copy[LeafT]]:
        """Split the last axis in two, the second of length `row`."""
        axis = len(self.target) - 1
        line, column = divmod(self.target[axis], row)
        across = [f for f in self.factors if f.axis == axis and f.step % row]
        if column + _reach(across) < row:
            yield self._replace(
                target=(*self.target[:axis], line, column),
                factors=tuple(_fold_factor(f, axis, row) for f in self.factors),
            )
            return
        outer = max(across, key=attrgetter("step"))
        inner_reach = _reach(across) - (outer.size - 1) * outer.step
        period = row // gcd(row, outer.step)
        if row % outer.step == 0 and column % outer.step + inner_reach < outer.step:
            head = min(-(column // outer.step) % period, outer.size)
            pieces = self._group(outer, head, period)
        elif outer.size >= 2 * period:
            pieces = self._group(outer, 0, period)
        else:
            # The steps straddle rows at no regular place, and there are under two periods of them.
            pieces = [self._narrowed(outer, step, 1) for step in range(outer.size)]
        for piece in pieces:
            yield from piece._fold(row)

    def _group(self, factor: Factor, head: int, period: int) -> list[Copy[LeafT]]:
        """Cut `factor` into `head` steps, whole groups of `period` steps, and the tail."""
        groups, tail = divmod(factor.size - head, period)
        pieces = [self._narrowed(factor, 0, head)] if head else []
        if groups:
            body = self._narrowed(factor, head, period)
            repeat = factor._replace(
                size=groups, leaf_step=factor.leaf_step * period, step=factor.step * period
            )
            pieces.append(body._replace(factors=(repeat, *body.factors)) if groups > 1 else body)
        if tail:
            pieces.append(self._narrowed(factor, factor.size - tail, tail))
        return pieces

    def _narrowed(self, factor: Factor, start: int, size: int) -> Copy[LeafT]:
        _, leaf_axis, leaf_step, axis, step = factor
        others = tuple(f for f in self.factors if f != factor)
        return self._replace(
            source=replaced(self.source, leaf_axis, self.source[leaf_axis] + start * leaf_step),
            target=replaced(self.target, axis, self.target[axis] + start * step),
            factors=(factor._replace(size=size), *others) if size > 1 else others,
        )


@lru_cache(maxsize=4096)
def box_factors(shape: Shape) -> tuple[Factor, ...]:
    """Return the factors of a copy that moves a box as it is."""
    return tuple(Factor(size, axis, 1, axis, 1) for axis, size in enumerate(shape) if size > 1)


@job_cache(maxsize=256)
def _permuted(factors: tuple[Factor, ...], axes: Shape) -> tuple[Factor, ...]:
    return tuple(f._replace(axis=axes.index(f.axis)) for f in factors)


@job_cache(maxsize=256)  # Each layer of a model asks the same.
def _reshaped(
    source: Shape, target: Shape, factors: tuple[Factor, ...], old: Shape, new: Shape
) -> list[Copy[None]]:
    if not new:
        return [Copy(None, source, (), factors)]
    strides = row_major_strides(old)
    flat = tuple(f._replace(axis=0, step=f.step * strides[f.axis]) for f in factors)
    copies = [Copy(None, source, (sum(map(mul, target, strides)),), flat)]
    for row in row_major_strides(new)[:-1]:
        copies = [piece for copy in copies for piece in copy._fold(row)]
    return copies


def _reach(factors: list[Factor]) -> int:
    """Return the distance from the first element to the last."""
    return sum((f.size - 1) * f.step for f in factors)


def _fold_factor(factor: Factor, axis: int, row: int) -> Factor:
    if factor.axis != axis:
        return factor
    if factor.step % row:
        return factor._replace(axis=axis + 1)
    return factor._replace(step=factor.step // row)
