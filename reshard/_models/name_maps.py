"""Between a model's tensor names in one naming, and the roles that they hold."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._models.model import Model
from reshard._models.name_rules import NameRule
from reshard._models.namings import NAMINGS, Naming
from reshard._models.roles import MODULES, PARAMETERS, Role

_NUMBER = re.compile(r"(?<=\.)(0|[1-9][0-9]{0,8})(?=\.)")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_ROOT = "model."

Expected = tuple[int | None, ...]


class Match(NamedTuple):
    """What a name stands for."""

    spelling: NameRule
    parameter: str
    layer: int | None = None
    expert: int | None = None

    @property
    def module(self) -> str:
        return self.spelling.modules[0]

    def roles(self, expert: int | None = None) -> list[Role]:
        number = self.expert if expert is None else expert
        return [Role(m, self.parameter, self.layer, number) for m in self.spelling.modules]


class NameMap:
    """`root` replaces the `model.` that starts most names, as `llama.` does in older Paddle."""

    def __init__(
        self, model: Model, naming: Naming, root: str = _ROOT, first: Sequence[NameRule] = ()
    ) -> None:
        self.model, self.naming, self.root = model, naming, root
        related = [n for n in NAMINGS.values() if n.framework == naming.framework]
        listed = [
            spelling
            for source in (naming, *related)
            for spelling in (*model.family.spellings.get(source.name, ()), *source.spellings)
            if model.family.modules.issuperset(spelling.modules)
        ]
        if root != _ROOT:
            listed = [s._replace(pattern=re.sub(r"^model\.", root, s.pattern)) for s in listed]
        self._spellings = list(dict.fromkeys((*first, *listed)))
        self._expected: dict[tuple[NameRule, str], Expected | None] = {}

    def match(self, name: str, shape: Shape | None = None) -> Match | None:
        """Where several spellings have the name, the first that fits `shape`."""
        pieces = _NUMBER.split(name)
        candidates = self._by_text.get(tuple(pieces[::2]))
        if candidates is None:
            return None
        fitting = (c for c in candidates if len(candidates) > 1 and self.fits(*c[:2], shape))
        spelling, parameter, placeholders = next(fitting, candidates[0])
        numbers = dict(zip(placeholders, map(int, pieces[1::2]), strict=True))
        layer = numbers.get("layer", numbers.get("mtp_as_layer"))
        if "mtp" in numbers:
            layer = self.model.layers + numbers["mtp"]
        return Match(spelling, parameter, layer, numbers.get("expert"))

    def spell(self, role: Role, neighbours: Collection[str]) -> Match | None:
        """`neighbours` are the modules in the role's layer."""
        is_extra = role.layer is not None and role.layer >= self.model.layers
        for spelling in self._by_module.get(role.module, ()):
            if (is_extra or "{mtp" not in spelling.pattern) and (
                spelling.beside is None or spelling.beside in neighbours
            ):
                expert = None if spelling.stacked else role.expert
                return Match(spelling, role.parameter, role.layer, expert)
        return None

    def name(self, match: Match) -> str:
        layer = match.layer or 0
        return match.spelling.name(match.parameter).format(
            layer=layer, mtp_as_layer=layer, mtp=layer - self.model.layers, expert=match.expert
        )

    def expected(self, spelling: NameRule, parameter: str) -> Expected | None:
        """The stored shape of a weight or a bias, without padding."""
        if (spelling, parameter) not in self._expected:
            self._expected[spelling, parameter] = self._shape(spelling, parameter)
        return self._expected[spelling, parameter]

    def fits(self, spelling: NameRule, parameter: str, shape: Shape | None) -> bool:
        expected = self.expected(spelling, parameter)
        if expected is None or shape is None or shape == expected:
            return True
        if len(shape) != len(expected):
            return False
        if self.naming.vocab_multiple > 1 and MODULES[spelling.modules[0]].rows == "vocab":
            shape = (min(shape[0], self.model.vocab), *shape[1:])
        return all(size in (None, own) for own, size in zip(shape, expected, strict=True))

    def preferring(self, matches: Iterable[Match]) -> NameMap:
        """One that writes the spellings of another checkpoint."""
        used = sorted({match.spelling for match in matches}, key=self._spellings.index)
        return NameMap(self.model, self.naming, self.root, used)

    def _shape(self, spelling: NameRule, parameter: str) -> Expected | None:
        if parameter not in ("weight", "bias"):
            return None
        lengths = [self.model.size(module, 0).length for module in spelling.modules]
        shape: Expected = (None if None in lengths else sum(filter(None, lengths)),)
        if parameter == "weight" and MODULES[spelling.modules[0]].columns:
            shape += (self.model.size(spelling.modules[0], 1).length,)
        shape = shape[::-1] if spelling.transposed else shape
        return (self.model.experts or None,) * spelling.stacked + (1,) * spelling.as_row + shape

    @cached_property
    def _by_text(self) -> dict[tuple[str, ...], list[tuple[NameRule, str, list[str]]]]:
        found: dict[tuple[str, ...], list[tuple[NameRule, str, list[str]]]] = {}
        for spelling in self._spellings:
            for parameter in PARAMETERS:
                pieces = _PLACEHOLDER.split(spelling.name(parameter))
                found.setdefault(tuple(pieces[::2]), []).append((spelling, parameter, pieces[1::2]))
        return found

    @cached_property
    def _by_module(self) -> dict[str, list[NameRule]]:
        found: dict[str, list[NameRule]] = {}
        for spelling in self._spellings:
            for module in spelling.modules:
                found.setdefault(module, []).append(spelling)
        return found


