"""A checkpoint's weights, seen as the roles of a model."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.errors import ConversionError, NamingError, some_of
from reshard._core.facts import Log
from reshard._edits.attached import OWN, Slot, shaped_alike, weights_with_state
from reshard._edits.quantization import QuantizedWeight, packed_weights
from reshard._edits.rank_order import rank_order
from reshard._layout.blocks import even_count
from reshard._models.buffers import is_buffer
from reshard._models.model import Model, model_of
from reshard._models.moved_names import moved_maps
from reshard._models.name_maps import Match, NameMap, detect_naming
from reshard._models.name_rules import Order
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._models.paired_layers import PairedNameMap, are_paired
from reshard._models.roles import ENDS, Role


@dataclass(frozen=True, eq=False, repr=False)
class MatchedWeights:
    """A checkpoint's weights, each with the roles that its name stands for."""

    checkpoint: Checkpoint
    name_map: NameMap
    entries: Mapping[str, Mapping[Slot, Entry]]
    """Each weight with all that follows it."""
    shapes: Mapping[str, Shape | None]
    """A packed weight stands here once, under its plain name and with no shape."""

    @cached_property
    def packed(self) -> dict[str, QuantizedWeight]:
        return packed_weights(self.checkpoint)

    @cached_property
    def matches(self) -> dict[str, Match]:
        found = ((name, self.name_map.match(name, shape)) for name, shape in self.shapes.items())
        return {name: match for name, match in found if match is not None}

    @cached_property
    def unknown(self) -> list[str]:
        unmatched = (name for name in self.shapes if name not in self.matches)
        return [name for name in unmatched if not is_buffer(name, self.name_map)]

    @property
    def vocab_rows(self) -> int:
        """The vocabulary's stored rows, with any padding."""
        ends = (n for n, m in self.matches.items() if m.module in ENDS and not m.rule.transposed)
        return max(((self.shapes[name] or (0,))[0] for name in ends), default=0)

    @property
    def fuses_by_rank(self) -> bool:
        return any(match.rule.order is Order.BY_RANK for match in self.matches.values())

    @property
    def padded_vocabularies(self) -> dict[str, int]:
        """The true rows of each weight that the naming pads."""
        if self.name_map.naming.vocab_multiple == 1:
            return {}
        model = self.name_map.model
        return {
            n: model.vocab for n, m in self.matches.items() if model.modules[m.module].is_vocabulary
        }

    def ranks(self, match: Match) -> int:
        """Count the tensor ranks that a tensor was fused for, if it is fused rank by rank."""
        own = shaped_alike(self.entries.get(self.name_map.name(match), {})).values()
        noted = (rank_order(self.checkpoint, entry.tensor) for entry in own)
        order = next(filter(None, noted), None)
        return order.ranks if order else self.cuts(match)

    def cuts(self, match: Match) -> int:
        """Count the tensor ranks that share a fused tensor now. A bias goes by its weight."""
        name = self.name_map.name(match._replace(parameter="weight"))
        for entry in shaped_alike(self.entries.get(name, {})).values():
            count = even_count((s.box for s in entry.shards), match.rule.row_axis)
            if count is None:
                raise NamingError(
                    f"{name} is fused rank by rank, but its shards are not equally wide, so its "
                    "order is unknown."
                )
            return count
        return 1

    def require_fitting_config(self) -> None:
        model = self.name_map.model
        for name, match in self.matches.items():
            if fault := self._misfit(name, match):
                raise NamingError(
                    f"The config does not fit the tensors of {self.checkpoint.folder}: for the "
                    f"{model}, {fault}.",
                    hint=f"Pass the right one with --config{model.or_correct('the sizes')}.",
                )

    def _misfit(self, name: str, match: Match) -> str | None:
        model, shape = self.name_map.model, self.shapes[name]
        rule, parameter, layer, expert, number = match
        if not self.name_map.fits(rule, parameter, shape):
            expected = self.name_map.expected(rule, parameter) or ()
            wanted = ", ".join(str(size or "any") for size in expected)
            return f"{name} has the shape {list(shape or ())}, not [{wanted}]"
        if expert is not None and expert >= model.experts:
            return f"it has {model.experts} experts, but there is {name}"
        if number is not None and number >= model.counts[match.module]:
            return f"its tower has {model.counts[match.module]} of these, but there is {name}"
        if (layer or 0) >= model.layers and layer not in self._multi_token_layers:
            return f"it has {model.layers} layers, but there is {name}"
        return None

    @cached_property
    def _multi_token_layers(self) -> set[int]:
        """Find the stacks that start with a projection, and that end where the config says."""
        model, found = self.name_map.model, set[int]()
        each = model.mtp_stack_layers
        for layer, held in self.modules.items():
            if layer is not None and "mtp_projection" in held:
                last = self.modules.get(layer + each - 1, {})
                if each == 1 or ("mtp_norm" in last and len(last) > 1):
                    found.update(range(layer, layer + each))
        return found

    def lacking(self) -> list[str]:
        """Name the weights that the model needs, and that are neither here nor left out."""
        layers = (None, *range(self.name_map.model.layers))
        return list(dict.fromkeys(name for layer in layers for name in self._lacking(layer)))

    def as_written(self) -> "MatchedWeights":
        """Forget what the job has left out, so that it is lacking too."""
        return replace(self, checkpoint=replace(self.checkpoint, log=Log()))

    def require_whole_model(self) -> None:
        """Refuse missing weights, which a framework would leave random with at most a warning."""
        model = self.name_map.model
        if lacking := self.lacking():
            why = "A file or a pipeline stage may be missing."
            if self.name_map.naming.has_name_tables and self.unknown:
                why = (
                    f"Name and shape do not settle what {some_of(self.unknown)} would be, so "
                    "rename that with --rules or leave it out with --exclude."
                )
            raise NamingError(
                f"{self.checkpoint.folder} lacks {some_of(lacking)}, which the {model} has. {why}",
                hint="If the config is another model's, pass the right "
                f"--config{model.or_correct('the blocks')}.",
            )
        biased = (n for n, m in self.matches.items() if m.parameter == "bias" and m.module == "q")
        bias = next(biased, None)
        if "query_bias" in model.family.sizes and bool(bias) != bool(model.size("query_bias")):
            fault = f"lacks the attention biases of the {model}"
            if bias:
                fault = f"has {bias}, which the {model} does not"
            hint = f"Pass the right --config{model.or_correct('sizes.query_bias')}."
            raise NamingError(f"{self.checkpoint.folder} {fault}.", hint=hint)

    @cached_property
    def modules(self) -> dict[int | None, dict[str, set[int | None]]]:
        """Each layer's modules, with their experts or numbers. Left-out weights count."""
        left_out = filter(None, map(self.name_map.match, self.checkpoint.log.dropped))
        found: dict[int | None, dict[str, set[int | None]]] = {}
        for rule, parameter, layer, expert, number in (*self.matches.values(), *left_out):
            if parameter.endswith("weight") or self.name_map.model.modules[rule.modules[0]].as_is:
                which = expert if number is None else number
                for module in rule.modules:
                    found.setdefault(layer, {}).setdefault(module, set()).add(which)
        return found

    def _lacking(self, layer: int | None) -> Iterator[str]:
        """Name what is missing from a layer, or from outside the layers."""
        model, held = self.name_map.model, self.modules.get(layer, {})
        needed = model.needed_in(layer, held)
        for module in needed:
            if module in model.counts:
                absent = (n for n in range(model.counts[module]) if n not in held.get(module, ()))
                yield from (self.name_of(Role(module, number=n)) for n in absent)
            elif module not in held and not model.modules[module].per_expert:
                parameter = "*" if model.modules[module].as_is else "weight"
                yield self.name_of(Role(module, parameter, layer))
        for module in needed:
            experts = held.get(module, set())  # None stands for all of them, stacked.
            if model.modules[module].per_expert and None not in experts:
                absent = (n for n in range(model.experts) if n not in experts)
                yield from (self.name_of(Role(module, "weight", layer, n)) for n in absent)

    def name_of(self, role: Role) -> str:
        """Return the name that a role would have in this checkpoint, for a message."""
        match = self.name_map.rule_for(role, self.modules.get(role.layer, {}))
        return self.name_map.name(match) if match else role.module


