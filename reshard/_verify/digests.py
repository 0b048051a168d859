"""Digest files: the name, shape, dtype and xxh3-128 of each tensor, as JSON."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard._containers.json_files import json_bytes, read_object
from reshard._containers.safetensors import is_safetensors
from reshard._core.box import Box, is_shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Tree
from reshard._core.dtypes import DTYPES
from reshard._core.errors import CheckpointError
from reshard._core.facts import SourceInfo
from reshard._core.graph import Damaged
from reshard._core.shards import Shard
from reshard._core.spans import start_of
from reshard._formats.common.remarks import Remarks, parse_remarks, with_remarks
from reshard._formats.registry import all_formats, merged_format
from reshard._layout.blocks import even_count
from reshard._models.namings import NAMINGS
from reshard._storage import files
from reshard._storage.reader import Reader

VERSIONS = _PLAIN, _EXTENDED = 1, 2
"""A file has version 2 only if it needs it: for tensors beside the model, for optimizer state that
has no digest, or for remarks."""

_IS_COMPLETE = "lists_all_tensors"
_KIND_OF_FILE = "reshard-digests"
_MOST_COLUMN_BLOCKS = 4096


class SavedDigests(NamedTuple):
    """What a digest file holds in the place of tensor data."""

    by_name: Mapping[str, str]
    is_complete: bool
    """Whether it would show if its source had anything but weights and optimizer tensors."""


def lists_everything(checkpoint: Checkpoint) -> bool:
    saved = checkpoint.native(SavedDigests)
    return saved is None or saved.is_complete


def digest_file(checkpoint: Checkpoint, digests: Mapping[str, str], remarks: Remarks) -> bytes:
    tensors: dict[str, dict[str, Any]] = {}
    for name, digest in sorted(digests.items()):
        entry = checkpoint.entries[name]
        tensors[name] = {
            "kind": entry.kind,
            "dtype": entry.tensor.dtype.name,
            "shape": entry.tensor.shape,
            "digest": digest,
            **({"parameter": entry.parameter, "slot": entry.slot} if entry.parameter else {}),
        }
        if _has_column_blocks(checkpoint, entry):
            tensors[name]["column_blocks"] = len(recorded_boxes(checkpoint, entry))
    values = [entry.name for entry in checkpoint.of_kind(Kind.OPTIMIZER) if not entry.is_tensor]
    additions = {"optimizer_values": values, "remarks": remarks.fields()}
    additions = {key: value for key, value in additions.items() if value}
    is_plain = not additions and all(about["kind"] != Kind.OTHER for about in tensors.values())
    return json_bytes(
        {
            "format": _KIND_OF_FILE,
            "version": _PLAIN if is_plain else _EXTENDED,
            "algorithm": "xxh3-128",
            "source_format": checkpoint.source.format,
            _IS_COMPLETE: True,
            **additions,
            "tensors": tensors,
        }
    )


def recorded_boxes(checkpoint: Checkpoint, entry: Entry) -> list[Box]:
    """Give the shards that a digest file keeps of a tensor."""
    if not _has_column_blocks(checkpoint, entry):
        return [entry.tensor.box]
    return entry.tensor.box.split(1, even_count((s.box for s in entry.shards), 1) or 1)


def _has_column_blocks(checkpoint: Checkpoint, entry: Entry) -> bool:
    """Whether its blocks of columns are kept, on which the order of fused ones depends."""
    naming = NAMINGS[checkpoint.model.usual_naming]
    return bool(naming.rank_order_sign) and len(entry.tensor.shape) == 2


def is_digest_file(path: str, reader: Reader) -> bool:
    if not files.file_size(path) or path.endswith(".index.json"):
        return False
    window = reader.open(path)
    start = start_of(window, 64)
    is_json = re.match(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{[\s\0]*\"", start)
    return bool(is_json) and not (is_safetensors(start) and not any(start[5:8]))


def read_digests(path: str, reader: Reader) -> Checkpoint:
    """Read a digest file as a checkpoint whose tensors have no data."""
    saved = read_object(path, reader)
    if saved.get("format") != _KIND_OF_FILE:
        raise CheckpointError(f"{path} is neither a checkpoint nor a file from `verify --save`.")
    if saved.get("version") not in VERSIONS:
        raise CheckpointError(
            f"{path} is a digest file of version {saved.get('version')!r:.20}, and this reshard "
            f"reads up to version {_EXTENDED}. Upgrade reshard."
        )
    try:
        entries = {name: _entry(name, about, path) for name, about in saved["tensors"].items()}
        digests = {name: about["digest"].lower() for name, about in saved["tensors"].items()}
        for name in map(str, saved.get("optimizer_values", ())):
            entries[name] = Entry(name, Kind.OPTIMIZER, Tree(None))
        remarks = parse_remarks(saved["remarks"], path) if "remarks" in saved else Remarks()
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise CheckpointError(f"{path} is a damaged digest file: {cause!r}.") from cause
    is_complete = saved["version"] != _PLAIN or bool(saved.get(_IS_COMPLETE))
    source = SourceInfo(path, {}, native=SavedDigests(digests, is_complete))
    named = (kind for kind in all_formats() if kind.name == saved.get("source_format"))
    kind = next(named, None) or merged_format()
    return with_remarks(kind.claim(Checkpoint(entries, source)), remarks)


def _entry(name: str, about: Any, path: str) -> Entry:
    blocks = about.get("column_blocks", 1)
    has_sound_blocks = type(blocks) is int and 0 < blocks <= _MOST_COLUMN_BLOCKS
    if not is_shape(about["shape"]) or not has_sound_blocks:
        raise ValueError(f"the shape of {name}")
    tensor = Damaged(DTYPES[about["dtype"]], tuple(about["shape"]), f"{path} has only digests.")
    boxes = tensor.box.split(1, blocks) if len(tensor.shape) == 2 else [tensor.box]
    shards = [Shard(box, path, rank, tensor) for rank, box in enumerate(boxes)]
    owner = [str(about[key]) if key in about else None for key in ("parameter", "slot")]
    return Entry(name, Kind(about["kind"]), tensor, shards, None, owner[0], owner[1])
