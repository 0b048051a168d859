"""Reading a DCP folder, or the several that accelerate saves side by side."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from reshard._containers.safetensors import is_safetensors, read_safetensors
from reshard._containers.special_tensors import is_special
from reshard._containers.torch_load import load_torch
from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, Kind, Place, Saved, Tree
from reshard._core.deferring import Regex
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError, Problem, some_of
from reshard._core.graph import LazyView, Node, View
from reshard._core.shards import LazyShards, Shard
from reshard._core.spans import Encoded, Span, Window
from reshard._formats.common.keys import Item, classify
from reshard._formats.common.param_groups import Form, form_of
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.dcp.chunks import ChunkUnpacker
from reshard._formats.dcp.index import QUANTIZED_DTYPES, Described, Index, Stored, read_whole_index
from reshard._formats.dcp.whole_files import WHOLE_MODEL, WHOLE_OPTIMIZER, read_whole
from reshard._formats.registry import merged_format
from reshard._storage import files

INDEX = ".metadata"
INDEX_FILES = r"(__\d+)?\.metadata"
DATA_FILES = r"__\d+_\d+\.distcp"
PART_FOLDERS = r"(pytorch_model_fsdp|optimizer)_\d+"
_LARGEST_VALUE, _LONGEST_FRAMING = 1 << 28, 1 << 20
_PACKED_WEIGHTS = Regex(r"(?:^|\.)(?:_packed_params|_all_weight_values\.\d+\.param)$")
"""The keys under which torch.ao's modules save their weights as a value that is no tensor."""
LARGE_INDEX = 1 << 20
"""The size from which columns save more time than they take to set up: some 6,000 chunks."""


def detect(source: Source) -> bool:
    if source.file is not None:
        return source.names(INDEX_FILES)
    if source.names(f"{INDEX_FILES}|{DATA_FILES}") or _part_folders(source):
        return True
    return WHOLE_MODEL in source.listing and not merged_format().detect(source)


def read(source: Source) -> Checkpoint:
    source_files = SourceFiles(source)
    folders = _folders_to_read(source_files)
    if not folders:
        return read_whole(source_files)
    models = [folder for folder in folders if folder.startswith("pytorch_model")]
    if len(models) > 1:
        raise CheckpointError(
            f"{source.folder} holds {len(models)} models: {', '.join(models)}. Pass one of them."
        )
    readers = [FolderReader(source_files, folder) for folder in folders]
    items = [item for reader in readers for item in reader.items()]
    version = readers[0].attributes.get("version")
    writer = f"torch, index version {version:.20}" if type(version) is str else "torch"
    if folders != [""]:
        _report_empty_parts(source_files, folders)
    ranks = count_ranks(source_files)
    checkpoint = source_files.checkpoint(*classify(items), ranks=ranks, writer=writer)
    checkpoint = checkpoint.with_model(may_leave_buffers_whole=True)
    checkpoint = checkpoint.with_source(has_unordered_groups=form_of(checkpoint) is Form.FLATTENED)
    if own := _keys_that_differ(checkpoint, readers):
        warning = f"Each rank saved its own {some_of(own)}. Only the first rank's is taken."
        return checkpoint.warn(warning)
    return checkpoint


def is_one_tree(checkpoint: Checkpoint) -> bool:
    """Whether indexes give the keys. accelerate saves each of several optimizers under the same."""
    names = [name.rpartition("/") for name in checkpoint.source.files]
    folders = {folder for folder, _, file in names if re.fullmatch(INDEX_FILES, file)}
    return bool(folders) and sum(folder.startswith("optimizer") for folder in folders) < 2


def _folders_to_read(source_files: SourceFiles) -> list[str]:
    """List the folders that have an index: its own, accelerate's, or none beside whole files."""
    source = source_files.source
    if _has_joint_index(source):
        source_files.index(INDEX)
        _check_whole_files(source_files, _part_folders(source))
    elif source.names(f"{INDEX_FILES}|{DATA_FILES}") or source.file is not None:
        return [""]
    return _part_folders(source)


def _has_joint_index(source: Source) -> bool:
    """Whether its index only repeats those of accelerate's folders, as the writer's does."""
    if INDEX not in source.listing or source.matching(DATA_FILES):
        return False
    return WHOLE_MODEL in source.listing or bool(_part_folders(source))


def _check_whole_files(source_files: SourceFiles, folders: Sequence[str]) -> None:
    """Count as the checkpoint's own the files that hold its state a second time."""
    for file in (WHOLE_MODEL, WHOLE_OPTIMIZER):
        has_folder = f"{file.partition('.')[0]}_0" in folders
        if has_folder and file in source_files.source.listing:
            source_files.parsed_once(file, load_torch)


