"""The parts of DeepSpeed's untrusted pickles that have the expected form."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_load import load_torch
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.spans import Window

SavedGroup = tuple[Any, list[str]]


def load_dict(window: Window) -> dict[Any, Any]:
    root = load_torch(window)
    if not isinstance(root, dict):
        raise CheckpointError(f"{window.span.file} is not a DeepSpeed file: it holds no dict.")
    return root


def as_dict(value: Any) -> dict[str, Any]:
    return {k: v for k, v in value.items() if type(k) is str} if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def tensors_in(value: Any) -> dict[str, Node]:
    return {name: v.node for name, v in as_dict(value).items() if isinstance(v, Tensor)}


def name_groups(groups: Any, members: Mapping[int, Iterable[str]]) -> Iterator[SavedGroup]:
    """Pair each of `param_groups` with its parameters. `members` names those of each flat group."""
    for position, group in enumerate(map(as_dict, as_list(groups))):
        if isinstance(numbers := group.get("params", [position]), list):
            yield group, [name for n in numbers if type(n) is int for name in members.get(n, ())]
