"""numpy views of raw buffers."""

from functools import cache
from typing import TYPE_CHECKING, Any

from reshard._core.box import Shape
from reshard._core.deferring import DeferredModule
from reshard._core.dtypes import DType
from reshard._core.errors import ConversionError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:  # Most merges copy only runs of bytes, and numpy takes as long to import as 100 MB to copy.
    np, Array = DeferredModule("numpy"), Any

__all__ = ["Array", "bits_view", "np", "numpy_dtype"]


@cache
def _bits(size: int) -> "np.dtype[Any]":
    return np.dtype(f"u{size}" if size <= 8 else f"V{size}")


def bits_view(
    buffer: memoryview, itemsize: int, shape: Shape, strides: Shape | None = None, offset: int = 0
) -> Array:
    """View elements as plain bits, which every dtype can be moved as."""
    view: Array = np.ndarray(shape, _bits(itemsize), buffer, offset, strides)
    return view


@cache
def numpy_dtype(dtype: DType) -> "np.dtype[Any]":
    if hasattr(np, dtype.name):
        return np.dtype(dtype.name)
    import ml_dtypes

    if not hasattr(ml_dtypes, dtype.name):
        raise ConversionError(f"numpy has no {dtype}. Use framework='torch'.")
    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.name))
    return found
