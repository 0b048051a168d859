"""Handing tensors to numpy."""

from typing import Any

import numpy

from reshard._core.errors import UsageError
from reshard._core.graph import Node
from reshard._engine.local import Engine
from reshard._kernels.arrays import numpy_dtype

native_dtype = numpy_dtype


def new_tensor(name: str, node: Node, engine: Engine, device: Any) -> Any:
    if device not in (None, "cpu"):
        raise UsageError(f"numpy arrays cannot be put on {device}.")
    dtype, raw = numpy_dtype(node.dtype), numpy.empty(node.nbytes, numpy.uint8)
    engine.read_into(name, node, raw.data)
    return raw.view(dtype).reshape(node.shape)


def fill(array: Any, name: str, node: Node, engine: Engine) -> None:
    if array.size:
        for box, data in engine.stream(name, node):
            band = numpy.frombuffer(data, array.dtype).reshape(box.shape)
            index = (*map(slice, box.offset, box.stop), ...)
            array[index] = band


def local_parts(array: Any, node: Node, name: str) -> list[tuple[Any, Node]]:
    return [(array, node)]
