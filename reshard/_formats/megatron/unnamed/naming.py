"""Putting named state in the place of a checkpoint's unnamed state."""

from collections.abc import Iterator
from dataclasses import replace

from reshard._core.arithmetic import CheckedMaster
from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.optimizer import MASTER
from reshard._core.shards import Shard, assemble
from reshard._formats.contract import AreRounded
from reshard._formats.megatron.origin import Origin, common_entries
from reshard._formats.megatron.unnamed.flats import UnnamableError
from reshard._formats.megatron.unnamed.layouts import Proposal, propose
from reshard._formats.megatron.unnamed.offsets import Placement
from reshard._formats.megatron.unnamed.proof import prove
from reshard._formats.megatron.unnamed.settings import common_optimizer
from reshard._formats.megatron.unnamed.stored import read_stored
from reshard._storage.reader import Reader


def with_named_state(
    checkpoint: Checkpoint, origin: Origin, reader: Reader, are_rounded: AreRounded | None
) -> Checkpoint:
    """Raise UnnamableError if no order can be proved."""
    stored = read_stored(checkpoint, origin, reader)
    proposal, placed = prove(propose(checkpoint, origin, stored), are_rounded)
    optimizer = {"optimizer": common_optimizer(stored)}
    old = {entry.name for entry in common_entries({"optimizer": origin.common.get("optimizer")})}
    entries = [
        *checkpoint.of_kind(Kind.WEIGHT),
        *_state_entries(checkpoint, placed),
        *(entry for entry in checkpoint.of_kind(Kind.OTHER) if entry.name not in old),
        *common_entries(optimizer),
    ]
    origin = replace(origin, common={**origin.common, **optimizer}, why_unnamed=None)
    result = checkpoint.with_entries(entries).with_source(why_unnamed=None, native=origin)
    if stored.splits_first_chunk:
        result = result.warn(
            "The source has overlap_param_gather_with_optimizer_step, with which Megatron loads "
            "no named state. Resume without that setting."
        )
    return _with_layout(result, origin, proposal)


def _with_layout(checkpoint: Checkpoint, origin: Origin, proposal: Proposal) -> Checkpoint:
    """Record the sizes that were proved, which the settings may lack."""
    mesh = proposal.mesh
    origin = replace(origin, mesh=mesh, expert_tp=proposal.expert_tp, stages=proposal.stages)
    return checkpoint.with_source(native=origin, tp=mesh.tp, layout=mesh.sizes)


def _state_entries(checkpoint: Checkpoint, placement: Placement) -> Iterator[Entry]:
    shards: dict[str, dict[str, list[Shard]]] = {}
    seen: set[tuple[str, Box]] = set()
    for piece, slots, start in placement:
        for box in piece.boxes:
            is_replica = (piece.name, box) in seen
            seen.add((piece.name, box))
            for slot, flat in slots.items():
                own = (s._replace(replica=is_replica) for s in flat.shards_of(box, start))
                shards.setdefault(piece.name, {}).setdefault(slot, []).extend(own)
            start += box.volume
    for weight in checkpoint.of_kind(Kind.WEIGHT):
        for slot, held in shards.get(weight.name, {}).items():
            name = f"{weight.name}.{slot}"
            tensor = _assembled(name, weight.tensor, held)
            tensor = CheckedMaster(tensor, weight.tensor) if slot == MASTER else tensor
            yield Entry(name, Kind.OPTIMIZER, tensor, held, None, weight.name, slot)


def _assembled(name: str, weight: Node, shards: list[Shard]) -> Node:
    dtype = shards[0].data.dtype if shards else weight.dtype
    try:
        return assemble(name, dtype, weight.shape, shards)
    except CheckpointError as error:
        raise UnnamableError(f"a part of {name} is in no bucket") from error
