"""`reshard inspect`: a summary for people, and everything as JSON."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from reshard._core.checkpoint import Checkpoint, Entry, Kind, dotted
from reshard._core.deferring import Regex
from reshard._core.errors import some_of
from reshard._core.graph import Damaged, Mosaic
from reshard._core.job_caches import job_cache
from reshard._core.shards import LazyShards, Shard
from reshard._core.sizes import format_size
from reshard._core.tiling import BoxIndex, box_index
from reshard._formats.common.tensor_groups import TensorGroup, listed_groups
from reshard._layout.mesh import Mesh
from reshard._pipeline.group_advice import option_for
from reshard._pipeline.steps import notes_of
from reshard._report.folding import fold, fold_names
from reshard._report.tables import count_of, problem_lines, shorten, table
from reshard._storage import stores
from reshard._verify.inspection import Overview, StreamOverview

_SCREEN, _LEAST_TENSOR_LINES, _MOST_PROBLEMS = 40, 12, 12
_MOST_GROUPS, _MOST_EXCLUDED = 12, 3
_INDEX = Regex(r".*(\.metadata|\.json|common\.pt)")
_TITLES = {Kind.WEIGHT: "weights", Kind.OPTIMIZER: "optimizer", Kind.OTHER: "other"}


def checkpoint_json(overview: Overview) -> dict[str, Any]:
    checkpoint = overview.checkpoint
    return {
        "format": checkpoint.source.format,
        "path": checkpoint.folder,
        "config": checkpoint.config and checkpoint.config.path,
        "writer": checkpoint.source.writer,
        "step": overview.step,
        "architecture": overview.architecture,
        "naming": overview.naming,
        "layout": overview.layout,
        "layout_recorded": checkpoint.source.layout is not None,
        "ranks": checkpoint.source.ranks,
        "files": dict(checkpoint.source.files),
        "problems": list(map(str, checkpoint.source.problems)),
        "warnings": (*stores.warnings(), *checkpoint.log.warnings),
        "groups": [_group_json(group, overview.opened) for group in listed_groups(overview.opened)],
        "tensors": {entry.name: _tensor_json(entry) for entry in checkpoint.tensors()},
        "values": [entry.name for entry in checkpoint.entries.values() if not entry.is_tensor],
    }


def _group_json(group: TensorGroup, opened: Checkpoint) -> dict[str, Any]:
    return {
        "name": _name_of(group, opened),
        "include": group.glob if group.steps else None,
        "tensors": len(group.members),
        "parameters": sum(entry.tensor.box.volume for entry in group.members.values()),
        "is_merged_by_default": group.is_among_weights,
    }


def _group_lines(opened: Checkpoint) -> list[str]:
    """List the groups, unless the model is the only one."""
    groups = listed_groups(opened)
    if not any(group.steps for group in groups):
        return []
    rows = []
    for group in groups:
        volume = sum(entry.tensor.box.volume for entry in group.members.values())
        size = f"{count_of(len(group.members), 'tensor')}, {count_of(volume, 'parameter')}"
        rows.append((_name_of(group, opened), size, _way_to(group, groups)))
    return ["Groups:", *shorten(table(rows), _MOST_GROUPS, " (see --json)"), ""]


def _name_of(group: TensorGroup, opened: Checkpoint) -> str:
    return group.name or dotted(opened.nesting.weights) or "(top level)"


def _way_to(group: TensorGroup, groups: Sequence[TensorGroup]) -> str:
    if group.steps:
        return option_for(group)
    among = sorted({own.wrapper_glob for own in groups if own.steps and own.is_among_weights})
    if len(among) > _MOST_EXCLUDED:
        return "--exclude the others"
    return " ".join(f"--exclude {shlex.quote(glob)}" for glob in among) or "the default"


def _tensor_json(entry: Entry) -> dict[str, Any]:
    return {
        "kind": entry.kind,
        "shape": entry.tensor.shape,
        "dtype": entry.tensor.dtype.name,
        "shards": list(map(_shard_json, entry.shards)),
    }


def _shard_json(shard: Shard) -> dict[str, Any]:
    offset, shape = shard.box
    fields: dict[str, Any] = {"file": shard.file, "offset": offset, "shape": shape}
    if shard.flat is not None:
        fields["flat_range"] = shard.flat.start, shard.flat.stop
    if shard.replica:
        fields["replica"] = True
    return fields


def checkpoint_lines(overview: Overview) -> list[str]:
    checkpoint = overview.checkpoint
    shown = checkpoint.of_kind(Kind.WEIGHT) or checkpoint.tensors()
    folds = fold((entry.name, _details(entry)) for entry in shown)
    rows = [(folded.pattern, *details) for folded, details in folds]
    lines = [*notes_of(checkpoint), checkpoint.folder, *table(facts(overview)), ""]
    lines += _group_lines(overview.opened)
    ending = ["No problems found."]
    if checkpoint.source.problems:
        title, *listed = problem_lines(checkpoint.source.problems)
        ending = [title, *shorten(listed, _MOST_PROBLEMS, " (see --json)")]
    elif overview.next_command:
        ending.append(f"Next: {overview.next_command}")
    room = max(_SCREEN - len(lines) - len(ending) - 1, _LEAST_TENSOR_LINES)
    return [*lines, *shorten(table(rows), room, " (--include or --json shows them)"), "", *ending]


def facts(overview: Overview) -> list[tuple[str, str]]:
    checkpoint, writer = overview.checkpoint, overview.checkpoint.source.writer
    naming = f", in the {overview.naming} naming" if overview.naming else ""
    ranks = f" on {checkpoint.source.ranks:,} ranks" if checkpoint.source.ranks > 1 else ""
    basis = "inferred from the cuts" if checkpoint.source.layout is None else "recorded"
    layout = "whole tensors" if ranks and overview.layout == Mesh().sizes else overview.layout
    rows = [
        ("format", checkpoint.source.format + (f" ({writer})" if writer else "")),
        ("step", None if overview.step is None else f"{overview.step:,}"),
        ("model", overview.architecture and overview.architecture + naming),
        ("layout", f"{layout}{ranks} ({basis})"),
        ("files", _balance(checkpoint)),
        *((title, _totals(checkpoint, kind)) for kind, title in _TITLES.items()),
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


def _totals(checkpoint: Checkpoint, kind: Kind) -> str | None:
    entries = checkpoint.of_kind(kind)
    if not entries:
        return None
    tensors = [entry.tensor for entry in entries if entry.is_tensor]
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype.name] += tensor.nbytes
    parts = [count_of(len(tensors), "tensor")] if tensors else []
    if kind is Kind.WEIGHT:
        parts.append(count_of(sum(tensor.box.volume for tensor in tensors), "parameter"))
    parts += [f"{format_size(size)} {dtype}" for dtype, size in sizes.most_common()]
    if len(tensors) < len(entries):
        parts.append(count_of(len(entries) - len(tensors), "value"))
    if kind is Kind.OPTIMIZER:
        parts[-1] += f" ({', '.join(sorted({str(entry.slot) for entry in entries})[:8])})"
    return ", ".join(parts)


def _details(entry: Entry) -> tuple[str, str, str]:
    return entry.tensor.dtype.name, str(list(entry.tensor.shape)), _cut(entry)


def _cut(entry: Entry) -> str:
    tensor = entry.tensor
    if isinstance(tensor, Damaged):
        return "cannot be read"
    is_boxed = isinstance(entry.shards, LazyShards) or (entry.shards and not entry.shards[0].flat)
    if is_boxed and isinstance(tensor, Mosaic) and len(tensor.parts) == len(entry.shards):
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
        kind, changed = "full", ""
        if version.encoding:
            kind = f"{version.encoding}, {version.checksum_format}"
            changed = f"{count_of(len(version.patches), 'tensor')} changed"
            if version.patches:
                changed += f": {some_of(fold_names(version.patches), 1)}"
        rows.append((f"version {version.number}", kind, format_size(version.size), changed))
    versions = count_of(len(overview.versions), "version")
    total = format_size(sum(version.size for version in overview.versions))
    title = f"{overview.folder}: a delta stream, {versions}, {total}"
    return [title, *table(rows), *problem_lines(overview.problems)]
