"""From the model-parallel ranks of a save to one checkpoint, for both formats."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting, Place, Tree
from reshard._core.graph import Node
from reshard._core.optimizer import STEP, Group, OptimizerInfo
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.common.scalars import is_step, plain
from reshard._formats.common.trees import value_entry
from reshard._formats.deepspeed.model_ranks import ModelRanks
from reshard._formats.deepspeed.model_states import Gathered, Origin, Slicing, rank_states
from reshard._formats.deepspeed.pipeline_names import is_pipeline
from reshard._formats.deepspeed.stages import WEIGHT, TensorRank, Tensors
from reshard._formats.deepspeed.values import as_dict
from reshard._layout.mesh import Mesh
from reshard._storage.reader import Reader

_SHAPE_KEYS = ("param_shapes", "frozen_param_shapes", "shared_params", "num_experts")
_STRUCTURE = ("module", "buffer_names", "optimizer", "frozen_param_fragments", *_SHAPE_KEYS)
"""The keys that describe tensors. The others are the run's own values."""
_SCALER_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")


class Whole(NamedTuple):
    """The whole tensors of a save, under their stored names."""

    tensors: Tensors
    gathered: Sequence[Gathered]
    """That of each stage, for its step and groups."""
    slicings: Mapping[Node, Slicing] = {}
    warnings: Sequence[str] = ()
    keyless: Sequence[str] = ()


def join_slices_of(held: Sequence[TensorRank], ranks: ModelRanks) -> Whole:
    gathered = [own for rank in held for own in rank.gathered]
    warnings = list(dict.fromkeys(warning for rank in held for warning in rank.warnings))
    if ranks.tp == 1:
        return Whole(held[0].tensors, gathered, {}, warnings, held[0].keyless)
    from reshard._formats.deepspeed.tensor_ranks import join_tensor_ranks  # Few jobs need it.

    joined = join_tensor_ranks([rank.tensors for rank in held], ranks)
    return Whole(
        joined.tensors, gathered, joined.slicings, [*warnings, *joined.warnings], held[0].keyless
    )


def make_checkpoint(whole: Whole, ranks: ModelRanks, is_universal: bool) -> Checkpoint:
    first, reader = ranks.first, ranks.first.source.reader
    unnamed = next((own.unnamed for own in whole.gathered if own.unnamed), None)
    step = _step(whole.gathered, ranks)
    entries = list(_entries(whole.tensors, ranks, unnamed))
    entries += _value_entries(ranks, step, {entry.name for entry in entries})
    groups, warnings = _join_groups(whole.gathered, reader)
    saved, version = whole.gathered[0].saved, first.root.get("ds_version")
    scaler = {key: saved[key] for key in _SCALER_KEYS if key in saved}
    ep = max(own.ep for own in whole.gathered)
    mesh = Mesh() if is_universal else Mesh(tp=ranks.tp, pp=ranks.pp, ep=ep, fsdp=first.ranks)
    stage = _stage(ranks, is_universal)
    hidden = {STEP: first.root[STEP]} if STEP in first.root else {}
    origin = Origin(
        OptimizerInfo(step, groups), scaler, stage, mesh, whole.slicings, hidden, whole.keyless
    )
    checkpoint = first.source_files.checkpoint(
        entries,
        Nesting(flat_optimizer=""),
        ranks=mesh.fsdp * mesh.pp * mesh.tp,
        writer=f"DeepSpeed {version:.30}" if type(version) is str else None,
        layout=None if is_universal else _layout(ranks, mesh),
        is_in_model_order=_lists_all(entries, ranks),
        why_unnamed=unnamed,
        native=origin._replace(is_pipeline=ranks.has_layer_files or ranks.pp > 1),
    )
    buffers = {strip_wrappers(name) for own in filter(None, ranks.states) for name in own.buffers}
    is_numbered = is_pipeline(checkpoint.weight_shapes())
    checkpoint = checkpoint.with_model(buffers=buffers, has_numbered_layers=is_numbered)
    return checkpoint if checkpoint.source.problems else checkpoint.warn(*whole.warnings, *warnings)


