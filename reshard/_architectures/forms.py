"""From the form that weights are in to the live one, the saved one, or another checkpoint's.

Optimizer state and copies get exactly their weight's moves.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from reshard._architectures import operations
from reshard._architectures.conversions import SAVE, Rule, Rules
from reshard._architectures.reading import FP8_SCALES, Packing, Reading
from reshard._architectures.scales import SCALES, require_whole_blocks
from reshard._architectures.table import Json
from reshard._architectures.tying import AreEqual, retie
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import DEQUANTIZE, ConversionError, NamingError, blaming
from reshard._edits.attached import (
    OWN,
    Attached,
    Member,
    ScalarReader,
    Slot,
    attach,
    made_from,
    require_like_state,
    weights_with_state,
    with_results,
)
from reshard._edits.quantization import quantized_weights, renamed_part, stated_method


class Form(NamedTuple):
    """How live weights are to be stored."""

    packings: Mapping[str, Packing]
    """By live name. A `*` in a stored name stands for a number. What is not here is left out."""
    keeps: Callable[[str], bool]
    """Whether a tensor stays that transformers would pass over."""
    finish: Callable[[Collection[str]], Mapping[str, str]] | None = None
    """Gives the stored names their last spelling."""
    shapes: Mapping[str, tuple[int, ...] | None] = {}
    """The stored shapes, where they are given."""
    keeps_rest: bool = False
    """Whether a weight that it has no packing for stays as it is."""


def live_form(reading: Reading) -> Form:
    names = [*reading.architecture.weights, *reading.live]
    return Form({name: Packing(((name,),), (name,)) for name in names}, lambda _: False)


def saved_form(reading: Reading) -> Form:
    """Give the form that `save_pretrained` writes, of the live weights that there are."""
    architecture, rules = reading.architecture, Rules(reading.architecture, SAVE)
    ties, packings = architecture.ties, {}
    groups: dict[tuple[Rule, tuple[str, ...]], dict[int, str]] = {}
    for name in [*reading.live, *(ties[own].saved for own in reading.live if own in ties)]:
        if found := rules.conversion_of(name):
            groups.setdefault((found[0], found[0].results(found[1])), {})[found[1].pattern] = name
        elif name not in architecture.unsaved:
            packings[name] = Packing(((name,),), (name,))
    for (rule, stored), live in groups.items():
        own = tuple(live.get(lane, "") for lane in range(len(rule.patterns)))
        packings |= dict.fromkeys(live.values(), Packing(tuple((n,) for n in stored), own, rule))
    return Form(packings, reading.passed_over.__contains__, rules.renamed)


def form_of(reference: Reading, reading: Reading) -> Form:
    """Give the form that another checkpoint of the model has."""
    held = set(map(reference.bare, reference.shapes))
    return Form(
        reference.live, lambda name: reading.bare(name) in held, None, reference.shapes, True
    )


def give_form(
    checkpoint: Checkpoint, reading: Reading, form: Form, scalar: ScalarReader, are_equal: AreEqual
) -> Checkpoint:
    return _Reforming(checkpoint, reading, form, scalar, are_equal).run()


class _Reforming:
    def __init__(
        self,
        checkpoint: Checkpoint,
        reading: Reading,
        form: Form,
        scalar: ScalarReader,
        are_equal: AreEqual,
    ) -> None:
        self._checkpoint, self._reading, self._form = checkpoint, reading, form
        self._architecture, self._scalar, self._are_equal = reading.architecture, scalar, are_equal
        self._entries = weights_with_state(checkpoint)[0]
        self._live: dict[str, Attached] = {}
        self._results: dict[str, Attached] = {}
        self._renamed: dict[str, str] = {}
        """The stored names that change in nothing else."""
        self._taken: set[str] = set()
        self._dropped: dict[str, str] = {}

    def run(self) -> Checkpoint:
        for packing in self._reading.packings:
            self._take(packing)
        if stated_method(self._checkpoint) is not None and not self._form.keeps_rest:
            self._renamed |= self._reading.cache_scales
        self._dropped |= retie(self._live, self._reading, self._tied_names, self._are_equal)
        for packing in dict.fromkeys(filter(None, map(self._form.packings.get, self._live))):
            self._pack(packing)
        for name in [name for name in self._live if name not in self._form.packings]:
            self._leave(name)
        results = self._finished()
        for name, why in self._unwanted().items():
            self._dropped |= {entry.name: why for entry in self._entries.get(name, {}).values()}
        return with_results(self._checkpoint, results, self._taken, self._dropped)

    def _unwanted(self) -> dict[str, str]:
        reasons = dict.fromkeys(self._reading.stale, "a buffer that the model computes for itself")
        passed_over = f"no part of a {self._architecture.class_name}, which passes over it"
        reasons |= dict.fromkeys(self._reading.passed_over, passed_over)
        spare = (name for name in reasons if name not in self._renamed)
        return {name: reasons[name] for name in spare if not self._form.keeps(name)}

    def _tied_names(self, names: Sequence[str], saved: str) -> Sequence[str]:
        """Choose the names to store of a tied weight. The first gets its optimizer state."""
        if self._form.finish is not None:
            return [saved]
        return [name for name in names if name in self._form.packings] or [saved]

    def _take(self, packing: Packing) -> None:
        """Rename tensors whose packing stays, and take any others apart."""
        wanted = self._form.packings.get(packing.live[0])
        is_tied = any(name in self._architecture.ties for name in packing.live)
        if is_tied and self._reading.quantized.isdisjoint(packing.names):
            self._unpack(packing)
        elif wanted is None and self._keeps_as_stored(packing.live[0]):
            return
        elif wanted is not None and _are_alike(packing, wanted):
            for old, new in zip(packing.stored, wanted.stored, strict=False):
                self._renamed |= zip(old, _numbered(new, len(old)), strict=False)
        else:
            self._unpack(packing)

    def _keeps_as_stored(self, name: str) -> bool:
        return self._form.keeps_rest and name not in self._architecture.unsaved

    def _unpack(self, packing: Packing) -> None:
        present = [name for name in packing.names if self._is_present(name)]
        if not present:
            return
        if absent := [name for name in packing.names if not self._is_present(name)]:
            raise ConversionError(
                f"{packing.live[0]} is made of {present[0]} and others, but {absent[0]} is left "
                "out or has no optimizer state."
            )
        lanes = [list(map(self._attach, lane)) for lane in packing.stored]
        if packing.rule is not None:
            context = self._reading.context(packing)
            lanes = self._move(present[0], packing.rule.steps, lanes, context)
        for name, [part] in zip(packing.live, lanes, strict=True):
            self._put(self._live, name, part)

    def _is_present(self, name: str) -> bool:
        return name in self._entries or name not in self._reading.shapes

    def _attach(self, name: str) -> Attached:
        """Take a stored weight, with its FP8 scales as one more slot."""
        others = self._reading.companions_of.get(name, [])
        if packed := [own for own in others if own != name + FP8_SCALES]:
            weight = quantized_weights(self._checkpoint).get(name)
            raise NamingError(
                f"{name} is quantized ({packed[0]}), so it cannot be stacked, fused or split as "
                f"a {self._architecture.class_name} needs.",
                hint=DEQUANTIZE if weight and weight.decoder else "",
            )
        part = self._member(name)
        if others and others[0] in self._entries:
            scales = self._member(others[0]).elementwise[OWN]
            part = part._replace(elementwise={**part.elementwise, SCALES: scales})
        return part

    def _member(self, name: str) -> Attached:
        self._taken.update(entry.name for entry in self._entries[name].values())
        return attach(name, self._entries[name], self._scalar)

    def _move(
        self, name: str, steps: Json, lanes: list[list[Attached]], context: operations.Context
    ) -> list[list[Attached]]:
        parts = [part for lane in lanes for part in lane]
        require_like_state(name, parts)
        for part in parts:
            if part.obstacle is not None:
                raise ConversionError(part.obstacle)
        tensors, moved = dict[Slot, operations.Lanes](), dict[Slot, operations.Lanes]()
        with blaming(name):
            for slot in parts[0].elementwise:
                tensors[slot] = [[part.elementwise[slot].tensor for part in lane] for lane in lanes]
                if slot == SCALES:
                    require_whole_blocks(steps, tensors[OWN], moved[OWN], self._checkpoint.config)
                moved[slot] = operations.run(steps, tensors[slot], context)
        if moved == tensors:
            return lanes
        return [
            [
                made_from(parts, {slot: moved[slot][at][n] for slot in moved})
                for n in range(len(lane))
            ]
            for at, lane in enumerate(next(iter(moved.values())))
        ]

    def _pack(self, packing: Packing) -> None:
        if not all(name in self._live for name in packing.live):
            present = next(name for name in packing.live if name in self._live)
            raise ConversionError(
                f"{present} is stored together with others, which are left out or have no "
                "optimizer state."
            )
        lanes = [[self._live[name]] for name in packing.live]
        if packing.rule is not None:
            wanted = [self._form.shapes.get(lane[0]) if lane else None for lane in packing.stored]
            context = operations.Context(self._architecture.settings, wanted)
            lanes = self._move(packing.live[0], packing.rule.saving_steps, lanes, context)
        for names, lane in zip(packing.stored, lanes, strict=False):
            for name, part in zip(_numbered(names, len(lane)), lane, strict=False):
                self._put(self._results, name, part)

    def _leave(self, name: str) -> None:
        if self._keeps_as_stored(name):
            self._put(self._results, name, self._live[name])
        else:
            origins = (
                own for member in self._live[name].members.values() for own in member.origins
            )
            self._dropped |= dict.fromkeys(origins, "a table that the model computes for itself")

    def _put(self, parts: dict[str, Attached], name: str, part: Attached) -> None:
        """Keep a weight under a name. Old files repeat some buffers in each layer."""
        if parts.setdefault(name, part) is part:
            return
        one, other = (own.elementwise.get(OWN) for own in (parts[name], part))
        if not (one and other and self._are_equal(one.tensor, other.tensor)):
            first, second = (
                next(iter(own.members.values())).entry.name for own in (parts[name], part)
            )
            raise ConversionError(f"Both {first} and {second} would be {name}. --exclude one.")
        self._dropped |= {
            own.entry.name: f"repeats {one.entry.name}" for own in part.members.values()
        }

    def _finished(self) -> dict[str, Mapping[Slot, Member]]:
        """Give every result its last name, and scales the name of their weight."""
        names = {*self._results, *self._renamed.values()}
        final = self._form.finish(names) if self._form.finish else {name: name for name in names}
        parts: dict[str, Attached] = {}
        for name, part in self._results.items():
            own = dict(part.elementwise)
            if SCALES in own:
                parts[final[name] + FP8_SCALES] = Attached(None, {OWN: own.pop(SCALES)}, {})
            self._put(parts, final[name], part._replace(elementwise=own))
        for old, new in self._new_names(final).items():
            if old in self._entries and new != old:
                self._put(parts, new, self._member(old))
        for name in parts.keys() & self._entries.keys():
            if self._taken.isdisjoint(entry.name for entry in self._entries[name].values()):
                self._put(parts, name, self._member(name))
        return {name: part.members for name, part in parts.items()}

    def _new_names(self, final: Mapping[str, str]) -> dict[str, str]:
        """List the plain renames. What is no weight of the model only loses a wrapper's prefix."""
        reading, names = self._reading, {old: final[new] for old, new in self._renamed.items()}
        for name, owner in reading.companions.items():
            if owner in names:
                names[name] = renamed_part(name, owner, names[owner])
        kept = filter(self._form.keeps, reading.passed_over)
        others = () if self._form.keeps_rest else (*reading.foreign, *kept)
        return {name: reading.bare(name) for name in others} | names


def _are_alike(one: Packing, other: Packing) -> bool:
    """Whether two packings differ at most in their names."""
    if one.rule is None or other.rule is None:
        return one.rule is other.rule
    return one.live == other.live and one.rule.is_same(other.rule) and not one.rule.goes_by_shape


def _numbered(names: Sequence[str], count: int) -> Sequence[str]:
    is_pattern = len(names) == 1 and "*" in names[0]
    return [names[0].replace("*", str(at)) for at in range(count)] if is_pattern else names
