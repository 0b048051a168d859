"""A Python index, as the part of a tensor that it selects."""

import operator
from typing import Any

from reshard._core import ops
from reshard._core.errors import Error
from reshard._core.graph import Node


class _BadIndex(Error, IndexError):
    pass


def select_part(name: str, node: Node, index: Any) -> Node:
    shape: list[int] = []
    axis = 0
    for part in _for_every_axis(name, index, len(node.shape)):
        if part is None:
            shape.append(1)
            continue
        steps = _steps(name, part, node.shape[axis])
        length = steps[-1] - steps[0] + 1 if steps else 0
        node = ops.every_nth(
            ops.narrow(node, axis, steps[0] if steps else 0, length), axis, steps.step
        )
        if isinstance(part, slice):
            shape.append(len(steps))
        axis += 1
    return ops.reshape(node, tuple(shape))


def _for_every_axis(name: str, index: Any, axes: int) -> list[Any]:
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, part in enumerate(parts) if part is ...]
    spare = axes - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or len(ellipses) > 1:
        raise _BadIndex(f"Too many indices for {name}, which has {axes} axes.")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    return parts


def _steps(name: str, part: Any, length: int) -> range:
    try:
        if isinstance(part, slice) and (steps := range(length)[part]).step > 0:
            return steps
        if not isinstance(part, bool) and not getattr(part, "ndim", 0):
            position = range(length)[operator.index(part)]
            return range(position, position + 1)
    except IndexError:
        raise _BadIndex(
            f"{part} is outside an axis of {name} that has {length} elements."
        ) from None
    except (TypeError, ValueError):
        pass
    raise _BadIndex(f"{name} takes integers and slices with a positive step, not {part!r}.")
