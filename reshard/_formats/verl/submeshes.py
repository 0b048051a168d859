"""The device meshes that transformers makes of a job's ranks, and a rank's place on each."""

from collections.abc import Sequence
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

from reshard._core.box import Shape, row_major_strides

DENSE_AXES = ("pp", "dp_replicate", "fsdp", "tp")
EXPERT_AXES = ("pp", "dp_replicate", "efsdp", "ep")
HEAD_COPIES = "unit_replicate"
"""The axis along which tensor-parallel neighbours hold the same heads."""
DEFAULT_GROUP = "0"


class Sizes(NamedTuple):
    """The experts are cut among the ranks of `fsdp` and `tp`, so `ep` adds none."""

    pp: int
    fsdp: int
    tp: int
    ep: int

    @property
    def ranks(self) -> int:
        return self.pp * self.fsdp * self.tp

    def stage_of(self, rank: int) -> int:
        return rank // (self.fsdp * self.tp)


class Position(NamedTuple):
    """Where on a mesh a rank is."""

    rank: int
    shape: Shape
    coordinate: Sequence[int]
    names: Sequence[str] | None
    groups: Sequence[str]
    """The name of the rank's process group along each axis."""

    @property
    def number(self) -> int:
        """Its place among the mesh's ranks, counting through the last axis fastest."""
        return sum(map(mul, self.coordinate, row_major_strides(self.shape)))


class Submesh(NamedTuple):
    at: Position
    strides: Shape
    """How far apart the ranks along each axis are."""
    root: Position | None
    """The mesh of all ranks that it is a slice of. None: it was made from a list of its ranks."""

    def members(self) -> tuple[int, ...]:
        first = self.at.rank - sum(map(mul, self.at.coordinate, self.strides))
        places = product(*map(range, self.at.shape))
        return tuple(first + sum(map(mul, place, self.strides)) for place in places)


def submesh(
    sizes: Sizes, axes: tuple[str, ...], head_groups: int, rank: int, reuses_default: bool
) -> Submesh:
    """Slice out `axes`. With `HEAD_COPIES` among them, `tp` has only `head_groups` positions."""
    roots = _Roots(rank, reuses_default)
    root = roots.make(DENSE_AXES, (sizes.pp, 1, sizes.fsdp, sizes.tp))
    experts = roots.make(EXPERT_AXES, (sizes.pp, 1, sizes.fsdp * sizes.tp // sizes.ep, sizes.ep))
    if HEAD_COPIES in axes:
        shape = sizes.pp, sizes.fsdp, head_groups, sizes.tp // head_groups
        root = roots.make(("pp", "fsdp", "tp", HEAD_COPIES), shape, known=root.groups[::2])
    elif EXPERT_AXES[-1] in axes:
        root = experts
    kept = [list(root.names or ()).index(axis) for axis in axes]
    shape_kept, coordinate, strides = (
        tuple(values[at] for at in kept)
        for values in (root.shape, root.coordinate, row_major_strides(root.shape))
    )
    at = Position(rank, shape_kept, coordinate, axes, [root.groups[at] for at in kept])
    return Submesh(at, strides, None if HEAD_COPIES in axes else root)


class _Roots:
    """Meshes of all ranks, in the order of a new process: torch numbers its groups as they come."""

    def __init__(self, rank: int, reuses_default: bool) -> None:
        self._rank, self._reuses_default, self._next = rank, reuses_default, 1

    def make(self, names: tuple[str, ...], shape: Shape, known: Sequence[str] = ()) -> Position:
        """`known` has the groups of the first axes, if those are not made anew."""
        rank, ranks, groups = self._rank, prod(shape), list(known)
        axes = list(zip(shape, row_major_strides(shape), strict=True))
        for size, stride in axes[len(known) :]:
            if size == ranks and self._reuses_default:
                groups.append(DEFAULT_GROUP)
            else:
                groups.append(str(self._next + rank // (stride * size) * stride + rank % stride))
                self._next += ranks // size
        coordinate = [rank // stride % size for size, stride in axes]
        return Position(rank, shape, coordinate, names, groups)
