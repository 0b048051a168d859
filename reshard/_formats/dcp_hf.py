"""What torch's HuggingFaceStorageWriter saves for each rank: slices in safetensors files.

There is no index and no global shape, so a lost file can look like a smaller model.
"""

import re
from collections.abc import Iterable, Iterator

from reshard._containers import zips
from reshard._containers.json_files import parse_object
from reshard._containers.safetensors import read_safetensors
from reshard._core.box import Box, is_shape
from reshard._core.checkpoint import Checkpoint, Place
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node, View
from reshard._core.shards import Shard
from reshard._core.sizes import MIB
from reshard._core.spans import Window, start_of
from reshard._formats.common.keys import Item, classify
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Format, Source
from reshard._formats.torch_framework import TORCH
from reshard._storage.reader import absence

_FILES = r"shard-(\d+)-model-(\d+)-of-(\d+)\.safetensors"
_END_OF_LAST_ZIP = re.compile(rb"PK\x05\x06.{18}(?=.{5}\0\0\0\{)", re.DOTALL)
_MOST_BYTES_OF_VALUES = 64 * MIB
_SIZED_BY_CONFIG = {
    r".*(embed_tokens|lm_head)\.weight": ("vocab_size", "hidden_size"),
    r".*(\.input_layernorm|(?<![^.])model\.norm)\.weight": ("hidden_size",),
}


def detect(source: Source) -> bool:
    # With consolidation, the whole model lies beside the ranks' files.
    is_consolidated = source.names(r"model\.safetensors(\.index\.json)?")
    return source.file is None and source.names(_FILES) and not is_consolidated


def read(source: Source) -> Checkpoint:
    source_files = SourceFiles(source)
    numbered = {name: _numbers(name) for name in source.matching(_FILES)}
    shards: dict[str, list[Shard]] = {}
    for name, (shard_number, _, _) in numbered.items():
        for key, (box, view) in (source_files.parsed(name, _slices) or {}).items():
            known = shards.setdefault(key, [])
            is_replica = any(shard.box == box for shard in known)
            known.append(Shard(box, name, shard_number - 1, view, None, is_replica))
    ranks = max(number for number, _, _ in numbered.values())
    for name in _missing(set(numbered.values()), shards.values()):
        source_files.damage(name, absence(source.path(name), None))
    items = [Item(Place(key), _whole(key, own, source_files), own) for key, own in shards.items()]
    is_checked = _compare_with_config(items, source_files)
    checkpoint = source_files.checkpoint(*classify(items), ranks=ranks)
    if is_checked:
        return checkpoint
    return checkpoint.warn(
        "This format records neither global shapes nor the number of ranks. With no "
        f"config.json that tells them, reshard takes the {ranks} ranks found for all."
    )


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)))


def _slices(window: Window) -> dict[str, tuple[Box, View]]:
    file, start = window.span.file, 0
    if start_of(window, 4) == zips.MAGIC:
        # Non-tensor values precede the header. Their keys are not saved, so they are of no use.
        values = start_of(window, _MOST_BYTES_OF_VALUES)
        start = found.end() if (found := _END_OF_LAST_ZIP.search(values)) else 0
    tensors, metadata = read_safetensors(window, start)
    where = f"DCP_SHARDING_INFO in {file}"
    sharding = parse_object(str(metadata.get("DCP_SHARDING_INFO", "{}")), where)
    slices = {}
    for key, view in tensors.items():
        offset = info.get("saved_offsets") if isinstance(info := sharding.get(key), dict) else None
        if offset is None or not is_shape(offset) or len(offset) != len(view.shape):
            raise CheckpointError(f"{where} does not say where {key} belongs.")
        slices[key] = Box(tuple(offset), view.shape), view
    return slices


def _missing(present: set[tuple[int, ...]], tensors: Iterable[list[Shard]]) -> Iterator[str]:
    """Name the files that the others imply."""
    ranks, _, count = (min(max(n), 2 * len(present) + 1) for n in zip(*present, strict=True))
    total = max(total for _, _, total in present)
    held: dict[int, set[int]] = {rank: set() for rank in range(1, ranks + 1)}
    for rank, part, _ in present:
        held.setdefault(rank, set()).add(part)
    # Each rank has some part, and each part has some rank.
    due = {(rank, 1) for rank, parts in held.items() if not parts}
    due |= {(1, part) for part in set(range(1, count + 1)).difference(*held.values())}
    # Ranks that share a tensor have the same parts. Pipeline stages do not.
    for group in {frozenset(shard.rank + 1 for shard in shards) for shards in tensors}:
        parts = set[int]().union(*(held[rank] for rank in group))
        due |= {(rank, part) for rank in group for part in parts - held[rank]}
    return (f"shard-{r:05d}-model-{p:05d}-of-{total:05d}.safetensors" for r, p in sorted(due))


def _whole(key: str, shards: list[Shard], source_files: SourceFiles) -> Node:
    first = shards[0]
    alike = [shard.box for shard in shards if len(shard.box.shape) == len(first.box.shape)]
    return source_files.tensor(key, first.data.dtype, Box.around(alike).stop, shards)


def _compare_with_config(items: list[Item], source_files: SourceFiles) -> bool:
    """Report shapes that the config makes larger, and say whether it gives any."""
    source, compared = source_files.source, False
    config = source.config.values if source.config else {}
    for pattern, settings in _SIZED_BY_CONFIG.items():
        expected = [config.get(setting) for setting in settings]
        if not all(type(size) is int for size in expected):
            continue
        for place, tensor, _ in items:
            shape = list(getattr(tensor, "shape", ()))
            is_sized = bool(re.fullmatch(pattern, place.key)) and "vis" not in place.key
            compared |= is_sized
            if is_sized and shape < expected:
                source_files.damage(
                    "config",
                    f"{place.key} has the shape {shape}, but config.json makes it {expected}. "
                    f"The files of the last rank may be missing from {source.folder}.",
                )
    return compared


FORMAT = Format("dcp-hf", TORCH, detect, read, data_files=[_FILES], default_target="dcp")
