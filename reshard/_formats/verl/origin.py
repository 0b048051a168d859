"""What the reader of rank files keeps for their writer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from reshard._containers.pickles.inert import Record
from reshard._core.checkpoint import KeyPath
from reshard._formats.verl.units import Flattening
from reshard._formats.verl.wrapped import mesh_shape


@dataclass
class Origin:
    """How the ranks held their tensors.

    Each rank's file describes all ranks, so keeping every spec would take quadratic memory.
    """

    any_spec: Record | None = None
    dtensors: dict[KeyPath, Sequence[str]] = field(default_factory=dict)
    """The paths of each DTensor's files, by rank."""
    sharded_tensors: set[KeyPath] = field(default_factory=set)
    by_rank: dict[KeyPath, list[Any]] = field(default_factory=dict)
    """The values of the extra state, which has each rank's RNG."""
    weights: Sequence[str] = ()
    """The names of the weights, sorted."""
    flattening: Flattening | None = None
    """Which weights FSDP1 joined, if the optimizer's state is of its flat parameters."""

    @property
    def wrapped(self) -> set[KeyPath]:
        return self.dtensors.keys() | self.sharded_tensors

    def parts(self, ranks: int) -> int:
        """Count the ranks that divide a tensor. With HSDP, the others hold copies."""
        shape = mesh_shape(self.any_spec.fields["mesh"].fields) if self.any_spec else ()
        return shape[-1] if shape and prod(shape) == ranks else ranks
