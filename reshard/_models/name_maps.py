"""Between a model's tensor names in one naming, and the roles that they hold."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._core.deferring import Regex
from reshard._models.families import usual_rules
from reshard._models.model import Expected, Model
from reshard._models.name_rules import NameRule, Order
from reshard._models.namings import NAMINGS, Naming, related_namings
from reshard._models.roles import MULTI_TOKEN, PARAMETERS, Role

_NUMBER = Regex(r"(?<=\.)(0|[1-9][0-9]{0,8})(?=\.)")
_PLACEHOLDER = Regex(r"\{(\w+)\}")
_ROOT = "model."

_Candidate = tuple[NameRule, str, list[str]]
"""A rule, a parameter, and what the numbers in the name count."""


class Match(NamedTuple):
    """What a name stands for."""

    rule: NameRule
    parameter: str
    layer: int | None = None
    expert: int | None = None
    number: int | None = None

    @property
    def module(self) -> str:
        return self.rule.modules[0]

    def roles(self, expert: int | None = None) -> list[Role]:
        place = self.layer, self.expert if expert is None else expert, self.number
        return [Role(module, self.parameter, *place) for module in self.rule.modules]


class NameMap:
    """A model's names in one naming. `root` replaces the `model.` that starts most of them."""

    def __init__(
        self, model: Model, naming: Naming, root: str = _ROOT, first: Sequence[NameRule] = ()
    ) -> None:
        self.model, self.naming, self.root = model, naming, root
        listed = [rule for name in related_namings(naming) for rule in model.family.rules[name]]
        if root != _ROOT:
            listed = [s._replace(pattern=re.sub(r"^model\.", root, s.pattern)) for s in listed]
        self._rules = list(dict.fromkeys((*first, *listed)))
        self._expected: dict[tuple[NameRule, str], Expected | None] = {}

    @property
    def rotates_neighbours(self) -> bool | None:
        """Whether rotary pairs are neighbouring rows. None: as the family."""
        if self.naming.keeps_trained_rows:
            from reshard._models.megatron_settings import interleaves_rotary

            return interleaves_rotary({}, self.model)
        return (self.naming.variant(self.model.family.title) or self.naming).rotates_neighbours

    def match(self, name: str, shape: Shape | None = None) -> Match | None:
        """Find what a name stands for. Of several rules, the first that fits `shape` wins."""
        pieces = _NUMBER.split(name)
        candidates = self._by_text.get(tuple(pieces[::2]))
        if candidates and self.model.family.has_fixed_numbers:
            candidates = _with_numbers(candidates, pieces[1::2])
        if candidates is None:
            rules = (rule for rule in self.as_is if name.startswith(rule.pattern))
            return next((Match(rule, name[len(rule.pattern) :]) for rule in rules), None)
        if len(candidates) > 1:
            candidates = [c for c in candidates if self.fits(*c[:2], shape)] or candidates
        matches = [self._number(candidate, pieces) for candidate in candidates]
        if len(matches) > 1 and self.model.family.file.kinds:
            return next(filter(self._suits_layer, matches), matches[0])
        return matches[0]

    def _suits_layer(self, match: Match) -> bool:
        """Whether its kind of layer has the module. Kinds may give one name to different ones."""
        blocks = self.model.family.blocks
        return any(match.module in blocks[b].roles for b in self.model.blocks_in(match.layer))

    def _number(self, candidate: _Candidate, pieces: Sequence[str]) -> Match:
        rule, parameter, placeholders = candidate
        numbers = dict(zip(placeholders, map(int, pieces[1::2]), strict=True))
        layer = numbers.get("layer", numbers.get("mtp_as_layer"))
        if "mtp_stack" in numbers:
            each = self.model.mtp_stack_layers
            inner = numbers.get("mtp_in_stack", each - 1 if "mtp_norm" in rule.modules else 0)
            numbers["mtp"] = numbers["mtp_stack"] * each + inner
        if "mtp" in numbers or self._is_for_first_multi_token(rule):
            layer = self.model.layers + numbers.get("mtp", 0)
        return Match(rule, parameter, layer, numbers.get("expert"), numbers.get("number"))

    def _is_for_first_multi_token(self, rule: NameRule) -> bool:
        """A name without a number serves the usual model, which has one such layer."""
        roles = self.model.family.blocks[MULTI_TOKEN].roles
        return rule.modules[0] in roles and "{" not in rule.pattern

    def rule_for(self, role: Role, neighbours: Collection[str]) -> Match | None:
        """Find the rule that writes a role. `neighbours` are the modules in its layer."""
        is_extra = role.layer is not None and role.layer >= self.model.layers
        for rule in self._by_module.get(role.module, ()):
            if (
                is_extra
                and role.layer != self.model.layers
                and self._is_for_first_multi_token(rule)
            ):
                continue
            has_neighbour = rule.beside is None or rule.beside in neighbours
            if has_neighbour and (is_extra or "{mtp" not in rule.pattern):
                expert = None if rule.stacked else role.expert
                return Match(rule, role.parameter, role.layer, expert, role.number)
        return None

    def name(self, match: Match) -> str:
        layer, name = match.layer or 0, match.rule.name(match.parameter)
        if "{" not in match.rule.pattern:
            return name
        layers = {"layer": layer, "mtp_as_layer": layer, "mtp": layer - self.model.layers}
        stack, inner = divmod(layers["mtp"], self.model.mtp_stack_layers)
        layers |= {"mtp_stack": stack, "mtp_in_stack": inner}
        return name.format(**layers, expert=match.expert, number=match.number)

    def expected(self, rule: NameRule, parameter: str) -> Expected | None:
        """Return the stored shape of a weight or a bias, without padding."""
        if (rule, parameter) not in self._expected:
            self._expected[rule, parameter] = self._shape(rule, parameter)
        return self._expected[rule, parameter]

    def fits(self, rule: NameRule, parameter: str, shape: Shape | None) -> bool:
        expected = self.expected(rule, parameter)
        if expected is None or shape is None or shape == expected:
            return True
        if len(shape) != len(expected):
            return False
        if self.naming.vocab_multiple > 1 and self.model.modules[rule.modules[0]].is_vocabulary:
            shape = (min(shape[0], self.model.vocab), *shape[1:])
        return all(size in (None, own) for own, size in zip(shape, expected, strict=True))

    def preferring(self, matches: Iterable[Match]) -> NameMap:
        """Return a map that writes the names which another checkpoint has."""
        matches = list(matches)
        rules = {match.rule for match in matches}
        if all((match.layer or 0) < self.model.layers for match in matches):
            # It has no multi-token layer, and the names of its layers must not claim one.
            modules = {rule.modules for rule in rules}
            rules |= {r for r in self._rules if "{mtp" in r.pattern and r.modules in modules}
        # A name that is written beside several roles is read by the first of those rules.
        plain = {rule._replace(beside=None) for rule in rules}
        rules |= {r for r in self._rules if r.beside and r._replace(beside=None) in plain}
        used = sorted(rules, key=self._rules.index)
        return type(self)(self.model, self.naming, self.root, used + self._rules)

    def for_state(self) -> NameMap:
        """Return a map that writes the parameters by which the optimizer keeps its state."""
        own = [rule for rule in self.model.family.rules[self.naming.name] if rule.for_state]
        return NameMap(self.model, self.naming, self.root, own + self._rules) if own else self

    def _shape(self, rule: NameRule, parameter: str) -> Expected | None:
        if parameter not in ("weight", "bias") or self.model.modules[rule.modules[0]].as_is:
            return None
        lengths = [self.model.shapes[module][0] for module in rule.modules]
        shape: Expected = (None if None in lengths else sum(filter(None, lengths)),)
        if rule.order is Order.ON_AXIS:
            shape = (len(lengths), lengths[0])
        if parameter == "weight":
            shape += self.model.shapes[rule.modules[0]][1:]
        if rule.transposed:
            shape = shape[::-1]
        if rule.as_row:
            shape = (1, *shape)
        return (self.model.experts or None, *shape) if rule.stacked else shape

    @cached_property
    def as_is(self) -> list[NameRule]:
        """The rules for whatever has a prefix, the longest first."""
        rules = (rule for rule in self._rules if self.model.modules[rule.modules[0]].as_is)
        return sorted(rules, key=lambda rule: -len(rule.pattern))

    @property
    def modules_as_is(self) -> Collection[str]:
        """The modules of towers that are kept as they are, with those named inside them."""
        return self.model.family.tower_modules if self.as_is else ()

    @cached_property
    def _by_text(self) -> dict[tuple[str, ...], list[_Candidate]]:
        return _candidates_by_text(tuple(self._rules))

    @cached_property
    def _by_module(self) -> dict[str, list[NameRule]]:
        found: dict[str, list[NameRule]] = {}
        for rule in self._rules:
            for module in rule.modules:
                found.setdefault(module, []).append(rule)
        return found


