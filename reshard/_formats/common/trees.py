"""Between a saved tree of dicts and lists, and the items at its leaves."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reshard._containers.pickles.inert import Ordered, Tensor
from reshard._containers.torch_load import load_torch
from reshard._core.checkpoint import (
    Checkpoint,
    Entry,
    IntegerKey,
    KeyPath,
    Kind,
    Nesting,
    Place,
    Saved,
    Tree,
    dotted,
)
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import Node, View
from reshard._core.shards import sole_shard
from reshard._formats.common.keys import Item
from reshard._storage.reader import Reader

_DEEPEST = 64
_MOST_LEAVES = 10_000_000
_MOST_REPEATS = 50_000
_MOST_GAPS = 1000
"""DCP records nothing of an empty dict in a list, and torch puts None in its place."""
_CONTAINER_TYPES = frozenset((dict, Ordered, list))
_TAKEN_FROM_LISTS = frozenset((dict, Ordered, Tensor))

TRAINER_NESTING = Nesting(("model",), ("optimizer", "state"))
"""What torch's `get_state_dict` is commonly saved under."""
FLAT_NESTING = Nesting(("model",), ("optimizer",), "state.")
"""The same with `flatten_optimizer_state_dict`."""


def flatten(root: Any, file: str) -> tuple[list[Item], dict[KeyPath, Any]]:
    """List the leaves of a file's tree, with an empty copy of each container."""
    items: list[Item] = []
    empty_containers: dict[KeyPath, Any] = {}
    views: dict[Any, Node] = {}
    _require_within_limits(root, file)
    for path, leaf in _leaves(root, (), empty_containers):
        place = Place(dotted(path), path)
        if not isinstance(leaf, Tensor):
            items.append(Item(place, Tree(leaf)))
            continue
        node = leaf.node
        if isinstance(node, View):  # Tied weights become one node, so that they stay tied.
            identity = node.dtype, node.shape, node.span, node.offset, node.strides
            node = views.setdefault(identity, node)
        items.append(Item(place, node, sole_shard(file, node)))
    return items, empty_containers


def _require_within_limits(root: Any, file: str) -> None:
    """Refuse a huge tree early: a leaf may take one byte in the file, but its item hundreds."""
    visits: Counter[int] = Counter()
    leaves, repeats, pending = 1, 0, [(root, 0)]
    while pending:
        value, depth = pending.pop()
        if not _is_container(value):
            continue
        visits[id(value)] += 1
        leaves += len(value) - 1
        if visits[id(value)] > 2:  # A few bytes can repeat a value endlessly.
            repeats += len(value)
        if depth >= _DEEPEST:
            raise CheckpointError(f"{file} nests its values more than {_DEEPEST} deep.")
        if repeats > _MOST_REPEATS:
            raise CheckpointError(
                f"{file} repeats its own values more than {_MOST_REPEATS:,} times."
            )
        if leaves > _MOST_LEAVES:
            raise CheckpointError(f"{file} holds more than {_MOST_LEAVES:,} values.")
        children = value.values() if isinstance(value, dict) else value
        if not _CONTAINER_TYPES.isdisjoint(map(type, children)):
            pending += ((c, depth + 1) for c in children if type(c) in _CONTAINER_TYPES)


def _is_container(value: Any) -> bool:
    if type(value) is list:  # As in torch's DCP, it is one value unless it holds tensors or dicts.
        return not _TAKEN_FROM_LISTS.isdisjoint(map(type, value))
    return isinstance(value, dict) and bool(value)


def _leaves(
    value: Any, path: KeyPath, empty_containers: dict[KeyPath, Any]
) -> Iterator[tuple[KeyPath, Any]]:
    children: Iterable[tuple[Any, Any]]
    if isinstance(value, dict) and (value or not path):
        empty_containers[path] = Ordered((), value.attributes) if isinstance(value, Ordered) else {}
        children = ((IntegerKey(k) if type(k) is int else k, v) for k, v in value.items())
    elif _is_container(value):
        empty_containers[path], children = [], enumerate(value)
    else:
        yield path, value
        return
    for key, child in children:
        yield from _leaves(child, (*path, key), empty_containers)


def held_tensors(value: Any, key: str, most_steps: int) -> Iterator[tuple[str, Node]]:
    """Yield the tensors and arrays within a leaf, with keys at most `most_steps` below `key`."""
    from reshard._containers.numpy_pickles import array_view, is_array

    if isinstance(value, Tensor):
        yield key, value.node
    elif is_array(value):
        with suppress(TypeError, ValueError):  # An array of objects or of text is no tensor.
            yield key, array_view(value)
    elif most_steps and isinstance(value, dict | list | tuple):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from held_tensors(child, f"{key}.{step}", most_steps - 1)


