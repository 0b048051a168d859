"""The records from which torch unpickles one rank's DTensor or ShardedTensor."""

import struct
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

_SPECS = "torch.distributed.tensor._dtensor_spec"
_SHARDED = "torch.distributed._shard.sharded_tensor"
_SHARD = Global("torch.distributed.tensor.placement_types", "Shard")
_DEVICE = Global("torch.distributed.remote_device", "_remote_device")
_CHUNKS = Global("torch.distributed._shard.sharding_spec.chunk_sharding_spec", "ChunkShardingSpec")
_LAYOUTS = "torch.distributed._mesh_layout"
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
    """Guess the device by torch's build: it loads a DTensor only into one on the same kind."""
    from importlib import metadata  # Slow to import, and detecting formats loads this module.

    try:
        return "cpu" if metadata.version("torch").endswith("+cpu") else "cuda"
    except metadata.PackageNotFoundError:
        return "cuda"


def row_spec(rank: int, mesh: RowMesh, model: Record | None) -> Record:
    """Cut axis 0 over all ranks, in the form of torch 2.13 or the one that pickled `model`."""
    shard = model.fields["placements"][0].origin if model else _SHARD
    order = _named_tuple(Global(_SPECS, "ShardOrderEntry"), 0, (0,))
    fields = {
        "mesh": _mesh(rank, mesh, model.fields["mesh"] if model else None),
        "placements": (new(Global(shard.module, "Shard"), {"dim": 0}),),
        "tensor_meta": None,
        "shard_order": (order,),
        "use_strided_shard_as_shard_order": False,
        "_hash": None,
    }
    return _refill(model, fields) if model else new(Global(_SPECS, "DTensorSpec"), fields)


def dtensor(entry: Entry, spec: Record) -> Record:
    whole = local = entry.tensor
    for axis, runs in enumerate(held_runs(spec, whole.shape)):
        local = ops.take(local, axis, runs)
    about = Size(whole.shape), row_major_strides(whole.shape), stand_in("torch", whole.dtype.name)
    meta = _named_tuple(Global(spec.origin.module, "TensorMeta"), *about)
    own = new(spec.origin, {**spec.fields, "tensor_meta": meta, "_hash": None})
    is_old = "._tensor." in spec.origin.module
    module = "torch.distributed._tensor.api" if is_old else "torch.distributed.tensor"
    slots = {"_local_tensor": Tensor(local, name=entry.name), "_spec": own}
    return _subclass(Global(module, "DTensor"), whole, (None, slots))


def sharded_tensor(entry: Entry, rank: int, ranks: int) -> Record:
    whole = entry.tensor
    boxes = [box for box in whole.box.split(0, ranks) if box.shape[0]]
    devices = [_device(number) for number in range(len(boxes))]
    places, local = list(map(_shard_place, boxes, devices)), []
    if rank < len(boxes):
        tensor = Tensor(ops.crop(whole, boxes[rank]), name=entry.name)
        slots = {"tensor": tensor, "metadata": places[rank]}
        local.append(new(Global(f"{_SHARDED}.shard", "Shard"), (None, slots)))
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
    state = (
        local,
        new(Global(f"{_SHARDED}.metadata", "ShardedTensorMetadata"), about),
        new(Global(f"{_SHARDED}.api", "ShardedTensor.ProcessGroupState"), group),
        new(_CHUNKS, {"dim": 0, "placements": devices}),
        False,
    )
    return _subclass(Global(f"{_SHARDED}.api", "ShardedTensor"), whole, state)


def _device(rank: int) -> Record:
    return new(_DEVICE, {"_worker_name": None, "_rank": rank, "_device": _CPU})


def _shard_place(box: Box, device: Record) -> Record:
    slots = {"shard_offsets": list(box.offset), "shard_sizes": list(box.shape), "placement": device}
    return new(Global("torch.distributed._shard.metadata", "ShardMetadata"), (None, slots))


def _mesh(rank: int, mesh: RowMesh, model: Record | None) -> Record:
    """Make a mesh of all ranks, which the default process group, named 0, serves."""
    old = model.fields if model else {}
    ranks, device, numbers, listed = mesh
    extent = {"shape": (ranks,), "stride": (1,)}
    no_extent = {"shape": (), "stride": ()}
    axis = new(Global(_LAYOUTS, "_FlatLayout"), extent if ranks > 1 else no_extent)
    is_flat = isinstance(old.get("_layout"), Record) and "axes" not in old["_layout"].fields
    layout = new(Global(_LAYOUTS, "_MeshLayout"), extent if is_flat else {"axes": (axis,)})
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
        return new(Global("torch.distributed.device_mesh", "DeviceMesh"), fields)
    # Older releases of torch have these names.
    fields.update(mesh=numbers, mesh_dim_names=names, _flatten_mesh_list=listed, _parent_mesh=None)
    if "_dim_group_infos" in old:
        fields["_dim_group_infos"] = [("ptd:0", list(range(ranks)), "0")]
    return _refill(model, fields)


def _refill(model: Record, fields: dict[str, Any]) -> Record:
    """Copy `model`, with our value for each of its fields that we know."""
    return new(model.origin, {key: fields.get(key, value) for key, value in model.fields.items()})


def _named_tuple(origin: Global, *values: Any) -> Record:
    kind = stand_in(*origin)
    return kind.__new__(kind, *values)


def _subclass(origin: Global, whole: Node, state: Any) -> Record:
    kind, dtype = stand_in(*origin), stand_in("torch", whole.dtype.name)
    shape = tuple(whole.shape)
    arguments = kind, dtype, shape, row_major_strides(shape), 0, _STRIDED, _CPU, False
    wrapper = stand_in("torch._utils", "_rebuild_wrapper_subclass")
    return stand_in("torch._tensor", "_rebuild_from_type_v2")(wrapper, kind, arguments, state)
