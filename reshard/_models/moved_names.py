"""Finding the roles of names that a release of a server has moved.

Of several names for one storage a server saves the alphabetically first, so a refactoring changes
the way to a module, and leaves its last word and its shape.
"""

from collections.abc import Callable, Collection, Iterator, Mapping

from reshard._core.box import Shape
from reshard._core.deferring import Regex
from reshard._models.buffers import is_buffer
from reshard._models.model import Model
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_rules import NameRule
from reshard._models.namings import NAMINGS

Fits = Callable[[str, Match], bool]
"""Whether a named tensor has the shape of what it would stand for."""

_IN_LAYER = Regex(r"([a-z_.]+\.layers\.)(0|[1-9][0-9]{0,8})(\.[^{}]+)")
_NUMBER_OR_BRACE = Regex(r"\.\d+\.|[{}]")


def moved_maps(model: Model, shapes: Mapping[str, Shape | None], likely: str) -> Iterator[NameMap]:
    """Yield a map of these names for each server's naming that there is reason to think of."""
    for naming in NAMINGS.values():
        if naming.has_name_tables and (naming.name == likely or naming.shows_in(shapes)):
            usual = NameMap(model, naming)

            def fits(name: str, match: Match, usual: NameMap = usual) -> bool:
                return usual.fits(match.rule, match.parameter, shapes[name])

            yield with_moved_names(usual, shapes, fits)


def with_moved_names(usual: NameMap, names: Collection[str], fits: Fits) -> NameMap:
    """Add rules for the names that a table lists, and for others that can mean only one thing."""
    model, naming = usual.model, usual.naming
    unknown = [name for name in names if not usual.match(name) and not is_buffer(name, usual)]
    if not unknown:
        return usual
    listed = NameMap(model, naming, first=list(_listed_rules(usual)))
    rules = list(dict.fromkeys(match.rule for name in unknown if (match := listed.match(name))))
    known = NameMap(model, naming, first=rules)
    held: dict[int | None, set[str]] = {}
    for match in filter(None, map(known.match, names)):
        if match.parameter == "weight":
            held.setdefault(match.layer, set()).update(match.rule.modules)
    options: dict[int | None, dict[str, list[NameRule]]] = {}
    for name in unknown:
        if not known.match(name):
            layer, own = _rules_by_last_word(name, usual, fits)
            options.setdefault(layer, {})[name] = own
    found = (_settle(own, held.get(layer, set()), layer, model) for layer, own in options.items())
    return NameMap(model, naming, first=[*rules, *_unanimous([r for own in found for r in own])])


def _listed_rules(usual: NameMap) -> Iterator[NameRule]:
    from reshard._models.name_tables import all_changes, stem_in, with_stem

    rules = usual.model.family.rules[usual.naming.name]
    for change in all_changes(usual.model):
        yield from change.repackings(rules)
        for old, new in change.renames.items():
            yield from (with_stem(rule, new) for rule in rules if stem_in(rule.pattern) == old)


def _rules_by_last_word(name: str, usual: NameMap, fits: Fits) -> tuple[int | None, list[NameRule]]:
    """Find a name's layer, and a rule for each weight that has its last word and its shape."""
    parts, rules = _IN_LAYER.fullmatch(name), list[NameRule]()
    layer, text = (int(parts[2]), f"{parts[1]}{{layer}}{parts[3]}") if parts else (None, name)
    if _NUMBER_OR_BRACE.search(parts[3] if parts else name):
        return layer, rules
    for rule in usual.model.family.rules[usual.naming.name]:
        ending = rule.name("weight").removeprefix(rule.pattern)
        pattern = text.removesuffix(ending)
        if (
            text.endswith(ending)
            and ("{layer}" in rule.pattern) == bool(parts)
            and _last_word(pattern) == _last_word(rule.pattern)
            and fits(name, Match(rule, "weight", layer))
        ):
            rules.append(rule._replace(pattern=pattern))
    return layer, list(dict.fromkeys(rules))


def _last_word(pattern: str) -> str:
    return pattern[pattern.rfind(".", 0, -1) + 1 :].lstrip("_")


def _settle(
    options: Mapping[str, list[NameRule]], held: set[str], layer: int | None, model: Model
) -> list[NameRule]:
    """Keep the rules that are alone in giving a layer a module which it needs or may have."""
    free = [[rule for rule in own if held.isdisjoint(rule.modules)] for own in options.values()]
    sure = {module for own in free if len(own) == 1 for module in own[0].modules}
    optional = {name for name, module in model.modules.items() if module.is_optional}
    wanted = optional.union(model.needed_in(layer, held | sure))
    free = [[rule for rule in own if wanted.issuperset(rule.modules)] for own in free]
    claims = [module for own in free for rule in own for module in rule.modules]
    alone = (own[0] for own in free if len(own) == 1)
    return [rule for rule in alone if all(claims.count(module) == 1 for module in rule.modules)]


def _unanimous(rules: Collection[NameRule]) -> list[NameRule]:
    """Leave out the patterns that would mean one thing in one layer, and another in the next."""
    distinct = dict.fromkeys(rules)
    patterns = [rule.pattern for rule in distinct]
    return [rule for rule in distinct if patterns.count(rule.pattern) == 1]
