"""What the reader of rank files keeps for their writer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from reshard._containers.pickles.inert import Record
from reshard._core.checkpoint import KeyPath
from reshard._formats.common.wrapped import mesh_names, mesh_shape
from reshard._formats.verl.submeshes import DENSE_AXES, EXPERT_AXES, HEAD_COPIES
from reshard._formats.verl.units import Flattening

_MODEL_AXES = {DENSE_AXES[-1], EXPERT_AXES[-1], HEAD_COPIES}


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
    axes: dict[str | None, int] = field(default_factory=dict)
    """The sizes of all meshes' axes, by name."""
    stages: Sequence[frozenset[KeyPath]] = ()
    """The paths in each pipeline stage's model files. Empty if all ranks have the same."""
    stage_of: dict[int, int] = field(default_factory=dict)
    """By rank."""

    def add_spec(self, spec: Record) -> None:
        self.any_spec = self.any_spec or spec
        mesh = spec.fields["mesh"].fields
        if mesh["_coordinate_on_dim"] is not None:
            shape = mesh_shape(mesh)
            for name, size in zip(mesh_names(mesh) or [None], shape, strict=False):
                self.axes[name] = max(size, self.axes.get(name, 1))

    @property
    def is_model_parallel(self) -> bool:
        """Whether it has stages, or the meshes of transformers' tensor or expert parallelism."""
        is_known = self.axes.keys() <= {*DENSE_AXES, *EXPERT_AXES, HEAD_COPIES}
        return bool(self.stages) or (is_known and not _MODEL_AXES.isdisjoint(self.axes))

    @property
    def has_plain_parameters(self) -> bool:
        """Whether there was no FSDP, which would have left only buffers as plain tensors."""
        is_unsharded = not self.sharded_tensors and self.axes.keys() <= _MODEL_AXES
        return self.is_model_parallel and is_unsharded

    @property
    def sizes(self) -> str:
        sizes = {"pp": len(self.stages)} | {
            name: self.axes.get(name, 1) for name in (*DENSE_AXES[1:], EXPERT_AXES[-1])
        }
        return " ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)

    def holds(self, rank: int, path: KeyPath | None) -> bool:
        """Whether the rank's model file had this path, or no stage's had."""
        if not self.stages or path in self.stages[self.stage_of[rank]]:
            return True
        return not any(path in stage for stage in self.stages)

    @property
    def wrapped(self) -> set[KeyPath]:
        return self.dtensors.keys() | self.sharded_tensors

    def parts(self, ranks: int) -> int:
        """Count the ranks that divide a tensor. With HSDP, the others hold copies."""
        if self.is_model_parallel:
            return ranks
        shape = mesh_shape(self.any_spec.fields["mesh"].fields) if self.any_spec else ()
        return shape[-1] if shape and prod(shape) == ranks else ranks