def match_weights(
    checkpoint: Checkpoint, model: Model, source: Checkpoint | None = None
) -> MatchedWeights | None:
    """Find the naming of the weights and the role of each. None if no naming fits.

    The naming is told from `source`, which has all the weights, unless an edit has renamed any.
    """
    likely = checkpoint.model.likely_naming
    if not source or checkpoint.log.origins or source.entries.keys() == checkpoint.entries.keys():
        return _match(checkpoint, model, likely)
    whole = _match(source, model, likely)
    return whole and matched_by(checkpoint, whole.name_map)


def model_for(checkpoint: Checkpoint, wanted: str = USUAL_NAMING) -> Model | None:
    """Return the model, if its family has a say in giving a checkpoint the `wanted` naming.

    A shipped family that is `only_for` some frameworks leaves other jobs to transformers' table.
    """
    model, likely = model_of(checkpoint.config), checkpoint.model.likely_naming
    if model is None or not model.family.file.only_for:
        return model
    if not (model.family.is_for(likely) and model.family.is_for(wanted)):
        return None
    frameworks = {NAMINGS[likely].framework, NAMINGS[wanted].framework}
    if model.family.is_users or frameworks != {USUAL_NAMING}:
        return model
    with suppress(ConversionError):
        weights = match_weights(checkpoint, model)
        if weights and weights.name_map.naming.framework != USUAL_NAMING:
            return model
    return None


