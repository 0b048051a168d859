"""A checkpoint as every format presents it: weights, optimizer state and other values."""

from __future__ import annotations

import posixpath
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from reshard._core.backports import StrEnum
from reshard._core.errors import CheckpointError
from reshard._core.facts import Log, ModelConfig, ModelInfo, SourceInfo
from reshard._core.graph import Node
from reshard._core.optimizer import OptimizerInfo
from reshard._core.shards import Shard
from reshard._core.spans import Span

KeyPath = tuple[Hashable, ...]
T = TypeVar("T")


class IntegerKey(int):
    """The integer key of a dict, in a `KeyPath`. A plain integer there is a list position."""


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
    """Where it was stored. An edit that changes the name leaves this None."""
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
        return isinstance(self.content, Node)

    @property
    def is_extra_state(self) -> bool:
        """Whether it is a value that a module adds to its state dict with `get_extra_state`."""
        return self.kind is Kind.OTHER and "._extra_state" in self.name

    def following(self, parameter: str, content: Node | Saved | Tree) -> Entry:
        """Hand this state or copy over to a weight that was made from its own."""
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


class Nesting(NamedTuple):
    """The containers that a trainer wraps around parameter names."""

    weights: KeyPath = ()
    optimizer: KeyPath = ()
    """The container of the state by parameter, such as ("optimizer", "state")."""
    flat_optimizer: str | None = None
    """What precedes `<parameter>.<slot>`, if that is one key there and not two nested ones."""
    folders: Mapping[str, str] = {}
    """The folder of the weights (under the key "") and of each optimizer slot."""
    empty_containers: Mapping[KeyPath, Any] = {}
    """An empty copy of each container on the way to an entry, if the format keeps their types."""

    def is_optimizer_setting(self, entry: Entry) -> bool:
        """Whether `entry` is one of the optimizer's other values, such as a learning rate."""
        if entry.kind is not Kind.OTHER or entry.place is None:
            return False
        root = self.optimizer_root
        return entry.place.key.startswith(f"{dotted(root)}." if root else "param_groups")

    def may_be_models(self, entry: Entry) -> bool:
        """Whether `entry` lies in no other container than that of the weights."""
        path = (entry.place and entry.place.path) or ()
        return len(path) < 2 or path[: len(self.weights)] == self.weights

    @property
    def optimizer_root(self) -> KeyPath:
        """The container of the state by parameter and of `param_groups`."""
        return self.optimizer[:-1] if self.optimizer[-1:] == ("state",) else self.optimizer

    def place_of(self, entry: Entry) -> Place:
        """Give the place where `entry` was found or, under a new name, would have been."""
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
class Checkpoint:
    """A description of where a checkpoint's bytes lie. An edit makes a new one."""

    entries: Mapping[str, Entry]
    source: SourceInfo
    nesting: Nesting = field(default_factory=Nesting)
    model: ModelInfo = field(default_factory=ModelInfo)
    optimizer: OptimizerInfo | None = None
    """The step and the groups, for a writer that puts them in places of its own."""
    log: Log = field(default_factory=Log)

    @property
    def folder(self) -> str:
        return self.source.folder

    @property
    def path(self) -> str:
        """Its folder or, if it is a single file, that."""
        if self.source.owns_folder:
            return self.folder
        return posixpath.join(self.folder, next(iter(self.source.files), "")).removeprefix("./")

    @property
    def config(self) -> ModelConfig | None:
        return self.model.config

    def native(self, kind: type[T]) -> T | None:
        """Return what the source's reader kept for its writer, if that is of this type."""
        return self.source.native if isinstance(self.source.native, kind) else None

    def of_kind(self, kind: Kind) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.kind is kind]

    def tensors(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.is_tensor]

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {weight.name: weight.tensor.shape for weight in self.of_kind(Kind.WEIGHT)}

    def attached(self) -> dict[str, list[Entry]]:
        """Group the optimizer state and the copies, such as an EMA, by their weight."""
        found: dict[str, list[Entry]] = {}
        for entry in self.entries.values():
            if entry.parameter is not None:
                found.setdefault(entry.parameter, []).append(entry)
        return found

    def with_entries(self, entries: Iterable[Entry]) -> Checkpoint:
        return replace(self, entries={entry.name: entry for entry in entries})

    def with_source(self, **facts: Any) -> Checkpoint:
        return replace(self, source=self.source._replace(**facts))

    def with_model(self, **facts: Any) -> Checkpoint:
        return replace(self, model=self.model._replace(**facts))

    def derived(self, entries: Iterable[Entry], made_of: Mapping[str, Iterable[str]]) -> Checkpoint:
        """Take new entries, of which those in `made_of` come from the named present ones."""
        result, known = self.with_entries(entries), self.log.origins
        origins = {name: old for name, old in known.items() if name in result.entries}
        for name, parts in made_of.items():
            sources = (source for part in parts for source in known.get(part, (part,)))
            origins[name] = tuple(dict.fromkeys(sources))
        return replace(result, log=self.log._replace(origins=origins))

    def unnested(self) -> Checkpoint:
        """Put each entry at the top level, under its name."""
        entries = (entry._replace(place=None) for entry in self.entries.values())
        return replace(self.with_entries(entries), nesting=Nesting(flat_optimizer=""))

    def without(self, reasons: Mapping[str, str]) -> Checkpoint:
        """Leave out the named entries, and record why."""
        if not reasons:
            return self
        kept = {name: entry for name, entry in self.entries.items() if name not in reasons}
        log = self.log._replace(dropped={**self.log.dropped, **reasons})
        return replace(self, entries=kept, log=log)

    def warn(self, *warnings: str) -> Checkpoint:
        return replace(self, log=self.log._replace(warnings=(*self.log.warnings, *warnings)))

    def note(self, *notes: str) -> Checkpoint:
        return replace(self, log=self.log._replace(notes=(*self.log.notes, *notes)))

    def with_traits(self, **traits: object) -> Checkpoint:
        """Record what a consumer needs to know of the result. A list gives several values."""
        added = {
            name: tuple(map(str, value)) if isinstance(value, list) else (str(value),)
            for name, value in traits.items()
        }
        return replace(self, log=self.log._replace(traits={**self.log.traits, **added}))

    def require_sound(self) -> None:
        if problems := self.source.problems:
            more = len(problems) - 1
            rest = f" `reshard inspect` lists {more:,} more." if more else ""
            raise CheckpointError(f"{problems[0]}{rest}")


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