def rebuild(leaves: Iterable[tuple[KeyPath, Any]], empty_containers: Mapping[KeyPath, Any]) -> Any:
    """Build the tree that has these leaves, with containers of the recorded types."""
    containers: dict[KeyPath, dict[Any, Any]] = {(): {}}
    for path, leaf in leaves:
        for depth in range(1, len(path) + 1):
            parent, key = containers[path[: depth - 1]], path[depth - 1]
            is_leaf = depth == len(path)
            if key in parent and (is_leaf or path[:depth] not in containers):
                raise ConversionError(f"Two values would be saved as {dotted(path[:depth])}.")
            parent[key] = leaf if is_leaf else containers.setdefault(path[:depth], {})
    for path in sorted(containers, key=len, reverse=True)[:-1]:
        containers[path[:-1]][path[-1]] = _fill(empty_containers.get(path), containers[path])
    return _fill(empty_containers.get(()), containers[()])


def _fill(empty: Any, children: dict[Any, Any]) -> Any:
    """Make a container like `empty`. Without one, positions make a list, as in torch's DCP."""
    longest = len(children) + _MOST_GAPS
    positions = (int, IntegerKey) if isinstance(empty, list | tuple) else (int,)
    is_list = all(type(key) in positions and 0 <= key < longest for key in children)
    if children and is_list and not isinstance(empty, dict):
        values = [children.get(position) for position in range(max(children) + 1)]
        return tuple(values) if isinstance(empty, tuple) else values
    items = {int(key) if type(key) is IntegerKey else key: v for key, v in children.items()}
    return Ordered(items.items(), empty.attributes) if isinstance(empty, Ordered) else items


def value_of(entry: Entry, reader: Reader) -> Any:
    """Return an entry as the leaf of a tree that an emitter can write."""
    if isinstance(entry.content, Saved):
        return load_torch(reader.window(entry.content.span))
    if isinstance(entry.content, Tree):
        return entry.content.root
    return Tensor(entry.content, name=entry.name)


def value_entry(path: KeyPath, value: Any, folder: str = "") -> Entry:
    """Return the entry for a leaf that is no tensor, named by its path."""
    return Entry(dotted(path), Kind.OTHER, Tree(value), place=Place(dotted(path), path, folder))


def tree_of(entries: Iterable[Entry], nesting: Nesting, reader: Reader) -> Any:
    """Build the tree with each entry in its place."""
    leaves = [(nesting.place_of(e).path or (e.name,), value_of(e, reader)) for e in entries]
    return rebuild(leaves, nesting.empty_containers)


def top_key(checkpoint: Checkpoint, entry: Entry) -> Hashable:
    """Return the key of the saved dict under which an entry lies."""
    place = checkpoint.nesting.place_of(entry)
    return (place.path or (place.key,))[0]


def under_flat_keys(checkpoint: Checkpoint) -> Checkpoint:
    """Put each entry at the top level, under its whole key."""
    places = ((e, checkpoint.nesting.place_of(e).key) for e in checkpoint.entries.values())
    return checkpoint.with_entries(e._replace(place=Place(key, (key,))) for e, key in places)


def nest_like_trainer(checkpoint: Checkpoint) -> Checkpoint:
    """Place the entries under `model` and `optimizer`, whatever containers they came from."""
    old, entries = checkpoint.nesting, []
    for entry in checkpoint.entries.values():
        path = old.place_of(entry).path or (entry.name,)
        if entry.kind is not Kind.OTHER:
            entries.append(entry._replace(place=None))
            continue
        if entry.place is not None and entry.name == f"{entry.place.folder}.{entry.place.key}":
            path = (entry.place.folder, *path)  # Each rank's folder has a value of this key.
        elif old.is_optimizer_setting(entry):
            path = ("optimizer", *path[len(old.optimizer_root) :])
        elif old.weights and path[: len(old.weights)] == old.weights and _is_models(entry):
            path = ("model", *path[len(old.weights) :])
        entries.append(entry._replace(place=Place(dotted(path), path)))
    nesting = FLAT_NESTING if old.flat_optimizer == FLAT_NESTING.flat_optimizer else TRAINER_NESTING
    return replace(checkpoint.with_entries(entries), nesting=nesting)


def _is_models(entry: Entry) -> bool:
    """Whether a value in the model's container is its own. Other tensors there are a wrapper's."""
    return not entry.is_tensor or "_extra_state" in entry.name


def group_by_folder(checkpoint: Checkpoint) -> dict[str, list[Entry]]:
    """Group the entries by folder, the weights' last, so that its index appears last of all."""
    folders: dict[str, list[Entry]] = {}
    taken: dict[tuple[str, str], str] = {}
    for entry in checkpoint.entries.values():
        key, _, folder = checkpoint.nesting.place_of(entry)
        if (other := taken.setdefault((folder, key), entry.name)) != entry.name:
            raise ConversionError(f"{other} and {entry.name} would both be saved as {key}.")
        folders.setdefault(folder, []).append(entry)
    return dict(sorted(folders.items(), key=lambda f: any(e.kind is Kind.WEIGHT for e in f[1])))
