"""Hugging Face folders and safetensors files: whole tensors, with an index if in several files."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from reshard._containers.json_files import json_bytes, read_object, weight_map_in
from reshard._containers.safetensors import is_safetensors, safetensors_file
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import CheckpointError, some_of
from reshard._core.facts import Log
from reshard._core.grouping import groups_within
from reshard._core.output import OutputFile, copied_file
from reshard._core.spans import Window
from reshard._edits.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from reshard._formats.common import single_files
from reshard._formats.common.headers import REMARKS_KEY, USUAL, WithHeader, join_headers
from reshard._formats.common.keys import Item, classify
from reshard._formats.common.side_tensors import drop_other_values
from reshard._formats.common.single_files import NUMBERED_PART, first_bytes, read_tree_file
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.trees import flatten
from reshard._formats.contract import Format, Framework, Source, Target, Written
from reshard._storage import files

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ENTRY_POINTS = (_WHOLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The files that transformers starts from, in the order in which it looks for them."""
_PARTS = r"(model(\.safetensors)?-\d+-of-\d+\.safetensors|pytorch_model-\d+-of-\d+\.bin)"


def detect(source: Source) -> bool:
    if source.file is not None:
        is_named = source.file.endswith((".index.json", ".safetensors"))
        return is_named or is_safetensors(first_bytes(source))
    return any(name in source.listing for name in _ENTRY_POINTS) or source.names(_PARTS)


def read(source: Source) -> Checkpoint:
    version = source.config.values.get("transformers_version") if source.config else None
    writer = f"transformers {version:.30}" if type(version) is str else None
    return _read_entry_point(source).with_source(writer=writer)


def _read_entry_point(source: Source) -> Checkpoint:
    present = [source.file] if source.file else [n for n in _ENTRY_POINTS if n in source.listing]
    if not present:
        index = _ENTRY_POINTS[3] if source.names(r"pytorch_model-.*") else _INDEX
        raise CheckpointError(
            f"{source.path(index)} is missing, so the save or the download did not finish. "
            "Copy the checkpoint again, with all its files.",
            is_missing=True,
        )
    if present[0].endswith(".index.json"):
        return _read_indexed(source, present[0])
    if re.fullmatch(r"weight_v\d+", files.basename(source.folder)) and _INDEX in source.listing:
        _read_indexed(source, _INDEX)  # Refuses a delta, whose shards would pass for weights.
    checkpoint = read_tree_file(SourceFiles(source), present[0])
    if f"{present[0]}.index.json" in present:
        return checkpoint.warn(
            f"{source.folder} has both {present[0]} and an index of other files. Like "
            "transformers, reshard reads the former; pass the index file for the latter."
        )
    if NUMBERED_PART.search(present[0]):
        return checkpoint.warn(f"{present[0]} is only a part of a model. Pass its folder for all.")
    return checkpoint


def saves(source: Source) -> Iterator[Collection[str]]:
    """Yield a save for each file that transformers would start from."""
    for name in filter(source.listing.__contains__, _ENTRY_POINTS):
        yield _read_indexed(source, name).source.files if name.endswith(".index.json") else [name]


