"""Reading one model: a whole file, or its parts, with an index that is true, stale or absent."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from reshard._architectures.extras import is_computed
from reshard._containers.json_files import read_object, weight_map_in
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError, some_of
from reshard._core.spans import Window
from reshard._core.ties import HEAD
from reshard._formats.common import single_files
from reshard._formats.common.headers import WithHeader, join_headers
from reshard._formats.common.keys import Item, classify
from reshard._formats.common.libraries import model_name
from reshard._formats.common.model_files import lone_files
from reshard._formats.common.parts import Parts, is_index, is_part, parts_among, parts_with
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.trees import flatten
from reshard._formats.contract import Source
from reshard._storage import files

INDEX = "model.safetensors.index.json"
ENTRY_POINTS = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The files that transformers starts from, in the order in which it looks for them."""
PARTS = r"(model(\.safetensors)?-\d+-of-\d+\.safetensors|pytorch_model-\d+-of-\d+\.bin)"


def read_model(source: Source) -> Checkpoint:
    present = [source.file] if source.file else [n for n in ENTRY_POINTS if n in source.listing]
    if present and is_index(present[0]):
        return _read_indexed(source, present[0])
    _refuse_delta_version(source)
    if not present:
        return _read_without_index(source, _only_set(source))
    file = present[0]
    if source.is_whole_model and (parts := parts_with(file, source.listing)):
        return _read_without_index(source, parts)
    checkpoint = single_files.read_tree_file(SourceFiles(source), file)
    if f"{file}.index.json" in present and not _lists_only(source, file):
        return checkpoint.warn(
            f"{source.folder} has both {file} and an index of other files. Like "
            "transformers, reshard reads the former; pass the index file for the latter."
        )
    return checkpoint


def _lists_only(source: Source, file: str) -> bool:
    """MLX writes an index even for a single file."""
    with suppress(CheckpointError):
        return set(_weight_map(SourceFiles(source), f"{file}.index.json").values()) == {file}
    return False


def _refuse_delta_version(source: Source) -> None:
    """Refuse the files of a delta, which would pass for weights."""
    is_version = re.fullmatch(r"weight_v\d+", files.basename(source.folder))
    if is_version and (INDEX in source.listing or source.matching(PARTS)):
        _weight_map(SourceFiles(source), INDEX)


def _only_set(source: Source) -> Parts:
    """Choose among sets of parts that no index names. As in transformers, safetensors go first."""
    names = source.matching(PARTS)
    sets = parts_among([name for name in names if name.endswith(".safetensors")] or names)
    if len(sets) > 1:
        firsts = [source.path(parts.names[0]) for parts in sets]
        raise CheckpointError(
            f"{source.folder} has parts of {len(sets)} saves, and no index says which is meant. "
            f"Pass the first part of one: {some_of(firsts, 20)}."
        )
    if not sets and not names:
        raise CheckpointError(f"{source.path(ENTRY_POINTS[0])} is missing.", is_missing=True)
    return sets[0] if sets else Parts({1: names[0]}, 1)


def _read_without_index(source: Source, parts: Parts) -> Checkpoint:
    if (missing := parts.first_missing) is not None:
        raise CheckpointError(
            f"{source.path(parts.name_of(missing))} is missing, so the save or the download did "
            "not finish. Copy the checkpoint again, with all its files.",
            is_missing=True,
        )
    held = _Held(SourceFiles(source), parts.names)
    checkpoint = held.checkpoint(held.all_items())
    if parts.total is None:
        return checkpoint.note(
            f"Taking {parts.names[0]} to {parts.names[-1]}, whose names do not say how many parts "
            "there were"
        )
    return checkpoint.note(f"Taking all {len(parts.files)} parts, which have no index")


def _weight_map(source_files: SourceFiles, index: str) -> dict[str, str]:
    source = source_files.source
    saved = read_object(source_files.index(index).span.file, source.reader)
    if isinstance(about := saved.get("metadata"), dict) and "delta_encoding" in about:
        raise CheckpointError(
            f"{source.folder} is version {about.get('version')} of a delta stream. It holds only "
            "changes, not weights: `reshard delta apply BASE STREAM LOCAL` gives the weights."
        )
    return weight_map_in(saved, source.path(index))


def _read_indexed(source: Source, index: str) -> Checkpoint:
    source_files = SourceFiles(source)
    weight_map = _weight_map(source_files, index)
    held = _Held(source_files, _files_to_read(source, index, weight_map), weight_map)
    if source_files.is_damaged or held.agrees_with(weight_map):
        return held.checkpoint(held.listed_items(weight_map, index))
    items = held.all_items()
    keys = {item.place.key for item in items}
    # If some parts are as the index says, a tensor may have gone with a part of another save.
    if any(held.agrees_with(weight_map, [file]) for file in held.contents):
        lost = (key for key in weight_map if key not in keys)
        for key in (key for key in lost if not HEAD.search(key) and not is_computed(key)):
            held.report_lost(key, weight_map[key], index)
    checkpoint = held.checkpoint(items)
    if source_files.is_damaged:
        return checkpoint
    differences = _differences(keys, weight_map) or "it has them in other files"
    return checkpoint.warn(
        f"{source.path(index)} is stale, so reshard takes the tensors of "
        f"{some_of(held.contents)} as they are: {differences}."
    )


