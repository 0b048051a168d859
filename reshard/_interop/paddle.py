"""Handing tensors to Paddle."""

from typing import Any

import numpy

from reshard._containers.numpy_pickles import pickled_as
from reshard._core import ops
from reshard._core.box import Box
from reshard._core.dtypes import DType
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._engine.local import Engine
from reshard._interop.frameworks import find_dtype


def native_dtype(dtype: DType) -> Any:
    # uint16 is Paddle's other name for bfloat16.
    return find_dtype("paddle", "paddlepaddle", dtype, unusable="uint16")


def new_tensor(name: str, node: Node, engine: Engine, device: Any) -> Any:
    dtype, raw = native_dtype(node.dtype), numpy.empty(node.nbytes, numpy.uint8)
    import paddle

    engine.read_into(name, node, raw.data)
    bits = raw.view(pickled_as(node.dtype).name).reshape(node.shape)
    tensor = paddle.to_tensor(bits, place=device or "cpu")
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def fill(tensor: Any, name: str, node: Node, engine: Engine) -> None:
    import paddle

    with paddle.no_grad():
        paddle.assign(new_tensor(name, node, engine, tensor.place), tensor)


def local_parts(tensor: Any, node: Node, name: str) -> list[tuple[Any, Node]]:
    """List the plain tensors that this process holds, each with its part of `node`."""
    if hasattr(tensor, "global_offset"):  # A ShardedWeight.
        part = ops.crop(node, Box(tuple(tensor.global_offset), tuple(tensor.local_shape)))
        if tensor.is_flattened:
            flat, run = ops.reshape(part, (part.box.volume,)), tensor.flattened_range
            part = ops.narrow(flat, 0, int(run.start), int(run.stop - run.start))
        return [(tensor.local_tensor, part)]
    if tensor.is_dist():
        raise ConversionError(f"{name} is a Paddle DistTensor. Pass model.sharded_state_dict().")
    return [(tensor, node)]
