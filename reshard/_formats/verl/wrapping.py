"""The records from which torch unpickles one rank's DTensor or ShardedTensor."""

import struct
from importlib import metadata
from typing import Any, NamedTuple, Self

from reshard._containers.pickles.emit import integers, new
from reshard._containers.pickles.inert import Global, Record, Size, Tensor, Unread, stand_in
from reshard._core import ops
from reshard._core.box import Box, row_major_strides
from reshard._core.checkpoint import Entry
from reshard._core.dtypes import DTYPES
from reshard._core.graph import Node, View
from reshard._core.spans import Span
from reshard._formats.verl.wrapped import held_runs

_DISTRIBUTED = "torch.distributed"
_SPECS = f"{_DISTRIBUTED}.tensor._dtensor_spec"
_SHARDED = f"{_DISTRIBUTED}._shard.sharded_tensor"
_FEW = 64
_CPU = stand_in("torch", "device")("cpu")
_STRIDED = stand_in("torch.serialization", "_get_layout")("torch.strided")


class RowMesh(NamedTuple):
    """All ranks on one axis. Each file lists them twice, and all files share those bytes."""

    ranks: int
    device: str
    as_tensor: Tensor
    as_tuple: tuple[int, ...] | Unread

    @classmethod
    def of(cls, ranks: int) -> Self:
        numbers = tuple(range(ranks))
        tensor = View(DTYPES["int32"], (ranks,), Span.of(struct.pack(f"<{ranks}i", *numbers)))
        pickled = Unread(Span.of(integers(numbers)), opcode=b"")
        return cls(ranks, _usual_device(), Tensor(tensor), pickled if ranks > _FEW else numbers)


def _usual_device() -> str:
    """torch loads a DTensor only into one on the same kind of device, so go by its build."""
    try:
        return "cpu" if metadata.version("torch").endswith("+cpu") else "cuda"
    except metadata.PackageNotFoundError:
        return "cuda"


def row_spec(rank: int, mesh: RowMesh, model: Record | None) -> Record:
    """Axis 0 over all ranks, in the form of torch 2.13 or of the release that pickled `model`."""
    shard = new(Global(f"{_DISTRIBUTED}.tensor.placement_types", "Shard"), {"dim": 0})
    order = _named_tuple(Global(_SPECS, "ShardOrderEntry"), 0, (0,))
    fields = {
        "mesh": _mesh(rank, mesh, model.fields["mesh"] if model else None),
        "placements": (shard,),
        "tensor_meta": None,
        "shard_order": (order,),
        "use_strided_shard_as_shard_order": False,
        "_hash": None,
    }
    if model is None:
        return new(Global(_SPECS, "DTensorSpec"), fields)
    own = model.fields["placements"][0].origin
    fields["placements"] = (new(Global(own.module, "Shard"), {"dim": 0}),)
    return new(model.origin, {key: fields.get(key, value) for key, value in model.fields.items()})


def dtensor(entry: Entry, spec: Record) -> Record:
    whole = local = entry.tensor
    for axis, runs in enumerate(held_runs(spec, whole.shape)):
        local = ops.taken(local, axis, runs)
    about = Size(whole.shape), row_major_strides(whole.shape), stand_in("torch", whole.dtype.name)
    meta = _named_tuple(Global(spec.origin.module, "TensorMeta"), *about)
    own = new(spec.origin, {**spec.fields, "tensor_meta": meta, "_hash": None})
    is_old = "._tensor." in spec.origin.module
    kind = Global(f"{_DISTRIBUTED}._tensor.api" if is_old else f"{_DISTRIBUTED}.tensor", "DTensor")
    return _subclass(
        kind, whole, (None, {"_local_tensor": Tensor(local, name=entry.name), "_spec": own})
    )


