"""Which of a model's live weights some stored names hold, in whichever form they are."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from reshard._architectures.architecture import Architecture
from reshard._architectures.conversions import Rule
from reshard._architectures.extras import Extras
from reshard._architectures.places import Place, Places
from reshard._core import ops
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._core.job_caches import job_cache
from reshard._edits.quantization import owner_of, quantized_weights

if TYPE_CHECKING:
    from reshard._architectures import operations

Shapes = Mapping[str, Shape | None]
Owners = tuple[tuple[str, str], ...]
"""Each part of a quantized weight, with the name that the weight would have as a plain one."""
FP8_SCALES = "_scale_inv"
"""What follows an FP8 weight's name in that of its scales. Such a weight keeps its shape."""


class Packing(NamedTuple):
    """Stored tensors, and the live weights that they are."""

    stored: tuple[tuple[str, ...], ...]
    """The names under each of the rule's patterns, by their number."""
    live: tuple[str, ...]
    rule: Rule | None = None
    """None if there is one of each, which differ at most in name."""

    @property
    def names(self) -> list[str]:
        return [name for lane in self.stored for name in lane]


class Reading:
    """A checkpoint's names, seen as a model's weights.

    Each name is in a packing, or is a companion, or is stale, passed over or foreign.
    """

    def __init__(
        self, architecture: Architecture, shapes: Shapes, is_folder: bool, owners: Owners = ()
    ) -> None:
        """`is_folder`: whether transformers would convert names that fit the model as they are."""
        self.architecture, self.shapes, self._is_folder = architecture, shapes, is_folder
        self._owners = owners
        placer = Places(architecture)
        self.prefix = ""
        """What a wrapper has put before the names."""
        self.is_live, places = placer.of(shapes, is_folder)
        if 4 * sum(map(placer.is_listed, places.values())) < 3 * len(shapes):
            from reshard._architectures.wrappers import find_prefix

            owner = dict(owners)
            plain = dict.fromkeys(owner.get(name, name) for name in shapes)
            self.prefix = find_prefix(plain, placer.listed_among)
        if self.prefix:
            self.is_live, places = self._within_prefix(placer)
        self._places = {name: place for name, place in places.items() if placer.is_known(place)}
        self.companions: dict[str, str] = {}
        """The scales and the like of each quantized weight, each with that weight's stored name."""
        self._find_companions([name for name in places if name not in self._places], placer)
        rest = (name for name in shapes if name not in self._places and name not in self.companions)
        would_be = {name: places[name].live[0] if name in places else name for name in rest}
        extras = Extras(architecture, would_be, self.prefix)
        self.stale, self.passed_over, self.foreign = (
            extras.stale,
            extras.passed_over,
            extras.foreign,
        )
        self.cache_scales = extras.cache_scales
        self.gaps: list[str] = []
        """Stored names without which a packing is not whole."""
        self.packings = list(self._packings())

    @cached_property
    def live(self) -> dict[str, Packing]:
        return {name: packing for packing in self.packings for name in packing.live}

    @cached_property
    def quantized(self) -> set[str]:
        """The stored names of the weights that have companions. Some exist only as those."""
        return set(self.companions.values())

    @cached_property
    def companions_of(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, owner in self.companions.items():
            found.setdefault(owner, []).append(name)
        return found

    @cached_property
    def is_rerooted(self) -> bool:
        """Whether most names have the base model's name where the model has not, or reversed."""
        base = f"{self.architecture.base_prefix}."
        pairs = [(self.bare(own.names[0]), own.live[0]) for own in self.packings if not own.rule]
        count = sum(live == base + name or base + live == name for name, live in pairs)
        return 2 * count > len(pairs)

    def rooted_names(self) -> dict[str, str]:
        """Give each name without a wrapper's prefix, and under the root that the model has."""
        names = {name: self.bare(name) for name in self.shapes}
        base = f"{self.architecture.base_prefix}."
        for name, own in names.items() if self.is_rerooted else ():
            if place := self._places.get(self.companions.get(name, name)):
                root = base if place.live[0].startswith(base) else ""
                names[name] = root + own.removeprefix(base).removeprefix(base)
        return names

    def as_model(self, architecture: Architecture) -> "Reading":
        """Read the same names as another model's."""
        return read_names(architecture, self.shapes, self._is_folder, self._owners)

    def of_names(self, shapes: Shapes) -> "Reading":
        """Read other names as the same model's."""
        return read_names(self.architecture, shapes, self._is_folder, self._owners)

    @property
    def explained(self) -> int:
        return len(self.shapes) - len(self.foreign)

    @cached_property
    def turnable(self) -> dict[str, str]:
        """The live name of each stored stack that is transposed if its shape asks for that."""
        by_shape = (own for own in self.packings if own.rule and own.rule.goes_by_shape)
        return {own.names[0]: own.live[0] for own in by_shape if own.names[0] in self.shapes}

    @property
    def is_turned(self) -> bool:
        pairs = self.turnable.items()
        return any(self.shapes[name] != self.live_shapes.get(live) for name, live in pairs)

    def bare(self, name: str) -> str:
        return name.removeprefix(self.prefix)

    def context(self, packing: Packing) -> "operations.Context":
        from reshard._architectures import operations

        wanted = [self.architecture.shape(name) for name in packing.live]
        return operations.Context(self.architecture.settings, wanted)

    @cached_property
    def live_shapes(self) -> dict[str, Shape | str]:
        """The shape that each live weight would get, or why it cannot be made."""
        found: dict[str, Shape | str] = {}
        made: dict[object, list[Shape] | str] = {}
        for packing in self.packings:
            lanes = tuple(tuple(map(self.shapes.get, lane)) for lane in packing.stored)
            if any(None in lane for lane in lanes) or self._is_packed(packing):
                continue
            if packing.rule is None:
                found[packing.live[0]] = lanes[0][0] or ()
                continue
            context = self.context(packing)
            key = packing.rule, lanes, tuple(context.wanted)
            if key not in made:
                made[key] = _shapes_after(packing.rule, lanes, context)
            if isinstance(own := made[key], str):
                found |= dict.fromkeys(packing.live, own)
            else:
                found |= zip(packing.live, own, strict=True)
        return found

    def _is_packed(self, packing: Packing) -> bool:
        """Whether its stored shapes may be a quantization kernel's own."""
        if packing.rule and packing.rule.takes_scales and any(packing.stored[1:]):
            return True
        return not self._by_kernel.isdisjoint(packing.names)

    @cached_property
    def _by_kernel(self) -> set[str]:
        return {own for name, own in self.companions.items() if name != own + FP8_SCALES}

    def _within_prefix(self, placer: Places) -> tuple[bool, dict[str, Place]]:
        """Place the names without their prefix. The model's head may lie outside the wrapper."""
        inside = {self.bare(name): name for name in self.shapes if name.startswith(self.prefix)}
        is_live, places = placer.of(inside, self._is_folder)
        taken = {live for place in places.values() for live in place.live}
        outside = placer.converted([n for n in self.shapes if not n.startswith(self.prefix)])
        beside = {name: own for name, own in outside.items() if taken.isdisjoint(own.live)}
        return is_live, {inside[name]: place for name, place in places.items()} | beside

    def _find_companions(self, names: list[str], placer: Places) -> None:
        found = dict(self._owners)
        owners = {name: owner for name in names if (owner := found.get(name) or owner_of(name))}
        placed = placer.converted({self.bare(owner) for owner in owners.values()})
        for name, owner in owners.items():
            if placer.is_known(place := self._places.get(owner) or placed[self.bare(owner)]):
                self.companions[name], self._places[owner] = owner, place

    def _packings(self) -> Iterator[Packing]:
        groups: dict[tuple[Rule, tuple[str, ...]], dict[tuple[int, int | None], str]] = {}
        for name, place in self._places.items():
            if place.rule is None:
                yield Packing(((name,),), place.live)
            else:
                groups.setdefault((place.rule, place.live), {})[place.lane, place.number] = name
        for (rule, live), names in groups.items():
            yield Packing(self._lanes(rule, live, names), live, rule)

    def _lanes(
        self, rule: Rule, live: tuple[str, ...], names: Mapping[tuple[int, int | None], str]
    ) -> tuple[tuple[str, ...], ...]:
        """Put a packing's names in order, and record those that it lacks."""
        numbers: Collection[int | None] = [None]
        if rule.is_numbered(0):
            wanted = self.architecture.shape(live[0]) if rule.steps[0][0] != "join" else None
            count = wanted[0] * len(live) if wanted and wanted[0] else 0
            numbers = range(min(max(count, *((own or 0) + 1 for _, own in names)), 1 << 20))
        lanes = range(len(rule.patterns))
        needed = lanes[:1] if rule.takes_scales else lanes
        example = next(iter(names.items()))
        for key in ((lane, own) for lane in needed for own in numbers if (lane, own) not in names):
            self.gaps.append(_sibling(rule, example, key))
        return tuple(tuple(names[lane, n] for n in numbers if (lane, n) in names) for lane in lanes)


def owners_in(checkpoint: Checkpoint) -> Owners:
    weights = quantized_weights(checkpoint).values()
    return tuple((part, own.name) for own in weights for part in own.parts if part != own.name)


def read_names(
    architecture: Architecture, shapes: Shapes, is_folder: bool, owners: Owners = ()
) -> Reading:
    return _read_names(architecture, tuple(shapes.items()), is_folder, owners)


@job_cache(maxsize=4)
def _read_names(
    architecture: Architecture,
    shapes: tuple[tuple[str, Shape | None], ...],
    is_folder: bool,
    owners: Owners,
) -> Reading:
    return Reading(architecture, dict(shapes), is_folder, owners)


def _sibling(
    rule: Rule, known: tuple[tuple[int, int | None], str], wanted: tuple[int, int | None]
) -> str:
    """Give the name that a lacking part of a packing would have, by one that is there."""
    (lane, number), name = known
    words = (re.findall(r"[A-Za-z_]\w+", rule.patterns[at]) for at in (lane, wanted[0]))
    for old, new in zip(*words, strict=False):
        name = new.join(name.rsplit(old, 1))
    return re.sub(rf"(.*[._]){number}\.", rf"\g<1>{wanted[1]}.", name, count=1)


def _shapes_after(
    rule: Rule, lanes: tuple[tuple[Shape | None, ...], ...], context: "operations.Context"
) -> list[Shape] | str:
    from reshard._architectures import operations

    tensors: list[list[Node]] = [[ops.zeros(FLOAT32, own or ()) for own in lane] for lane in lanes]
    try:
        made = operations.run(rule.steps, tensors, context)
    except ConversionError as error:
        return str(error)
    return [lane[0].shape for lane in made]