def _keys_that_differ(checkpoint: Checkpoint, readers: Sequence["FolderReader"]) -> list[str]:
    others = [entry.place.key for entry in checkpoint.of_kind(Kind.OTHER) if entry.place]
    return [key for key in others if any(reader.ranks_differ(key) for reader in readers)]


def _report_empty_parts(source_files: SourceFiles, folders: Sequence[str]) -> None:
    source = source_files.source
    for part in source.listing.keys() - set(folders):
        if re.fullmatch(PART_FOLDERS, part) and not source.child(part).listing:
            source_files.damage(part, f"{source.path(part)} is empty. Let the save finish.")


def count_ranks(source_files: SourceFiles) -> int:
    """Count the ranks, and record the empty files of those that had nothing to save."""
    source = source_files.source
    for folder in {name.rpartition("/")[0] for name in source_files.sizes}:
        inside = source.child(folder)
        for name in inside.matching(DATA_FILES):
            if not inside.listing[name].size:
                source_files.sizes.setdefault(files.join(folder, name), 0)
    return 1 + max(map(rank_of, source_files.named), default=0)


def rank_of(file: str) -> int:
    found = re.search(r"(?:^|/)__(\d{1,6})(_\d+\.distcp|\.metadata)$", file)
    return int(found[1]) if found else 0


def _part_folders(source: Source) -> list[str]:
    found = source.matching(f"{PART_FOLDERS}/({INDEX_FILES}|{DATA_FILES})")
    return sorted({name.partition("/")[0] for name in found}, reverse=True)


def read_index(window: Window) -> Index:
    if window.span.length >= LARGE_INDEX:
        from reshard._formats.dcp.index_columns import read_columns

        if found := read_columns(window):
            return found
    return read_whole_index(window)