def _read_indexed(source: Source, index: str) -> Checkpoint:
    source_files = SourceFiles(source)
    saved = read_object(source_files.index(index).span.file, source.reader)
    if isinstance(about := saved.get("metadata"), dict) and "delta_encoding" in about:
        raise CheckpointError(
            f"{source.folder} is version {about.get('version')} of a delta stream. It holds only "
            "changes, not weights: `reshard delta apply BASE STREAM LOCAL` gives the weights."
        )
    weight_map = weight_map_in(saved, source.path(index))
    held: dict[str, dict[str, Item]] = {}
    items, headers = [], []

    def read_part(file: str, window: Window) -> dict[str, Item]:
        root = single_files.load_tree(window)
        if isinstance(root, WithHeader):
            headers.append(root.header)
        found, _ = flatten(root, file)
        single_files.refuse_wrapped_tensors(found, window.span.file)
        return held.setdefault(file, {item.place.key: item for item in found})

    for key, file in weight_map.items():
        if (contents := source_files.parsed(file, partial(read_part, file), key)) is None:
            continue
        if key in contents:
            items.append(contents[key])
        else:
            reason = f"{source.path(file)} lacks what {index} says that it holds."
            source_files.damage(file, f"{reason} The two may come from different saves.", key)
    unlisted = [key for contents in held.values() for key in contents if key not in weight_map]
    _check_for_unlisted_parts(source_files, index, set(weight_map.values()))
    header = join_headers(headers) if headers else None
    checkpoint = source_files.checkpoint(*classify(items), header=header)
    if unlisted:
        dropped = dict.fromkeys(unlisted, "not listed in the index")
        return replace(checkpoint, log=Log(dropped=dropped, unlisted=dropped)).warn(
            f"{source.path(index)} does not list {some_of(dropped)}. It may be older than the data."
        )
    return checkpoint


def _check_for_unlisted_parts(source_files: SourceFiles, index: str, listed: set[str]) -> None:
    source = source_files.source
    series = {NUMBERED_PART.sub(r"-\1", file) for file in listed}
    for file in source.listing.keys() - source_files.named:
        if NUMBERED_PART.search(file) and NUMBERED_PART.sub(r"-\1", file) in series:
            reason = f"{source.path(index)} does not list {file}, so it is older than the data."
            source_files.damage(file, f"{reason} Copy the index again.")


def write(checkpoint: Checkpoint, target: Target) -> Written:
    checkpoint = drop_other_values(checkpoint, target.format, "safetensors files")
    entries = checkpoint.tensors()
    header = {**USUAL, **target.header}
    if target.remarks:
        header[REMARKS_KEY] = target.remarks

    def file(name: str, group: Sequence[Entry], commits: bool = False) -> OutputFile:
        return safetensors_file(name, {e.name: e.tensor for e in group}, header, commits)

    if target.file is not None:
        return Written([file(target.file, entries, commits=True)], checkpoint)
    if settings := checkpoint.model.adapter_config:
        if settings.path is None or settings.edited:
            config = OutputFile(ADAPTER_CONFIG, json_bytes(settings.values))
        else:
            config = copied_file(ADAPTER_CONFIG, settings.path, files.file_size(settings.path) or 0)
        return Written([config, file(ADAPTER_WEIGHTS, entries, commits=True)], checkpoint)
    if target.like is not None:
        groups = _group_as_stored(entries)
    else:
        groups = list(groups_within(target.max_shard_size, entries, lambda e: e.tensor.nbytes))
    if len(groups) <= 1:
        return Written([file(_WHOLE, entries, commits=True)], checkpoint)
    parts = [
        file(f"model-{number:05d}-of-{len(groups):05d}.safetensors", group)
        for number, group in enumerate(groups, 1)
    ]
    index = {
        "metadata": {
            "total_parameters": sum(e.tensor.box.volume for e in checkpoint.of_kind(Kind.WEIGHT)),
            "total_size": sum(entry.tensor.nbytes for entry in entries),
        },
        "weight_map": dict(sorted((p.name, part.name) for part in parts for p in part.payloads)),
    }
    return Written([*parts, OutputFile(_INDEX, json_bytes(index), commits=True)], checkpoint)


def _group_as_stored(entries: Sequence[Entry]) -> list[list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.shards[0].file, []).append(entry)
    return [groups[file] for file in sorted(groups)]


FORMAT = Format(
    "hf",
    Framework("transformers"),
    detect,
    read,
    write,
    index_files=[re.escape(name) for name in _ENTRY_POINTS],
    data_files=[_PARTS],
    suffixes=(".safetensors",),
    is_merged=True,
    is_plain=True,
    has_index=True,
    saves=saves,
    default_state="model",
    has_header=True,
    is_flat=True,
)