def sharded_tensor(entry: Entry, rank: int, ranks: int) -> Record:
    whole = entry.tensor
    devices = [
        new(
            Global(f"{_DISTRIBUTED}.remote_device", "_remote_device"),
            {"_worker_name": None, "_rank": n, "_device": _CPU},
        )
        for n in range(ranks)
    ]
    boxes = [box for box in whole.box.split(0, ranks) if box.shape[0]]
    places = [_shard_place(box, device) for box, device in zip(boxes, devices, strict=False)]
    local = [
        new(
            Global(f"{_SHARDED}.shard", "Shard"),
            (None, {"tensor": Tensor(ops.crop(whole, box), name=entry.name), "metadata": place}),
        )
        for box, place in list(zip(boxes, places, strict=True))[rank : rank + 1]
    ]
    contiguous = stand_in(f"{_SHARDED}.metadata", "MEM_FORMAT_ENCODING")(0)
    properties = stand_in("torch", whole.dtype.name), _STRIDED, False, contiguous, False
    about = {
        "shards_metadata": places,
        "size": Size(whole.shape),
        "tensor_properties": new(Global(f"{_SHARDED}.metadata", "TensorProperties"), properties),
    }
    group = {
        "local_rank": rank,
        "global_rank": rank,
        "local_world_size": ranks,
        "global_world_size": ranks,
    }
    chunks = Global(f"{_DISTRIBUTED}._shard.sharding_spec.chunk_sharding_spec", "ChunkShardingSpec")
    state = (
        local,
        new(Global(f"{_SHARDED}.metadata", "ShardedTensorMetadata"), about),
        new(Global(f"{_SHARDED}.api", "ShardedTensor.ProcessGroupState"), group),
        new(chunks, {"dim": 0, "placements": devices[: len(boxes)]}),
        False,
    )
    return _subclass(Global(f"{_SHARDED}.api", "ShardedTensor"), whole, state)


def _shard_place(box: Box, device: Record) -> Record:
    fields = {
        "shard_offsets": list(box.offset),
        "shard_sizes": list(box.shape),
        "placement": device,
    }
    return new(Global(f"{_DISTRIBUTED}._shard.metadata", "ShardMetadata"), (None, fields))


def _mesh(rank: int, mesh: RowMesh, model: Record | None) -> Record:
    """The default process group, named 0, serves a mesh of all ranks."""
    old = model.fields if model else {}
    ranks, device, numbers, listed = mesh
    extent = {"shape": (ranks,), "stride": (1,)}
    axis = new(
        Global(f"{_DISTRIBUTED}._mesh_layout", "_FlatLayout"),
        extent if ranks > 1 else {"shape": (), "stride": ()},
    )
    is_flat = isinstance(old.get("_layout"), Record) and "axes" not in old["_layout"].fields
    layout = new(
        Global(f"{_DISTRIBUTED}._mesh_layout", "_MeshLayout"),
        extent if is_flat else {"axes": (axis,)},
    )
    names = old.get("_mesh_dim_names", old.get("mesh_dim_names", ("fsdp",)))
    names = names if names is None or len(names) == 1 else ("fsdp",)
    fields: dict[str, Any] = {
        "_device_type": old.get("_device_type") or device,
        "_layout": layout,
        "_rank_map": numbers,
        "_mesh_dim_names": names,
        "_root_mesh": None,
        "_flatten_rank_map": listed,
        "_thread_id": None,
        "_flatten_mapping": {},
        "_dim_group_names": ["0"],
        "_rank": rank,
        "_coordinate_on_dim": (rank,),
        "_hash": None,
    }
    if model is None:
        return new(Global(f"{_DISTRIBUTED}.device_mesh", "DeviceMesh"), fields)
    fields |= {
        "mesh": numbers,
        "mesh_dim_names": names,
        "_flatten_mesh_list": listed,
        "_parent_mesh": None,
    }
    if "_dim_group_infos" in old:
        fields["_dim_group_infos"] = [("ptd:0", list(range(ranks)), "0")]
    return new(model.origin, {key: fields.get(key, value) for key, value in old.items()})


def _named_tuple(origin: Global, *values: Any) -> Record:
    kind = stand_in(*origin)
    return kind.__new__(kind, *values)


def _subclass(origin: Global, whole: Node, state: Any) -> Record:
    kind, dtype = stand_in(*origin), stand_in("torch", whole.dtype.name)
    arguments = (
        kind,
        dtype,
        tuple(whole.shape),
        row_major_strides(whole.shape),
        0,
        _STRIDED,
        _CPU,
        False,
    )
    wrapper = stand_in("torch._utils", "_rebuild_wrapper_subclass")
    return stand_in("torch._tensor", "_rebuild_from_type_v2")(wrapper, kind, arguments, state)
