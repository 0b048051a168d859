"""The tensors and numpy arrays within a value that a checkpoint holds whole, such as a tuple."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from reshard._containers.numpy_pickles import array_view, is_array
from reshard._containers.pickles.inert import Tensor
from reshard._core.graph import Node


def held_tensors(value: Any, key: str, most_steps: int) -> Iterator[tuple[str, Node]]:
    """Yield each tensor with its flat key, which adds at most `most_steps` to `key`."""
    if isinstance(value, Tensor):
        yield key, value.node
    elif is_array(value):
        with suppress(TypeError, ValueError):  # An array of objects or of text is no tensor.
            yield key, array_view(value)
    elif most_steps and isinstance(value, dict | list | tuple):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from held_tensors(child, f"{key}.{step}", most_steps - 1)
