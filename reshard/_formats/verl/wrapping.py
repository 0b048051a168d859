"""The records from which torch unpickles one rank's DTensor or ShardedTensor."""

from typing import Any

from reshard._containers.pickles.emit import new
from reshard._containers.pickles.inert import Global, Record, Size, Tensor, stand_in
from reshard._core import ops
from reshard._core.box import Box, row_major_strides
from reshard._core.checkpoint import Entry
from reshard._core.graph import Node
from reshard._formats.common.wrapped import held_runs
from reshard._formats.verl.mesh_forms import Form
from reshard._formats.verl.meshes import named_tuple

_SHARDED = "torch.distributed._shard.sharded_tensor"
_DEVICE = Global("torch.distributed.remote_device", "_remote_device")
_CHUNKS = Global("torch.distributed._shard.sharding_spec.chunk_sharding_spec", "ChunkShardingSpec")
_CPU = stand_in("torch", "device")("cpu")
_STRIDED = stand_in("torch.serialization", "_get_layout")("torch.strided")


def dtensor(entry: Entry, spec: Record, form: Form) -> Record:
    whole = local = entry.tensor
    for axis, runs in enumerate(held_runs(spec, whole.shape)):
        local = ops.take(local, axis, runs)
    about = Size(whole.shape), row_major_strides(whole.shape), stand_in("torch", whole.dtype.name)
    meta = named_tuple(Global(spec.origin.module, "TensorMeta"), *about)
    own = new(spec.origin, {**spec.fields, "tensor_meta": meta, "_hash": None})
    slots = {"_local_tensor": Tensor(local, name=entry.name), "_spec": own}
    return _subclass(Global(form.dtensor_module, "DTensor"), whole, (None, slots))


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


def _subclass(origin: Global, whole: Node, state: Any) -> Record:
    kind, dtype = stand_in(*origin), stand_in("torch", whole.dtype.name)
    shape = tuple(whole.shape)
    arguments = kind, dtype, shape, row_major_strides(shape), 0, _STRIDED, _CPU, False
    wrapper = stand_in("torch._utils", "_rebuild_wrapper_subclass")
    return stand_in("torch._tensor", "_rebuild_from_type_v2")(wrapper, kind, arguments, state)