def _entries(tensors: Tensors, ranks: ModelRanks, unnamed: str | None) -> Iterator[Entry]:
    weights = {name: slots[WEIGHT] for name, slots in tensors.items()}
    weights |= {n: weights[first] for n, first in ranks.first.aliases.items() if first in weights}
    listed = ranks.first.module if ranks.pp == 1 else ()
    for name in dict.fromkeys(name for name in (*listed, *weights) if name in weights):
        yield Entry(strip_wrappers(name), Kind.WEIGHT, *weights[name], Place(name, (name,)))
    if unnamed:
        yield Entry("optimizer", Kind.OPTIMIZER, Tree(None))
        return
    for name, slots in tensors.items():
        own = strip_wrappers(name)
        for slot in (slot for slot in slots if slot != WEIGHT):
            yield Entry(f"{own}.{slot}", Kind.OPTIMIZER, *slots[slot], None, own, slot)


def _value_entries(ranks: ModelRanks, step: int | None, taken: Collection[str]) -> list[Entry]:
    """Take each of the run's own values from the first rank that has it."""
    values: dict[str, Any] = {}
    for states in filter(None, ranks.states):
        own = as_dict(states.root)
        values |= {key: own[key] for key in own if key not in _STRUCTURE and key not in values}
    if step is not None:
        values[STEP] = step
    return [value_entry((key,), value) for key, value in values.items() if key not in taken]


def _step(gathered: Sequence[Gathered], ranks: ModelRanks) -> int | None:
    reader = ranks.first.source.reader
    steps = [(own, plain(own.step, reader)) for own in gathered]
    counts = [(own, int(step)) for own, step in steps if is_step(step)]
    for own, count in counts:
        if count != counts[0][1] and own.file:
            ranks.first.source_files.mixed_saves(own.file, count, counts[0][0].file, counts[0][1])
    return counts[0][1] if counts else None


def _join_groups(
    gathered: Iterable[Gathered], reader: Reader
) -> tuple[tuple[Group, ...], list[str]]:
    """Join the groups that have the same place and settings on several stages."""
    settings: list[dict[str, Any]] = []
    members: list[dict[str, None]] = []
    is_moved = False
    for stage in gathered:
        taken = set()
        for position, (saved, names) in enumerate(stage.groups):
            own = _settings(saved, reader)
            places = (position, *range(len(settings)))
            same = (at for at in places if at not in taken and settings[at : at + 1] == [own])
            if (at := next(same, len(settings))) == len(settings):
                settings.append(own)
                members.append({})
            taken.add(at)
            members[at] |= dict.fromkeys(map(strip_wrappers, names))
            is_moved |= at != position
    warning = (
        "The stages have different optimizer groups. DeepSpeed restores the settings of groups by "
        "their position, so check those of each stage after resuming."
    )
    groups = tuple(map(Group, settings, map(tuple, members)))
    return groups, [warning] if is_moved else []


def _settings(saved: Any, reader: Reader) -> dict[str, Any]:
    settings = {k: plain(value, reader) for k, value in as_dict(saved).items() if k != "params"}
    if isinstance(settings.get("betas"), list):
        settings["betas"] = tuple(settings["betas"])
    return settings


def _lists_all(entries: Iterable[Entry], ranks: ModelRanks) -> bool:
    """Whether the first file's state dict has every weight, and so gives their order."""
    first = ranks.first
    listed = {name for name, (_, file) in first.module.items() if file == first.file}
    keys = {entry.place.key for entry in entries if entry.kind is Kind.WEIGHT and entry.place}
    return keys - first.aliases.keys() <= listed


def _stage(ranks: ModelRanks, is_universal: bool) -> int | None:
    if ranks.first.is_partitioned:
        return 3
    if is_universal:
        return None if rank_states(0) in ranks.first.source.listing else 2
    return 2 if ranks.first.flat_groups else None


def _layout(ranks: ModelRanks, mesh: Mesh) -> str:
    stage = as_dict(ranks.first.config.get("zero_optimization")).get("stage")
    sizes = [f"{axis}={size}" for axis in ("pp", "tp", "ep") if (size := getattr(mesh, axis)) > 1]
    start = [f"ZeRO stage {stage}"] if type(stage) is int else []
    return ", ".join([*start, f"dp={mesh.fsdp}", *sizes])