class FolderReader:
    """The items of one folder with an index. `folder` is relative to the checkpoint's."""

    def __init__(self, source_files: SourceFiles, folder: str = "") -> None:
        self._files, self._folder = source_files, folder
        self._rank_of = cache(rank_of)
        self._prefix = f"{folder}/" if folder else ""
        self._unpacker = ChunkUnpacker()
        self._unpack = self._unpacker.unpack
        self.attributes: dict[str, Any] = {}
        """What else the index records, once `items` has run."""
        self._copies: dict[str, list[Span | None]] = {}

    def ranks_differ(self, key: str) -> bool:
        """Whether the first and the last rank that saved all of a small `key` saved other bytes."""
        windows = (self._files.source.reader.window(s) for s in self._copies.get(key, ()) if s)
        return len({window.read(0, window.span.length) for window in windows}) > 1

    def items(self) -> Iterator[Item]:
        described = self._read_indexes()
        lazy_shards = self._lazy_shards(described)
        described.reverse()
        while described:  # Frees the index as it goes.
            key, path, dtype, shape, chunks = found = described.pop()
            place = Place(key, path, self._folder)
            if self._has_rank_indexes and len(chunks) > 1 and chunks[0][0] == chunks[-1][0]:
                ends = chunks[0][1], chunks[-1][1]
                small = [at for at in ends if at and at.length < _LONGEST_FRAMING]
                self._copies[key] = [self._span(key, at, _LARGEST_VALUE) for at in small]
            if dtype is None:
                yield Item(place, self._value(key, chunks[0][1]))
            elif dtype.name in QUANTIZED_DTYPES:
                yield Item(place, self._quantized_tensor(found, dtype))
            else:
                shards = lazy_shards(found) or self._shards(found, dtype)
                yield Item(place, self._files.tensor(key, dtype, shape, shards), shards)

    def _shards(self, tensor: Described, dtype: DType) -> list[Shard]:
        seen: set[Box] = set()
        shards = []
        for box, stored in tensor.chunks:
            if stored is not None or 0 not in box.shape:
                shards.append(self._shard(tensor.key, dtype, box, stored, box in seen))
                if self._has_rank_indexes:
                    seen.add(box)
        return shards

    def _lazy_shards(self, keys: list[Described]) -> Callable[[Described], LazyShards | None]:
        if not keys or isinstance(keys[0].chunks, list):
            return lambda key: None
        from reshard._formats.dcp.lazy_shards import PlainChunks

        return PlainChunks(keys[0], self._files, self._prefix, self._rank_of, self._unpacker).shards

    def _read_indexes(self) -> list[Described]:
        source = self._files.source.child(self._folder)
        names = sorted(source.matching(INDEX_FILES), key=rank_of)
        if INDEX in names or (source.file and not names):
            names = [INDEX if INDEX in names else source.file or INDEX]
        if not names:
            raise CheckpointError(
                f"{source.path(INDEX)} is missing. It is a hidden file, which `cp dir/*` and "
                "uploads lose, and it is saved last: copy it too, or let the save finish.",
                is_missing=True,
            )
        self._has_rank_indexes = len(names) > 1
        if self._has_rank_indexes:
            keys = self._merged_indexes(source, names)
        else:
            keys, self.attributes = read_index(self._files.index(self._prefix + names[0]))
        if names != [INDEX]:
            self._check_rank_indexes(source, names)
        return keys

    def _merged_indexes(self, source: Source, names: Sequence[str]) -> list[Described]:
        merged: dict[str, tuple[Described, list[tuple[Box, Stored | None]]]] = {}
        for name in names:
            keys, self.attributes = read_index(self._files.index(self._prefix + name))
            for found in keys:
                known, chunks = merged.setdefault(found.key, (found, []))
                if (known.dtype, known.shape) != (found.dtype, found.shape):
                    raise CheckpointError(
                        f"{source.path(name)} and {names[0]} disagree on the shape or dtype of "
                        f"{found.key}. They may come from different saves."
                    )
                chunks += found.chunks
        return [known._replace(chunks=chunks) for known, chunks in merged.values()]

    def _check_rank_indexes(self, source: Source, names: Sequence[str]) -> None:
        """Report a lost index, since a pipeline stage's tensors would vanish with it unnoticed."""
        ranks = {rank_of(name) for name in names}
        highest = max(ranks | {rank_of(name) for name in source.matching(DATA_FILES)})
        if (lost := next((r for r in range(highest + 1) if r not in ranks), None)) is not None:
            path = source.path(f"__{lost}{INDEX}")
            text = f"{path} is missing. Copy the checkpoint again."
            self._files.damage(path, Problem(text, path, is_missing=True))

    def _value(self, key: str, stored: Stored | None) -> Saved | Tree:
        span = self._span(key, stored, _LARGEST_VALUE)
        if span and _PACKED_WEIGHTS.search(key):
            return Tree(load_torch(self._files.source.reader.window(span)))
        return Saved(span, rank_of(stored.file)) if stored and span else Tree(None)

    def _quantized_tensor(self, tensor: Described, dtype: DType) -> Tree:
        """Return it as the inert record that a torch file would give."""
        key, chunks = tensor.key, tensor.chunks
        index = self._files.source.path(self._prefix + INDEX)
        if not chunks or any(box.shape != tensor.shape for box, _ in chunks):
            raise CheckpointError(
                f"{index}: {key} is cut among ranks, and reshard cannot join a tensor of "
                f"torch.{dtype}. Save it whole, or in a plain dtype."
            )
        if not (span := self._span(key, chunks[0][1], _LARGEST_VALUE)):
            return Tree(None)
        root = load_torch(self._files.source.reader.window(span))
        if not is_special(root):
            raise CheckpointError(f"{index} is damaged: {key} is no tensor of torch.{dtype}.")
        return Tree(root)

    def _span(self, key: str, stored: Stored | None, most: int) -> Span | None:
        if stored is None:
            index = self._files.source.path(self._prefix + INDEX)
            self._files.damage(INDEX, f"{index} does not say where all its data lies.", key)
            return None
        span = self._files.span(self._prefix + stored.file, stored.offset, stored.length, key)
        if span and stored.is_compressed:
            return Span.decoding(Encoded(span, "zstd", most=most))
        return span

    def _shard(self, key: str, dtype: DType, box: Box, stored: Stored | None, again: bool) -> Shard:
        span = self._span(key, stored, 2 * box.volume * dtype.itemsize + _LONGEST_FRAMING)
        file = self._prefix + stored.file if stored else INDEX
        data: Node | None = None
        if stored is not None and span is not None:
            # A zip is always longer than its tensor; a safetensors entry is exactly as long.
            if stored.length == box.volume * dtype.itemsize:
                data = self._in_blob(key, file, stored)
            if data is None:
                data = LazyView(dtype, box.shape, span, self._unpack)
        if data is None:
            data = self._files.lost(file, dtype, box.shape)
        return Shard(box, file, self._rank_of(file), data, None, again)

    def _in_blob(self, key: str, file: str, stored: Stored) -> View | None:
        """Find a tensor that was saved as safetensors: all in a file give the start of one blob."""

        def parse(window: Window) -> dict[str, View]:
            start = window.read(stored.offset, min(window.span.length - stored.offset, 16))
            return read_safetensors(window, stored.offset).tensors if is_safetensors(start) else {}

        return (self._files.parsed(file, parse, key) or {}).get(key)
