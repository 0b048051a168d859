"""`inspect --tensor`: a picture of one tensor's shards, and where each one's bytes lie."""

import posixpath
import string
from collections.abc import Iterator, Sequence
from operator import mul
from typing import Any

from reshard._core.box import Box, Shape, row_major_strides
from reshard._core.checkpoint import Entry
from reshard._core.errors import ConversionError, suggestion
from reshard._core.graph import is_damaged
from reshard._core.shards import Shard
from reshard._report.tables import shorten, table
from reshard._storage.reader import Reader
from reshard._verify.inspection import Overview
from reshard._verify.provenance import Stretch, stretches

_ROWS, _COLUMNS, _MOST_LINES = 12, 48, 64
_LABELS = string.ascii_uppercase + string.ascii_lowercase + string.digits
_LOST = "!"


def only_tensor(overview: Overview, name: str) -> Overview:
    tensors = {entry.name: entry for entry in overview.checkpoint.tensors()}
    if name not in tensors:
        overview.checkpoint.require_sound()
        within = [known for known in tensors if name.endswith(f".{known}")]
        nearest = suggestion(name, within) or suggestion(name, tensors)
        raise ConversionError(f"{overview.checkpoint.folder} has no tensor {name}.{nearest}")
    return overview._replace(checkpoint=overview.checkpoint.with_entries([tensors[name]]))


def sources_json(overview: Overview, name: str, reader: Reader) -> list[dict[str, Any]]:
    return [
        {
            "file": _file(part, overview),
            "bytes": part[2:4],
            "offset": part.box.offset,
            "shape": part.box.shape,
        }
        for part in _sound_stretches(overview.checkpoint.entries[name], reader)
    ]


def tensor_lines(overview: Overview, name: str, reader: Reader) -> list[str]:
    entry = overview.checkpoint.entries[name]
    lines = [f"{name}: {entry.kind}, {entry.tensor.dtype} {list(entry.tensor.shape)}"]
    made_of = overview.checkpoint.log.origins.get(name)
    if made_of is not None:
        more = ", ..." if len(made_of) > 8 else ""
        lines.append(f"Made from {', '.join(made_of[:8]) or 'zeros'}{more}")
    if made_of is None and entry.shards:
        shards = sorted(entry.shards, key=lambda s: (s.replica, s.box, (s.flat or [0])[0]))
        rows = [_shard_row(number, shard, reader) for number, shard in enumerate(shards)]
        lines += ["", *_picture(entry, shards)]
    else:
        rows = []
        for part in sorted(stretches(entry.tensor, reader), key=lambda part: part.box):
            file = _file(part, overview) or "padding"
            rows.append((str(part.box), file, _bytes([part]), f"{part.elements:,} elements"))
    lines += ["", *shorten(table(rows), _MOST_LINES, " (see --json)")]
    return [*lines, *map(str, overview.checkpoint.source.problems)]


def _sound_stretches(entry: Entry, reader: Reader) -> Iterator[Stretch]:
    if not is_damaged(entry.tensor):
        yield from stretches(entry.tensor, reader)
        return
    for shard in (shard for shard in entry.shards if not shard.replica):
        yield from (part._replace(box=shard.box) for part in stretches(shard.data, reader))


def _shard_row(number: int, shard: Shard, reader: Reader) -> tuple[str, ...]:
    where = str(shard.box) + (f" flat {shard.flat.start}:{shard.flat.stop}" if shard.flat else "")
    held = "lost" if is_damaged(shard.data) else _bytes(list(stretches(shard.data, reader)))
    if shard.replica:
        return " ", where, shard.file, f"{held} (replica)"
    return _label(number, shard), where, shard.file, held


def _bytes(parts: Sequence[Stretch]) -> str:
    if not parts or parts[0].file is None:
        return ""
    return f"bytes {min(part.start for part in parts)}-{max(part.stop for part in parts)}"


def _file(part: Stretch, overview: Overview) -> str | None:
    return part.file and part.file.removeprefix(posixpath.join(overview.opened.folder, ""))


def _picture(entry: Entry, shards: Sequence[Shard]) -> Iterator[str]:
    """Draw the two axes with the most cuts. A cell shows the shard at its centre."""
    shape = entry.tensor.shape
    if not entry.tensor.box.volume or not shape:
        return
    sound = [shard for shard in shards if len(shard.box.shape) == len(shape)]
    by_cuts = sorted(range(len(shape)), key=lambda axis: -len({s.box.offset[axis] for s in sound}))
    *down, across = sorted(by_cuts[:2])
    rows = min(shape[down[0]], _ROWS) if down else 1
    for row in range(rows):
        cells = []
        for column in range(_COLUMNS):
            at = [0] * len(shape)
            at[across] = (2 * column + 1) * shape[across] // (2 * _COLUMNS)
            for axis in down:
                at[axis] = (2 * row + 1) * shape[axis] // (2 * rows)
            cells.append(_label_at(tuple(at), shards))
        legend = f"  axis {down[0]} runs down, axis {across} across" if down and not row else ""
        yield f"  {''.join(cells)}{legend}"


def _label(number: int, shard: Shard) -> str:
    return _LOST if is_damaged(shard.data) else _LABELS[number % len(_LABELS)]


def _label_at(element: Shape, shards: Sequence[Shard]) -> str:
    cell = Box(element, (1,) * len(element))
    for number, shard in enumerate(shards):
        if shard.box.contains(cell) and not shard.replica:
            offset, strides = cell.relative_to(shard.box).offset, row_major_strides(shard.box.shape)
            if shard.flat is None or sum(map(mul, offset, strides)) in shard.flat:
                return _label(number, shard)
    return _LOST
