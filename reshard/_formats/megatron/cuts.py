"""How Megatron's modules divide their parameters among tensor-parallel ranks.

This goes by the module's name, so it needs no config and serves any model made of these modules.
Only the roles that a family defines for itself need a config, and are cut as its file says.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from math import gcd
from typing import NamedTuple

from reshard._core.box import Box, Shape
from reshard._core.facts import ModelConfig
from reshard._formats.megatron.keys import Key, parse
from reshard._formats.megatron.mixers import IN_PROJ, OUT_PROJ, Mixer, find_mixers
from reshard._formats.megatron.towers import LanguageModel, borrowed_towers
from reshard._layout.limits import Shared
from reshard._models.model import Model, model_of
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_rules import Order
from reshard._models.namings import NAMINGS

_NAMING = NAMINGS["megatron"]
_MODULES = _NAMING.cuts
LINEAR_MODULES = {*_MODULES["rows"], *_MODULES["columns"], *_MODULES["latent"], *_MODULES["copied"]}
_WHOLE_MODULES = tuple(f".{module}" for module in _MODULES["whole"] + _MODULES["copied"])
ROWS_IN_BORROWED = _MODULES["rows_in_borrowed"]
_OWN_IN_BORROWED = (*ROWS_IN_BORROWED, *_MODULES["norms_in_borrowed"])
_KNOWN_MODULES = {name.rpartition(".")[2] for names in _MODULES.values() for name in names}


class Cut(NamedTuple):
    axis: int | None
    """The axis that is cut, or None if every rank has the whole tensor."""
    parts: tuple[int, ...] = (1,)
    """The proportions of a fused tensor's parts, of each of which a rank has its share."""
    units: tuple[Shared, ...] = ()
    """The heads or groups in a family's own weight, which no cut may go through."""
    most: int | None = None
    """The most shares that it has. Among more ranks than that, neighbours hold copies."""

    def shares(self, ranks: int) -> int:
        return 1 if self.axis is None else min(ranks, self.most or ranks)

    def lengths(self, length: int) -> list[int]:
        """Return the parts' lengths in a tensor of this length along the axis."""
        return [length * part // sum(self.parts) for part in self.parts]

    def boxes(self, shape: Shape, ranks: int, rank: int) -> list[Box]:
        """Return what one rank holds, in the order of its own tensor."""
        whole = Box.whole(shape)
        if self.axis is None:
            return [whole]
        rank, ranks = rank * self.shares(ranks) // ranks, self.shares(ranks)
        sizes = self.lengths(shape[self.axis] // ranks)
        runs = zip(accumulate(sizes, initial=0), sizes, strict=False)
        return [whole.narrowed(self.axis, at * ranks + rank * size, size) for at, size in runs]


WHOLE = Cut(None)
GATE_AND_UP = Cut(0, (1, 1))


class Cuts:
    """The cuts of one checkpoint's weights, whose `shapes` are whole or as one rank has them.

    `splits_latent` says whether latent attention's down projections are cut, which Transformer
    Engine replicates. `is_gated` decides for an MLP whose shapes do not tell. `left_out` has the
    shapes of weights that a glob may have left out. `wide_norms` are the cuts of norms over all
    heads, for a model whose family does not give them.
    """

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        splits_latent: bool,
        is_gated: bool,
        config: ModelConfig | None,
        left_out: Mapping[str, Shape] = {},
        wide_norms: Mapping[str, Cut | None] = {},
    ) -> None:
        self._shapes, self.splits_latent, self._is_gated = shapes, splits_latent, is_gated
        model = model_of(config)
        name_map = NameMap(model, _NAMING) if model else None
        self._in_users_modules = dict(_in_users_modules(shapes, name_map))
        self.users_linears = {
            parse(name).module
            for name in self._in_users_modules
            if name.endswith(".weight") and len(shapes[name]) == 2
        }
        """The linear layers that only the file of --family has."""
        self.mixers = find_mixers(
            shapes, lambda name: left_out.get(name) or _stated(name, name_map)
        )
        self._own = dict(wide_norms)
        for mixer in self.mixers:
            self._own |= _cuts_in_mixer(mixer, name_map)
        self._language, self._borrowed = LanguageModel.among(shapes), borrowed_towers(shapes)
        if name_map and name_map.model.family.own_modules:
            self._own |= _cuts_by_family(shapes, name_map)
        if name_map:
            self._borrowed += tuple(rule.pattern for rule in name_map.as_is)

    def is_borrowed(self, name: str) -> bool:
        """Whether a weight is in one of transformers' modules, which Megatron takes as they are."""
        is_own = name.rpartition(".")[0] in _OWN_IN_BORROWED
        return name.startswith(self._borrowed) and not is_own

    def of(self, key: Key) -> Cut | None:
        """Return a weight's cut, or None for a module that neither Megatron nor the family has."""
        name = key.to_name()
        if name in self._own:
            return self._own[name]
        if name.startswith(self._borrowed):
            return Cut(0) if name.rpartition(".")[0] in ROWS_IN_BORROWED else WHOLE
        return self._by_module(key, name) or self._in_users_modules.get(name)

    def _by_module(self, key: Key, name: str) -> Cut | None:
        module = key.module
        if self._is_replicated(key, name):
            return WHOLE
        if key.parameter == "softmax_offset":
            return Cut(0)
        if key.parameter not in ("weight", "bias"):
            return None
        if module in _MODULES["columns"]:
            return Cut(1) if len(self._shapes[name]) > 1 else WHOLE
        if module in _MODULES["latent"]:
            return Cut(0) if self.splits_latent else WHOLE
        if module == "linear_fc1" and self._has_gate(name):
            return GATE_AND_UP
        return Cut(0) if module in _MODULES["rows"] + _MODULES["vocabulary"] else None

    def _is_replicated(self, key: Key, name: str) -> bool:
        # Reward models and critics put a small replicated layer in the output layer's place.
        language, embedding = self._language, self._shapes.get(self._language.embedding)
        head = self._shapes.get(language.output, embedding)
        is_other_head = embedding is not None and head != embedding
        return (
            key.module.endswith("norm")
            or f".{key.rest.rpartition('.')[0]}".endswith(_WHOLE_MODULES)
            or key.parameter.startswith("layer_norm_")
            or key.rest.endswith("shared_experts.gate_weight")
            or name.removeprefix(language.root).startswith(_MODULES["whole_heads"])
            or (name.startswith(f"{language.root}output_layer.") and is_other_head)
            or not self._shapes[name]
        )

    def _has_gate(self, name: str) -> bool:
        down = self._shapes.get(name.rpartition("linear_fc1.")[0] + "linear_fc2.weight", ())
        return self._shapes[name][0] == 2 * down[1] if len(down) == 2 else self._is_gated


def _stated(name: str, name_map: NameMap | None) -> Shape | None:
    """Return the shape that the config gives a weight."""
    match = name_map and name_map.match(name)
    shape = name_map.expected(match.rule, match.parameter) if name_map and match else None
    return tuple(length or 0 for length in shape) if shape else None


def _cuts_in_mixer(mixer: Mixer, name_map: NameMap | None) -> dict[str, Cut]:
    units: tuple[Shared, ...] = ()
    if name_map and (match := name_map.match(mixer.prefix + IN_PROJ)):
        units = tuple(map(name_map.model.shared, name_map.model.units_of(match.rule.modules)))
    cuts = {mixer.prefix + name: Cut(0) for name in mixer.design.rows}
    for name, parts in mixer.fused():
        cuts |= {name: Cut(0, tuple(parts.values()), units), **dict.fromkeys(parts, Cut(0))}
    return cuts | {mixer.prefix + OUT_PROJ: Cut(1)}


def _cuts_by_family(
    shapes: Mapping[str, Shape], name_map: NameMap
) -> Iterator[tuple[str, Cut | None]]:
    """Yield the cuts of a family's own roles: None where the config's parts do not fit."""
    model = name_map.model
    for name, shape in shapes.items():
        match = name_map.match(name)
        if match and not model.family.own_modules.keys().isdisjoint(match.rule.modules):
            yield name, _cut_of_role(match, shape, model)


def _in_users_modules(
    shapes: Mapping[str, Shape], name_map: NameMap | None
) -> Iterator[tuple[str, Cut | None]]:
    """Yield the cuts of the roles, shipped ones too, that are in a user's own modules."""
    if name_map is None or not name_map.model.family.is_users:
        return
    for name, shape in shapes.items():
        if parse(name).module not in _KNOWN_MODULES and (match := name_map.match(name)):
            yield name, _cut_of_role(match, shape, name_map.model)


def _cut_of_role(match: Match, shape: Shape, model: Model) -> Cut | None:
    rule, axis = match.rule, model.modules[match.module].tp
    if axis is None or axis >= len(shape):  # Such as the bias of a layer that is cut by columns.
        return WHOLE
    units = tuple(map(model.shared, model.units_of(rule.modules)))
    if len(units) == len(rule.modules) == 1 and model.repeated_units(match.module):
        return Cut(axis, units=(units[0]._replace(may_repeat=True),), most=units[0].amount)
    if axis or len(rule.modules) == 1 or rule.order is not Order.WHOLE:
        return Cut(len(shape) - 1 - axis if rule.transposed else axis, units=units)
    rows = [model.shapes[module][0] or 0 for module in rule.modules]
    fits = all(rows) and not rule.transposed and shape[0] * gcd(*rows) % sum(rows) == 0
    return Cut(0, tuple(rows), units) if fits else None
