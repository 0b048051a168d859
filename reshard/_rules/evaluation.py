"""Running the steps, on each weight and on all that is attached to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import FLOAT4_PAIR, FLOAT32, needs_scale
from reshard._core.errors import DEQUANTIZE, WEIGHTS_ALONE, ConversionError, RuleError
from reshard._edits.attached import OWN, Attached, Member, ScalarReader, Slot, shape_of
from reshard._edits.companions import or_dequantize
from reshard._edits.quantization import QuantizedWeight
from reshard._layout.blocks import Layout
from reshard._rules.counts import Count, Stored, count_read
from reshard._rules.cuts import carry_cuts, present_count
from reshard._rules.expansion import Step
from reshard._rules.flow import Link, Value
from reshard._rules.moves import Weave, move
from reshard._rules.operations import Verb

T = TypeVar("T")
_DEEPEST = 100  # Each step adds a few nodes, which Python's stack must hold when a tensor is read.
_MOST_SHAPES = 6


class Setting(NamedTuple):
    """What rules need to know of the job."""

    scalar: ScalarReader
    quantized: Mapping[str, QuantizedWeight]
    """By the name of each of their parts."""
    is_in_rank_order: Callable[[Checkpoint], bool]
    """Whether its reader joins shards as they are, so that a fused tensor has a shard count."""
    template: Checkpoint | None = None
    """The destination of AOA's load mode."""
    layout: Callable[[Checkpoint], Layout] | None = None
    """How a result will be cut, if not as `template`."""
    keeps_cuts: bool = False
    """Whether `layout` goes by the shards that entries remember."""
    has_row_cuts: bool = False
    """Whether `layout` has FSDP in it."""
    reference: Checkpoint | None = None
    """What the result is to be compared with. Only its shard counts are taken."""


