"""A weight with the optimizer state and the copies that go wherever it goes."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Saved, Tree
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import WEIGHTS_ALONE, ConversionError
from reshard._core.graph import Node
from reshard._core.shards import Shard

Slot = tuple[Kind, str | None]
OWN: Slot = (Kind.WEIGHT, None)
"""The slot of what the key itself names."""
_LONE_MASTER: Slot = (Kind.WEIGHT, "w_0")
_COUNTER = Regex(r"step|beta[12]_pow_acc(_\d+)?")

ScalarReader = Callable[[Entry], Hashable | None]
"""A function that returns equal results for equal values, and None for what is no single value."""


class Member(NamedTuple):
    entry: Entry
    """The first of the source's entries that this is made of."""
    content: Node | Saved | Tree
    shards: Sequence[Shard]
    origins: tuple[str, ...]

    @property
    def tensor(self) -> Node:
        assert isinstance(self.content, Node)
        return self.content


class Attached(NamedTuple):
    """A weight and all that is attached to it, by slot."""

    shape: Shape | None
    elementwise: Mapping[Slot, Member]  # Tensors of that shape, which are cut and joined alike.
    others: Mapping[Slot, Member]  # The rest, such as a step count, which each result gets whole.
    obstacle: str | None = None
    """Why it can only be renamed."""
    depth: int = 0
    """How many steps it has been through."""

    @property
    def members(self) -> dict[Slot, Member]:
        return {**self.elementwise, **self.others}


def entries_by_key(checkpoint: Checkpoint) -> dict[str, dict[Slot, Entry]]:
    """Group entries by the key that rules name. A weight counts even if only its state is here."""
    found: dict[str, dict[Slot, Entry]] = {}
    for entry in checkpoint.entries.values():
        if entry.parameter is None:
            found[entry.name] = {OWN: entry}
    for key, attached in checkpoint.attached().items():
        found.setdefault(key, {}).update({(e.kind, e.slot): e for e in attached})
    # With nothing beside it, `x.w_0` may be the master of x or a weight. The rules tell which.
    for key in [key for key in found if key.endswith(".w_0") and OWN in found[key]]:
        found.setdefault(key.removesuffix(".w_0"), {_LONE_MASTER: found[key][OWN]})
    return found


def shaped_alike(entries: Mapping[Slot, Entry]) -> dict[Slot, Entry]:
    """Select the weight, and the attached tensors that have an element for each of its own."""
    tensors = {
        slot: entry
        for slot, entry in entries.items()
        if entry.is_tensor and (slot == OWN or not _COUNTER.fullmatch(str(entry.slot)))
    }
    if len(tensors) <= 1:
        return tensors
    model = tensors.get(OWN) or max(tensors.values(), key=lambda entry: entry.tensor.box.volume)
    return {
        slot: entry
        for slot, entry in tensors.items()
        if entry.tensor.shape == model.tensor.shape
        and (entry.kind is not Kind.OPTIMIZER or entry.tensor.dtype in CASTABLE)
    }


def attach(key: str, entries: Mapping[Slot, Entry], scalar: ScalarReader) -> Attached:
    alike = shaped_alike(entries)
    elementwise, others, obstacle = {}, {}, None
    for slot, entry in entries.items():
        member = Member(entry, entry.content, entry.shards, (entry.name,))
        if slot in alike:
            elementwise[slot] = member
            continue
        others[slot] = member
        if slot == OWN:
            obstacle = f"{key} is not a tensor, so it can only be renamed or removed."
        elif not _is_scalar(entry, scalar):
            held = f" ({entry.tensor.dtype} {list(entry.tensor.shape)})" if entry.is_tensor else ""
            obstacle = (
                f"{entry.name}{held} cannot follow {key}, since it does not hold a plain number "
                f"for each of its elements. {WEIGHTS_ALONE}"
            )
    return Attached(shape_of(elementwise), elementwise, others, obstacle)


def shape_of(tensors: Mapping[Slot, Entry | Member]) -> Shape | None:
    return next((own.tensor.shape for own in tensors.values()), None)


def entry_of(key: str, slot: Slot, member: Member, shards: Sequence[Shard]) -> Entry:
    old = member.entry
    if slot in (OWN, _LONE_MASTER):
        name = key if slot == OWN else f"{key}.w_0"
        place = old.place if name == old.name else None
        return Entry(name, old.kind, member.content, shards, place)
    entry = old.following(key, member.content)
    return entry if entry.shards is shards else entry._replace(shards=shards)


def weights_with_state(
    checkpoint: Checkpoint,
) -> tuple[Mapping[str, Mapping[Slot, Entry]], Mapping[str, Shape | None]]:
    """Give each weight's entries and its shape, which its state has too if it is alone."""
    entries = {
        name: slots
        for name, slots in entries_by_key(checkpoint).items()
        if OWN not in slots or slots[OWN].kind is Kind.WEIGHT
    }
    return entries, {
        name: slots[OWN].tensor.shape if OWN in slots else shape_of(shaped_alike(slots))
        for name, slots in entries.items()
    }


def made_from(parts: Sequence[Attached], tensors: Mapping[Slot, Node]) -> Attached:
    """Give a weight that has these tensors, and the step counts of the first of its parts."""
    first = parts[0]

    def member(slot: Slot, content: Node | Saved | Tree) -> Member:
        origins = (name for part in parts for name in part.members[slot].origins)
        return first.members[slot]._replace(
            content=content, shards=(), origins=tuple(dict.fromkeys(origins))
        )

    elementwise = {slot: member(slot, tensor) for slot, tensor in tensors.items()}
    others = {slot: member(slot, own.content) for slot, own in first.others.items()}
    return Attached(None, elementwise, others)


def require_like_state(name: str, parts: Sequence[Attached]) -> None:
    """Refuse to make one tensor of parts that do not all have the same slots."""
    firsts = [next(iter(part.members.values())).entry.name for part in parts]
    for first, part in zip(firsts, parts, strict=True):
        if part.members.keys() != parts[0].members.keys():
            raise ConversionError(
                part.obstacle
                or f"{name} is made of {firsts[0]} and {first}, whose optimizer state is not "
                f"alike. {WEIGHTS_ALONE}"
            )


def with_results(
    checkpoint: Checkpoint,
    results: Mapping[str, Mapping[Slot, Member]],
    taken: Collection[str],
    dropped: Mapping[str, str],
) -> Checkpoint:
    """Put each result in the place of the first of the `taken` entries that it is made of."""
    made: dict[str, list[Entry]] = {}
    origins = {}
    for key, members in results.items():
        for slot, member in members.items():
            entry, old = entry_of(key, slot, member, member.shards), member.entry
            made.setdefault(old.name, []).append(entry)
            if entry.name != old.name or entry.content is not old.content:
                origins[entry.name] = member.origins
    entries: list[Entry] = []
    for name, old in checkpoint.entries.items():
        entries += made.get(name, []) if name in taken or name in dropped else [old]
    return checkpoint.without(dropped).derived(entries, origins)


def _is_scalar(entry: Entry, scalar: ScalarReader) -> bool:
    if entry.is_tensor:
        return entry.tensor.box.volume == 1
    return bool(_COUNTER.fullmatch(str(entry.slot))) or scalar(entry) is not None
