"""The rules by which transformers turns a file's names into the live model's, and back."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from reshard._architectures.architecture import Architecture
from reshard._architectures.table import Json, entry
from reshard._core.deferring import Regex

LOAD, SAVE = "load", "save"
_FOR_ALL = "legacy"
_LAYER, _ANY_LAYER = Regex(r"(?<=\.)(\d+)(?=\.)"), "9081726354"


class Hit(NamedTuple):
    """Where a rule's pattern was found in a name."""

    before: str
    after: str
    pattern: int
    """Which of the rule's patterns it was."""
    found: re.Match[str]

    @property
    def number(self) -> int | None:
        """The expert, or the piece, that the name stands for."""
        number = self.found.groupdict().get("number")
        return None if number is None else int(number)


class Rule:
    """One direction of a renaming, or of a conversion that also moves data."""

    def __init__(self, both: Json, direction: str, scopes: Sequence[str]) -> None:
        self._both, self._declared, self._scopes = both, both[direction], scopes
        self.steps: Json = self._declared.get("steps")
        """The operations of a conversion. None for a renaming."""
        self.patterns: Sequence[str] = self._declared["from"]

    @property
    def saving_steps(self) -> Json:
        return self._both[SAVE]["steps"]

    @property
    def goes_by_shape(self) -> bool:
        """Whether it transposes only a tensor that does not have the wanted shape."""
        return bool(self.steps and self.steps[0][0] == "transpose" and self.steps[0][3])

    @property
    def takes_scales(self) -> bool:
        """Whether its patterns after the first are for scales, which a file need not have."""
        return bool(self.steps) and self.steps[0] == ["dequantize"]

    @property
    def reads_numbers(self) -> bool:
        """Whether it treats some layers otherwise than the rest."""
        return "by_number" in self._declared or any(map(_LAYER.search, self._scopes))

    def is_same(self, other: "Rule") -> bool:
        """Whether the two are one rule, in whichever direction."""
        return bool(self._both == other._both)

    @cached_property
    def _compiled(self) -> list[tuple[int, re.Pattern[str]]]:
        by_length = sorted(enumerate(self.patterns), key=lambda pair: -len(pair[1]))
        return [(at, re.compile(pattern)) for at, pattern in by_length]

    def is_numbered(self, pattern: int) -> bool:
        return "(?P<number>" in self.patterns[pattern]

    def find(self, name: str) -> Hit | None:
        """Find the leftmost of the patterns, within the part of the model that the rule is for."""
        if not any(map(name.__contains__, self._declared["words"])):
            return None
        for scope in self._scopes:
            if name.startswith(scope):
                break
        else:
            return None
        rest, best = name[len(scope) :], None
        for at, pattern in self._compiled:
            if (found := pattern.search(rest)) and (not best or found.start() < best[1].start()):
                best = at, found
        if best is None:
            return None
        before, _, after = rest.partition(best[1][0])
        return Hit(scope + before, after, *best)

    def results(self, hit: Hit) -> tuple[str, ...]:
        """Give the names that a hit leads to. A `*` in one stands for a number."""
        targets, groups = self._declared["to"], hit.found.groups()
        if "pairs" in self._declared:  # Two stored blocks are one layer.
            layer, odd = divmod(int(groups[0]), 2)
            targets, groups = [self._declared["pairs"][groups[1]][odd]], (str(layer),)
        elif "shift" in self._declared:
            groups = (str(int(groups[0]) + self._declared["shift"]),)
        elif "together" in self._declared:
            targets = [targets[hit.pattern]]
        first = groups[0] or "" if groups else ""
        return tuple(hit.before + target.replace("\\1", first) + hit.after for target in targets)

    def rename(self, names: Mapping[str, str]) -> dict[str, str]:
        """Give the new values for those of `names` that the rule changes."""
        words = self._declared["words"]
        likely = {key: name for word in words for key, name in names.items() if word in name}
        hits = {key: hit for key, name in likely.items() if (hit := self.find(name))}
        if "together" in self._declared and all(hit.pattern for hit in hits.values()):
            return {}  # Such a chain of names moves up only if its first link is there.
        return {key: self.results(hit)[0] for key, hit in hits.items()}


class Rules:
    """A model's rules for one direction, in their order."""

    def __init__(self, architecture: Architecture, direction: str) -> None:
        rules = [
            Rule(both, direction, scopes)
            for both, scopes in _declared_for(architecture, with_legacy=direction == LOAD)
            if direction in both
        ]
        rules = rules if direction == LOAD else rules[::-1]
        self._renamings = [rule for rule in rules if rule.steps is None]
        self._conversions = [rule for rule in rules if rule.steps is not None]

    @property
    def may_keep_names(self) -> bool:
        """Whether a conversion may move values and leave their name, as one of one tensor can."""
        return any(
            len(rule.patterns) == 1 and not rule.is_numbered(0) for rule in self._conversions
        )

    def renamed(self, names: Iterable[str]) -> dict[str, str]:
        """Apply all renamings in turn, and to one layer for all if none tells layers apart."""
        if any(rule.reads_numbers for rule in self._renamings):
            return self._rename_each(names)
        parts = {name: _LAYER.split(name, maxsplit=1) for name in names}
        general = {name: _ANY_LAYER.join(own[::2]) for name, own in parts.items()}
        new = self._rename_each(set(general.values()))
        return {
            n: new[general[n]].replace(_ANY_LAYER, "".join(own[1:2])) for n, own in parts.items()
        }

    def _rename_each(self, names: Iterable[str]) -> dict[str, str]:
        result = {name: name for name in names}
        for rule in self._renamings:
            result |= rule.rename(result)
        return result

    def conversion_of(self, name: str) -> tuple[Rule, Hit] | None:
        for rule in self._conversions:
            if hit := rule.find(name):
                return rule, hit
        return None


def dropped_modules(architecture: Architecture) -> Iterator[tuple[str, str]]:
    """Yield each inner part's prefix, and a module after it that loading takes out of the names."""
    for part in architecture.parts:
        for rule in (_rules_under(part.declared["class"]) or ()) if part.prefix else ():
            if SAVE not in rule and rule[LOAD]["to"] == ["\\1"]:
                yield part.prefix, rule[LOAD]["words"][0]


def _rules_under(key: str) -> Json:
    found = entry("conversions", key)
    return entry("conversions", found) if isinstance(found, str) else found


def _declared_for(
    architecture: Architecture, with_legacy: bool
) -> Iterator[tuple[Json, list[str]]]:
    """Yield each part's rules, by its class or else its type, unless a part around it has them."""
    taken: list[tuple[str, str]] = []
    base = f"{architecture.base_prefix}." if architecture.base_prefix else ""
    for part in architecture.parts:
        name, kind = part.declared["class"], getattr(part.settings, "model_type", "")
        key = name if _rules_under(name) is not None else kind
        if any(own in (name, key) and part.prefix.startswith(outer) for own, outer in taken):
            continue
        if (rules := _rules_under(key)) is not None:
            taken += [(name, part.prefix), (key, part.prefix)]
            scope = part.prefix.removeprefix(architecture.base_prefix).removeprefix(".")
            yield from ((rule, [base + scope, scope] if part.prefix else [""]) for rule in rules)
    if with_legacy:
        yield from ((rule, [""]) for rule in _rules_under(_FOR_ALL))
