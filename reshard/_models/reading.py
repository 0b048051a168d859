"""A checkpoint's weights, seen as the roles of a model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from reshard._core.box import Shape
from reshard._core.checkpoint import UNLISTED, Checkpoint, Entry, Kind
from reshard._core.errors import ConversionError, some_of
from reshard._edits.bundles import OWN, Slot, entries_by_key, shaped_alike
from reshard._edits.quantization import packed_tensors
from reshard._edits.rank_order import rank_order
from reshard._layout.blocks import even_count
from reshard._models.lexicon import Lexicon, Match, lexicon_for
from reshard._models.model import Model
from reshard._models.roles import MODULES, Role
from reshard._models.spellings import Order

DERIVED = re.compile(
    r"(.*\.)?(inv_freq|rope\.freqs|freqs_cis|cos_cached|sin_cached|cos_sin_cache)"
    r"|.*\.(attn|mla_attn)\._(q|k|v|prob)_scale"
)
"""Buffers that each framework computes for itself."""


@dataclass(frozen=True, eq=False)
class Reading:
    checkpoint: Checkpoint
    lexicon: Lexicon
    entries: Mapping[str, Mapping[Slot, Entry]]
    """Each weight with all that follows it."""
    shapes: Mapping[str, Shape | None]

    @cached_property
    def matches(self) -> dict[str, Match]:
        found = ((name, self.lexicon.match(name, shape)) for name, shape in self.shapes.items())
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

    def ranks(self, match: Match) -> int:
        """For how many tensor ranks a fused tensor was laid out."""
        if match.spelling.order is not Order.BY_RANK:
            return 1
        own = shaped_alike(self.entries.get(self.lexicon.name(match), {})).values()
        noted = (rank_order(self.checkpoint, entry.tensor) for entry in own)
        order = next(filter(None, noted), None)
        return order.ranks if order else self.cuts(match)

    def cuts(self, match: Match) -> int:
        """How many tensor ranks share a fused tensor now. A bias goes by its weight."""
        name = self.lexicon.name(match._replace(parameter="weight"))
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
        model, packed = self.lexicon.model, packed_tensors(self.checkpoint)
        for name, (spelling, parameter, layer, expert) in self.matches.items():
            shape = self.shapes[name]
            if name not in packed and not self.lexicon.fits(spelling, parameter, shape):
                expected = self.lexicon.expected(spelling, parameter) or ()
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
                f"{model}, {fault}. Pass the right one with --config, or pass --names keep."
            )

    def require_whole_model(self) -> None:
        """A framework would leave what is missing random, with at most a warning."""
        if lacking := list(self._lacking()):
            raise ConversionError(
                f"{self.checkpoint.folder} lacks {some_of(lacking)}, which the "
                f"{self.lexicon.model} has. A file or a pipeline stage may be missing. "
                "Pass the right --config, or --names keep to take what is there."
            )
        model = self.lexicon.model
        biased = (n for n, m in self.matches.items() if m.parameter == "bias" and m.module == "q")
        if bool(bias := next(biased, None)) != model.has_query_bias and "k" in model.family.modules:
            fault = (
                f"has {bias}, which the {model} does not"
                if bias
                else f"lacks the attention biases of the {model}"
            )
            raise ConversionError(
                f"{self.checkpoint.folder} {fault}. Pass the right --config, or --names keep."
            )

    @cached_property
    def modules(self) -> dict[int | None, dict[str, set[int | None]]]:
        """Of each layer: its modules, with the experts that have them. Left-out weights count."""
        chosen = (name for name, why in self.checkpoint.dropped.items() if why != UNLISTED)
        left_out = filter(None, map(self.lexicon.match, chosen))
        found: dict[int | None, dict[str, set[int | None]]] = {}
        for spelling, parameter, layer, expert in (*self.matches.values(), *left_out):
            for module in spelling.modules if parameter.endswith("weight") else ():
                found.setdefault(layer, {}).setdefault(module, set()).add(expert)
        return found

    @cached_property
    def _extra_layers(self) -> set[int | None]:
        return {layer for layer, modules in self.modules.items() if "mtp_projection" in modules}

    def _lacking(self) -> Iterator[str]:
        model, ends = self.lexicon.model, self.modules.get(None, {})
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
        match = self.lexicon.spell(role, self.modules.get(layer, {}))
        return self.lexicon.name(match) if match else module


def reading_of(
    checkpoint: Checkpoint, model: Model, likely: str, lexicon: Lexicon | None = None
) -> Reading | None:
    """None if the names are in no naming of the family. `likely` breaks a tie."""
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
    lexicon = lexicon or lexicon_for(model, voting, likely)
    return Reading(checkpoint, lexicon, entries, shapes) if lexicon else None


def _shape(slots: Mapping[Slot, Entry]) -> Shape | None:
    if OWN in slots:
        return slots[OWN].tensor.shape
    return next((entry.tensor.shape for entry in shaped_alike(slots).values()), None)
