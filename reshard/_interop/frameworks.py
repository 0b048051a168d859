"""Finding the module that hands tensors to a framework.

Each has `native_dtype`, `new_tensor`, `fill` and `local_parts`.
"""

from importlib import import_module
from typing import Any

from reshard._core.dtypes import DTYPES, DType
from reshard._core.errors import ConversionError, UsageError

FRAMEWORKS = ("torch", "numpy", "paddle")


def module_for(framework: str) -> Any:
    return import_module(f"reshard._interop.{framework}")


def find_dtype(framework: str, pip_name: str, dtype: DType, unusable: str = "") -> Any:
    """Return a framework's own object for a dtype. `unusable` names one that it misreads."""
    try:
        native = getattr(import_module(framework), dtype.name, None)
    except ImportError as cause:
        raise UsageError(f"This needs {framework}: pip install {pip_name}") from cause
    if native is None or dtype.name == unusable:
        raise ConversionError(f"This version of {framework} has no {dtype}.")
    return native


def dtype_of(tensor: Any, name: str) -> DType:
    spelled = str(tensor.dtype).rpartition(".")[2]
    if spelled not in DTYPES:
        raise ConversionError(f"{name} has the dtype {tensor.dtype}, which reshard does not know.")
    return DTYPES[spelled]
