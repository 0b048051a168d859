"""Where in the live model each stored name belongs."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from reshard._architectures.architecture import Architecture
from reshard._architectures.conversions import LOAD, SAVE, Rule, Rules


class Place(NamedTuple):
    live: tuple[str, ...]
    """The live weights that the tensor is, or is a part of."""
    rule: Rule | None = None
    """The conversion, unless it only has another name."""
    lane: int = 0
    """Which of the rule's patterns it matches."""
    number: int | None = None


class Places:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self._weights = architecture, architecture.weights
        self._rules = Rules(architecture, LOAD)

    def of(self, names: Collection[str], is_folder: bool) -> tuple[bool, dict[str, Place]]:
        """Place names as live or as stored ones, whichever explains more. True means live.

        The choice is for all names at once: some conversions keep the name and move the values.
        """
        direct = {name: Place((self._rooted(name),)) for name in names}
        if all(map(self.is_listed, direct.values())) and not self._rules.may_keep_names:
            return True, direct
        converted = self.converted(names)
        as_live, as_stored = self._score(direct.values()), self._score(converted.values())
        if as_live < as_stored or (as_live == as_stored and is_folder and self._repacks(converted)):
            return False, converted
        by_shape = {n: own for n, own in converted.items() if own.rule and own.rule.goes_by_shape}
        return True, direct | by_shape

    def converted(self, names: Collection[str]) -> dict[str, Place]:
        """Place names as transformers does when it loads a folder."""
        found: dict[str, Place] = {}
        stacks: dict[tuple[str, str], Place] = {}  # The experts of one stack are placed once.
        for name, renamed in self._rules.renamed(names).items():
            before, _, tail = renamed.rpartition("experts.")
            number, _, after = tail.partition(".")
            if (stack := stacks.get((before, after))) and number.isdecimal():
                found[name] = Place(stack.live, stack.rule, stack.lane, int(number))
                continue
            place = self._place(renamed)
            if not self.is_listed(place):
                place = Place((name,)) if name in self._weights else place
            elif str(place.number) == number:
                stacks[before, after] = place
            found[name] = place
        return found

    def _place(self, renamed: str) -> Place:
        if conversion := self._rules.conversion_of(renamed):
            rule, hit = conversion
            return Place(tuple(map(self._rooted, rule.results(hit))), rule, hit.pattern, hit.number)
        return Place((self._rooted(renamed),))

    def listed_among(self, names: Collection[str]) -> list[str]:
        return [name for name, place in self.converted(names).items() if self.is_listed(place)]

    def is_listed(self, place: Place) -> bool:
        return place.live[0] in self._weights

    def is_known(self, place: Place) -> bool:
        return self.is_listed(place) or self._architecture.is_open(place.live[0])

    def _score(self, places: Iterable[Place]) -> tuple[int, int]:
        known = list(filter(self.is_known, places))
        return sum(map(self.is_listed, known)), len(known)

    def _repacks(self, converted: Mapping[str, Place]) -> bool:
        """Whether a folder has the live names, and yet other values under some of them."""
        if not any(place.rule for place in converted.values()):
            return False
        saved = Rules(self._architecture, SAVE).renamed(converted)
        return all(name == own for name, own in saved.items())

    def _rooted(self, name: str) -> str:
        """Add or remove the base model's name, where that makes a name one of the model's."""
        if name not in self._weights:
            base = f"{self._architecture.base_prefix}."
            for other in (name.removeprefix(base), base + name):
                if other in self._weights:
                    return other
        return name
