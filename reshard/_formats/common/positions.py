"""Naming optimizer state that is keyed by position, as `optimizer.state_dict()` keys it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reshard._core.box import Shape
from reshard._core.graph import Node
from reshard._core.ties import EMBEDDING, HEAD


def names_by_position(
    groups: Sequence[Sequence[int]],
    shapes: Mapping[int, Shape],
    parameters: Mapping[str, Node],
    are_tied: Callable[[Node, Node], bool],
) -> dict[int, str] | None:
    """Name each position that has state, as in `shapes`, or return None unless one way alone fits.

    `parameters` are in the model's order, as each group is. The groups may list frozen ones or not.
    """
    own = distinct_shapes(parameters, are_tied)
    adapters = {n: shape for n, shape in own.items() if is_adapter(n)}
    for candidates in (own, adapters):
        if len(groups) == 1 and len(groups[0]) == len(candidates):
            names = dict(zip(groups[0], candidates, strict=True))
            if all(candidates[names[at]] == shape for at, shape in shapes.items() if at in names):
                return names if shapes.keys() <= names.keys() else None
        if (by_shape := _match_by_shape(groups, shapes, candidates)) is not None:
            return by_shape
    return None


def is_adapter(name: str) -> bool:
    """Whether peft trains this weight, and not the rest of the model."""
    return ".lora_" in name or ".modules_to_save." in name


def member_lists(param_groups: Any) -> list[list[int]] | None:
    if not isinstance(param_groups, list) or not all(isinstance(g, dict) for g in param_groups):
        return None
    lists = [group.get("params") for group in param_groups]
    is_sound = all(isinstance(one, list) and all(type(n) is int for n in one) for one in lists)
    return lists if is_sound else None


def distinct_shapes(
    parameters: Mapping[str, Node], are_tied: Callable[[Node, Node], bool]
) -> dict[str, Shape]:
    """Give the shape of each parameter, and of a tied one under its first name alone."""
    firsts: dict[Node, str] = {}
    ends: list[Node] = []
    for name, tensor in parameters.items():
        is_end = len(tensor.shape) == 2 and (EMBEDDING.search(name) or HEAD.search(name))
        if is_end and ".lora_" not in name:
            if any(end.shape == tensor.shape and are_tied(end, tensor) for end in ends):
                continue
            ends.append(tensor)
        firsts.setdefault(tensor, name)
    return {name: tensor.shape for tensor, name in firsts.items()}


def _match_by_shape(
    groups: Sequence[Sequence[int]], shapes: Mapping[int, Shape], candidates: Mapping[str, Shape]
) -> dict[int, str] | None:
    """Match by shape, which works if the weights of each shape are all trained, in one group."""
    names: dict[Shape, list[str]] = {}
    for name, shape in candidates.items():
        names.setdefault(shape, []).append(name)
    found: dict[int, str] = {}
    order = {name: number for number, name in enumerate(candidates)}
    for group in groups:
        positions: dict[Shape, list[int]] = {}
        for at in (at for at in group if at in shapes):
            positions.setdefault(shapes[at], []).append(at)
        for shape, held in positions.items():
            if len(held) != len(names.get(shape, ())):
                return None
            found |= zip(held, names.pop(shape), strict=True)
        numbers = [order[found[at]] for at in group if at in found]
        if numbers != sorted(numbers):
            return None
    return found if found.keys() == shapes.keys() else None
