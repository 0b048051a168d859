"""A pickled DTensor or ShardedTensor: which part of the whole one rank's file holds."""

from collections.abc import Sequence
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Record, Tensor, checked_shape, global_of
from reshard._containers.torch_load import dtype_named
from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.dtypes import DType
from reshard._core.graph import Node
from reshard._layout.placements import Cut, held_ranges

_MOST_PIECES = 100_000


class Wrapped(NamedTuple):
    dtype: DType
    shape: Shape
    pieces: Sequence[tuple[Box, Node]]
    spec: Record | None
    """The DTensorSpec. A ShardedTensor has none."""


def kind_of(value: Any) -> str | None:
    is_subclass = isinstance(value, Record) and value.origin.name.startswith("_rebuild_from_type")
    if not is_subclass or len(value.args) != 4:
        return None
    name = getattr(global_of(value.args[1]), "name", None)
    return name if name in ("DTensor", "ShardedTensor") else None


def unwrap(value: Record) -> Wrapped:
    """Find a rank's pieces, or raise ValueError, TypeError, LookupError or AttributeError."""
    _, _, arguments, state = value.args
    dtype, shape = dtype_named(arguments[1]), checked_shape(arguments[2])
    if kind_of(value) == "ShardedTensor":
        return Wrapped(dtype, shape, [_local_shard(shard.fields) for shard in state[0]], None)
    fields = state[1] if isinstance(state, tuple) else state
    local, runs = fields["_local_tensor"].node, held_runs(fields["_spec"], shape)
    expected = tuple(sum(map(len, own)) for own in runs)
    if local.shape != expected and (prod(expected) or local.box.volume):
        raise ValueError(f"its placements give the shape {list(expected)}, not {list(local.shape)}")
    if prod(map(len, runs)) > _MOST_PIECES:
        raise ValueError("its placements cut it into too many pieces")
    placed = [list(zip(own, accumulate(map(len, own), initial=0), strict=False)) for own in runs]
    pieces = []
    for corner in product(*placed):
        sizes = tuple(len(run) for run, _ in corner)
        inside = Box(tuple(start for _, start in corner), sizes)
        pieces.append((Box(tuple(run.start for run, _ in corner), sizes), ops.crop(local, inside)))
    return Wrapped(dtype, shape, pieces, fields["_spec"])


def held_runs(spec: Record, shape: Shape) -> list[list[range]]:
    """Return, for each axis, the runs that the rank of this DTensorSpec holds."""
    mesh = spec.fields["mesh"].fields
    if mesh["_coordinate_on_dim"] is None:
        return [[] for _ in shape]
    position, cuts = checked_shape(mesh["_coordinate_on_dim"]), []
    placements = spec.fields["placements"]
    for placement, parts, at in zip(placements, mesh_shape(mesh), position, strict=True):
        kind, fields = placement.origin.name, placement.fields
        if kind in ("Shard", "_StridedShard"):
            factor = fields.get("split_factor", fields.get("_split_factor", 1))
            if not (at < parts and type(factor) is int and 0 < factor <= _MOST_PIECES):
                raise ValueError("its place on the mesh is impossible")
            cuts.append(Cut(range(len(shape))[fields["dim"]], parts, at, factor))
        elif kind != "Replicate":
            raise ValueError(f"its placement is {kind}, so no rank holds a slice of it")
    return [held_ranges(size, [c for c in cuts if c.axis == at]) for at, size in enumerate(shape)]


def mesh_shape(mesh: dict[str, Any]) -> Shape:
    if isinstance(mesh.get("mesh"), Tensor):
        return checked_shape(mesh["mesh"].node.shape)
    layout = mesh["_layout"].fields
    axes = [a.fields["shape"] for a in layout["axes"]] if "axes" in layout else layout["shape"]
    return checked_shape([a if type(a) is int else prod(checked_shape(a)) for a in axes])


def mesh_names(mesh: dict[str, Any]) -> tuple[str, ...] | None:
    names = mesh.get("_mesh_dim_names") or mesh.get("mesh_dim_names")
    return names if isinstance(names, tuple) else None


def _local_shard(shard: dict[str, Any]) -> tuple[Box, Node]:
    place = shard["metadata"].fields
    box = Box(checked_shape(place["shard_offsets"]), checked_shape(place["shard_sizes"]))
    return box, shard["tensor"].node
