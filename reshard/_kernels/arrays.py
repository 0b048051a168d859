"""numpy views of raw buffers."""

from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

from reshard._core.box import Shape
from reshard._core.dtypes import DType
from reshard._core.errors import ConversionError

Array = npt.NDArray[Any]

_BITS: dict[int, np.dtype[Any]] = {
    size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16)
}


def bits_view(
    buffer: memoryview, itemsize: int, shape: Shape, strides: Shape | None = None, offset: int = 0
) -> Array:
    """View elements as plain bits, which every dtype can be moved as."""
    view: Array = np.ndarray(shape, _BITS[itemsize], buffer, offset, strides)
    return view


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if hasattr(np, dtype.name):
        return np.dtype(dtype.name)
    import ml_dtypes

    if not hasattr(ml_dtypes, dtype.name):
        raise ConversionError(f"numpy has no {dtype}. Use framework='torch'.")
    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.name))
    return found
