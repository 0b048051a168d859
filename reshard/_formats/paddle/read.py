"""Reading a FlexCheckpoint, a folder of the PaddleFormers Trainer, or a `.pdparams` file."""

import re
from collections.abc import Collection, Iterator, Sequence

from reshard._containers.numpy_pickles import is_own_file, pickled_as
from reshard._containers.paddle_load import load_saved
from reshard._containers.pickles.inert import Tensor
from reshard._containers.safetensors import is_safetensors, read_safetensors
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Kind, Place
from reshard._core.dtypes import FLOAT32, DType
from reshard._core.errors import CheckpointError, some_of
from reshard._core.graph import Node, View
from reshard._core.shards import Shard
from reshard._core.spans import Window, start_of
from reshard._formats.common.keys import Item, classify
from reshard._formats.common.single_files import load_tree, tree_checkpoint
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.paddle import unified_read
from reshard._formats.paddle.detection import (
    DATA_FILES,
    INDEX_FILES,
    PARTS,
    WEIGHTS_FOLDER,
    detect_unified,
    has_parts,
    is_flex,
)
from reshard._formats.paddle.index import USUAL_MODULE, Described, Piece, read_index
from reshard._formats.paddle.origin import MASTER_SLOT, Form, Origin
from reshard._formats.paddle.overlaps import without_overlaps
from reshard._storage import files

FIRST_INDEX = "0.metadata"
_SECOND_SAVE = "A second save into one folder keeps the old index: save to a new folder."


def _is_unified(source: Source) -> bool:
    return detect_unified(source) and not is_flex(source) and not has_parts(source)


def _folders(source: Source) -> list[str]:
    if is_flex(source) and not _flat_copy(source):
        return [""]
    return [part for part in PARTS if part in source.listing]


def _flat_copy(source: Source) -> list[str]:
    """List the files at the top of the Trainer's folder with which reshard repeated its weights."""
    if source.file is not None or source.matching(INDEX_FILES) != [FIRST_INDEX]:
        return []
    if not source.matching(f"{WEIGHTS_FOLDER}/{re.escape(FIRST_INDEX)}"):
        return []
    top, inner = (
        source.reader.open(source.child(f).path(FIRST_INDEX)) for f in ("", WEIGHTS_FOLDER)
    )
    is_same = is_own_file(top) and top.read(0, top.span.length) == inner.read(0, inner.span.length)
    return [FIRST_INDEX, *source.matching(r"\d+_0\.distcp")] if is_same else []


def _check_flat_copy(source_files: SourceFiles) -> None:
    """Count the copy among the checkpoint's files. Its values are those that are read."""
    for name, size in list(source_files.sizes.items()):
        if name.startswith(f"{WEIGHTS_FOLDER}/"):
            source_files.span(files.basename(name), 0, size, f"the copy of {name}")


def read(source: Source) -> Checkpoint:
    if _is_unified(source):
        return unified_read.read(source)
    source_files = SourceFiles(source)
    if source.file is not None and not source.names(INDEX_FILES):
        root, names = load_saved(source_files.index(source.file))
        return tree_checkpoint(source_files, source.file, root).with_source(native=Origin(names))
    folders, reader = _folders(source), _Reader(source_files)
    items = [item for folder in folders for item in reader.items(folder)]
    if has_copy := bool(_flat_copy(source)):
        _check_flat_copy(source_files)
    form = Form.FLAT if folders == [""] else Form.FOLDERS
    origin = Origin(reader.internal_names, (), form, reader.index_module, has_copy)
    ranks = 1 + max(map(_rank_of, source_files.named))
    checkpoint = source_files.checkpoint(*classify(items), ranks=ranks, native=origin)
    checkpoint = checkpoint.note(*reader.notes)
    return _add_absent_weights(checkpoint, origin) if WEIGHTS_FOLDER in folders else checkpoint


def saves(source: Source) -> Iterator[Collection[str]]:
    """List the files of each id's save: those that its index names, and its empty ones."""
    if _is_unified(source):
        yield unified_read.read(source).source.files
        return
    by_id = {"0": set(copy)} if (copy := _flat_copy(source)) else {}
    for folder in _folders(source):
        inside = source.child(folder)
        for index in inside.matching(INDEX_FILES):
            keys, _ = read_index(source.reader.open(inside.path(index)))
            number = index.split(".")[0]
            named = {file for key in keys for piece in key.pieces for file in piece.files}
            others = set(inside.matching(rf"\d+_{number}\.(distcp|safetensors)")) - named
            empty = {name for name in others if _holds_nothing(inside, name)}
            own = {index, *empty, *(named & inside.listing.keys())}
            by_id.setdefault(number, set()).update(files.join(folder, name) for name in own)
    yield from by_id.values()


def _holds_nothing(source: Source, name: str) -> bool:
    try:
        return not load_tree(source.reader.open(source.path(name)))
    except CheckpointError:
        return False