@lru_cache(maxsize=32)  # A job makes a map of each naming several times.
def _candidates_by_text(rules: tuple[NameRule, ...]) -> dict[tuple[str, ...], list[_Candidate]]:
    found: dict[tuple[str, ...], list[_Candidate]] = {}
    for rule in rules:
        for text, candidate in _candidates(rule):
            found.setdefault(text, []).append(candidate)
    return found


@lru_cache(maxsize=4096)  # Namings share most rules.
def _candidates(rule: NameRule) -> list[tuple[tuple[str, ...], _Candidate]]:
    """Return each parameter's name as the text between its numbers, and what it stands for."""
    *pieces, end = _PLACEHOLDER.split(_NUMBER.sub(r"{\1}", rule.pattern))
    texts, numbers, name_end = pieces[::2], pieces[1::2], NameRule(end).name
    return [((*texts, name_end(own)), (rule, own, numbers)) for own in dict.fromkeys(PARAMETERS)]


def _with_numbers(candidates: list[_Candidate], numbers: list[str]) -> list[_Candidate] | None:
    """Keep those whose patterns spell out no other numbers, as `mlp.0.weight` does."""

    def agrees(candidate: _Candidate) -> bool:
        pairs = zip(candidate[2], numbers, strict=True)
        return all(wanted == number for wanted, number in pairs if wanted.isdecimal())

    return list(filter(agrees, candidates)) or None


