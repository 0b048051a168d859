"""A checkpoint as every format presents it: weights, optimizer state and other values."""

from __future__ import annotations

import posixpath
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.shards import Shard
from reshard._core.spans import Span
from reshard._core.training import Training

KeyPath = tuple[Hashable, ...]
UNLISTED = "not listed in the index"
"""The one reason for leaving a tensor out that is not the user's choice."""


class IntegerKey(int):
    """In a `KeyPath`, the key of a dict. A plain integer there is a position in a list."""


class Kind(StrEnum):
    WEIGHT = "weight"
    OPTIMIZER = "optimizer"
    OTHER = "other"


class Place(NamedTuple):
    """Where a trainer keeps an entry, so that it can be put back there."""

    key: str
    path: KeyPath | None = None
    """The way through the trainer's nested dicts and lists, if the format records it."""
    folder: str = ""
    """The part of a checkpoint that is saved in several folders."""


class Saved(NamedTuple):
    """A value still in the bytes that `torch.save` made of it."""

    span: Span
    rank: int = 0


class Tree(NamedTuple):
    """A value unpickled into plain data and inert records."""

    root: Any


class Entry(NamedTuple):
    """One tensor or other value. Optimizer state is named `<parameter>.<slot>`."""

    name: str
    kind: Kind
    content: Node | Saved | Tree
    shards: Sequence[Shard] = ()
    """How the tensor was cut. An edit that changes its shape leaves this empty."""
    place: Place | None = None
    """An edit that changes the name leaves this None."""
    parameter: str | None = None
    """The weight that this belongs to: set for optimizer state, and for copies such as an EMA."""
    slot: str | None = None
    """The optimizer's name for this state, or the container of a copy."""

    @property
    def tensor(self) -> Node:
        if not isinstance(self.content, Node):
            raise TypeError(f"{self.name} is not a tensor")
        return self.content

    @property
    def is_tensor(self) -> bool:
        return not isinstance(self.content, (Saved, Tree))

    def following(self, parameter: str, content: Node | Saved | Tree) -> Entry:
        """This state or copy, as it belongs to a weight that was made from its own."""
        if parameter == self.parameter and content is self.content:
            return self
        place = self.place if parameter == self.parameter else None
        if self.kind is Kind.OPTIMIZER:
            name = f"{parameter}.{self.slot}"
        else:
            name = f"{self.slot}.{parameter}"
            if place is None and self.place is not None and self.place.path is not None:
                path = (*self.place.path[:-1], parameter)
                place = Place(dotted(path), path, self.place.folder)
        same_shape = getattr(content, "shape", None) == getattr(self.content, "shape", None)
        shards = self.shards if same_shape else ()
        return Entry(name, self.kind, content, shards, place, parameter, self.slot)


@dataclass(frozen=True)
class Nesting:
    """The containers that a trainer wraps around parameter names."""

    weights: KeyPath = ()
    optimizer: KeyPath = ()
    """The container of the state by parameter, such as ("optimizer", "state")."""
    flat_optimizer: str | None = None
    """If `<parameter>.<slot>` is one key there, not two nested ones: what precedes it."""
    folders: Mapping[str, str] = field(default_factory=dict)
    """The folder of the weights (under the key "") and of each optimizer slot."""
    shells: Mapping[KeyPath, Any] = field(default_factory=dict)
    """An empty copy of each container on the way to an entry, if the format keeps their types."""

    def is_optimizer_setting(self, entry: Entry) -> bool:
        """Whether `entry` is one of the optimizer's other values, such as a learning rate."""
        if entry.kind is not Kind.OTHER or entry.place is None:
            return False
        root = self.optimizer_root
        return entry.place.key.startswith(f"{dotted(root)}." if root else "param_groups")

    @property
    def optimizer_root(self) -> KeyPath:
        """The container of the state by parameter and of `param_groups`."""
        return self.optimizer[:-1] if self.optimizer[-1:] == ("state",) else self.optimizer

    def place_of(self, entry: Entry) -> Place:
        """Where `entry` was found or, if it has a new name, where it would have been."""
        if entry.place is not None:
            return entry.place
        path: KeyPath = (entry.name,)
        if entry.kind is Kind.WEIGHT:
            path = (*self.weights, entry.name)
        elif entry.kind is Kind.OPTIMIZER:
            keys: KeyPath = (entry.parameter, entry.slot)
            if self.flat_optimizer is not None:
                keys = (self.flat_optimizer + entry.name,)
            path = (*self.optimizer, *keys)
        folder = self.folders.get(entry.slot or "", self.folders.get("", ""))
        return Place(dotted(path), path, folder)


