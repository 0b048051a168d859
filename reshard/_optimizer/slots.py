"""The names that frameworks give to what an optimizer keeps for each weight."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import lru_cache

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Tree
from reshard._core.deferring import Regex
from reshard._core.graph import Node
from reshard._core.optimizer import MASTER, MOMENTS, MOMENTUM, STEP, OptimizerInfo

POWERS = ("beta1_pow", "beta2_pow")
MAXIMUM = "max_exp_avg_sq"
_FROM_PADDLE = {
    "moment1": MOMENTS[0],
    "moment2": MOMENTS[1],
    "moment2_max": MAXIMUM,
    "velocity": MOMENTUM,
    "w": MASTER,
    "beta1_pow_acc": POWERS[0],
    "beta2_pow_acc": POWERS[1],
}
_TO_PADDLE = {slot: f"{own}_0" for own, slot in _FROM_PADDLE.items()}
_NUMBERED = Regex(r"(\w+)_\d+")


@lru_cache(maxsize=256)
def torch_slot(slot: str | None) -> str:
    numbered = _NUMBERED.fullmatch(slot or "")
    return _FROM_PADDLE.get(numbered[1] if numbered else "", slot or "")


def paddle_slot(slot: str | None) -> str:
    return _TO_PADDLE.get(slot or "", slot or "")


def has_paddle_slots(checkpoint: Checkpoint) -> bool:
    return any(torch_slot(e.slot) != (e.slot or "") for e in checkpoint.of_kind(Kind.OPTIMIZER))


def slots_of(checkpoint: Checkpoint) -> dict[str, dict[str, Entry]]:
    """Collect the optimizer state of each weight that has any, by torch's name for the slot."""
    found: dict[str, dict[str, Entry]] = {}
    for entry in checkpoint.of_kind(Kind.OPTIMIZER):
        if entry.parameter is not None:
            found.setdefault(entry.parameter, {})[torch_slot(entry.slot)] = entry
    return found


def counters_in(checkpoint: Checkpoint) -> set[str]:
    """Name the state that is one number for a whole weight, and not one for each of its elements.

    Beside a weight of one element both have the shape [1], so there the slot decides.
    """
    attached = [entry for entry in checkpoint.tensors() if entry.parameter is not None]
    large = {e.parameter or e.name for e in checkpoint.tensors() if e.tensor.box.volume > 1}
    single = [entry for entry in attached if entry.tensor.shape in ((), (1,))]
    slots = {STEP, *POWERS, *(torch_slot(e.slot) for e in single if e.parameter in large)}
    return {e.name for e in single if not e.tensor.shape or torch_slot(e.slot) in slots}


def state_entry(parameter: str, slot: str, content: Node | Tree) -> Entry:
    return Entry(f"{parameter}.{slot}", Kind.OPTIMIZER, content, parameter=parameter, slot=slot)


def rename_slots(checkpoint: Checkpoint, new_name: Callable[[str | None], str]) -> Checkpoint:
    entries, made_of = [], {}
    for entry in checkpoint.entries.values():
        slot = new_name(entry.slot)
        if entry.kind is Kind.OPTIMIZER and entry.parameter and slot != entry.slot:
            name = f"{entry.parameter}.{slot}"
            made_of[name] = [entry.name]
            entry = entry._replace(name=name, slot=slot, place=None)
        entries.append(entry)
    return checkpoint.derived(entries, made_of) if made_of else checkpoint


def swap_entries(
    checkpoint: Checkpoint, old: Iterable[Entry] = (), new: Iterable[Entry] = ()
) -> Checkpoint:
    """Replace `old` by `new`. Nothing counts as dropped, since its meaning lives on."""
    gone = {entry.name for entry in old}
    kept = {name: entry for name, entry in checkpoint.entries.items() if name not in gone}
    return replace(checkpoint, entries=kept | {entry.name: entry for entry in new})


def in_slots(checkpoint: Checkpoint, slots: Collection[str]) -> list[Entry]:
    return [entry for entry in checkpoint.of_kind(Kind.OPTIMIZER) if entry.slot in slots]


def with_step_slots(checkpoint: Checkpoint, info: OptimizerInfo) -> Checkpoint:
    """Give each weight that Adam trains a step of its own, in the place of any beta powers."""
    steps = [
        state_entry(name, STEP, ops.filled(info.lagging.get(name, info.step)))
        for name, slots in slots_of(checkpoint).items()
        if info.step is not None and MOMENTS[1] in slots and STEP not in slots
    ]
    return swap_entries(checkpoint, in_slots(checkpoint, POWERS) if steps else (), steps)
