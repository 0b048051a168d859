"""A checkpoint's weights, seen as the roles of a model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import ConversionError, some_of
from reshard._edits.attached import OWN, Slot, entries_by_key, shaped_alike
from reshard._edits.quantization import packed_tensors
from reshard._edits.rank_order import rank_order
from reshard._layout.blocks import even_count
from reshard._models.model import Model, model_of
from reshard._models.name_maps import Match, NameMap, detect_naming
from reshard._models.name_rules import Order
from reshard._models.roles import MODULES, Role

DERIVED = re.compile(
    r"(.*\.)?(inv_freq|rope\.freqs|freqs_cis|cos_cached|sin_cached|cos_sin_cache)"
    r"|.*\.(attn|mla_attn)\._(q|k|v|prob)_scale"
)
"""Buffers that each framework computes for itself."""


@dataclass(frozen=True, eq=False)
class MatchedWeights:
    checkpoint: Checkpoint
    name_map: NameMap
    entries: Mapping[str, Mapping[Slot, Entry]]
    """Each weight with all that follows it."""
    shapes: Mapping[str, Shape | None]

    @cached_property
    def matches(self) -> dict[str, Match]:
        found = ((name, self.name_map.match(name, shape)) for name, shape in self.shapes.items())
        return {name: match for name, match in found if match is not None}

    @property
    def unknown(self) -> list[str]:
        return [n for n in self.shapes if n not in self.matches and not DERIVED.fullmatch(n)]

    @property
    def vocab_rows(self) -> int:
        """As stored, with any padding."""
        padded = (n for n, m in self.matches.items() if m.module in ("embedding", "head"))
        return max(
            (
                (self.shapes[n] or (0,))[0]
                for n in padded
                if not self.matches[n].spelling.transposed
            ),
            default=0,
        )

    @property
    def fuses_by_rank(self) -> bool:
        return any(match.spelling.order is Order.BY_RANK for match in self.matches.values())

    @property
    def padded_vocabularies(self) -> dict[str, int]:
        """The true rows of each weight that the naming pads."""
        if self.name_map.naming.vocab_multiple == 1:
            return {}
        names = (name for name, m in self.matches.items() if MODULES[m.module].rows == "vocab")
        return dict.fromkeys(names, self.name_map.model.vocab)

    def ranks(self, match: Match) -> int:
        """For how many tensor ranks a fused tensor was laid out."""
        if match.spelling.order is not Order.BY_RANK:
            return 1
        own = shaped_alike(self.entries.get(self.name_map.name(match), {})).values()
        noted = (rank_order(self.checkpoint, entry.tensor) for entry in own)
        order = next(filter(None, noted), None)
        return order.ranks if order else self.cuts(match)

    def cuts(self, match: Match) -> int:
        """How many tensor ranks share a fused tensor now. A bias goes by its weight."""
        name = self.name_map.name(match._replace(parameter="weight"))
        for entry in shaped_alike(self.entries.get(name, {})).values():
            count = even_count((s.box for s in entry.shards), int(match.spelling.transposed))
            if count is None:
                raise ConversionError(
                    f"{name} is fused rank by rank, but its shards are not equally wide, so its "
                    "order is unknown. Pass --names keep."
                )
            return count
        return 1

    def require_fitting_config(self) -> None:
        model, packed = self.name_map.model, packed_tensors(self.checkpoint)
        for name, (spelling, parameter, layer, expert) in self.matches.items():
            shape = self.shapes[name]
            if name not in packed and not self.name_map.fits(spelling, parameter, shape):
                expected = self.name_map.expected(spelling, parameter) or ()
                wanted = ", ".join(str(size or "any") for size in expected)
                fault = f"{name} has the shape {list(shape or ())}, not [{wanted}]"
            elif expert is not None and expert >= model.experts:
                fault = f"it has {model.experts} experts, but there is {name}"
            elif (layer or 0) >= model.layers and layer not in self._extra_layers:
                fault = f"it has {model.layers} layers, but there is {name}"
            else:
                continue
            raise ConversionError(
                f"The config does not fit the tensors of {self.checkpoint.folder}: for the "
                f"{model}, {fault}.",
                hint="Pass the right one with --config, or pass --names keep.",
            )

    def require_whole_model(self) -> None:
        """A framework would leave what is missing random, with at most a warning."""
        if lacking := list(self._lacking()):
            raise ConversionError(
                f"{self.checkpoint.folder} lacks {some_of(lacking)}, which the "
                f"{self.name_map.model} has. A file or a pipeline stage may be missing.",
                hint="Pass the right --config, or --names keep to take what is there.",
            )
        model = self.name_map.model
        biased = (n for n, m in self.matches.items() if m.parameter == "bias" and m.module == "q")
        if bool(bias := next(biased, None)) != model.has_query_bias and "k" in model.family.modules:
            fault = (
                f"has {bias}, which the {model} does not"
                if bias
                else f"lacks the attention biases of the {model}"
            )
            raise ConversionError(
                f"{self.checkpoint.folder} {fault}.",
                hint="Pass the right --config, or --names keep.",
            )

    @cached_property
    def modules(self) -> dict[int | None, dict[str, set[int | None]]]:
        """Of each layer: its modules, with the experts that have them. Left-out weights count."""
        log = self.checkpoint.log
        chosen = (name for name in log.dropped if name not in log.unlisted)
        left_out = filter(None, map(self.name_map.match, chosen))
        found: dict[int | None, dict[str, set[int | None]]] = {}
        for spelling, parameter, layer, expert in (*self.matches.values(), *left_out):
            for module in spelling.modules if parameter.endswith("weight") else ():
                found.setdefault(layer, {}).setdefault(module, set()).add(expert)
        return found

    @cached_property
    def _extra_layers(self) -> set[int | None]:
        return {layer for layer, modules in self.modules.items() if "mtp_projection" in modules}

    def _lacking(self) -> Iterator[str]:
        model, ends = self.name_map.model, self.modules.get(None, {})
        vocabularies = ends.keys() & {"embedding", "head"}
        has_other_head = any(MODULES[module].rows is None for module in ends)
        needed = ["final_norm", *["embedding"] * (not (model.is_tied and vocabularies))]
        if model.predicts_tokens and not model.is_tied and not has_other_head:
            needed.append("head")
        yield from (self._name(module, None) for module in needed if module not in ends)
        for layer in range(model.layers):
            held = self.modules.get(layer, {})
            needed = ["attention_norm", "mlp_norm", "o"]
            if "kv_down" not in model.family.modules:
                needed += ["q", "k", "v"]
            else:
                needed += ["kv_down", "kv_down_norm", "kv_up", "q_up" if "q_down" in held else "q"]
            needed += ["q_down_norm"] * ("q_down" in held)
            needed += ["q_norm", "k_norm"] * model.has_head_norms
            is_sparse = bool(held.keys() & {"router", "expert_down"}) or model.is_sparse_throughout
            needed += ["router"] if is_sparse else ["gate", "up", "down"]
            if is_sparse and model.sizes["shared_width"].length:
                needed += ["shared_gate", "shared_up", "shared_down"]
            yield from (self._name(module, layer) for module in needed if module not in held)
            for module in ("expert_gate", "expert_up", "expert_down") if is_sparse else ():
                if None not in (experts := held.get(module, set())):
                    absent = (n for n in range(model.experts) if n not in experts)
                    yield from (self._name(module, layer, expert) for expert in absent)

    def _name(self, module: str, layer: int | None, expert: int | None = None) -> str:
        role = Role(module, "weight", layer, expert)
        match = self.name_map.spell(role, self.modules.get(layer, {}))
        return self.name_map.name(match) if match else module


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
    return whole and _match(checkpoint, model, likely, whole.name_map)


def try_matching(checkpoint: Checkpoint) -> MatchedWeights | None:
    """Match the weights for a job that can do without, and so needs no sound config."""
    try:
        model = model_of(checkpoint.config)
        return match_weights(checkpoint, model) if model else None
    except ConversionError:
        return None


def _match(
    checkpoint: Checkpoint, model: Model, likely: str, name_map: NameMap | None = None
) -> MatchedWeights | None:
    entries = {
        name: slots
        for name, slots in entries_by_key(checkpoint).items()
        if OWN not in slots or slots[OWN].kind is Kind.WEIGHT
    }
    shapes = {name: _shape(slots) for name, slots in entries.items()}
    if any(OWN in slots for slots in entries.values()):
        voting = {name: shapes[name] for name, slots in entries.items() if OWN in slots}
    else:
        voting = shapes
    name_map = name_map or detect_naming(model, voting, likely)
    return MatchedWeights(checkpoint, name_map, entries, shapes) if name_map else None


def _shape(slots: Mapping[Slot, Entry]) -> Shape | None:
    if OWN in slots:
        return slots[OWN].tensor.shape
    return next((entry.tensor.shape for entry in shaped_alike(slots).values()), None)
