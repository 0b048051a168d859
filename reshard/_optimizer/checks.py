"""Refusing optimizer state that another format could not resume from."""

from collections.abc import Sequence, Set

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, some_of
from reshard._core.optimizer import MASTER, MOMENTS, MOMENTUM, STEP
from reshard._optimizer.slots import MAXIMUM, POWERS, slots_of

_COUNTS = {STEP, *POWERS}
ADAM_OR_SGD = ({*MOMENTS}, {*MOMENTS, MAXIMUM}, {MOMENTUM}, set[str]())


def refusal(reason: str) -> ConversionError:
    return ConversionError(f"{reason} {WEIGHTS_ALONE}")


def unnamed_state(checkpoint: Checkpoint, source: Checkpoint) -> list[Entry]:
    weights = {weight.name for weight in source.of_kind(Kind.WEIGHT)}
    return [
        entry
        for entry in checkpoint.of_kind(Kind.OPTIMIZER)
        if entry.parameter not in weights
        and (weights or entry.parameter is None or entry.parameter.isdecimal())
    ]


def require_named(checkpoint: Checkpoint, source: Checkpoint, purpose: str) -> None:
    if unnamed := unnamed_state(checkpoint, source):
        if checkpoint.source.why_unnamed:
            raise ConversionError(checkpoint.source.why_unnamed)
        raise refusal(
            f"{checkpoint.path} does not say which weights {some_of(e.name for e in unnamed)} "
            f"belong to, so this optimizer state cannot {purpose}."
        )


def require_known_slots(
    checkpoint: Checkpoint, source: Checkpoint, known: Sequence[Set[str]] | None, target: str
) -> None:
    """Refuse state that is none of the `known` sets of slots, or not shaped like its weight."""
    for name, slots in slots_of(checkpoint).items():
        own = slots.keys() - _COUNTS - {MASTER}
        if known is not None and own not in known:
            listed = some_of(sorted(slots[slot].slot or "" for slot in own), 6) or "no moments"
            usable = "the two moments of Adam" if len(known) == 1 else "Adam or SGD state"
            raise refusal(f"{name} has {listed}, but {target} can be given only {usable}.")
        if name not in source.entries:
            continue
        for slot in sorted(slots.keys() - _COUNTS):
            _require_like_weight(slots[slot], source.entries[name], target, known is None)


def _require_like_weight(state: Entry, weight: Entry, target: str, takes_scalars: bool) -> None:
    if takes_scalars and (not state.is_tensor or not state.tensor.shape):
        return
    if not state.is_tensor:
        raise refusal(f"{state.name} is no tensor, so it cannot be carried to {target}.")
    if state.tensor.shape != weight.tensor.shape or state.tensor.dtype not in CASTABLE:
        raise refusal(
            f"{state.name} is {state.tensor.dtype} {list(state.tensor.shape)} beside a weight of "
            f"shape {list(weight.tensor.shape)}. Factored or quantized state cannot be carried "
            f"to {target}."
        )
