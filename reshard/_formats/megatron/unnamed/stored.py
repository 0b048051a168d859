"""Reading each rank's unnamed state from the entries that the two readers list."""

from collections.abc import Iterator, Mapping
from itertools import chain, repeat
from typing import Any

from reshard._containers.pickles.inert import Tensor, global_of
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Saved
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE, FLOAT32
from reshard._core.optimizer import MASTER, STEP
from reshard._formats.common.trees import value_of
from reshard._formats.common.untrusted import dict_or_empty, list_or_empty
from reshard._formats.megatron.dist_read import only_item
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.ranks import MODEL_FILE, saving_ranks
from reshard._formats.megatron.training import (
    SHARDING_TYPE,
    groups_of,
    inner_state,
    optimizers_in,
    with_groups,
)
from reshard._formats.megatron.unnamed.flats import (
    Buffer,
    Flat,
    NumberedGroup,
    RankState,
    Slots,
    Stored,
    UnnamableError,
)
from reshard._storage.reader import Reader

_RANK_KEY = Regex(r"((?:chained_(\d{1,6})\.)?optimizer\.distributed\.dp_group_idx_(\d{1,6}))\.(.+)")
_BUCKET_KEY = Regex(r"gbuf_idx_(\d{1,6})\.dtype_(.+)\.bucket_idx_(\d{1,6})\.(\w+)")
_DTYPE = Regex(r"torch[.:](\w+)")
_DISTRIBUTED_FILE = "distrib_optim.pt"
_IS_DISTRIBUTED = "use_distributed_optimizer"
_BLOB = "param_state/shard_0_1"
_MASTERS = "fp32_from_fp16_params"


def layout_name(origin: Origin) -> str:
    """Give Megatron's name for the layout of torch_dist's optimizer state."""
    saved = origin.common.get("optimizer")
    found = saved.get(0, saved) if isinstance(saved, dict) else None
    return str(dict_or_empty(found).get(SHARDING_TYPE))


def count_dense_ranks(checkpoint: Checkpoint) -> int:
    """Count the model-parallel ranks of torch_dist's state by its keys."""
    found = filter(None, map(_RANK_KEY.fullmatch, checkpoint.entries))
    return len({key[3] for key in found if not int(key[2] or 0)})


def read_stored(checkpoint: Checkpoint, origin: Origin, reader: Reader) -> Stored:
    read = _dist_states if origin.dist else _legacy_states
    dense: dict[int, RankState] = {}
    experts: dict[int, RankState] = {}
    splits_first_chunk = False
    for number, state in read(checkpoint, origin, reader):
        _require_usable(state)
        held = experts if _is_for_experts(state.settings) else dense
        if number in held:
            splits_first_chunk = True
            state = _joined(held[number], state)
        held[number] = state
    if not dense:
        raise UnnamableError("it has no masters or moments")
    return Stored(dense, experts, splits_first_chunk)


def _is_for_experts(optimizer: Mapping[Any, Any]) -> bool:
    return any(group.get("is_expert_parallel") is True for group in groups_of(optimizer))


def _joined(first: RankState, second: RankState) -> RankState:
    if first.groups:
        raise UnnamableError(f"{first.where} has more optimizers than reshard knows of")
    return first._replace(buffers=[*first.buffers, *second.buffers])


def _require_usable(state: RankState) -> None:
    if not groups_of(state.settings):
        raise UnnamableError(f"{state.where} lacks the optimizer's groups")
    for buffer in state.buffers:
        if buffer.dtype not in map(str, CASTABLE):
            raise UnnamableError(
                "it was trained with fp8_param_gather or fp4_param_gather, whose weights are not "
                "their rounded masters, so the order cannot be proved"
            )
        for slots in buffer.buckets:
            if MASTER not in slots or slots.keys() != state.buffers[0].buckets[0].keys():
                raise UnnamableError(f"a bucket of {state.where} lacks its masters or a moment")
            if len({flat.length for flat in slots.values()}) > 1:
                raise UnnamableError(f"the slots of a bucket of {state.where} differ in length")
            if slots[MASTER].dtype != FLOAT32:
                raise UnnamableError(
                    f"use_precision_aware_optimizer stored the masters as {slots[MASTER].dtype}, "
                    "and only float32 ones can prove the order"
                )