def _differences(keys: set[str], weight_map: Mapping[str, str]) -> str:
    lacked, extra = sorted(keys - weight_map.keys()), sorted(weight_map.keys() - keys)
    facts = {"it does not list": lacked, "no file has its": extra}
    return ", and ".join(f"{fact} {some_of(names)}" for fact, names in facts.items() if names)


def _files_to_read(source: Source, index: str, weight_map: Mapping[str, str]) -> list[str]:
    """Add the parts that an index lacks, or go over to a complete set if its own is gone."""
    listed = list(dict.fromkeys(weight_map.values()))
    sets, main = parts_among(source.listing), set(filter(is_part, listed)) or set(listed)
    is_gone = {name.partition("/")[0] for name in main}.isdisjoint(files.names_in(source.folder))
    if is_gone and (others := _other_save(source, index) or _renamed_parts(source, weight_map)):
        return [*others, *(name for name in listed if name not in main)]
    wanted = list(listed)
    for parts in (parts for parts in sets if set(parts.names).intersection(listed)):
        unlisted = [name for name in parts.names if name not in listed]
        wanted += unlisted
        if unlisted and (missing := parts.first_missing) is not None:
            wanted.append(parts.name_of(missing))
    return list(dict.fromkeys(wanted))


def _other_save(source: Source, index: str) -> list[str]:
    """Find the one complete set of parts, or the whole file, that has an index's name."""
    # A `model.pt` or a `.bin` beside an index of safetensors may be any older model.
    suffixes = (".safetensors",) if ".safetensors" in index else (".safetensors", ".bin")
    names = [name for name in lone_files(source) if name.endswith(suffixes)]
    names = [name for name in names if model_name(name) == model_name(index)]
    sets = parts_among(names)
    if any(parts.first_missing is not None for parts in sets):
        return []
    saves = [*(parts.names for parts in sets), *([name] for name in names if not is_part(name))]
    return saves[0] if len(saves) == 1 else []


def _renamed_parts(source: Source, weight_map: Mapping[str, str]) -> list[str]:
    """Find the one complete set under another name that has just the tensors of an index."""
    sets = [parts.names for parts in parts_among(source.listing) if parts.first_missing is None]
    if len(sets) != 1:
        return []
    contents = _Held(SourceFiles(source), sets[0]).contents.values()
    return sets[0] if {key for items in contents for key in items} == weight_map.keys() else []


class _Held:
    """What each of a model's files really holds."""

    def __init__(
        self, source_files: SourceFiles, names: Sequence[str], weight_map: Mapping[str, str] = {}
    ) -> None:
        self._source_files = source_files
        self._headers: list[Mapping[str, Any]] = []
        self._listed: dict[str, set[str]] = {}
        for key, file in weight_map.items():
            self._listed.setdefault(file, set()).add(key)
        parsed = {name: source_files.parsed(name, partial(self._read, name)) for name in names}
        self.contents = {name: items for name, items in parsed.items() if items is not None}

    def _read(self, file: str, window: Window) -> dict[str, Item]:
        root = single_files.load_tree(window)
        if isinstance(root, WithHeader):
            self._headers.append(root.header)
        found, _ = flatten(root, file)
        return {item.place.key: item for item in found}

    def agrees_with(self, weight_map: Mapping[str, str], names: Iterable[str] = ()) -> bool:
        """Whether the files hold what the index says, and nothing that it does not know."""
        return all(
            name in self._listed
            and name in self.contents
            and self._listed[name] <= self.contents[name].keys() <= weight_map.keys()
            for name in names or {*self._listed, *self.contents}
        )

    def listed_items(self, weight_map: Mapping[str, str], index: str) -> list[Item]:
        items = []
        for key, file in weight_map.items():
            contents = self._source_files.parsed(file, partial(self._read, file), key)
            if contents is not None and key in contents:
                items.append(contents[key])
            elif contents is not None:
                self.report_lost(key, file, index)
        return items

    def all_items(self) -> list[Item]:
        """Take every tensor. Without a true index, nothing can choose between two of one name."""
        source, holders = self._source_files.source, dict[str, str]()
        for file, contents in self.contents.items():
            for key in contents:
                if (first := holders.setdefault(key, file)) != file:
                    reason = (
                        f"{source.path(file)} has tensors that {first} has too, so they are no "
                        "parts of one save. If they are the files of ranks, pass --from-layout."
                    )
                    self._source_files.damage(file, reason, key)
        return [self.contents[file][key] for key, file in holders.items()]

    def report_lost(self, key: str, file: str, index: str) -> None:
        reason = (
            f"{self._source_files.source.path(file)} lacks what {index} says that it holds. The "
            "two may come from different saves. If only the index is old, remove it."
        )
        self._source_files.damage(file, reason, key)

    def checkpoint(self, items: list[Item]) -> Checkpoint:
        header = join_headers(self._headers) if self._headers else None
        return self._source_files.checkpoint(*classify(items), header=header)
