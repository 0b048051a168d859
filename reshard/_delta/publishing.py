"""Writing the files of a new version."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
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
from reshard._engine.positioned import Advance
from reshard._engine.threads import run_all
from reshard._storage import files, writing

_SHARDS, _LEAST_SHARD, _LARGEST_SHARD = 16, 32 * MIB, 8 * GIB
_ROOM_FOR_AN_ENTRY = 200


class Draft(NamedTuple):
    number: int
    encoding: str
    checksum_format: str
    old: Mapping[str, Node]
    new: Mapping[str, Node]
    expected: Mapping[str, Checksum]
    """What the stream says that `old` holds."""


class _Frame(NamedTuple):
    start: int
    stop: int
    checksum: str


def write_version(
    draft: Draft, folder: str, engine: Engine, advance: Advance
) -> tuple[int, dict[str, str]]:
    """Into a scratch folder. Returns the number of changed tensors, and each file by its name."""
    groups = list(_groups(draft.old))
    frames: list[dict[str, _Frame]] = [{} for _ in groups]
    digests: dict[str, str] = {}

    def write(number: int) -> None:
        frames[number] = _write_shard(
            draft, groups[number], files.join(folder, str(number)), engine, advance, digests
        )

    engine.filler.fetch_headers([*draft.old.values(), *draft.new.values()])
    run_all(range(len(groups)), write, engine.pool.workers)
    engine.finish_checksums()
    used = [number for number, found in enumerate(frames) if found]
    names = {
        number: f"model-{at:05d}-of-{len(used):05d}.safetensors" for at, number in enumerate(used)
    }
    for number in range(len(groups)):
        if number not in names:
            writing.remove(files.join(folder, str(number)))
    about = {
        "version": f"{draft.number:06d}",
        "base_version": f"{draft.number - 1:06d}",
        "delta_encoding": draft.encoding,
        "compression_format": "zstd",
        "checksum_format": draft.checksum_format,
    }
    weight_map = {name: names[number] for number in used for name in frames[number]}
    manifest = {
        "version": MANIFEST_VERSION,
        "algorithm": USUAL,
        "digests": dict(sorted(digests.items())),
    }
    writing.put(files.join(folder, MANIFEST), json_bytes(manifest))
    writing.put(
        files.join(folder, INDEX), json_bytes({"metadata": about, "weight_map": weight_map})
    )
    written = {name: str(number) for number, name in names.items()} | {
        n: n for n in (MANIFEST, INDEX)
    }
    return len(weight_map), {name: files.join(folder, own) for name, own in written.items()}


def _groups(tensors: Mapping[str, Node]) -> Iterator[list[str]]:
    """One shard each. They depend on the model alone, so any workers write the same files."""
    total = sum(tensor.nbytes for tensor in tensors.values())
    size = min(max(total // _SHARDS, _LEAST_SHARD), _LARGEST_SHARD)
    return groups_reaching(size, sorted(tensors), lambda name: tensors[name].nbytes)


def _write_shard(
    draft: Draft,
    names: Sequence[str],
    path: str,
    engine: Engine,
    advance: Advance,
    digests: dict[str, str],
) -> dict[str, _Frame]:
    """The header's size is not known until the end, so it gets room for all, padded with spaces."""
    room = sum(2 * len(json.dumps(name)) + _ROOM_FOR_AN_ENTRY for name in names) // 8 * 8
    frames, position = {}, 0
    with closing(writing.FileWriter(path, 0)) as writer:

        def emit(content: bytes) -> None:
            nonlocal position
            if content:
                writer.write(8 + room + position, [content])
                position += len(content)

        for name in names:
            expected, start = draft.expected.get(name), position
            old, new = (
                Hashers([expected.format] if expected else ()),
                Hashers({USUAL, draft.checksum_format}),
            )
            encode(
                draft.encoding,
                Pair(name, draft.old[name], draft.new[name], old, new),
                engine,
                emit,
                advance,
            )
            if expected and not old.matches(expected):
                raise not_newest(draft.number - 1, f"its {name} differs")
            digests[name] = new.value()
            if position > start:
                frames[name] = _Frame(start, position, new.value(draft.checksum_format))
        header = {
            "__metadata__": {name: frame.checksum for name, frame in frames.items()},
            **{
                n: {"dtype": "U8", "shape": [f.stop - f.start], "data_offsets": f[:2]}
                for n, f in frames.items()
            },
        }
        writer.write(
            0,
            [
                room.to_bytes(8, "little"),
                json.dumps(header, separators=(",", ":")).encode().ljust(room),
            ],
        )
        writer.sync()
    return frames


def not_newest(number: int, why: str) -> ConversionError:
    return ConversionError(
        f"OLD is not version {number}, the newest in the stream: {why}. Pass that version as OLD "
        "(`reshard delta apply` makes it), or start a new stream."
    )
