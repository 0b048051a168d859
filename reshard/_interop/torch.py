"""Handing tensors to torch."""

from typing import Any

from reshard._core import ops
from reshard._core.box import Box
from reshard._core.dtypes import DType
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._engine.local import Engine
from reshard._interop.frameworks import find_dtype
from reshard._layout.placements import Cut, held_ranges


def native_dtype(dtype: DType) -> Any:
    return find_dtype("torch", "torch", dtype)


def new_tensor(name: str, node: Node, engine: Engine, device: Any) -> Any:
    dtype = native_dtype(node.dtype)
    import torch

    tensor = torch.empty(node.shape, dtype=dtype, device=device or "cpu")
    fill(tensor, name, node, engine)
    return tensor


def fill(tensor: Any, name: str, node: Node, engine: Engine) -> None:
    """Read straight into the tensor or, if it has gaps or is on another device, band by band."""
    import torch

    if not tensor.numel():
        return
    tensor = tensor.detach()
    if tensor.is_cpu and tensor.is_contiguous():
        flat = tensor.as_strided((tensor.numel(),), (1,))
        engine.read_into(name, node, flat.view(torch.uint8).numpy().data)
        return
    for box, data in engine.stream(name, node):
        band = torch.frombuffer(data, dtype=torch.uint8).view(tensor.dtype).view(box.shape)
        tensor[tuple(map(slice, box.offset, box.stop))].copy_(band)


def local_parts(tensor: Any, node: Node, name: str) -> list[tuple[Any, Node]]:
    """List the plain tensors that this process holds, each with its part of `node`."""
    if hasattr(tensor, "local_shards"):
        return [
            (s.tensor, ops.crop(node, Box(tuple(s.metadata.shard_offsets), tuple(s.tensor.shape))))
            for s in tensor.local_shards()
        ]
    if hasattr(tensor, "device_mesh") and hasattr(tensor, "to_local"):
        if tensor.device_mesh.get_coordinate() is None:
            return []
        return [(tensor.detach().to_local(), _dtensor_part(tensor, node, name))]
    return [(tensor, node)]


def _dtensor_part(tensor: Any, node: Node, name: str) -> Node:
    mesh, cuts = tensor.device_mesh, []
    for placement, parts, at in zip(
        tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if placement.is_partial():
            raise ConversionError(f"{name} is a partial sum, so this rank holds no slice of it.")
        if not placement.is_replicate():
            factor = int(getattr(placement, "split_factor", 1))
            cuts.append(Cut(placement.dim % len(node.shape), parts, at, factor))
    for axis in {cut.axis for cut in cuts}:
        runs = held_ranges(node.shape[axis], [cut for cut in cuts if cut.axis == axis])
        node = ops.take(node, axis, runs)
    return node
