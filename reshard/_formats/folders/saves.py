"""The checkpoints that lie in a folder, each with the files that its own index gives it."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from reshard._containers.torch_load import is_torch_file
from reshard._core.errors import CheckpointError, ConversionError
from reshard._edits.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from reshard._formats.common.single_files import WHOLE_TORCH_FILE, first_bytes
from reshard._formats.contract import Format, Source
from reshard._formats.folders.configs import find_config
from reshard._formats.registry import all_formats, merged_format
from reshard._storage import files


class Save(NamedTuple):
    """One checkpoint's files, by their paths from its folder."""

    format: Format
    indexes: list[str]
    data: list[str]

    @property
    def files(self) -> list[str]:
        return [*self.indexes, *self.data]

    @property
    def is_lone_torch_file(self) -> bool:
        return self.files == [WHOLE_TORCH_FILE]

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
        if first in self._changes:
            return self._changes[first].child(rest)
        return Source(self.path(name), self.reader, config=self.config) if name else self

    @cached_property
    def _changes(self) -> dict[str, "Preview"]:
        """The preview of each folder within this one that changes."""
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
    """List the readable checkpoints in the folder itself, in the order of detection."""
    found: list[Save] = []
    for kind in (kind for kind in all_formats() if kind.detect(source)):
        with suppress(CheckpointError, ConversionError):
            for names in kind.saves(source) if kind.saves else _files_read(source, kind):
                found = _add_save(found, _make_save(source, kind, names))
    if ADAPTER_WEIGHTS in source.listing:  # transformers would add it to any model beside it.
        settings = [ADAPTER_CONFIG] if ADAPTER_CONFIG in source.listing else []
        found.append(Save(merged_format(), [ADAPTER_WEIGHTS], settings))
    whole = replace(source, file=WHOLE_TORCH_FILE)
    if source.matching(re.escape(WHOLE_TORCH_FILE)) and is_torch_file(first_bytes(whole)):
        kind = next(kind for kind in all_formats() if WHOLE_TORCH_FILE.endswith(kind.suffixes))
        found.append(Save(kind, [WHOLE_TORCH_FILE], []))
    return found


def _add_save(found: list[Save], save: Save) -> list[Save]:
    """Keep only the widest: Megatron's folder is also a DCP, and an index may name a whole file."""
    names = set(save.files)
    if not names or any(names.issubset(other.files) for other in found):
        return found
    return [*(other for other in found if not names.issuperset(other.files)), save]


def named_like(source: Source, kind: Format) -> tuple[list[str], list[str]]:
    """List the files that are named like a format's indexes, and those named like its data."""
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


def _make_save(source: Source, kind: Format, names: Collection[str]) -> Save:
    """Tell indexes from data. A format may use another's index, as Megatron does DCP's."""
    indexes = {name for other in all_formats() for name in named_like(source, other)[0]}
    return Save(kind, sorted(indexes.intersection(names)), sorted(set(names) - indexes))
