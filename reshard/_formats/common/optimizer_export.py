"""What several frameworks do alike to put optimizer state in their form."""

from collections.abc import Collection
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import CASTABLE, FLOAT32
from reshard._core.errors import some_of
from reshard._core.optimizer import MASTER, STEP, OptimizerInfo
from reshard._formats.common.param_groups import group_entries
from reshard._formats.contract import Export
from reshard._optimizer import groups
from reshard._optimizer.masters import promote_masters, widen, with_float32_weights
from reshard._optimizer.slots import POWERS, in_slots, slots_of, swap_entries
from reshard._optimizer.ties import first_registered, with_tied_state_under


def carry_groups(checkpoint: Checkpoint, source: Checkpoint, saved: OptimizerInfo) -> OptimizerInfo:
    """Give the source's groups the present names, with each trained weight in one of them."""
    return groups.group_the_rest(groups.follow_edits(saved, source, checkpoint), checkpoint)


def with_optimizer(checkpoint: Checkpoint, info: OptimizerInfo) -> Checkpoint:
    """Hand the step and the groups to the writer, and the doubts about them to the user."""
    return replace(checkpoint, optimizer=info).warn(*info.doubts)


def export_with_one_step(
    checkpoint: Checkpoint, export: Export, widens_weights: bool = False
) -> Checkpoint:
    """Take the steps and the groups out of the entries, for a writer that has places for them."""
    like = export.target.like
    checkpoint = with_tied_state_under(checkpoint, first_registered)
    info = carry_groups(checkpoint, export.source, export.saved)
    checkpoint = swap_entries(checkpoint, group_entries(checkpoint).values())
    checkpoint = settle_masters(checkpoint, like, usually_masterless=())
    if widens_weights:
        checkpoint = with_float32_weights(checkpoint)
    checkpoint = swap_entries(checkpoint, in_slots(checkpoint, [STEP, *POWERS]))
    if info.lagging:
        checkpoint = checkpoint.warn(
            f"{some_of(info.lagging)} had fewer than {info.step:,} updates, but "
            f"{export.target.format.name} keeps one count for all weights, so their bias "
            "correction will differ."
        )
    if not export.target.format.fits_itself_to_like:  # There, --like's settings come first.
        info = groups.with_defaults(info, checkpoint)
    return with_optimizer(widen_state(checkpoint, like), info)


def settle_masters(
    checkpoint: Checkpoint, like: Checkpoint | None, usually_masterless: Collection[str]
) -> Checkpoint:
    """Turn the masters into the weights wherever the target keeps no second copy."""
    if like is None:
        return promote_masters(checkpoint, usually_masterless)
    entries = checkpoint.entries
    kept = {name for name, slots in slots_of(like).items() if MASTER in slots}
    tied = {entries[name].content for name in kept if name in entries}
    masterless = {
        name
        for name in slots_of(checkpoint).keys() - kept
        if name not in entries or entries[name].content not in tied
    }
    return promote_masters(checkpoint, masterless)


def widen_state(checkpoint: Checkpoint, like: Checkpoint | None) -> Checkpoint:
    """Make 16-bit state float32, except in the slots that `like` has in another precision."""
    narrow = {
        slot
        for slots in (slots_of(like) if like else {}).values()
        for slot, entry in slots.items()
        if entry.is_tensor and entry.tensor.dtype in CASTABLE and entry.tensor.dtype != FLOAT32
    }
    states = [e for e in checkpoint.of_kind(Kind.OPTIMIZER) if e.is_tensor and e.slot not in narrow]
    return swap_entries(checkpoint, new=[e._replace(content=widen(e.tensor)) for e in states])