def namings_that_write(names: Iterable[str], framework: str) -> list[str]:
    """Find those of a framework's namings that have the most of these names. It needs no config."""
    texts = Counter(tuple(_NUMBER.split(name)[::2]) for name in names)
    counts = {}
    for naming in NAMINGS.values():
        if naming.framework == framework:
            rules = (rule for rule in usual_rules(naming.name) if not rule.for_state)
            own = {text for rule in rules for text, _ in _candidates(rule)}
            counts[naming.name] = sum(count for text, count in texts.items() if text in own)
    most = max(counts.values())
    return [name for name, count in counts.items() if count == most and 2 * most > texts.total()]


class _Score(NamedTuple):
    """How well a naming explains a checkpoint, with the weightiest evidence first."""

    named: int
    fitting: int
    is_likely: bool
    as_written: int
    as_is: int
    """The names in towers that are kept as they are. Namings share those, so they have no say."""


def detect_naming(
    model: Model, shapes: Mapping[str, Shape | None], likely: str, others: Iterable[NameMap] = ()
) -> NameMap | None:
    """Find the naming that explains the most names, and then the most shapes.

    Paddle may have transformers' names, so only shapes tell them apart, or else `likely`.
    `others` are maps to consider beside those of the namings as they are.
    """
    most = 1 if model.family.has_fixed_numbers else 0  # Only the layer's, or all.
    kinds = Counter((_NUMBER.sub("0", name, most), shape) for name, shape in shapes.items())
    roots = {name.partition("layers.")[0] for name, _ in kinds if "layers.0." in name}
    older = [root for root in sorted(roots) if root != _ROOT and root.count(".") == 1][:1]
    scores = {m: _score(m, kinds, likely) for m in (*_name_maps(model, roots, older), *others)}
    name_map, score = max(scores.items(), key=lambda pair: pair[1])
    is_guess = name_map.root in older and not score.is_likely and score.fitting < score.named
    return name_map if 2 * score.named > len(shapes) - score.as_is and not is_guess else None


