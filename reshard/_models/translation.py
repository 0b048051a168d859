"""From one naming to another. Optimizer state and copies get exactly their weight's moves."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, needs_scale
from reshard._core.errors import DEQUANTIZE, WEIGHTS_ALONE, ConversionError, blaming
from reshard._core.facts import RankOrder
from reshard._core.graph import Node
from reshard._edits.attached import (
    OWN,
    Attached,
    Member,
    ScalarReader,
    Slot,
    attach,
    entries_by_key,
    made_from,
    require_like_state,
    with_results,
)
from reshard._edits.companions import no_place
from reshard._edits.quantization import SCALES, QuantizedWeight, renamed_part
from reshard._edits.rank_order import with_rank_orders
from reshard._models.buffers import is_buffer
from reshard._models.matching import MatchedWeights
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_rules import Order
from reshard._models.packing import Packing, pack, unpack
from reshard._models.roles import ENDS, Role
from reshard._models.ties import AreEqual, share_weights


class Wanted(NamedTuple):
    name_map: NameMap
    tied_names: Sequence[str]
    """The modules to store of a tied weight. With none, it stays as it is stored."""
    vocab_rows: int | None
    """The vocabulary's rows with padding. None leaves the rows as they are stored."""
    ranks: Callable[[Match], int]
    rotates_neighbours: bool | None


class Values(NamedTuple):
    """The little that a translation must read."""

    scalar: ScalarReader
    are_equal: AreEqual


def wanted_like(reference: MatchedWeights) -> Wanted:
    """Ask for the names, ties, padding and order of ranks that another checkpoint has."""
    model, naming = reference.name_map.model, reference.name_map.naming
    ends = {m.module: n for n, m in reference.matches.items() if m.module in ENDS}
    rows = model.vocab
    if naming.vocab_multiple > 1 and ends:
        rows = max(rows, (reference.shapes[next(iter(ends.values()))] or (0,))[0])
    tied = sorted(ends, key=lambda module: (-len(reference.entries[ends[module]]), module))
    return Wanted(
        reference.name_map.preferring(reference.matches.values()),
        tied or naming.tied_names,
        rows,
        reference.ranks,
        rotary_order(reference.checkpoint, reference.name_map),
    )


def rotary_order(checkpoint: Checkpoint, name_map: NameMap) -> bool | None:
    """Say whether rotary pairs are neighbouring rows. None leaves that to the family."""
    from reshard._models.megatron_settings import interleaves_rotary

    usual = name_map.rotates_neighbours
    if name_map.naming.keeps_trained_rows:
        usual = interleaves_rotary(checkpoint.model.trained_with, name_map.model)
    return checkpoint.model.rotary_interleaved or usual


def translate(
    source: MatchedWeights, rotates: bool | None, wanted: Wanted, values: Values
) -> Checkpoint:
    """Rename and repack. `rotates` is the source's rotary order, or None for the family's."""
    return _Translation(source, rotates, wanted, values).run()


