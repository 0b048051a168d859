"""Giving the optimizer's positions the names of their weights."""

from collections.abc import Mapping
from math import prod

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Kind, Tree
from reshard._core.errors import WEIGHTS_ALONE
from reshard._core.graph import Node, Slice
from reshard._formats.common.keys import unwrapped
from reshard._formats.common.param_groups import group_entries
from reshard._formats.common.positions import member_lists, names_by_position
from reshard._formats.common.rank_files import look_alike
from reshard._storage.reader import Reader


def with_named_state(checkpoint: Checkpoint, reader: Reader) -> Checkpoint:
    lists = {
        e.name: e.content.root
        for key, e in group_entries(checkpoint).items()
        if key.endswith(".params") and isinstance(e.content, Tree)
    }
    groups = member_lists([{"params": members} for members in lists.values()])
    if not groups or checkpoint.source.problems:
        return checkpoint
    shapes: dict[int, Shape] = {}
    for entry in checkpoint.of_kind(Kind.OPTIMIZER):
        if entry.is_tensor and entry.slot != "step" and (entry.parameter or "").isdecimal():
            at = int(entry.parameter or 0)
            shapes[at] = max(entry.tensor.shape, shapes.get(at, ()), key=prod)
    buffers = checkpoint.model.buffers or ()
    weights = [weight for weight in checkpoint.of_kind(Kind.WEIGHT) if weight.name not in buffers]
    first_pieces = {w.tensor: _stored(w.shards[0].data) for w in weights if w.shards}

    def are_tied(one: Node, other: Node) -> bool:
        return look_alike(first_pieces.get(one, one), first_pieces.get(other, other), reader)

    names = _recorded_names(checkpoint, lists) or names_by_position(
        groups, shapes, {w.name: w.tensor for w in weights}, are_tied
    )
    if names is None:
        reason = (
            f"The optimizer in {checkpoint.folder} keeps {len(shapes):,} states by position, and "
            f"nothing says which of the {len(weights):,} weights are frozen or in which group. "
            f"{WEIGHTS_ALONE}"
        )
        return checkpoint.with_source(why_unnamed=reason)
    entries = []
    for entry in checkpoint.entries.values():
        if entry.name in lists:
            entry = entry._replace(
                content=Tree([names.get(at, f"#{at}") for at in lists[entry.name]])
            )
        elif entry.kind is Kind.OPTIMIZER and (entry.parameter or "").isdecimal():
            entry = entry.following(
                names.get(int(entry.parameter or 0), entry.parameter or ""), entry.content
            )
        entries.append(entry)
    return checkpoint.with_entries(entries)


def _recorded_names(checkpoint: Checkpoint, lists: Mapping[str, list[int]]) -> dict[int, str]:
    """An optimizer that was given named parameters saves their names too."""
    found: dict[int, str] = {}
    for key, positions in lists.items():
        entry = checkpoint.entries.get(key.removesuffix("params") + "param_names")
        names = entry.content.root if entry and isinstance(entry.content, Tree) else None
        if not isinstance(names, list) or len(names) != len(positions):
            return {}
        found |= zip(positions, (unwrapped(str(name)) for name in names), strict=True)
    return found if checkpoint.entries.keys() >= set(found.values()) else {}


def _stored(data: Node) -> Node:
    return data.inner if isinstance(data, Slice) else data
