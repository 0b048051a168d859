"""Reading a Universal Checkpoint: a folder for each parameter, with a file for each slot."""

from collections.abc import Mapping
from typing import Any

from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_load import load_torch
from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.optimizer import STEP
from reshard._core.shards import Shard, sole_shard
from reshard._core.spans import Window
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Format, Source
from reshard._formats.deepspeed.framework import DEEPSPEED
from reshard._formats.deepspeed.model_states import (
    MODEL_STATES,
    SCALER_KEYS,
    WHOLE_STATES,
    Gathered,
    ModelStates,
    rank_states,
    saved_dict,
    table,
)
from reshard._formats.deepspeed.universal_write import GLOBAL_STATE, MARKER, MASTER_SLOT, write

_SLOT_FILES = r"(?!\.)\w+\.pt"


def detect(source: Source) -> bool:
    if (
        source.file is not None
        or "zero" not in source.listing
        or not source.listing["zero"].is_folder
    ):
        return False
    return source.names(MODEL_STATES) or "optimizer_state.pt" in source.child("zero").listing


def read(source: Source) -> Checkpoint:
    source_files = SourceFiles(source)
    states = ModelStates(
        source_files, WHOLE_STATES not in source.listing and rank_states(0) in source.listing
    )
    saved = saved_dict(source_files.index(GLOBAL_STATE))
    inner = table(saved.get("optimizer_state_dict"))
    held: dict[str, set[str]] = {}
    for file in source.child("zero").matching(f"(?!\\.).*/{_SLOT_FILES}"):
        held.setdefault(file.partition("/")[0], set()).add(
            file.partition("/")[2].removesuffix(".pt")
        )
    shapes = {name: shape for group in states.flat_groups for name, shape in group.items()}
    trained = list(dict.fromkeys([*shapes, *(n for n, own in held.items() if own - {MASTER_SLOT})]))
    names = sorted({slot for name in trained for slot in held.get(name, ())} - {MASTER_SLOT, STEP})
    masters = {name: _tensor(name, MASTER_SLOT, shapes.get(name), source_files) for name in trained}
    slots = {
        (name, slot): _tensor(name, slot, masters[name][0].shape, source_files)
        for name in trained
        for slot in names
    }
    for name in held.keys() - set(trained):  # Widened copies of what the model states hold.
        source_files.sizes[f"zero/{name}/{MASTER_SLOT}.pt"] = (
            source.child(f"zero/{name}").listing[f"{MASTER_SLOT}.pt"].size
        )
    listed = inner.get("param_groups", saved.get("param_groups"))
    flat = dict(enumerate(states.flat_groups))
    groups = [
        (group, [n for at in members if type(at) is int for n in flat.get(at, ())])
        for number, group in enumerate(map(table, listed if isinstance(listed, list) else ()))
        if isinstance(members := group.get("params", [number]), list)
    ]
    scaler = {key: saved[key] for key in SCALER_KEYS if key in saved}
    gathered = Gathered(masters, slots, _step(trained, held, inner, source_files), groups, scaler)
    if not states.is_partitioned and rank_states(0) in source.listing:
        source_files.parsed(rank_states(0), saved_dict)
    return states.checkpoint(gathered, is_universal=True)


def _step(
    trained: list[str],
    held: Mapping[str, set[str]],
    inner: Mapping[str, Any],
    source_files: SourceFiles,
) -> Any:
    files = [f"zero/{name}/{STEP}.pt" for name in trained]
    if any(STEP in own for own in held.values()):
        return next(iter([source_files.parsed(file, load_torch) for file in files]), None)
    state = inner.get("state")
    return table(next(iter(state.values()), None) if isinstance(state, dict) else None).get(STEP)


def _tensor(
    name: str, slot: str, shape: Shape | None, source_files: SourceFiles
) -> tuple[Node, list[Shard]]:
    """From stage 3 it is bare and flat."""
    file = f"zero/{name}/{slot}.pt"

    def parse(window: Window) -> Node:
        saved = load_torch(window)
        value = saved.get("param") if isinstance(saved, dict) else saved
        if not isinstance(value, Tensor) or (
            shape is not None and value.node.box.volume != Box.whole(shape).volume
        ):
            raise CheckpointError(
                f"{window.span.file} holds no tensor of the shape {list(shape or ())}."
            )
        return value.node if shape is None else ops.reshape(value.node, shape)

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
    holds_live_model=True,
    holds_optimizer=True,
)
