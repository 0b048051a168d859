"""Refusing optimizer state that another format could not resume from."""

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, some_of
from reshard._core.training import MASTER, MOMENTS, MOMENTUM, STEP, UNNAMED
from reshard._edits.slots import MAXIMUM, POWERS, has_paddle_slots, slots_of
from reshard._formats.contract import Format

_COUNTS = {STEP, *POWERS}
_ADAM = {*MOMENTS}
_SHARED_WITH_PADDLE: tuple[set[str], ...] = (_ADAM, _ADAM | {MAXIMUM}, {MOMENTUM}, set())


def refusal(reason: str) -> ConversionError:
    return ConversionError(f"{reason} {WEIGHTS_ALONE}")


def unnamed_state(checkpoint: Checkpoint, opened: Checkpoint) -> list[Entry]:
    weights = {weight.name for weight in opened.of_kind(Kind.WEIGHT)}
    return [
        entry
        for entry in checkpoint.of_kind(Kind.OPTIMIZER)
        if entry.parameter not in weights
        and (weights or entry.parameter is None or entry.parameter.isdecimal())
    ]


def require_named(checkpoint: Checkpoint, opened: Checkpoint, purpose: str) -> None:
    if unnamed := unnamed_state(checkpoint, opened):
        if UNNAMED in checkpoint.extras:
            raise ConversionError(checkpoint.extras[UNNAMED])
        raise refusal(
            f"{checkpoint.folder} does not say which weights {some_of(e.name for e in unnamed)} "
            f"belong to, so this optimizer state cannot {purpose}."
        )


def require_known_slots(checkpoint: Checkpoint, opened: Checkpoint, target: Format) -> None:
    known: tuple[set[str], ...] | None = (_ADAM,)
    if target.framework in ("torch", "paddle"):
        is_torch = target.framework == "torch" and not has_paddle_slots(checkpoint)
        known = None if is_torch else _SHARED_WITH_PADDLE
    for name, slots in slots_of(checkpoint).items():
        own = slots.keys() - _COUNTS - {MASTER}
        if known is not None and own not in known:
            listed = some_of(sorted(slots[slot].slot or "" for slot in own), 6) or "no moments"
            raise refusal(
                f"{name} has {listed}, but {target.name} can be given only "
                f"{'the two moments of Adam' if len(known) == 1 else 'Adam or SGD state'}."
            )
        for slot in slots.keys() - _COUNTS if name in opened.entries else ():
            _require_like_weight(slots[slot], opened.entries[name], target, known is None)


def _require_like_weight(state: Entry, weight: Entry, target: Format, takes_scalars: bool) -> None:
    if takes_scalars and (not state.is_tensor or not state.tensor.shape):
        return
    if not state.is_tensor:
        raise refusal(f"{state.name} is no tensor, so it cannot be carried to {target.name}.")
    if state.tensor.shape != weight.tensor.shape or state.tensor.dtype not in CASTABLE:
        raise refusal(
            f"{state.name} is {state.tensor.dtype} {list(state.tensor.shape)} beside a weight of "
            f"shape {list(weight.tensor.shape)}. Factored or quantized state cannot be carried "
            f"to {target.name}."
        )