@dataclass(frozen=True)
class ModelConfig:
    """A Hugging Face `config.json`."""

    values: Mapping[str, Any]
    path: str | None = None
    edited: bool = False
    """Whether `values` differ from the file at `path`."""


@dataclass(frozen=True)
class Checkpoint:
    """A description of where a checkpoint's bytes lie. An edit makes a new one."""

    format: str
    folder: str
    entries: Mapping[str, Entry]
    files: Mapping[str, int]
    """The size of each index and data file, by its path from `folder`."""
    ranks: int = 1
    writer: str | None = None
    """What the files say of the software that wrote them."""
    layout: str | None = None
    """The parallel sizes, if the files record them."""
    owns_folder: bool = True
    """False for a single file, whose neighbours have nothing to do with it."""
    surroundings: Sequence[str] = ()
    """The folders in which its config and the like may lie, the likeliest first."""
    nesting: Nesting = Nesting()
    config: ModelConfig | None = None
    training: Training | None = None
    """Set while optimizer state is on its way to another format."""
    problems: tuple[str, ...] = ()
    """Damage found on opening. Only `inspect` goes on when there is any."""
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Choices made for the user, which are printed but need no action."""
    dropped: Mapping[str, str] = field(default_factory=dict)
    """What edits have left out, each with the reason."""
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each entry that an edit named, the entries of the source that it is made of."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What a format's reader keeps for that format's writer."""

    @property
    def path(self) -> str:
        """Its folder or, if it is a single file, that."""
        if self.owns_folder:
            return self.folder
        return posixpath.join(self.folder, next(iter(self.files), "")).removeprefix("./")

    def of_kind(self, kind: Kind) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.kind is kind]

    def tensors(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.is_tensor]

    def followers(self) -> dict[str, list[Entry]]:
        """The optimizer state and the copies of each weight that has any."""
        found: dict[str, list[Entry]] = {}
        for entry in self.entries.values():
            if entry.parameter is not None:
                found.setdefault(entry.parameter, []).append(entry)
        return found

    def with_entries(self, entries: Iterable[Entry]) -> Checkpoint:
        return replace(self, entries={entry.name: entry for entry in entries})

    def derived(self, entries: Iterable[Entry], made_of: Mapping[str, Iterable[str]]) -> Checkpoint:
        """With new entries, of which those in `made_of` come from the named present ones."""
        result = self.with_entries(entries)
        origins = {name: old for name, old in self.origins.items() if name in result.entries}
        for name, parts in made_of.items():
            sources = (source for part in parts for source in self.origins.get(part, (part,)))
            origins[name] = tuple(dict.fromkeys(sources))
        return replace(result, origins=origins)

    def unnested(self) -> Checkpoint:
        """Each entry at the top level, under its name."""
        entries = (entry._replace(place=None) for entry in self.entries.values())
        return replace(self.with_entries(entries), nesting=Nesting(flat_optimizer=""))

    def without(self, reasons: Mapping[str, str]) -> Checkpoint:
        """Leave out the named entries, and record why."""
        if not reasons:
            return self
        kept = {name: entry for name, entry in self.entries.items() if name not in reasons}
        return replace(self, entries=kept, dropped={**self.dropped, **reasons})

    def warn(self, warning: str) -> Checkpoint:
        return replace(self, warnings=(*self.warnings, warning))

    def note(self, note: str) -> Checkpoint:
        return replace(self, notes=(*self.notes, note))

    def require_sound(self) -> None:
        if self.problems:
            more = len(self.problems) - 1
            rest = f" `reshard inspect` lists {more:,} more." if more else ""
            raise CheckpointError(self.problems[0] + rest)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
