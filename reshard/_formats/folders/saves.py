"""The checkpoints that lie in a folder, each with the files that its own index gives it."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from reshard._containers.torch_load import is_torch_file
from reshard._core.errors import CheckpointError, ConversionError
from reshard._edits.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from reshard._formats import hf, torch_files
from reshard._formats.common.single_files import first_bytes
from reshard._formats.contract import Format, Source
from reshard._formats.folders.configs import find_config
from reshard._formats.registry import all_formats
from reshard._storage import files


class Save(NamedTuple):
    """Names are relative to the folder."""

    format: Format
    indexes: list[str]
    data: list[str]

    @property
    def files(self) -> list[str]:
        return [*self.indexes, *self.data]

    def __str__(self) -> str:
        return f"{self.files[0]} ({self.format.name})"


@dataclass(frozen=True)
class Preview(Source):
    """A folder as it will be once some files have gone and others have come."""

    gone: Collection[str] = ()
    """Paths from this folder, as are those in `added`, which gives each one's size."""
    added: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def listing(self) -> Mapping[str, files.Info]:
        present = files.listing(self.folder)
        kept = {name: found for name, found in present.items() if name not in self.gone}
        for folder, changes in self._changes.items():
            if folder in kept and changes.gone and not self.child(folder).listing:
                del kept[folder]
        for name, size in self.added.items():
            first, _, rest = name.partition("/")
            kept[first] = files.Info(True, 0) if rest else files.Info(False, size)
        return dict(sorted(kept.items()))

    def child(self, name: str) -> Source:
        first, _, rest = name.partition("/")
        return self._changes[first].child(rest) if first in self._changes else self._below(name)

    def _below(self, name: str) -> Source:
        return Source(self.path(name), self.reader, config=self.config) if name else self

    @cached_property
    def _changes(self) -> dict[str, "Preview"]:
        """Of each folder within this one that has any."""
        changes: dict[str, tuple[set[str], dict[str, int]]] = {}
        for name in {*self.gone, *self.added}:
            first, _, rest = name.partition("/")
            if rest:
                gone, added = changes.setdefault(first, (set(), {}))
                if name in self.gone:
                    gone.add(rest)
                if name in self.added:
                    added[rest] = self.added[name]
        return {
            folder: replace(self, folder=self.path(folder), gone=gone, added=added)
            for folder, (gone, added) in changes.items()
        }


def saves_in(source: Source) -> list[Save]:
    """Those of the folder itself, in the order of detection. What cannot be read is none."""
    found: list[Save] = []
    for kind in (kind for kind in all_formats() if kind.detect(source)):
        with suppress(CheckpointError, ConversionError):
            for names in kind.saves(source) if kind.saves else _files_read(source, kind):
                save = _with_indexes_apart(source, kind, names)
                # Megatron's folder is also a DCP, and an index may name one whole file.
                if names and not any(set(names) <= set(other.files) for other in found):
                    found = [other for other in found if not set(other.files) <= set(names)]
                    found.append(save)
    if ADAPTER_WEIGHTS in source.listing:  # transformers would add it to any model beside it.
        settings = [ADAPTER_CONFIG] if ADAPTER_CONFIG in source.listing else []
        found.append(Save(hf.FORMAT, [ADAPTER_WEIGHTS], settings))
    whole = replace(source, file=torch_files.WHOLE)
    if source.matching(re.escape(torch_files.WHOLE)) and is_torch_file(first_bytes(whole)):
        found.append(Save(torch_files.FORMAT, [torch_files.WHOLE], []))
    return found


def named_like(source: Source, kind: Format) -> tuple[list[str], list[str]]:
    """The files that have the names of a format's indexes, and those with the names of its data."""
    indexes = {name for pattern in kind.index_files for name in source.matching(pattern)}
    patterns = [*kind.data_files, *(kind.companions if kind.detect(source) else ())]
    data = {name for pattern in patterns for name in source.matching(pattern)}
    return sorted(indexes), sorted(data - indexes)


def named_like_any(source: Source) -> set[str]:
    return {name for kind in all_formats() for part in named_like(source, kind) for name in part}


def _files_read(source: Source, kind: Format) -> list[Collection[str]]:
    if not kind.has_index and not any(named_like(source, kind)):
        return []  # Such as `ema_rank0.pt`, which is readable, but no framework's own.
    config = None
    with suppress(CheckpointError):
        config = find_config(source, source.folder, None)
    checkpoint = kind.read(replace(source, config=config))
    # Without an index, only a sound whole shows that files belong together.
    return [checkpoint.source.files] if kind.has_index or not checkpoint.source.problems else []


def _with_indexes_apart(source: Source, kind: Format, names: Collection[str]) -> Save:
    """A format may use another's index, as Megatron does DCP's."""
    indexes = {name for other in all_formats() for name in named_like(source, other)[0]}
    return Save(kind, sorted(indexes.intersection(names)), sorted(set(names) - indexes))
