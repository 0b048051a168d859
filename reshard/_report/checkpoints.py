"""`reshard inspect`: a summary for people, and everything as JSON."""

import re
from collections import Counter
from typing import Any

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import some_of
from reshard._core.graph import Damaged, Mosaic
from reshard._core.job_caches import job_cache
from reshard._core.shards import Shard
from reshard._core.sizes import format_size
from reshard._core.tiling import BoxIndex, box_index
from reshard._pipeline.steps import notes_of
from reshard._report.folding import fold
from reshard._report.tables import bad_news, counted, shortened, table
from reshard._verify.inspection import Overview, StreamOverview

_SCREEN, _LEAST_TENSOR_LINES, _MOST_PROBLEMS = 40, 12, 12
_INDEX = re.compile(r".*(\.metadata|\.json|common\.pt)")
_TITLES = {Kind.WEIGHT: "weights", Kind.OPTIMIZER: "optimizer", Kind.OTHER: "other"}


def checkpoint_json(overview: Overview) -> dict[str, Any]:
    checkpoint = overview.checkpoint
    return {
        "format": checkpoint.source.format,
        "path": checkpoint.folder,
        "config": checkpoint.config and checkpoint.config.path,
        "writer": overview.writer,
        "step": overview.step,
        "architecture": overview.architecture,
        "naming": overview.naming,
        "layout": overview.layout,
        "layout_recorded": overview.is_layout_recorded,
        "ranks": checkpoint.source.ranks,
        "files": dict(checkpoint.source.files),
        "problems": list(map(str, checkpoint.source.problems)),
        "warnings": checkpoint.log.warnings,
        "tensors": {entry.name: _tensor_json(entry) for entry in checkpoint.tensors()},
        "values": [entry.name for entry in checkpoint.entries.values() if not entry.is_tensor],
    }


def _tensor_json(entry: Entry) -> dict[str, Any]:
    return {
        "kind": entry.kind,
        "shape": entry.tensor.shape,
        "dtype": entry.tensor.dtype.name,
        "shards": list(map(_shard_json, entry.shards)),
    }


def _shard_json(shard: Shard) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "file": shard.file,
        "offset": shard.box.offset,
        "shape": shard.box.shape,
    }
    if shard.flat is not None:
        fields["flat_range"] = shard.flat.start, shard.flat.stop
    if shard.replica:
        fields["replica"] = True
    return fields


def checkpoint_lines(overview: Overview) -> list[str]:
    checkpoint = overview.checkpoint
    shown = checkpoint.of_kind(Kind.WEIGHT) or checkpoint.tensors()
    rows = [
        (folded.pattern, *details) for folded, details in fold((e.name, _details(e)) for e in shown)
    ]
    lines = [*notes_of(checkpoint), checkpoint.folder, *table(facts(overview)), ""]
    ending = [
        "No problems found.",
        *[f"Next: {overview.next_command}"] * bool(overview.next_command),
    ]
    if checkpoint.source.problems:
        listed = shortened(
            [f"  {p}" for p in checkpoint.source.problems], _MOST_PROBLEMS, " (see --json)"
        )
        ending = [bad_news(len(checkpoint.source.problems), "problem"), *listed]
    room = max(_SCREEN - len(lines) - len(ending) - 1, _LEAST_TENSOR_LINES)
    return [*lines, *shortened(table(rows), room, " (--include or --json shows them)"), "", *ending]


def facts(overview: Overview) -> list[tuple[str, str]]:
    checkpoint = overview.checkpoint
    naming = f", in the {overview.naming} naming" if overview.naming else ""
    ranks = f" on {checkpoint.source.ranks:,} ranks" if checkpoint.source.ranks > 1 else ""
    basis = "recorded" if overview.is_layout_recorded else "inferred from the cuts"
    layout = overview.layout.replace("one rank", "whole tensors") if ranks else overview.layout
    rows = [
        ("format", checkpoint.source.format + (f" ({overview.writer})" if overview.writer else "")),
        ("step", None if overview.step is None else f"{overview.step:,}"),
        ("model", overview.architecture and overview.architecture + naming),
        ("layout", f"{layout}{ranks} ({basis})"),
        ("files", _balance(checkpoint)),
        *(row for kind in Kind if (row := _totals(checkpoint, kind))),
    ]
    return [(title, text) for title, text in rows if text]


