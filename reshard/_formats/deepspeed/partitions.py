"""ZeRO's flat partitions, which ignore the borders of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple, TypeGuard

from reshard._containers.pickles.inert import Record, Tensor
from reshard._core.box import Shape, is_shape
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._core.graph import Damaged, Node
from reshard._core.optimizer import STEP
from reshard._core.spans import Window
from reshard._formats.common.scalars import plain
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.deepspeed.experts import EXPERT, global_names
from reshard._formats.deepspeed.files import OPTIM_STATES
from reshard._formats.deepspeed.model_states import Gathered, ModelStates, Sharded, flat_shard
from reshard._formats.deepspeed.samples import rounds_to
from reshard._formats.deepspeed.values import as_dict, as_list, load_dict, name_groups, tensors_in
from reshard._layout.flat import cut_buffer, cut_each

_MASTERS_KEY = "single_partition_of_fp32_groups"
_MASTER = ""
_EXPERT_SAMPLES = 64


class _Rank(NamedTuple):
    file: str
    saved: Mapping[str, Any]
    flats: Sequence[Mapping[str, Node]]
    """For each flat group: its slots, and its masters under `_MASTER`."""
    param_groups: Any
    step: Any


class _FlatGroup(NamedTuple):
    """The parameters that are flattened together, and the ranks that share them."""

    number: int
    shapes: Mapping[str, Shape]
    holders: Sequence[int]


def has_partitions(states: ModelStates) -> bool:
    """BF16_Optimizer has them at stage 0 too, where `optimizer` repeats the first rank's."""
    optimizer = as_dict(states.root.get("optimizer"))
    if states.flat_groups:
        return states.is_partitioned or not optimizer or _MASTERS_KEY in optimizer
    return _MASTERS_KEY in optimizer or states.source.names(OPTIM_STATES)


def gather_partitions(states: ModelStates) -> Gathered:
    files = _rank_files(states)
    ranks = [
        states.source_files.parsed(f, lambda window: _read_rank(window, states)) for f in files
    ]
    first = next(filter(None, ranks), None)
    if first is None:
        lost = f"{files[0]} is lost."
        return Gathered({n: (Damaged(FLOAT32, s, lost), ()) for n, s in states.trained.items()}, {})
    shapes = states.flat_groups or _mapped_groups(ranks, first, states)
    is_data_first = bool(states.config.get("use_data_before_expert_parallelism"))
    if not states.config and states.root.get("num_experts"):
        # A config that was given as a path is saved as that path, so only values show the order.
        is_data_first = not _fits_usual_order(shapes, ranks, first, states)
    gathered = _gather(list(_flat_groups(shapes, is_data_first, states, first)), ranks, states)
    return gathered._replace(is_flat=not states.flat_groups)


