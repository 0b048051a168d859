"""Reading a Universal Checkpoint: a folder for each parameter, with a file for each slot."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_load import load_torch
from reshard._core import ops
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.optimizer import STEP
from reshard._core.shards import sole_shard
from reshard._core.spans import Window
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Format, Source
from reshard._formats.deepspeed.framework import DEEPSPEED
from reshard._formats.deepspeed.model_states import (
    MODEL_STATES,
    WHOLE_STATES,
    Gathered,
    ModelStates,
    Sharded,
    rank_states,
)
from reshard._formats.deepspeed.universal_write import GLOBAL_STATE, MARKER, MASTER_SLOT, write
from reshard._formats.deepspeed.values import as_dict, load_dict, name_groups

_SLOT_FILES = r"(?!\.)\w+\.pt"


def detect(source: Source) -> bool:
    zero = source.listing.get("zero") if source.file is None else None
    if zero is None or not zero.is_folder:
        return False
    return source.names(MODEL_STATES) or "optimizer_state.pt" in source.child("zero").listing


def read(source: Source) -> Checkpoint:
    source_files = SourceFiles(source)
    has_rank_states = rank_states(0) in source.listing
    states = ModelStates(source_files, has_rank_states and WHOLE_STATES not in source.listing)
    saved = load_dict(source_files.index(GLOBAL_STATE))
    inner = as_dict(saved.get("optimizer_state_dict"))
    held = _slots_by_parameter(source)
    trained = [*states.trained, *(name for name, own in held.items() if own - {MASTER_SLOT})]
    masters = {n: _tensor(n, MASTER_SLOT, states.trained.get(n), source_files) for n in trained}
    names = sorted({slot for name in masters for slot in held.get(name, ())} - {MASTER_SLOT, STEP})
    slots = {
        (name, slot): _tensor(name, slot, master.shape, source_files)
        for name, (master, _) in masters.items()
        for slot in names
    }
    for name in held.keys() - masters.keys():  # Widened copies of what the model states hold.
        copy = source.child(f"zero/{name}").listing[f"{MASTER_SLOT}.pt"]
        source_files.sizes[f"zero/{name}/{MASTER_SLOT}.pt"] = copy.size
    param_groups = inner.get("param_groups", saved.get("param_groups"))
    groups = name_groups(param_groups, dict(enumerate(states.flat_groups)))
    step = _read_step(masters, held, inner.get("state"), source_files)
    if has_rank_states and not states.is_partitioned:
        source_files.parsed(rank_states(0), load_dict)
    return states.checkpoint(Gathered(masters, slots, step, groups, saved), is_universal=True)


def _slots_by_parameter(source: Source) -> dict[str, set[str]]:
    held: dict[str, set[str]] = {}
    for path in source.child("zero").matching(rf"(?!\.).*/{_SLOT_FILES}"):
        name, _, file = path.partition("/")
        held.setdefault(name, set()).add(file.removesuffix(".pt"))
    return held


def _read_step(
    trained: Iterable[str], held: Mapping[str, set[str]], state: Any, source_files: SourceFiles
) -> Any:
    if any(STEP in own for own in held.values()):
        steps = [source_files.parsed(f"zero/{name}/{STEP}.pt", load_torch) for name in trained]
        return steps[0] if steps else None
    return as_dict(next(iter(state.values()), None) if isinstance(state, dict) else None).get(STEP)


def _tensor(name: str, slot: str, shape: Shape | None, source_files: SourceFiles) -> Sharded:
    file = f"zero/{name}/{slot}.pt"

    def parse(window: Window) -> Node:
        saved = load_torch(window)  # From stage 3, the tensor is bare and flat.
        value = saved.get("param") if isinstance(saved, dict) else saved
        if isinstance(value, Tensor) and (shape is None or value.node.box.volume == prod(shape)):
            return value.node if shape is None else ops.reshape(value.node, shape)
        raise CheckpointError(
            f"{window.span.file} holds no tensor of the shape {list(shape or ())}."
        )

    tensor = source_files.parsed(file, parse, name) or source_files.lost(file, FLOAT32, shape or ())
    return tensor, sole_shard(file, tensor)


FORMAT = Format(
    "deepspeed-universal",
    DEEPSPEED,
    detect,
    read,
    write,
    index_files=[r"zero/optimizer_state\.pt"],
    companions=[f"zero/.*/{_SLOT_FILES}"],
    marker=MARKER,
    consumers=["deepspeed"],
    holds_live_model=True,
    holds_optimizer=True,
    has_zero_stages=True,
)