def _balance(checkpoint: Checkpoint) -> str:
    sizes = checkpoint.source.files
    text = f"{len(sizes):,}, with {format_size(sum(sizes.values()))}"
    data = sorted(size for name, size in sizes.items() if not _INDEX.fullmatch(name))
    if len(data) < 2 or not sum(data):
        return text
    spread = f"{format_size(data[0])} to {format_size(data[-1])} each"
    return f"{text}; {spread}, the largest {data[-1] * len(data) / sum(data):.2f} x the mean"


def _totals(checkpoint: Checkpoint, kind: Kind) -> tuple[str, str] | None:
    entries = checkpoint.of_kind(kind)
    if not entries:
        return None
    tensors = [entry.tensor for entry in entries if entry.is_tensor]
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype.name] += tensor.nbytes
    parts = [counted(len(tensors), "tensor")] if tensors else []
    if kind is Kind.WEIGHT:
        parts.append(counted(sum(tensor.box.volume for tensor in tensors), "parameter"))
    parts += [f"{format_size(size)} {dtype}" for dtype, size in sizes.most_common()]
    if len(tensors) < len(entries):
        parts.append(counted(len(entries) - len(tensors), "value"))
    if kind is Kind.OPTIMIZER:
        parts[-1] += f" ({', '.join(sorted({str(entry.slot) for entry in entries})[:8])})"
    return _TITLES[kind], ", ".join(parts)


def _details(entry: Entry) -> tuple[str, str, str]:
    return entry.tensor.dtype.name, str(list(entry.tensor.shape)), _cut(entry)


def _cut(entry: Entry) -> str:
    if isinstance(entry.tensor, Damaged):
        return "cannot be read"
    tensor = entry.tensor
    if (
        isinstance(tensor, Mosaic)
        and len(tensor.parts) == len(entry.shards)
        and not entry.shards[0].flat
    ):
        return _cut_of(tensor.index)
    shards = [s for s in entry.shards if not s.replica and 0 not in s.box.shape]
    if len(shards) > 1 and any(shard.flat is not None for shard in shards):
        return f"{len(shards)} flat ranges"
    return _cut_of(box_index(tuple(shard.box for shard in shards))) if entry.shards else ""


@job_cache(maxsize=1024)
def _cut_of(index: BoxIndex) -> str:
    starts = zip(*(box.offset for box in index.boxes if box.volume), strict=True)
    cuts = [len(set(along)) for along in starts]
    return ", ".join(f"axis {axis} in {n}" for axis, n in enumerate(cuts) if n > 1) or "whole"


def stream_json(overview: StreamOverview) -> dict[str, Any]:
    versions = [
        {
            "version": version.number,
            "encoding": version.encoding or "full",
            "checksum_format": version.encoding and version.checksum_format,
            "bytes": version.size,
            "tensors": sorted(version.patches),
        }
        for version in overview.versions
    ]
    about = {"format": "disk-delta", "path": overview.folder, "problems": overview.problems}
    return {**about, "tensors": {}, "versions": versions}


def stream_lines(overview: StreamOverview) -> list[str]:
    rows = []
    for version in overview.versions[-_SCREEN:]:
        names = [folded.pattern for folded, _ in fold((name, None) for name in version.patches)]
        changed = (
            f"{counted(len(version.patches), 'tensor')} "
            f"changed{': ' * bool(names)}{some_of(names, 1)}"
        )
        kind = f"{version.encoding}, {version.checksum_format}" if version.encoding else "full"
        rows.append(
            (
                f"version {version.number}",
                kind,
                format_size(version.size),
                changed if version.encoding else "",
            )
        )
    total = format_size(sum(version.size for version in overview.versions))
    title = (
        f"{overview.folder}: a delta stream, {counted(len(overview.versions), 'version')}, {total}"
    )
    ending = [
        bad_news(len(overview.problems), "problem"),
        *(f"  {p}" for p in overview.problems),
    ]
    return [title, *table(rows), *(ending if overview.problems else ())]
