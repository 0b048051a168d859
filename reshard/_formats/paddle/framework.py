"""How Paddle keeps optimizer state: masters for 16-bit weights, and beta powers for a step."""

from collections.abc import Iterator

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.dtypes import FLOAT32
from reshard._core.optimizer import MOMENTS, STEP, OptimizerInfo
from reshard._formats.common.optimizer_export import (
    carry_groups,
    settle_masters,
    widen_state,
    with_optimizer,
)
from reshard._formats.common.param_groups import group_entries
from reshard._formats.contract import Export
from reshard._formats.paddle.powers import power_after
from reshard._optimizer import groups, slots
from reshard._optimizer.checks import refusal
from reshard._optimizer.ties import with_tied_state_under


def export_optimizer(checkpoint: Checkpoint, export: Export) -> Checkpoint:
    info, like = carry_groups(checkpoint, export.source, export.saved), export.target.like
    settings = group_entries(checkpoint).values()
    checkpoint = checkpoint.without({e.name: "Paddle saves no hyperparameters" for e in settings})
    if all("betas" in group.settings for group in info.groups):
        groups.with_defaults(info, checkpoint)  # Only to refuse betas that are no numbers.
    dtypes = export.casting.dtypes_of(checkpoint)
    wide = {name for name, dtype in dtypes.items() if dtype.itemsize >= FLOAT32.itemsize}
    checkpoint = widen_state(settle_masters(checkpoint, like, wide), like)
    steps = slots.in_slots(checkpoint, [STEP])
    checkpoint = slots.swap_entries(checkpoint, steps, _missing_powers(checkpoint, info))
    checkpoint = with_tied_state_under(checkpoint, min)
    return with_optimizer(slots.rename_slots(checkpoint, slots.paddle_slot), info)


def _missing_powers(checkpoint: Checkpoint, info: OptimizerInfo) -> Iterator[Entry]:
    held = slots.slots_of(checkpoint)
    for settings, parameters in info.groups:
        for name in parameters or ():
            if MOMENTS[1] not in held.get(name, ()) or slots.POWERS[0] in held[name]:
                continue
            if "betas" not in settings:
                raise refusal(
                    "Paddle keeps the powers of Adam's betas, which the source does not record."
                )
            count = info.lagging.get(name, info.step or 0)
            for slot, beta in zip(slots.POWERS, settings["betas"], strict=True):
                yield slots.state_entry(name, slot, ops.filled(power_after(beta, count), (1,)))