def _gather(
    flat_groups: Sequence[_FlatGroup], ranks: Sequence[_Rank | None], states: ModelStates
) -> Gathered:
    first = next(filter(None, ranks))
    step, unnamed = _agree_on_step(ranks, first, states), None
    masters, slots = {}, {}
    members: dict[int, list[str]] = {}
    for group in flat_groups:
        members.setdefault(group.number, []).extend(group.shapes)
        flats = first.flats[group.number]
        for slot, flat in flats.items():
            if not _is_elementwise(flat, flats[_MASTER], len(group.holders)):
                unnamed = (
                    f"The {slot} in {states.source.folder} is {flat.dtype} {list(flat.shape)} for "
                    f"a flat partition, so it has no element for each weight. {WEIGHTS_ALONE}"
                )
                continue
            for name, tensor in _join(group, slot, ranks, first, states):
                if slot == _MASTER:
                    masters[name] = tensor
                else:
                    slots[name, slot] = tensor
    groups = list(name_groups(first.param_groups, members))
    ep = max((states.ranks // len(group.holders) for group in flat_groups), default=1)
    return Gathered(masters, slots, step, groups, first.saved, unnamed, ep=ep, file=first.file)


def _fits_usual_order(
    shapes: Sequence[Mapping[str, Shape]],
    ranks: Sequence[_Rank | None],
    first: _Rank,
    states: ModelStates,
) -> bool:
    """Whether the experts' masters would round to the weights in the experts' own files."""
    trial = copy(states)
    trial.source_files = SourceFiles(states.source)
    masters = _gather(list(_flat_groups(shapes, False, trial, first)), ranks, trial).masters
    names = [name for name in masters if EXPERT.fullmatch(name) and name in states.module]
    pairs = ((masters[name][0], states.module[name][0]) for name in names[-_EXPERT_SAMPLES:])
    are_true = (rounds_to(*pair, states.source.reader) for pair in pairs)
    return not trial.source_files.is_damaged and all(are_true)


def _mapped_groups(
    ranks: Sequence[_Rank | None], first: _Rank, states: ModelStates
) -> list[dict[str, Shape]]:
    """Give each parameter's length, for BF16_Optimizer at stage 0, which saves no shapes."""
    if None in ranks:
        return []
    groups: list[dict[str, Shape]] = []
    for number in range(len(first.flats)):
        lengths: dict[str, int] = {}
        for rank in filter(None, ranks):
            for name, length in _fragments(rank, number, states):
                lengths[name] = lengths.get(name, 0) + length
        copies = max(states.ranks // _partition_count(number, states, first), 1)
        groups.append({name: (length // copies,) for name, length in lengths.items()})
    return groups


def _fragments(rank: _Rank, number: int, states: ModelStates) -> Iterator[tuple[str, int]]:
    """Yield the parameters in a rank's partition, in order, each with its elements there."""
    listed, end = as_list(rank.saved.get("param_slice_mappings")), 0
    if len(listed) != len(rank.flats) or number >= len(listed):
        raise CheckpointError(
            f"Neither {states.path} nor {rank.file} says which parameters the flat groups hold."
        )
    for name, address in as_dict(listed[number]).items():
        fields = address.fields if isinstance(address, Record) else {}
        if fields.get("start") != end or not is_shape([fields.get("numel")]):
            raise CheckpointError(
                f"{states.source.path(rank.file)} is damaged: {name} does not start where the "
                "parameter before it ends."
            )
        end += fields["numel"]
        yield name, fields["numel"]


def _rank_files(states: ModelStates) -> list[str]:
    """Name each rank's file, and report any file that is no rank's."""
    every, end = (
        states.source.matching(OPTIM_STATES),
        f"_mp_rank_{states.model_rank:02d}_optim_states.pt",
    )
    found = [name for name in every if name.endswith(end)]
    usual = "bf16_" if as_dict(states.config.get("bf16")).get("enabled") is True else ""
    prefix = max((name.partition("zero_")[0] for name in every), default=usual)
    names = [f"{prefix}zero_pp_rank_{rank}{end}" for rank in range(states.ranks)]
    if stray := min(set(found) - set(names), default=None):
        states.source_files.damage(
            stray,
            f"{states.source.path(stray)} is no rank of a save by {states.ranks}. It may be "
            "left from another save: move it away.",
        )
    return names


def _read_rank(window: Window, states: ModelStates) -> _Rank:
    path, saved = window.span.file, as_dict(load_dict(window).get("optimizer_state_dict"))
    if saved.get("ds_zero_partition_groups"):
        raise CheckpointError(f"{path} was saved with AutoEP, which reshard does not read.")
    if states.is_partitioned:
        masters, inner = saved.get("fp32_flat_groups"), saved.get("optimizer_state_dict")
    else:
        masters = saved.get(_MASTERS_KEY)
        inner = saved.get("base_optimizer_state")
    if not _are_flat(masters) or len(states.flat_groups) not in (0, len(masters)):
        raise CheckpointError(
            f"{path} lacks the {len(states.flat_groups)} flat groups that {states.file} lists. "
            "The two may come from different saves."
        )
    if isinstance(inner, list):  # With elastic_checkpoint.
        inner = {"state": dict(enumerate(inner)), "param_groups": saved.get("param_groups")}
    state, param_groups = as_dict(inner).get("state"), as_dict(inner).get("param_groups")
    held = [state.get(n) for n in range(len(masters))] if isinstance(state, dict) else []
    flats = [{**_flat_slots(own), _MASTER: flat.node} for own, flat in zip_longest(held, masters)]
    steps = (own[STEP] for own in map(as_dict, held + as_list(param_groups)) if STEP in own)
    return _Rank(path.rpartition("/")[2], saved, flats, param_groups, next(steps, None))


def _are_flat(value: Any) -> TypeGuard[list[Tensor]]:
    return isinstance(value, list) and all(
        isinstance(flat, Tensor) and len(flat.node.shape) == 1 for flat in value
    )


def _flat_slots(state: Any) -> dict[str, Node]:
    return {slot: flat for slot, flat in tensors_in(state).items() if slot != STEP and flat.shape}


def _agree_on_step(ranks: Sequence[_Rank | None], first: _Rank, states: ModelStates) -> Any:
    step = plain(first.step, states.source.reader)
    for rank in filter(None, ranks):
        own = plain(rank.step, states.source.reader)
        if own != step and {type(own), type(step)} <= {int, float}:
            states.source_files.mixed_saves(rank.file, int(own), first.file, int(step))
    if step is None and type(taken := states.root.get("global_steps")) is int:
        skipped = states.root.get("skipped_steps")
        return taken - (skipped if type(skipped) is int else 0)
    return step


def _flat_groups(
    listed: Sequence[Mapping[str, Shape]], is_data_first: bool, states: ModelStates, first: _Rank
) -> Iterator[_FlatGroup]:
    """Yield each group, and one of experts once for each block of them that some ranks share."""
    trained = [name for shapes in listed for name in shapes]
    for number, shapes in enumerate(listed):
        count = _partition_count(number, states, first)
        if count == states.ranks:
            yield _FlatGroup(number, shapes, range(states.ranks))
            continue
        if not all(map(EXPERT.fullmatch, shapes)):
            raise _other_count(count, states, first)
        blocks = states.ranks // count
        for block in range(blocks):
            names = global_names(trained, block)
            holders = range(block, states.ranks, blocks)
            if is_data_first:
                holders = range(block * count, (block + 1) * count)
            yield _FlatGroup(number, {names[n]: shape for n, shape in shapes.items()}, holders)


def _partition_count(number: int, states: ModelStates, first: _Rank) -> int:
    counts = first.saved.get("partition_count", states.ranks)
    count = counts[number] if number < len(as_list(counts)) else counts
    if type(count) is not int or count < 1 or states.ranks % count:
        raise _other_count(count, states, first)
    return count


def _other_count(count: Any, states: ModelStates, first: _Rank) -> CheckpointError:
    return CheckpointError(
        f"{first.file} has {count!r:.40} partitions, but {states.path} has {states.ranks} "
        "ranks. They come from different saves, or from MiCS, which reshard does not read."
    )


def _is_elementwise(flat: Node, master: Node, ranks: int) -> bool:
    """Whether `flat` has a float for each master. Moments keep the padding that masters lose."""
    is_float = "float" in flat.dtype.name and flat.dtype.itemsize > 1
    return is_float and len(flat.shape) == 1 and 0 <= flat.shape[0] - master.shape[0] <= 2 * ranks


def _join(
    group: _FlatGroup, slot: str, ranks: Sequence[_Rank | None], first: _Rank, states: ModelStates
) -> Iterator[tuple[str, Sharded]]:
    """Put together one slot of each parameter in `group`, from the partitions of its holders."""
    source_files, dtype = states.source_files, first.flats[group.number][slot].dtype
    count, sizes = len(group.holders), [prod(shape) for shape in group.shapes.values()]
    gaps = _gaps(first, group)
    if states.is_partitioned:
        length, pieces = cut_each(sizes, count)
        stored = length * count
    else:
        length, pieces = cut_buffer(sizes, gaps, count, multiple=2)
        stored = sum(sizes) + sum(gaps[:-1])  # The padding at the end may be left out.
    flats = {}
    for part, number in enumerate(group.holders):
        if (rank := ranks[number]) is None:
            continue
        flat = rank.flats[group.number].get(slot) if group.number < len(rank.flats) else None
        least = min(stored - part * length, length)
        if flat and len(flat.shape) == 1 and least <= flat.shape[0] <= length:
            flats[part] = rank.file, number, flat
        else:
            source_files.damage(
                rank.file,
                f"{states.source.path(rank.file)} lacks the partition of {length:,} "
                f"elements that {states.file} implies. They may come from different saves.",
            )
    for (name, shape), own in zip(group.shapes.items(), pieces, strict=True):
        key = f"{name}.{slot}".rstrip(".")
        shards = [
            flat_shard(shape, *flats[part], at, run) for part, at, run in own if part in flats
        ]
        if len(shards) == len(own):
            yield name, (source_files.tensor(key, dtype, shape, shards), shards)
        else:  # A file's damage is reported once, with the tensors that it costs.
            yield name, (source_files.cost(key, dtype, shape), shards)


def _gaps(first: _Rank, group: _FlatGroup) -> list[int]:
    """Return the padding after each parameter, which `parameter_alignment` adds."""
    listed = as_list(first.saved.get("param_alignment_paddings"))
    if group.number >= len(listed) or not listed[group.number]:
        return [0] * len(group.shapes)
    gaps = as_list(listed[group.number])
    if not gaps or len(gaps) != len(group.shapes) or not all(is_shape([gap]) for gap in gaps):
        raise CheckpointError(f"{first.file} is damaged: its paddings do not fit its parameters.")
    return gaps