class _Translation:
    def __init__(
        self, source: MatchedWeights, rotates: bool | None, wanted: Wanted, values: Values
    ) -> None:
        self._source, self._rotates, self._wanted, self._values = source, rotates, wanted, values
        self._model, self._checkpoint = source.name_map.model, source.checkpoint
        self._target, self._naming = wanted.name_map, wanted.name_map.naming
        self._is_foreign = source.name_map.naming.framework != self._naming.framework
        self._results: dict[str, Mapping[Slot, Member]] = {}
        self._parts: dict[Role, Attached] = {}
        self._taken: set[str] = set()
        self._dropped: dict[str, str] = {}
        self._wide: set[str] = set()
        self._rank_orders: dict[Node, RankOrder] = {}

    def run(self) -> Checkpoint:
        for name, slots in self._source.entries.items():
            if (match := self._source.matches.get(name)) is not None:
                self._take(name, match, slots)
            elif self._is_foreign and is_buffer(name, self._source.name_map):
                self._dropped[name] = "a buffer that each framework computes for itself"
        tied, are_equal = self._wanted.tied_names, self._values.are_equal
        self._dropped |= share_weights(self._parts, self._source, self._target, tied, are_equal)
        for match in dict.fromkeys(filter(None, map(self._rule_for, self._parts))):
            self._pack(match)
        return self._result()

    @cached_property
    def _stored(self) -> Mapping[str, Mapping[Slot, Entry]]:
        return entries_by_key(self._checkpoint)

    def _rule_for(self, role: Role) -> Match | None:
        return self._target.rule_for(role, self._source.modules.get(role.layer, ()))

    def _take(self, name: str, match: Match, slots: Mapping[Slot, Entry]) -> None:
        """Rename a tensor whose packing stays, and take any other apart."""
        naming, shape = self._naming, self._source.shapes[name]
        if naming.drops_multi_token and (match.layer or 0) >= self._model.layers:
            self._dropped |= {entry.name: naming.drops_multi_token for entry in slots.values()}
            return
        self._refuse_fp8(name, match, slots.get(OWN))
        target = self._rule_for(match.roles()[0])
        if name in self._source.packed:
            self._take_packed(self._source.packed[name], match, target)
            return
        is_vocabulary = self._model.modules[match.module].is_vocabulary
        if target is None and not is_vocabulary:
            raise ConversionError(
                f"The {naming.name} naming has no place for {name}. Leave it out with --exclude, "
                "or name the tensors yourself with --rules."
            )
        rows = shape[match.rule.row_axis % len(shape)] if shape else None
        old = self._packing(match, self._source.ranks, self._rotates, rows)
        if target is None or is_vocabulary or not old.is_like(self._new_packing(target)):
            self._unpack(name, old, self._attach(name, slots))
        elif (new_name := self._target.name(target)) != name:
            self._keep(new_name, self._attach(name, slots).members)

    def _take_packed(self, weight: QuantizedWeight, match: Match, target: Match | None) -> None:
        """Rename all the parts of a packed weight, which is all that can be done to them."""
        old = self._packing(match, self._source.ranks, self._rotates, None)
        if target is None or not old.is_like(self._new_packing(target)._replace(rows=None)):
            raise no_place(
                weight,
                f"so it cannot be fused, split or transposed for the {self._naming.name} naming",
            )
        if (name := self._target.name(target)) != weight.name:
            for part in weight.parts:
                members = self._attach(part, self._stored[part]).members
                self._keep(renamed_part(part, weight.name, name), members)

    def _refuse_fp8(self, name: str, match: Match, weight: Entry | None) -> None:
        """Refuse an FP8 weight or its scale, unless the new naming has a place for them."""
        naming, is_fp8 = self._naming, weight is not None and needs_scale(weight.tensor.dtype)
        if self._is_foreign and not naming.takes_scales and (is_fp8 or match.parameter in SCALES):
            raise ConversionError(
                f"{name} belongs to an FP8 weight, whose scales the {naming.name} naming has no "
                f"place for. {DEQUANTIZE}"
            )

    def _unpack(self, name: str, old: Packing, part: Attached) -> None:
        match, model = old.match, self._model
        if len(match.rule.modules) > 1:
            self._require_movable([part])
        with blaming(name):
            moved = {slot: unpack(s.tensor, old, model) for slot, s in part.elementwise.items()}
        first = next(iter(moved.values()), [(role, None) for role in match.roles()])
        for at, (role, _) in enumerate(first):
            if role in self._parts:
                raise ConversionError(f"{name} repeats another tensor. --exclude one of the two.")
            tensors = {slot: made[at][1] for slot, made in moved.items()}
            self._parts[role] = self._move([part], tensors)
        if match.rule.is_float32 and self._is_foreign:
            self._narrow(match.roles()[0])

    def _packing(
        self, match: Match, ranks: Callable[[Match], int], rotates: bool | None, rows: int | None
    ) -> Packing:
        module = self._model.modules[match.module]
        rotates = match.rule.rotates_neighbours or rotates
        reorders = bool(module.rotary) and rotates not in (None, self._model.rotates_neighbours)
        is_padded = module.is_vocabulary and match.parameter in ("weight", "bias")
        rows = rows if is_padded and self._wanted.vocab_rows else None
        count = ranks(match) if match.rule.order is Order.BY_RANK else 1
        return Packing(match, count, reorders, rows)

    def _new_packing(self, match: Match) -> Packing:
        _, _, rows, ranks, rotates = self._wanted
        return self._packing(match, ranks, rotates, rows)

    def _attach(self, name: str, slots: Mapping[Slot, Entry]) -> Attached:
        self._taken.update(entry.name for entry in slots.values())
        return attach(name, slots, self._values.scalar)

    def _move(self, parts: Sequence[Attached], tensors: Mapping[Slot, Node]) -> Attached:
        first = parts[0]
        if len(parts) == 1 and all(first.elementwise[s].content is t for s, t in tensors.items()):
            return first
        self._require_movable(parts)
        return made_from(parts, tensors)

    def _require_movable(self, parts: Sequence[Attached]) -> None:
        for part in parts:
            if part.obstacle is not None:
                raise ConversionError(part.obstacle)

    def _narrow(self, role: Role) -> None:
        """Undo a widening to float32, if that loses nothing."""
        own, settings = self._parts[role].elementwise.get(OWN), self._model.settings
        stated = settings.get("dtype") or settings.get("torch_dtype")
        dtype = next((d for d in (BFLOAT16, FLOAT16) if d.name == stated), None)
        if own and dtype and own.tensor.dtype == FLOAT32:
            narrow = ops.cast(own.tensor, dtype)
            if self._values.are_equal(own.tensor, ops.cast(narrow, FLOAT32)):
                elementwise = {**self._parts[role].elementwise, OWN: own._replace(content=narrow)}
                self._parts[role] = self._parts[role]._replace(elementwise=elementwise)

    def _pack(self, match: Match) -> None:
        name, packing = self._target.name(match), self._new_packing(match)
        parts = self._gather(name, match)
        if match.rule.minus_exp and parts[0].members.keys() != {OWN}:
            raise ConversionError(
                f"{name} is -exp of a weight, so its optimizer state cannot follow. {WEIGHTS_ALONE}"
            )
        if len(parts) > 1:
            self._require_movable(parts)
        with blaming(name):
            tensors = {
                slot: pack([part.elementwise[slot].tensor for part in parts], packing, self._model)
                for slot in parts[0].elementwise
            }
        if match.rule.is_float32 and OWN in tensors:
            tensors[OWN] = ops.cast(tensors[OWN], FLOAT32)
            self._wide.add(name)
        if match.rule.order is Order.BY_RANK:
            self._rank_orders |= dict.fromkeys(tensors.values(), RankOrder(packing.ranks))
        self._keep(name, self._move(parts, tensors).members)

    def _gather(self, name: str, match: Match) -> list[Attached]:
        """Return the parts of a new tensor, which must all be there and have like state."""
        experts = range(self._model.experts) if match.rule.stacked else [None]
        roles = [role for expert in experts for role in match.roles(expert)]
        parts = [self._parts[role] for role in roles if role in self._parts]
        if len(parts) < len(roles):
            first = next(iter(parts[0].members.values())).entry.name
            role = next(role for role in roles if role not in self._parts)
            lacking = self._source.name_of(role)
            or_state = "" if OWN in parts[0].elementwise else " or has no optimizer state"
            raise ConversionError(
                f"{name} is made of {first} and others, but {lacking} is not there{or_state}."
            )
        require_like_state(name, parts)
        return parts

    def _keep(self, name: str, members: Mapping[Slot, Member]) -> None:
        if name in self._results:
            raise ConversionError(f"Two tensors would be named {name}. --exclude one of them.")
        self._results[name] = members

    def _result(self) -> Checkpoint:
        result = with_results(self._checkpoint, self._results, self._taken, self._dropped)
        result = with_rank_orders(result, self._rank_orders)
        return result.with_model(keep_fp32=self._wide)