def _dist_states(
    checkpoint: Checkpoint, origin: Origin, reader: Reader
) -> Iterator[tuple[int, RankState]]:
    if layout_name(origin) == "fully_sharded_bucket_space":
        raise UnnamableError("reshard does not read the buckets of fully_sharded_bucket_space")
    ranks: dict[tuple[int, int, str], dict[str, Entry]] = {}
    for entry in checkpoint.of_kind(Kind.OPTIMIZER):
        if not (key := _RANK_KEY.fullmatch(entry.name)):
            raise UnnamableError(f"{entry.name} is no key of Megatron's distributed optimizer")
        ranks.setdefault((int(key[2] or 0), int(key[3]), key[1]), {})[key[4]] = entry
    for (_, number, where), own in sorted(ranks.items()):
        objects = {
            name.partition("/")[0]: only_item(value_of(entry, reader))
            for name, entry in own.items()
            if not entry.is_tensor and not name.startswith("per_bucket_numel")
        }
        buffers = _bucketed(own, where)
        if (blob := own.get(_BLOB)) and isinstance(blob.content, Saved):
            file = blob.content.span.file.removeprefix(f"{checkpoint.folder}/")
            buffers = _coalesced(objects.pop("param_state"), where, file, blob.content.rank)
        if buffers:
            yield number, RankState(where, objects, buffers)


def _bucketed(entries: Mapping[str, Entry], where: str) -> list[Buffer]:
    found: dict[tuple[int, str], dict[int, dict[str, Flat]]] = {}
    for name, entry in entries.items():
        if not entry.is_tensor:
            continue
        key, tensor = _BUCKET_KEY.fullmatch(name), entry.tensor
        if key is None or len(tensor.shape) != 1:
            raise UnnamableError(f"{entry.name} is no bucket")
        buckets = found.setdefault((int(key[1]), _dtype_in(key[2])), {})
        flat = Flat(tensor.dtype, tensor.shape, entry.shards)
        buckets.setdefault(int(key[3]), {})[_slot(key[4])] = flat
    return [Buffer(dtype, _in_turn(own, where)) for (_, dtype), own in sorted(found.items())]


def _in_turn(buckets: Mapping[int, Slots], where: str) -> list[Slots]:
    if max(buckets) >= len(buckets):
        raise UnnamableError(f"{where} lacks a bucket")
    return [buckets[number] for number in range(len(buckets))]


def _coalesced(saved: Any, where: str, file: str, rank: int) -> list[Buffer]:
    if not isinstance(saved, dict) or saved.get("buckets_coalesced") is not True:
        raise UnnamableError(
            f"{where} is from before buckets_coalesced. Load and save it once with Megatron-LM"
        )
    buffers = []
    for _, by_dtype in sorted(pair for pair in saved.items() if type(pair[0]) is int):
        for dtypes, tensors in dict_or_empty(by_dtype).items():
            slots = _slots_in(tensors, file, rank)
            buffers.append(Buffer(_dtype_in(dtypes), [slots], is_coalesced=True))
    return buffers


def _dtype_in(key: Any) -> str:
    """Name the weights' dtype in a buffer's key, which has the gradients' too before 0.20."""
    first = global_of(key[0]) if isinstance(key, tuple) and key else None
    found = _DTYPE.search(f"torch.{first.name}" if first else str(key))
    return found[1] if found else ""


def _slot(name: str) -> str:
    return MASTER if name == "param" else name


