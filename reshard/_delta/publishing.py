"""Writing the files of a new version."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from reshard._containers.json_files import json_bytes
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._core.grouping import groups_reaching
from reshard._core.sizes import GIB, MIB
from reshard._delta.checksums import USUAL, Checksum, Hashers
from reshard._delta.encoding import Pair, encode
from reshard._delta.stream import INDEX, MANIFEST, MANIFEST_VERSION
from reshard._engine.local import Engine
from reshard._engine.threads import Advance
from reshard._storage import files, writing

_SHARDS, _LEAST_SHARD, _LARGEST_SHARD = 16, 32 * MIB, 8 * GIB
_ROOM_FOR_AN_ENTRY = 200


class Draft(NamedTuple):
    """A version that is yet to be written."""

    number: int
    encoding: str
    checksum_format: str
    old: Mapping[str, Node]
    new: Mapping[str, Node]
    expected: Mapping[str, Checksum]
    """What the stream says that `old` holds."""


def write_version(
    draft: Draft, folder: str, engine: Engine, advance: Advance
) -> tuple[int, dict[str, str]]:
    """Fill a scratch folder. Return the number of changed tensors, and each file by its name."""
    shards = {files.join(folder, str(n)): group for n, group in enumerate(_groups(draft.old))}
    write = partial(_write_shard, draft, engine, advance)
    engine.filler.fetch_headers([*draft.old.values(), *draft.new.values()])
    written = engine.map(lambda path: write(shards[path], path), list(shards))
    changed = {path: names for path, (names, _) in zip(shards, written, strict=True)}
    engine.finish_checksums()
    used = [path for path in shards if changed[path]]
    paths = {f"model-{n:05d}-of-{len(used):05d}.safetensors": path for n, path in enumerate(used)}
    for path in shards.keys() - used:
        writing.remove(path)
    about = {
        "version": f"{draft.number:06d}",
        "base_version": f"{draft.number - 1:06d}",
        "delta_encoding": draft.encoding,
        "compression_format": "zstd",
        "checksum_format": draft.checksum_format,
    }
    weight_map = {name: file for file, path in paths.items() for name in changed[path]}
    digests = dict(sorted(pair for _, own in written for pair in own.items()))
    manifest = {"version": MANIFEST_VERSION, "algorithm": USUAL, "digests": digests}
    paths |= {name: files.join(folder, name) for name in (MANIFEST, INDEX)}
    writing.put(paths[MANIFEST], json_bytes(manifest))
    writing.put(paths[INDEX], json_bytes({"metadata": about, "weight_map": weight_map}))
    return len(weight_map), paths


def _groups(tensors: Mapping[str, Node]) -> Iterator[list[str]]:
    """Group the tensors into shards by the model alone, so any workers write the same files."""
    total = sum(tensor.nbytes for tensor in tensors.values())
    size = min(max(total // _SHARDS, _LEAST_SHARD), _LARGEST_SHARD)
    return groups_reaching(size, sorted(tensors), lambda name: tensors[name].nbytes)


def _write_shard(
    draft: Draft, engine: Engine, advance: Advance, names: Sequence[str], path: str
) -> tuple[list[str], dict[str, str]]:
    """Write the frames of the tensors that have changed. Return their names, and all digests."""
    # The header's size is not known until the end, so it gets room for all, padded with spaces.
    room = sum(2 * len(json.dumps(name)) + _ROOM_FOR_AN_ENTRY for name in names) // 8 * 8
    entries, checksums, digests, position = {}, {}, {}, 0
    with closing(writing.FileWriter(path, 0)) as writer:

        def emit(content: bytes) -> None:
            nonlocal position
            if content:
                writer.write(8 + room + position, [content])
                position += len(content)

        for name in names:
            expected, start = draft.expected.get(name), position
            old = Hashers([expected.format] if expected else ())
            new = Hashers({USUAL, draft.checksum_format})
            pair = Pair(name, draft.old[name], draft.new[name], old, new)
            encode(draft.encoding, pair, engine, emit, advance)
            if expected and not old.matches(expected):
                raise not_newest(draft.number - 1, f"its {name} differs")
            digests[name] = new.value()
            if position > start:
                shape, offsets = [position - start], [start, position]
                entries[name] = {"dtype": "U8", "shape": shape, "data_offsets": offsets}
                checksums[name] = new.value(draft.checksum_format)
        header = json.dumps({"__metadata__": checksums, **entries}, separators=(",", ":"))
        writer.write(0, [room.to_bytes(8, "little"), header.encode().ljust(room)])
        writer.sync()
    return list(entries), digests


def not_newest(number: int, why: str) -> ConversionError:
    return ConversionError(
        f"OLD is not version {number}, the newest in the stream: {why}. Pass that version as OLD "
        "(`reshard delta apply` makes it), or start a new stream."
    )
