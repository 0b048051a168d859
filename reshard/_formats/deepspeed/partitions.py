"""ZeRO's flat partitions, which ignore the borders of tensors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Tensor
from reshard._core.box import Shape, is_shape
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._core.graph import Damaged, Node
from reshard._core.optimizer import STEP
from reshard._core.shards import Shard
from reshard._core.spans import Window
from reshard._formats.common.scalars import plain
from reshard._formats.deepspeed.model_states import (
    SCALER_KEYS,
    Gathered,
    ModelStates,
    flat_shard,
    piece_of,
    saved_dict,
    table,
)

OPTIM_STATES = r"(bf16_|fp16_)?zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt"
_MASTER = ""
_LOCAL_EXPERT = re.compile(r"(.*\.deepspeed_experts\.)([0-9]{1,9})(\..*)")


class _Rank(NamedTuple):
    file: str
    saved: Mapping[str, Any]
    flats: Sequence[Mapping[str, Any]]
    """For each flat group: its slots, and its masters under `_MASTER`."""
    param_groups: Any


class _Layout(NamedTuple):
    """One flat group, as the ranks in `holders` share it."""

    number: int
    shapes: Mapping[str, Shape]
    holders: Sequence[int]


def gather_partitions(states: ModelStates) -> Gathered:
    source_files = states.source_files
    found = source_files.source.matching(OPTIM_STATES)
    prefixes = sorted({name.partition("zero_")[0] for name in found}) or [""]
    names = [
        f"{prefixes[-1]}zero_pp_rank_{r}_mp_rank_00_optim_states.pt" for r in range(states.ranks)
    ]
    for stray in sorted(set(found) - set(names))[:1]:
        source_files.damage(
            stray,
            f"{source_files.source.path(stray)} is no rank of a save by {states.ranks}. It may be "
            "left from another save: move it away.",
        )
    ranks = [source_files.parsed(name, lambda window: _rank(window, states)) for name in names]
    first = next(filter(None, ranks), None)
    if first is None:
        lost = {
            n: (Damaged(FLOAT32, shape, f"{names[0]} is lost."), ())
            for g in states.flat_groups
            for n, shape in g.items()
        }
        return Gathered(lost, {})
    step = _step(ranks, first, states)
    masters, slots = {}, {}
    members: dict[int, list[str]] = {}
    unnamed = None
    for layout in _layouts(states, first):
        members.setdefault(layout.number, []).extend(layout.shapes)
        own = first.flats[layout.number]
        for slot, flat in own.items():
            if not isinstance(flat, Tensor) or slot == STEP or not flat.node.shape:
                continue
            if not _is_elementwise(flat.node, own[_MASTER].node, len(layout.holders)):
                unnamed = (
                    f"The {slot} in {source_files.source.folder} is {flat.node.dtype} "
                    f"{list(flat.node.shape)} for a flat partition, so it has no element for each "
                    f"weight. {WEIGHTS_ALONE}"
                )
                continue
            for name, shards in _shards(layout, slot, ranks, states, first):
                label = f"{name}.{slot}".rstrip(".")
                whole = _whole(label, flat.node, layout.shapes[name], shards, states), shards
                if slot == _MASTER:
                    masters[name] = whole
                else:
                    slots[name, slot] = whole
    groups = [
        (
            group,
            [
                n
                for number in group.get("params", [at])
                if type(number) is int
                for n in members.get(number, ())
            ],
        )
        for at, group in enumerate(
            map(table, first.param_groups if isinstance(first.param_groups, list) else ())
        )
        if isinstance(group.get("params", []), list)
    ]
    scaler = {key: first.saved[key] for key in SCALER_KEYS if key in first.saved}
    return Gathered(masters, {} if unnamed else slots, step, groups, scaler, unnamed)


def _rank(window: Window, states: ModelStates) -> _Rank:
    path, saved = window.span.file, table(saved_dict(window).get("optimizer_state_dict"))
    if saved.get("ds_zero_partition_groups"):
        raise CheckpointError(f"{path} was saved with AutoEP, which reshard does not read.")
    masters = saved.get(
        "fp32_flat_groups" if states.is_partitioned else "single_partition_of_fp32_groups"
    )
    inner = saved.get("optimizer_state_dict" if states.is_partitioned else "base_optimizer_state")
    if not (
        isinstance(masters, list)
        and len(masters) == len(states.flat_groups)
        and all(isinstance(flat, Tensor) and len(flat.node.shape) == 1 for flat in masters)
    ):
        raise CheckpointError(
            f"{path} lacks the {len(states.flat_groups)} flat groups that {states.file} lists. "
            "The two may come from different saves."
        )
    state: Any
    if isinstance(inner, list):  # With elastic_checkpoint.
        state, param_groups = dict(enumerate(inner)), saved.get("param_groups")
    else:
        state, param_groups = table(inner).get("state"), table(inner).get("param_groups")
    state = state if isinstance(state, dict) else {}
    flats = [{**table(state.get(number)), _MASTER: flat} for number, flat in enumerate(masters)]
    return _Rank(path.rpartition("/")[2], saved, flats, param_groups)


def _step(ranks: Sequence[_Rank | None], first: _Rank, states: ModelStates) -> Any:
    def step_of(rank: _Rank) -> Any:
        groups = rank.param_groups if isinstance(rank.param_groups, list) else []
        found = (own[STEP] for own in (*rank.flats, *map(table, groups)) if STEP in own)
        return plain(next(found, None), states.source_files.source.reader)

    step = step_of(first)
    for rank in filter(None, ranks):
        if (own := step_of(rank)) != step and {type(own), type(step)} <= {int, float}:
            states.source_files.mixed_saves(rank.file, int(own), first.file, int(step))
    if step is None and type(taken := states.root.get("global_steps")) is int:
        skipped = states.root.get("skipped_steps")
        return taken - (skipped if type(skipped) is int else 0)
    return step


def _layouts(states: ModelStates, first: _Rank) -> Iterator[_Layout]:
    """A group of experts is shared only by the ranks that have those experts."""
    counts = first.saved.get("partition_count", states.ranks)
    for number, shapes in enumerate(states.flat_groups):
        count = counts[number] if isinstance(counts, list) and number < len(counts) else counts
        experts = [_LOCAL_EXPERT.fullmatch(name) for name in shapes]
        if count == states.ranks:
            yield _Layout(number, shapes, range(states.ranks))
            continue
        if type(count) is not int or count < 1 or states.ranks % count or not all(experts):
            raise CheckpointError(
                f"{first.file} has {count!r:.40} partitions, but {states.path} has {states.ranks} "
                "ranks. They come from different saves, or from MiCS, which reshard does not read."
            )
        blocks, local = states.ranks // count, _local_experts(states)
        is_expert_major = table(states.root.get("ds_config")).get(
            "use_data_before_expert_parallelism"
        )
        for block in range(blocks):
            named = {
                f"{found[1]}{block * local[found[1]] + int(found[2])}{found[3]}": shapes[found[0]]
                for found in filter(None, experts)
            }
            together = range(block * count, (block + 1) * count)
            yield _Layout(
                number, named, together if is_expert_major else range(block, states.ranks, blocks)
            )


def _local_experts(states: ModelStates) -> dict[str, int]:
    counts: dict[str, int] = {}
    for found in filter(
        None, (_LOCAL_EXPERT.fullmatch(n) for group in states.flat_groups for n in group)
    ):
        counts[found[1]] = max(counts.get(found[1], 0), int(found[2]) + 1)
    return counts


def _is_elementwise(flat: Node, master: Node, ranks: int) -> bool:
    """Moments keep the padding that masters lose."""
    is_float = "float" in flat.dtype.name and flat.dtype.itemsize > 1
    return is_float and len(flat.shape) == 1 and 0 <= flat.shape[0] - master.shape[0] <= 2 * ranks


def _shards(
    layout: _Layout, slot: str, ranks: Sequence[_Rank | None], states: ModelStates, first: _Rank
) -> Iterator[tuple[str, list[Shard]]]:
    count, sizes = len(layout.holders), [prod(shape) for shape in layout.shapes.values()]
    gaps = _gaps(first, layout)
    if states.is_partitioned:
        length = sum(-(-size // count) for size in sizes)
    else:
        length = 2 * -(-(sum(sizes) + sum(gaps)) // (2 * count))
    end_of_data = sum(sizes) + sum(gaps[:-1])
    flats = {}
    for part, number in enumerate(layout.holders):
        rank = ranks[number]
        flat = rank and rank.flats[layout.number].get(slot)
        if rank is None:
            continue
        least = (
            length if states.is_partitioned else min(max(end_of_data - part * length, 0), length)
        )
        if (
            isinstance(flat, Tensor)
            and len(flat.node.shape) == 1
            and least <= flat.node.shape[0] <= length
        ):
            flats[part] = rank.file, number, flat.node
        else:
            states.source_files.damage(
                rank.file,
                f"{states.source_files.source.path(rank.file)} lacks the partition of {length:,} "
                f"elements that {states.file} implies. They may come from different saves.",
            )
    start = 0
    for (name, shape), size, gap in zip(layout.shapes.items(), sizes, gaps, strict=True):
        if states.is_partitioned:
            runs = [(part, start, piece_of(size, count, part)) for part in range(count)]
            start += -(-size // count)
        else:
            parts = range(start // length, -(-(start + size) // length)) if size else ()
            runs = [
                (
                    p,
                    max(start - p * length, 0),
                    range(max(p * length - start, 0), min((p + 1) * length - start, size)),
                )
                for p in parts
            ]
            start += size + gap
        yield (
            name,
            [
                flat_shard(shape, *flats[part], at, run)
                for part, at, run in runs
                if run and part in flats
            ],
        )


def _gaps(first: _Rank, layout: _Layout) -> list[int]:
    """After each parameter, with `parameter_alignment`."""
    listed = first.saved.get("param_alignment_paddings")
    gaps = (
        listed[layout.number] if isinstance(listed, list) and layout.number < len(listed) else None
    )
    if not gaps:
        return [0] * len(layout.shapes)
    if (
        not isinstance(gaps, list)
        or len(gaps) != len(layout.shapes)
        or not all(is_shape([gap]) for gap in gaps)
    ):
        raise CheckpointError(f"{first.file} is damaged: its paddings do not fit its parameters.")
    return gaps


def _whole(
    name: str, flat: Node, shape: Shape, shards: Sequence[Shard], states: ModelStates
) -> Node:
    """A file's damage is reported once, with the tensors that it costs."""
    if sum(len(shard.flat or ()) for shard in shards) == prod(shape):
        return states.source_files.tensor(name, flat.dtype, shape, shards)
    return states.source_files.cost(name, flat.dtype, shape)