def _name_maps(model: Model, roots: set[str], older: list[str]) -> Iterator[NameMap]:
    namings = [naming for naming in NAMINGS.values() if naming.has_family(model.family.title)]
    yield from (NameMap(model, naming) for naming in namings)
    yield from (NameMap(model, n, root) for n in namings if n.takes_any_root for root in older)
    yield from (NameMap(model, n, root) for n in namings for root in n.other_roots if root in roots)


def _score(name_map: NameMap, kinds: Counter[tuple[str, Shape | None]], likely: str) -> _Score:
    found = [
        (m, shape, n) for (name, shape), n in kinds.items() if (m := name_map.match(name, shape))
    ]
    silent = name_map.modules_as_is
    as_is = sum(n for match, _, n in found if match.module in silent)
    found = [one for one in found if one[0].module not in silent]
    is_likely = name_map.naming.framework == NAMINGS[likely].framework
    if not is_likely and _is_as_transformers_saves(name_map, found):
        return _Score(0, 0, is_likely, 0, as_is)
    modules = {module for match, _, _ in found for module in match.rule.modules}
    named = fitting = as_written = 0
    for match, shape, count in found:
        named += count
        if name_map.fits(match.rule, match.parameter, shape):
            fitting += count
        written = name_map.rule_for(match.roles()[0], modules)
        if written and written.rule == match.rule:
            as_written += 1
    return _Score(named, fitting, is_likely, as_written, as_is)


def _is_as_transformers_saves(
    name_map: NameMap, found: Iterable[tuple[Match, object, int]]
) -> bool:
    """Beside a tower, transformers saves a server's names, but for the language model's fused."""
    towers = name_map.model.family.tower_modules
    is_alike = name_map.naming.has_name_tables and bool(towers)
    return is_alike and all(len(m.rule.modules) == 1 or m.module in towers for m, _, _ in found)


class Rival(NamedTuple):
    naming: Naming
    name: str
    """A tensor that would mean something else in it."""


def rival_of(name_map: NameMap, shapes: Mapping[str, Shape | None]) -> Rival | None:
    """Find another framework's naming that has the same names and shapes, and other packing."""
    for naming in NAMINGS.values():
        if naming.framework != name_map.naming.framework:
            other = NameMap(name_map.model, naming, name_map.root)
            if (name := _packed_otherwise(name_map, other, shapes)) is not None:
                return Rival(naming, name)
    return None


def _packed_otherwise(
    own: NameMap, other: NameMap, shapes: Mapping[str, Shape | None]
) -> str | None:
    """Find a tensor that the two pack differently, unless a name or shape tells them apart."""
    found = None
    for name, shape in shapes.items():
        packing, rival = (_packing(name_map, name, shape) for name_map in (own, other))
        if packing is not None and rival is None:
            return None
        if packing is not None and packing != rival:
            found = found or name
    return found


def _packing(name_map: NameMap, name: str, shape: Shape | None) -> object:
    """Return how a tensor is packed, or None if the naming has none of this name and shape."""
    match = name_map.match(name, shape)
    if match is None or not name_map.fits(match.rule, match.parameter, shape):
        return None
    rule = match.rule
    return rule.modules, rule.order, rule.transposed and len(shape or ()) > 1