def _add_absent_weights(checkpoint: Checkpoint, origin: Origin) -> Checkpoint:
    """Add the 16-bit weights that the trainer's zero-cost mode saves only as their masters."""
    lacking = {
        entry.parameter: entry
        for entry in checkpoint.of_kind(Kind.OPTIMIZER)
        if entry.slot == MASTER_SLOT
        and entry.parameter
        and entry.parameter not in checkpoint.entries
    }
    if not lacking:
        return checkpoint
    weights = [
        master._replace(name=name, kind=Kind.WEIGHT, place=None, parameter=None, slot=None)
        for name, master in lacking.items()
    ]
    origin = origin._replace(only_masters=frozenset(lacking))
    checkpoint = checkpoint.with_entries([*weights, *checkpoint.entries.values()])
    return checkpoint.with_source(native=origin).warn(
        f"model_state lacks {some_of(lacking)}, so their float32 masters are taken as the weights."
    )


def _rank_of(file: str) -> int:
    found = re.search(r"(?:^|/)(\d{1,6})_\d+\.\w+$", file)
    return int(found[1]) if found else 0


class _Reader:
    def __init__(self, source_files: SourceFiles) -> None:
        self._files = source_files
        self.internal_names: dict[str, str] = {}
        self.notes: list[str] = []
        self.index_module = USUAL_MODULE

    def items(self, folder: str) -> Iterator[Item]:
        source = self._files.source.child(folder)
        indexes = sorted(source.matching(INDEX_FILES), key=lambda name: int(name.partition(".")[0]))
        if not indexes:
            raise CheckpointError(
                f"{source.path('0.metadata')} is missing, so the save did not finish or the copy "
                "is incomplete. Copy the checkpoint again, with all its files.",
                is_missing=True,
            )
        index = source.file or indexes[-1]
        if source.file is None:
            self._check_newest(source, indexes)
        keys, self.index_module = read_index(self._files.index(files.join(folder, index)))
        yield from (self._item(described, folder) for described in keys)
        self._check_not_stale(source, folder, keys)
        # A rank with nothing to save still has a file, which the index does not name.
        for name in source.matching(rf"\d+_{index.partition('.')[0]}\.(distcp|safetensors)"):
            self._files.sizes.setdefault(files.join(folder, name), source.listing[name].size)

    def _check_not_stale(self, source: Source, folder: str, keys: Sequence[Described]) -> None:
        listed = {described.key for described in keys}
        for name in {file for key in keys for piece in key.pieces for file in piece.files}:
            file, stem = files.join(folder, name), name.rpartition(".")[0]
            if more := sorted((self._files.parsed(file, self._arrays) or {}).keys() - listed):
                reason = f"{source.path(name)} holds {some_of(more)}, which the index lacks."
            elif all(f"{stem}.{end}" in source.listing for end in ("distcp", "safetensors")):
                reason = f"{source.path(stem)} is there both as .distcp and as .safetensors."
            else:
                continue
            self._files.damage(file, f"{reason} {_SECOND_SAVE}")

    def _check_newest(self, source: Source, indexes: list[str]) -> None:
        newest = int(indexes[-1].partition(".")[0])
        ids = {int(re.split(r"[_.]", name)[1]) for name in source.matching(DATA_FILES)}
        if max(ids, default=0) > newest:
            raise CheckpointError(
                f"{source.path(f'{max(ids)}.metadata')} is missing, though that save has data "
                f"files. Copy it too, or pass {source.path(indexes[-1])} for the save before.",
                is_missing=True,
            )
        if len(indexes) > 1:
            self.notes.append(f"Reading {indexes[-1]}, the newest of {len(indexes)} saves")

    def _item(self, described: Described, folder: str) -> Item:
        key, path, dtype, shape, pieces, may_overlap = described
        found = [
            (piece, replica > 0, name, self._array(name, key))
            for piece in pieces
            for replica, name in enumerate(files.join(folder, file) for file in piece.files)
        ]
        dtype = dtype or next((array.dtype for *_, array in found if array is not None), FLOAT32)
        shards = []
        for piece, is_replica, name, array in found:
            if array is None:
                size = piece.box.shape if piece.flat is None else (len(piece.flat),)
                array = self._files.lost(name, dtype, size)
            data = _as_described(array, dtype, piece)
            shards.append(Shard(piece.box, name, _rank_of(name), data, piece.flat, is_replica))
        if may_overlap:
            shards = without_overlaps(shards)
        tensor = self._files.tensor(key, dtype, shape, shards)
        return Item(Place(key, path, folder), tensor, shards)

    def _array(self, file: str, key: str) -> Node | None:
        arrays = self._files.parsed(file, self._arrays, key)
        if arrays is not None and key not in arrays:
            reason = f"{self._files.source.path(file)} lacks what the index says that it holds."
            self._files.damage(file, f"{reason} {_SECOND_SAVE}", key)
        return (arrays or {}).get(key)

    def _arrays(self, window: Window) -> dict[str, Node]:
        if is_safetensors(start_of(window, 16)):
            return dict(read_safetensors(window).tensors)
        root, names = load_saved(window)
        if not isinstance(root, dict):
            raise CheckpointError(f"{window.span.file} is not a Paddle data file.")
        self.internal_names.update(names)
        return {key: value.node for key, value in root.items() if isinstance(value, Tensor)}


def _as_described(array: Node, dtype: DType, piece: Piece) -> Node:
    """Give `array` the FP8 dtype that only the index knows. Assembly refuses other mismatches."""
    if isinstance(array, View) and array.dtype != dtype and array.dtype == pickled_as(dtype):
        array = View(dtype, array.shape, array.span, array.offset, array.strides)
    if piece.flat is not None and array.box.volume == len(piece.flat):
        return ops.reshape(array, (len(piece.flat),))
    return array