def try_matching(checkpoint: Checkpoint) -> MatchedWeights | None:
    """Match the weights for a job that can do without, and so needs no sound config."""
    try:
        model = model_for(checkpoint)
        return match_weights(checkpoint, model) if model else None
    except ConversionError:
        return None


def matched_by(checkpoint: Checkpoint, name_map: NameMap) -> MatchedWeights:
    """Match weights whose naming is known."""
    return MatchedWeights(checkpoint, name_map, *_as_plain(checkpoint))


def _as_plain(
    checkpoint: Checkpoint,
) -> tuple[Mapping[str, Mapping[Slot, Entry]], Mapping[str, Shape | None]]:
    """List the weights and their shapes, with each packed one in the place of all its parts."""
    stored, stored_shapes = weights_with_state(checkpoint)
    entries, shapes = dict(stored), dict(stored_shapes)
    for weight in packed_weights(checkpoint).values():
        for name in weight.parts:
            del entries[name], shapes[name]
        entries[weight.name], shapes[weight.name] = stored[weight.codes], None
    return entries, shapes


def _match(checkpoint: Checkpoint, model: Model, likely: str) -> MatchedWeights | None:
    entries, shapes = _as_plain(checkpoint)
    # Optimizer state has a say in the naming only if there are no weights.
    voting = {name: shapes[name] for name, slots in entries.items() if OWN in slots} or shapes
    name_map = detect_naming(model, voting, likely, moved_maps(model, voting, likely))
    if name_map and model.family.file.paired_layers and are_paired(voting):
        name_map = PairedNameMap(model, name_map.naming)
    return MatchedWeights(checkpoint, name_map, entries, shapes) if name_map else None


def in_registered_order(weights: MatchedWeights) -> list[str]:
    """Sort the names as `model.parameters()` does, by which an optimizer numbers its state."""
    model = weights.name_map.model
    modules = model.family.registered

    def place(name: str) -> tuple[int, int, int, bool]:
        match = weights.matches.get(name)
        if match is None or match.module not in modules:
            return model.layers + 1, 0, 0, False  # What the family does not have comes last.
        outside = -1 if match.module == "embedding" else model.layers
        layer = outside if match.layer is None else match.layer
        return layer, modules.index(match.module), match.expert or 0, match.parameter != "weight"

    return sorted(weights.shapes, key=place)
