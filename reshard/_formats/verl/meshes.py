"""The DTensorSpec and DeviceMesh records of one rank, in the form of some releases of torch."""

import pickle
import struct
from collections.abc import Sequence
from math import prod
from typing import Any

from reshard._containers.pickles.emit import integer, integers, new
from reshard._containers.pickles.inert import Global, Record, Tensor, Unread, stand_in
from reshard._core import ops
from reshard._core.box import Shape, row_major_strides
from reshard._core.dtypes import DTYPES
from reshard._core.errors import ConversionError
from reshard._core.graph import View
from reshard._core.spans import Span
from reshard._formats.common.wrapped import mesh_names, mesh_shape
from reshard._formats.verl.mesh_forms import Style, form_of
from reshard._formats.verl.parallel import Cuts, Sharding
from reshard._formats.verl.submeshes import (
    DEFAULT_GROUP,
    DENSE_AXES,
    EXPERT_AXES,
    Position,
    Sizes,
    Submesh,
    submesh,
)

_MESH = Global("torch.distributed.device_mesh", "DeviceMesh")
_LAYOUTS = "torch.distributed._mesh_layout"
_FEW = 64
_MODEL_AXES = (DENSE_AXES[-1], EXPERT_AXES[-1])


class Specs:
    """Makes the specs of one result. Each file lists all ranks, and the files share those bytes."""

    def __init__(self, ranks: int, style: Style, model: Record | None) -> None:
        self._ranks, self._style, self._form = ranks, style, style.form
        names = mesh_names(model.fields["mesh"].fields) if model else ("fsdp",)
        is_for_rows = names is None or (len(names) == 1 and names[0] not in _MODEL_AXES)
        self._names = names if is_for_rows else ("fsdp",)
        # A release that reshard does not know may have further attributes.
        self._model = model if model and form_of(model) == style.name else None
        numbers = tuple(range(ranks))
        self._numbers = _int32(numbers)
        self._as_tuple: tuple[int, ...] | Unread = numbers
        self._as_list: list[int] | Unread = list(numbers)
        if ranks > _FEW:
            listed = pickle.MARK + b"".join(map(integer, numbers)) + pickle.LIST
            self._as_tuple = Unread(Span.of(integers(numbers)), opcode=b"")
            self._as_list = Unread(Span.of(listed), opcode=b"")

    def rows(self, rank: int) -> Record:
        """Cut axis 0 over all ranks, which the default process group serves."""
        position = Position(rank, (self._ranks,), (rank,), self._names, [DEFAULT_GROUP])
        old = self._model.fields if self._model else {}
        mesh = (old["mesh"].fields if old else {}) | self._attributes(position)
        spec = self._spec(new(_MESH, mesh), [Sharding(0)])
        return new(spec.origin, old | spec.fields)

    def placed(self, cuts: Cuts, sizes: Sizes, rank: int) -> Record:
        """Lay a tensor on a part of the ranks, as transformers and FSDP2 do."""
        if not self._form.slices_meshes:
            raise ConversionError(
                "DTensors for --tp, --ep or --pp are written for torch 2.5 and later, not for "
                f"{self._style.name}. Name a later release with --for, or pass --fsdp alone."
            )
        mesh = submesh(sizes, cuts.axes, cuts.head_groups, rank, self._form.reuses_default_group)
        spec = self._spec(new(_MESH, self._submesh(mesh)), cuts.placements)
        if cuts.cuts_twice and self._style.strided_order == "listed":
            entry = Global(self._form.spec_module, "ShardOrderEntry")
            axis = spec.fields["placements"][0].fields["dim"]
            order = (named_tuple(entry, axis, (1, 0)),)
            return new(spec.origin, spec.fields | {"shard_order": order})
        return spec

    def _submesh(self, mesh: Submesh) -> dict[str, Any]:
        at, layout = mesh.at, self._form.layout
        if layout == "tensor":
            members = mesh.members()
            listed = Tensor(ops.reshape(_int32(members), at.shape))
            return self._attributes(at, members) | {"mesh": listed, "_flatten_mesh_list": members}
        if mesh.root is None:
            members = mesh.members()
            own = {"_rank_map": Tensor(_int32(members)), "_flatten_rank_map": members}
            return self._attributes(at) | own
        return self._attributes(at) | {
            "_layout": _layout(at.shape, mesh.strides, has_axes=layout == "axes"),
            "_root_mesh": new(_MESH, self._attributes(mesh.root)),
        }

    def restyled(self, specs: Sequence[Record], rank: int) -> list[Record]:
        """Keep the cuts of specs that were just read from a rank's file. They are used up."""
        meshes: dict[int, Record] = {}
        return [
            self._completed(spec, rank, meshes)
            if form_of(spec) == self._style.name
            else self._remade(spec, rank, meshes)
            for spec in specs
        ]

    def _completed(self, spec: Record, rank: int, done: dict[int, Record]) -> Record:
        """Add what the other releases of its form need, and set the device type."""
        pending = [spec.fields["mesh"]]
        while pending:
            mesh = pending.pop()
            if isinstance(mesh, Record) and id(mesh) not in done:
                done[id(mesh)], old = mesh, mesh.fields
                ours = self._attributes(_position(old, rank), old.get("_flatten_mesh_list"))
                renewed = ours.keys() & {"device_type", "_device_type", "_thread_id", "_hash"}
                mesh.state = ours | old | {key: ours[key] for key in renewed}
                pending += old.get("_root_mesh"), old.get("_parent_mesh")
                pending += old.get("_flatten_mapping", {}).values()
        is_strided = any(p.origin.name == "_StridedShard" for p in spec.fields["placements"])
        later = self._of_spec({"use_strided_shard_as_shard_order": is_strided})
        return new(spec.origin, later | spec.fields)

    def _remade(self, spec: Record, rank: int, made: dict[int, Record]) -> Record:
        mesh, placements = spec.fields["mesh"], spec.fields["placements"]
        position = _position(mesh.fields, rank)
        is_of_all_ranks = prod(position.shape) == self._ranks and position.number == rank
        if not is_of_all_ranks or any(p.origin.name == "_StridedShard" for p in placements):
            raise ConversionError(
                "The tensors are cut for tensor parallelism or lie on only some ranks, and such a "
                "mesh cannot be carried to another release of torch. Pass --fsdp, --tp, --ep or "
                "--pp to cut them anew, or --like a checkpoint of that release."
            )
        if id(mesh) not in made:
            made[id(mesh)] = new(_MESH, self._attributes(position))
        axes = [Sharding(p.fields["dim"]) if p.origin.name == "Shard" else None for p in placements]
        return self._spec(made[id(mesh)], axes)

    def _spec(self, mesh: Record, cuts: Sequence[Sharding | None]) -> Record:
        """`cuts` says how each of the mesh's axes cuts the tensor, or has None for copies."""
        axes = [cut and cut.axis for cut in cuts]
        is_strided = any(cut and cut.split_factor > 1 for cut in cuts)
        entry = Global(self._form.spec_module, "ShardOrderEntry")
        order = (
            named_tuple(entry, axis, tuple(at for at, own in enumerate(axes) if own == axis))
            for axis in sorted({axis for axis in axes if axis is not None})
        )
        fields = {
            "mesh": mesh,
            "placements": tuple(map(self._placement, cuts)),
            "tensor_meta": None,
            "shard_order": None if is_strided else tuple(order),
            "use_strided_shard_as_shard_order": is_strided,
            "_hash": None,
        }
        return new(Global(self._form.spec_module, "DTensorSpec"), self._of_spec(fields))

    def _placement(self, cut: Sharding | None) -> Record:
        module = self._form.placement_module
        if cut is None:
            return new(Global(module, "Replicate"), {})
        if cut.split_factor == 1:
            return new(Global(module, "Shard"), {"dim": cut.axis})
        fields = {"dim": cut.axis, "split_factor": cut.split_factor}
        return new(Global(module, "_StridedShard"), fields)

    def _of_spec(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key in self._form.spec}

    def _attributes(self, at: Position, members: Sequence[int] | None = None) -> dict[str, Any]:
        """Describe a mesh of all ranks. Only its groups are right for one of other `members`."""
        form, is_whole = self._form, prod(at.shape) == self._ranks
        is_listed = "_dim_group_infos" in form.mesh
        known: dict[str, Any] = {
            **dict.fromkeys(("device_type", "_device_type"), self._style.device),
            **dict.fromkeys(("mesh_dim_names", "_mesh_dim_names"), at.names),
            **dict.fromkeys(("_flatten_mesh_list", "_flatten_rank_map"), self._as_tuple),
            **dict.fromkeys(("_parent_mesh", "_root_mesh", "_hash")),
            "mesh": Tensor(ops.reshape(self._numbers, at.shape)) if is_whole else None,
            "_rank_map": Tensor(self._numbers),
            "_layout": _layout(
                at.shape, row_major_strides(at.shape), has_axes=form.layout == "axes"
            ),
            # The id of the thread that will load the file is known only then.
            "_thread_id": stand_in("_thread", "get_ident")() if form.compares_threads else None,
            "_flatten_mapping": {},
            "_dim_group_names": list(at.groups),
            "_dim_group_infos": self._group_infos(at, members) if is_listed else None,
            "_rank": at.rank,
            "_coordinate_on_dim": (list if is_listed else tuple)(at.coordinate),
            "_preserve_rank_order": False,
        }
        return {key: known[key] for key in form.mesh}

    def _group_infos(self, at: Position, members: Sequence[int] | None) -> list[Any]:
        if members is None and at.shape == (self._ranks,):
            return [(f"ptd:{name}", self._as_list, name) for name in at.groups]
        members, strides, infos = members or range(self._ranks), row_major_strides(at.shape), []
        for name, size, stride, step in zip(
            at.groups, at.shape, strides, at.coordinate, strict=False
        ):
            along = members[at.number - step * stride :: stride][:size]
            infos.append((f"ptd:{name}", list(along), name))
        return infos


def _position(mesh: dict[str, Any], rank: int) -> Position:
    groups = mesh.get("_dim_group_names") or [info[2] for info in mesh.get("_dim_group_infos", ())]
    coordinate = mesh["_coordinate_on_dim"] or ()
    return Position(rank, mesh_shape(mesh), coordinate, mesh_names(mesh), groups)


def _int32(numbers: Sequence[int]) -> View:
    packed = struct.pack(f"<{len(numbers)}i", *numbers)
    return View(DTYPES["int32"], (len(numbers),), Span.of(packed))


def _layout(shape: Shape, strides: Shape, has_axes: bool) -> Record:
    origin = Global(_LAYOUTS, "_MeshLayout")
    if not has_axes:
        return new(origin, {"shape": shape, "stride": strides})
    extents = (
        {"shape": (size,), "stride": (stride,)} if size > 1 else {"shape": (), "stride": ()}
        for size, stride in zip(shape, strides, strict=True)
    )
    axes = tuple(new(Global(_LAYOUTS, "_FlatLayout"), extent) for extent in extents)
    return new(origin, {"axes": axes})


def named_tuple(origin: Global, *values: Any) -> Record:
    kind = stand_in(*origin)
    return kind.__new__(kind, *values)
