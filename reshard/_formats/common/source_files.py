"""A reader's record of the files that it uses and of the damage that it finds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from reshard._containers.special_tensors import special_tensor
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError, Problem
from reshard._core.facts import SourceInfo
from reshard._core.graph import Damaged, Node
from reshard._core.shards import Shard, assemble
from reshard._core.spans import Span, Window
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.common.unreadable import UnreadableWeight
from reshard._formats.contract import Source
from reshard._storage.links import stays_inside
from reshard._storage.reader import absence

T = TypeVar("T")


class SourceFiles:
    """The files that a reader uses, by their paths from the checkpoint's folder."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.sizes: dict[str, int] = {}
        self._paths: dict[str, tuple[str, int | None]] = {}
        self._damage: dict[str, Problem] = {}
        self._affected: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._parsed: dict[Any, Any] = {}
        self._unreadable: dict[str, Entry] = {}

    def index(self, name: str) -> Window:
        """Open a file without which nothing can be read."""
        self._find(name)
        return self.source.reader.open(self.source.path(name))

    def find(self, name: str) -> tuple[str, int | None]:
        """Return a file's path, and its size if it is there."""
        return self._paths.get(name) or self._find(name)

    def span(self, name: str, offset: int, length: int, key: str) -> Span | None:
        """Return the bytes that an index gives for `key`, or None if the file lacks them."""
        path, size = self.find(name)
        if size is not None and offset + length <= size:
            return Span(path, offset, length)
        short = f"{path} has {size or 0:,} bytes, but {key} ends at byte {offset + length:,}."
        self.damage(name, f"{short} Copy the file again." if size else absence(path, size), key)
        return None

    def parsed(self, name: str, parse: Callable[[Window], T], key: str = "") -> T | None:
        """Parse a data file and remember the result, which is None if the file is damaged."""
        if name not in self._parsed:
            self._parsed[name] = self.parsed_once(name, parse)
        result: T | None = self._parsed[name]
        if result is None and key:
            self._affected[name][key] = None
        return result

    def parsed_once(self, name: str, parse: Callable[[Window], T]) -> T | None:
        """Parse a data file as `parsed` does, but keep no result."""
        path, _ = self._find(name)
        try:
            return parse(self.source.reader.open(path))
        except CheckpointError as error:
            self.damage(name, error.problem)
            return None

    def damage(self, subject: str, reason: str | Problem, key: str = "") -> None:
        """Record the first reason about a file or another subject, and each key that it costs."""
        if subject not in self._damage:
            if isinstance(reason, str):
                reason = Problem(reason, self.source.path(subject))
            self._damage[subject] = reason
        if key:
            self._affected[subject][key] = None

    def note_unreadable(self, state_dict: Any, prefix: str = "") -> list[Any]:
        """Record a model's sparse, meta and other such tensors, and return their keys."""
        keys = []
        for key, value in state_dict.items() if isinstance(state_dict, dict) else ():
            if special_tensor(value) and "_extra_state" not in str(key):
                name = strip_wrappers(f"{prefix}{key}")
                self._unreadable[name] = Entry(name, Kind.OTHER, UnreadableWeight(value))
                keys.append(key)
        return keys

    def mixed_saves(self, name: str, step: object, other: str, other_step: object) -> None:
        self.damage(
            name,
            f"{self.source.path(name)} is of step {step}, but {other} of step {other_step}. The "
            "files come from different saves: copy one checkpoint again, into an empty folder.",
        )

    @property
    def is_damaged(self) -> bool:
        return bool(self._damage)

    @property
    def named(self) -> set[str]:
        """The files that were found, and those that an index names but that are missing."""
        return {*self.sizes, *self._paths}

    def lost(self, subject: str, dtype: DType, shape: Shape) -> Damaged:
        return Damaged(dtype, shape, str(self._damage[subject]))

    def cost(self, key: str, dtype: DType, shape: Shape) -> Damaged:
        """Return a tensor that lacks a part because of the first damage that was found."""
        subject = next(iter(self._damage), key)
        self.damage(subject, f"A part of {key} is in no file.", key)
        return self.lost(subject, dtype, shape)

    def tensor(self, key: str, dtype: DType, shape: Shape, shards: Sequence[Shard]) -> Node:
        try:
            return assemble(key, dtype, shape, shards)
        except CheckpointError as error:
            self.damage(f"tensor {key}", error.problem)
            return Damaged(dtype, shape, str(error))

    def checkpoint(self, entries: Iterable[Entry], nesting: Nesting, **facts: Any) -> Checkpoint:
        """Finish reading. `facts` are fields of `SourceInfo`."""
        problems = tuple(
            replace(problem, affected=tuple(self._affected[subject]))
            for subject, problem in self._damage.items()
        )
        source = SourceInfo(self.source.folder, self.sizes, problems=problems, **facts)
        named = {entry.name: entry for entry in entries}
        named |= {name: entry for name, entry in self._unreadable.items() if name not in named}
        return Checkpoint(named, source, nesting)

    def _find(self, name: str) -> tuple[str, int | None]:
        if not stays_inside(name) or "\0" in name or not name:
            raise CheckpointError(
                f"The index in {self.source.folder} names the file {name!r}, which lies outside "
                "that folder. Do not trust this checkpoint."
            )
        path = self.source.path(name)
        size = self.source.reader.size_of(path)
        if size is not None:
            self.sizes[name] = size
        self._paths[name] = path, size
        return path, size