def detect_naming(model: Model, shapes: Mapping[str, Shape | None], likely: str) -> NameMap | None:
    """The naming that explains the most names, and then the most shapes.

    Paddle's Llama has transformers' names, so only shapes tell them apart, or else `likely`.
    """
    kinds = Counter((_NUMBER.sub("0", name), shape) for name, shape in shapes.items())
    roots = {name.partition("layers.")[0] for name, _ in kinds if "layers.0." in name}
    older = [root for root in sorted(roots) if root != _ROOT and root.count(".") == 1][:1]
    candidates = [
        *(NameMap(model, naming) for naming in NAMINGS.values()),
        *(NameMap(model, NAMINGS["paddle"], root) for root in older),
        # A model without a head, and one for question answering.
        *(NameMap(model, NAMINGS["hf"], root) for root in roots & {"", "transformer."}),
    ]

    def score(name_map: NameMap) -> tuple[int, int, bool, int]:
        found = [
            (m, shape, n)
            for (name, shape), n in kinds.items()
            if (m := name_map.match(name, shape))
        ]
        fitting = sum(n for m, shape, n in found if name_map.fits(m.spelling, m.parameter, shape))
        modules = {module for match, _, _ in found for module in match.spelling.modules}
        written = sum(
            (own := name_map.spell(match.roles()[0], modules)) is not None
            and own.spelling == match.spelling
            for match, _, _ in found
        )
        is_likely = name_map.naming.framework == NAMINGS[likely].framework
        return sum(n for _, _, n in found), fitting, is_likely, written

    scores = [score(name_map) for name_map in candidates]
    best = max(range(len(candidates)), key=scores.__getitem__)
    name_map, (named, fitting, is_likely, _) = candidates[best], scores[best]
    is_guess = name_map.root in older and not is_likely and fitting < named
    return name_map if 2 * named > len(shapes) and not is_guess else None


class Rival(NamedTuple):
    naming: Naming
    name: str
    """Of a tensor that would mean something else in it."""


def rival_of(name_map: NameMap, shapes: Mapping[str, Shape | None]) -> Rival | None:
    """Another framework's naming that explains the same names and shapes with other packing."""
    for naming in NAMINGS.values():
        if naming.framework != name_map.naming.framework:
            other = NameMap(name_map.model, naming, name_map.root)
            if (name := _packed_otherwise(name_map, other, shapes)) is not None:
                return Rival(naming, name)
    return None


def _packed_otherwise(
    own: NameMap, other: NameMap, shapes: Mapping[str, Shape | None]
) -> str | None:
    """None also if any name or shape tells the two apart."""
    found = None
    for name, shape in shapes.items():
        packing, rival = (_packing(name_map, name, shape) for name_map in (own, other))
        if packing is not None and rival is None:
            return None
        if packing is not None and packing != rival:
            found = found or name
    return found


def _packing(name_map: NameMap, name: str, shape: Shape | None) -> object:
    """None unless the naming has a tensor of this name and shape."""
    match = name_map.match(name, shape)
    if match is None or not name_map.fits(match.spelling, match.parameter, shape):
        return None
    spelling = match.spelling
    return spelling.modules, spelling.order, spelling.transposed and len(shape or ()) > 1