class Evaluation:
    """One run of the steps. `weights` starts with the source's, and lacks values without one."""

    def __init__(
        self,
        weights: Mapping[Value, Attached],
        source: Stored,
        left_out: Mapping[str, str],
        setting: Setting,
        written: Mapping[Value, Count],
    ) -> None:
        self._source, self._left_out, self._setting = source, left_out, setting
        self.weights = dict(weights)
        self.written = {value: count.number for value, count in written.items()}
        """The shard count of each fused tensor that a step writes."""
        self.read: dict[Value, Count] = {}
        """The shard count of each that a step reads, by the step's first output."""
        self.warnings: dict[str, list[str]] = {}  # By topic.

    def run(self, links: Sequence[Link]) -> None:
        for link in links:
            self.attempt(link, self._run)

    def attempt(self, link: Link, action: Callable[[Link], T]) -> T:
        try:
            return action(link)
        except ConversionError as error:
            raise self._explain(link, error) from None

    def warn(self, topic: str, link: Link, message: str) -> None:
        self.warnings.setdefault(topic, []).append(f"{message} ({link.step.statement.mark.line})")

    def _run(self, link: Link) -> None:
        weights = [self.weights[value] for value in link.inputs if value in self.weights]
        if not weights:
            return
        if len(weights) < len(link.inputs):
            key = next(value.key for value in link.inputs if value not in self.weights)
            reason = self._left_out.get(key)
            lack = f"was left out ({reason})" if reason else "has no source"
            raise ConversionError(f"{key} {lack}, but the other parts are there.")
        results = self._move(link, weights)
        if link.step.operation.verb is Verb.CAST:
            results = [self._cast(link, results[0])]
        self.weights.update(zip(link.outputs, results, strict=True))

    def _move(self, link: Link, weights: Sequence[Attached]) -> list[Attached]:
        step, first = link.step, weights[0]
        if step.operation.verb in (Verb.COPY, Verb.CAST) and not step.transposes:
            return [first]
        if link.is_needed:
            self._check_alike(link, weights)
        weave = self._weave(link, first) if step.operation.is_by_rank else Weave()
        results: list[dict[Slot, Member]] = [{} for _ in link.outputs]
        for slot in first.elementwise:
            members = [weight.elementwise[slot] for weight in weights if slot in weight.elementwise]
            if len(members) < len(weights):
                continue
            made = self._move_slot(step, members, weave)
            if made is None:
                return [first]
            for result, member in zip(results, made, strict=True):
                result[slot] = member
        if link.is_needed:
            self._check_movable(weights)
        depth = _deeper(max(weight.depth for weight in weights))
        return [Attached(shape_of(own), own, first.others, None, depth) for own in results]

    def _move_slot(self, step: Step, members: list[Member], weave: Weave) -> list[Member] | None:
        """Carry out a step on one slot of its inputs. Return None if that changes nothing."""
        tensors = move(step, [member.tensor for member in members], weave)
        if len(members) == len(tensors) == 1 and tensors[0] is members[0].content:
            return None
        origins = members[0].origins
        if len(members) > 1:
            origins = tuple(dict.fromkeys(name for member in members for name in member.origins))
        is_lost = step.operation.verb is Verb.REGROUP and not self._setting.keeps_cuts
        cuts = [()] * len(tensors) if is_lost else carry_cuts(step, members, tensors, weave)
        return [Member(members[0].entry, *own, origins) for own in zip(tensors, cuts, strict=True)]

    def _weave(self, link: Link, first: Attached) -> Weave:
        result, read, written = link.outputs[0], 1, 1
        if len(link.inputs) == 1:
            self.read[result] = count_read(link, self.weights, self._source, self.written)
            read = self.read[result].number
        if len(link.outputs) == 1:
            if result not in self.written and self._setting.keeps_cuts and first.elementwise:
                member = next(iter(first.elementwise.values()))
                self.written[result] = present_count(link.step, member)
            written = self.written.setdefault(result, 1)
        elif link.step.operation.tag == "fused_in_proj" and link.step.shapes is None:
            message = f"Without --like, {link.inputs[0].key} is taken apart into equal parts"
            self.warn("equal parts", link, message)
        return Weave(read, written)

    def _cast(self, link: Link, weight: Attached) -> Attached:
        dtype, stated = link.step.operation.dtype, link.step.operation.stated_dtype
        assert dtype is not None
        if OWN in weight.others:
            raise ConversionError(weight.obstacle)
        if (own := weight.elementwise.get(OWN)) is None or own.entry.kind is Kind.OPTIMIZER:
            return weight
        key, old = link.inputs[0].key, own.tensor
        if stated is not None and stated != old.dtype:
            self.warn("dtype", link, f"{key} is {old.dtype}, but its cast says {stated}")
        if dtype == old.dtype:
            return weight
        self._check_unpacked(own, "cast")
        if needs_scale(old.dtype):
            raise ConversionError(f"{key} means nothing without its scales. {DEQUANTIZE}")
        if quantized := self._setting.quantized.get(own.entry.name):
            is_widened = dtype == FLOAT32 and old.dtype.itemsize < 4 and quantized.is_fp8
            if not is_widened:
                raise ConversionError(
                    f"{quantized}, so {key} cannot be cast. Leave the dtype out of this "
                    f"rule{or_dequantize(quantized)}."
                )
        elementwise = {**weight.elementwise, OWN: own._replace(content=ops.cast(old, dtype))}
        return weight._replace(elementwise=elementwise, depth=_deeper(weight.depth))

    def _check_alike(self, link: Link, weights: Sequence[Attached]) -> None:
        first, key = weights[0], link.inputs[0].key
        for value, weight in zip(link.inputs[1:], weights[1:], strict=True):
            if (
                weight.elementwise.keys() != first.elementwise.keys()
                or weight.others.keys() != first.others.keys()
            ):
                if obstacle := first.obstacle or weight.obstacle:
                    raise ConversionError(obstacle)
                raise ConversionError(
                    f"{key} has {_contents(first)}, but {value.key} has {_contents(weight)}. "
                    f"{WEIGHTS_ALONE}"
                )
        if len(weights) == 1:
            return
        for slot, member in first.others.items():
            if len({self._setting.scalar(weight.others[slot].entry) for weight in weights}) > 1:
                differ = f"The parts of {link.outputs[0].key} differ in {slot[1]}"
                self.warn("scalars", link, f"{differ}, so it gets {member.entry.name}")

    def _check_movable(self, weights: Sequence[Attached]) -> None:
        for weight in weights:
            if weight.obstacle is not None:
                raise ConversionError(weight.obstacle)
            if OWN in weight.elementwise:
                self._check_unpacked(weight.elementwise[OWN], "split, fused or transposed")

    def _check_unpacked(self, member: Member, verbs: str) -> None:
        name = member.entry.name
        weight = self._setting.quantized.get(name)
        method = "FP4" if member.tensor.dtype == FLOAT4_PAIR else None
        if weight and weight.is_packed and not weight.is_fp8:
            method = weight.method.title
        if method is not None:
            raise ConversionError(
                f"{name} is packed by {method}, so it cannot be {verbs}. Rules can rename it."
            )

    def _explain(self, link: Link, error: ConversionError) -> RuleError:
        kinds: dict[str, str] = {}
        for value, term in zip(link.inputs, link.step.inputs, strict=True):
            if value in self.weights and (elementwise := self.weights[value].elementwise):
                tensor = next(iter(elementwise.values())).tensor
                kind = f"{tensor.dtype} {list(term.orient(tensor.shape))}"
                if len(link.inputs) <= _MOST_SHAPES or kind not in kinds.values():
                    kinds[f"{value.key}^T" if term.name.transposed else value.key] = kind
        shown = [f"  {key} is {kind}" for key, kind in kinds.items()][:_MOST_SHAPES]
        return RuleError(*link.step.statement.mark.error(str(error)).args, *shown)


def _contents(weight: Attached) -> str:
    return ", ".join(slot or "its values" for _, slot in weight.members)


def _deeper(depth: int) -> int:
    if depth >= _DEEPEST:
        raise ConversionError(
            f"A tensor can go through at most {_DEEPEST} operations. Join many parts in one "
            "statement, not one at a time."
        )
    return depth + 1
