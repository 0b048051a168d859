"""Handing tensors to torch, numpy and Paddle, each imported only when it is asked for."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reshard._core.dtypes import DTYPES, DType
from reshard._core.errors import ConversionError, UsageError
from reshard._core.graph import Node

if TYPE_CHECKING:
    from reshard._engine.local import Engine

FRAMEWORKS = ("torch", "numpy", "paddle")


def module_of(framework: str) -> Any:
    try:
        return import_module(framework)
    except ImportError as cause:
        package = "paddlepaddle" if framework == "paddle" else framework
        raise UsageError(f"This needs {framework}: pip install {package}") from cause


def native_dtype(dtype: DType, framework: str) -> Any:
    if framework == "numpy":
        from reshard._kernels.arrays import numpy_dtype

        return numpy_dtype(dtype)
    native = getattr(module_of(framework), dtype.name, None)
    if native is None or (framework == "paddle" and dtype.name == "uint16"):
        raise ConversionError(f"This version of {framework} has no {dtype}.")
    return native


def dtype_of(tensor: Any, name: str) -> DType:
    spelled = str(tensor.dtype).rpartition(".")[2]
    if spelled not in DTYPES:
        raise ConversionError(f"{name} has the dtype {tensor.dtype}, which reshard does not know.")
    return DTYPES[spelled]


def materialized(name: str, node: Node, framework: str, engine: Engine, device: Any = None) -> Any:
    """A new tensor of `framework` with the node's values."""
    dtype = native_dtype(node.dtype, framework)
    if framework == "torch":
        tensor = module_of("torch").empty(node.shape, dtype=dtype, device=device or "cpu")
        fill_torch(tensor, name, node, engine)
        return tensor
    numpy = module_of("numpy")
    raw = numpy.empty(node.nbytes, numpy.uint8)
    engine.read_into(name, node, raw.data)
    if framework == "numpy":
        if device not in (None, "cpu"):
            raise UsageError(f"numpy arrays cannot be put on {device}.")
        return raw.view(dtype).reshape(node.shape)
    from reshard._containers.numpy_pickles import pickled_as

    bits = raw.view(pickled_as(node.dtype).name).reshape(node.shape)
    tensor = module_of("paddle").to_tensor(bits, place=device or "cpu")
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def fill_torch(tensor: Any, name: str, node: Node, engine: Engine) -> None:
    """A tensor on another device, or with gaps, is filled band by band."""
    torch = module_of("torch")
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


def fill_numpy(array: Any, name: str, node: Node, engine: Engine) -> None:
    numpy = module_of("numpy")
    if array.size:
        for box, data in engine.stream(name, node):
            band = numpy.frombuffer(data, array.dtype).reshape(box.shape)
            array[(*map(slice, box.offset, box.stop), ...)] = band


def fill_paddle(tensor: Any, name: str, node: Node, engine: Engine) -> None:
    paddle = module_of("paddle")
    with paddle.no_grad():
        paddle.assign(materialized(name, node, "paddle", engine, tensor.place), tensor)