def _legacy_states(
    checkpoint: Checkpoint, origin: Origin, reader: Reader
) -> Iterator[tuple[int, RankState]]:
    saved = {(entry.parameter, entry.slot): entry for entry in checkpoint.of_kind(Kind.OPTIMIZER)}
    if any(str(slot).startswith("layer_wise") for _, slot in saved):
        raise UnnamableError("reshard does not read the files of the layer-wise optimizer")
    mesh, expert_tp = origin.mesh, origin.expert_tp
    states: dict[tuple[int, int], RankState | str] = {}  # Or the folder that lacks it.
    for rank in dict.fromkeys(saving_ranks(mesh, expert_tp)):
        folder = rank.folder(mesh)
        for position, (optimizer, flat) in enumerate(_optimizers_of(folder, saved, reader)):
            number = rank.tensor + mesh.tp * rank.stage
            if _is_for_experts(optimizer):
                number = rank.tensor % expert_tp + expert_tp * (rank.expert + mesh.ep * rank.stage)
            if not isinstance(states.get((position, number)), RankState):
                state = _legacy_state(optimizer, flat, folder, rank.number(mesh))
                states[position, number] = state or states.get((position, number), folder)
    for (_, number), found in states.items():
        if isinstance(found, RankState):
            yield number, found
        elif (found, _DISTRIBUTED_FILE) not in saved and origin.args.flag(_IS_DISTRIBUTED):
            raise UnnamableError(f"{found}/{_DISTRIBUTED_FILE} is missing")


def _optimizers_of(
    folder: str, saved: Mapping[tuple[str | None, str | None], Entry], reader: Reader
) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Pair each optimizer in a rank's file with its flat buffers, which one DP rank saves."""
    settings, flat = (saved.get((folder, slot)) for slot in ("optimizer", _DISTRIBUTED_FILE))
    if settings is None:
        raise UnnamableError(f"{folder}/{MODEL_FILE} has no optimizer")
    buffers = value_of(flat, reader) if flat else None
    listed = buffers if isinstance(buffers, list) else [buffers]
    optimizers = optimizers_in({"optimizer": value_of(settings, reader)})
    return zip(optimizers, chain(listed, repeat(None)), strict=False)


def _legacy_state(optimizer: dict[Any, Any], flat: Any, folder: str, rank: int) -> RankState | None:
    if flat is not None:
        file = f"{folder}/{_DISTRIBUTED_FILE}"
        buffers = _coalesced(flat, file, file, rank)
        return RankState(file, optimizer, buffers) if buffers else None
    file, states = f"{folder}/{MODEL_FILE}", dict_or_empty(inner_state(optimizer).get("state"))
    masters = chain(list_or_empty(optimizer.get(_MASTERS)), repeat(None))
    groups = [
        NumberedGroup(
            group,
            [
                _slots_in(states.get(number), file, rank)
                for number in list_or_empty(group.get("params"))
            ],
            [
                Flat.of(one.node, file, rank)
                for one in list_or_empty(own)
                if isinstance(one, Tensor)
            ],
        )
        for group, own in zip(groups_of(optimizer), masters, strict=False)
    ]
    has_state = any(group.states for group in groups)
    return RankState(file, _without_tensors(optimizer), groups=groups) if has_state else None


def _without_tensors(optimizer: dict[Any, Any]) -> dict[Any, Any]:
    """Keep what torch_dist has in its common state of an optimizer that is not distributed."""
    groups = [{k: v for k, v in group.items() if k != "params"} for group in groups_of(optimizer)]
    kept = with_groups({k: v for k, v in optimizer.items() if k != _MASTERS}, groups)
    inner = inner_state(kept)
    steps = [
        own[STEP]
        for own in map(dict_or_empty, dict_or_empty(inner.get("state")).values())
        if STEP in own
    ]
    inner["state"] = {"common_step": steps[0]} if steps else {}
    return kept


def _slots_in(value: Any, file: str, rank: int) -> Slots:
    return {
        _slot(str(slot)): Flat.of(tensor.node, file, rank)
        for slot, tensor in dict_or_empty(value).items()
        if isinstance(tensor, Tensor) and slot != STEP
    }
