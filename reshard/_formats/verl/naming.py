"""Giving the optimizer's positions the names of their weights."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Tree
from reshard._core.errors import WEIGHTS_ALONE
from reshard._core.graph import Node, Slice
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.common.param_groups import group_entries
from reshard._formats.common.positions import member_lists, names_by_position
from reshard._formats.common.rank_files import look_alike
from reshard._storage.reader import Reader


def name_state(checkpoint: Checkpoint, reader: Reader) -> Checkpoint:
    lists = position_lists(checkpoint)
    groups = member_lists([{"params": members} for members in lists.values()])
    if not groups or checkpoint.source.problems:
        return checkpoint
    shapes = _shapes_by_position(checkpoint)
    buffers = checkpoint.model.buffers or ()
    weights = [weight for weight in checkpoint.of_kind(Kind.WEIGHT) if weight.name not in buffers]
    names = _recorded_names(checkpoint, lists) or names_by_position(
        groups, shapes, {w.name: w.tensor for w in weights}, tie_test(weights, reader)
    )
    if names is None:
        reason = (
            f"The optimizer in {checkpoint.folder} keeps {len(shapes):,} states by position, and "
            f"nothing says which of the {len(weights):,} weights are frozen or in which group. "
            f"{WEIGHTS_ALONE}"
        )
        return checkpoint.with_source(why_unnamed=reason)
    return checkpoint.with_entries(_rename(e, lists, names) for e in checkpoint.entries.values())


def tie_test(weights: Sequence[Entry], reader: Reader) -> Callable[[Node, Node], bool]:
    """Compare two weights by what the first rank stores of them."""
    firsts = {w.tensor: w.shards[0].data for w in weights if w.shards}
    stored = {whole: own.inner if isinstance(own, Slice) else own for whole, own in firsts.items()}

    def are_tied(one: Node, other: Node) -> bool:
        return look_alike(stored.get(one, one), stored.get(other, other), reader)

    return are_tied


def position_lists(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the `params` of each group, by the name of its entry."""
    return {
        e.name: e.content.root
        for key, e in group_entries(checkpoint).items()
        if key.endswith(".params") and isinstance(e.content, Tree)
    }


def position_of(entry: Entry) -> int | None:
    owner = entry.parameter or ""
    return int(owner) if entry.kind is Kind.OPTIMIZER and owner.isdecimal() else None


def _shapes_by_position(checkpoint: Checkpoint) -> dict[int, Shape]:
    shapes: dict[int, Shape] = {}
    for entry in checkpoint.tensors():
        if (at := position_of(entry)) is not None and entry.slot != "step":
            shapes[at] = max(entry.tensor.shape, shapes.get(at, ()), key=prod)
    return shapes


def _rename(entry: Entry, lists: Mapping[str, list[int]], names: Mapping[int, str]) -> Entry:
    if entry.name in lists:
        return entry._replace(content=Tree([names.get(at, f"#{at}") for at in lists[entry.name]]))
    if (at := position_of(entry)) is not None and at in names:
        return entry.following(names[at], entry.content)
    return entry


def _recorded_names(checkpoint: Checkpoint, lists: Mapping[str, list[int]]) -> dict[int, str]:
    """Return the names that an optimizer saves if it was given named parameters."""
    found: dict[int, str] = {}
    for key, positions in lists.items():
        entry = checkpoint.entries.get(key.removesuffix("params") + "param_names")
        names = entry.content.root if entry and isinstance(entry.content, Tree) else None
        if not isinstance(names, list) or len(names) != len(positions):
            return {}
        found |= zip(positions, (strip_wrappers(str(name)) for name in names), strict=True)
    return found if checkpoint.entries.keys() >= set(found.values()) else {}
