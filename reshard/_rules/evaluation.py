"""Running the steps, on each weight and on all that follows it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from reshard._core import ops
from reshard._core.checkpoint import Kind
from reshard._core.dtypes import FLOAT4_PAIR, needs_scale
from reshard._core.errors import WEIGHTS_ALONE, ConversionError
from reshard._edits.attached import OWN, Attached, Member, ScalarReader, Slot
from reshard._rules.counts import Count, Stored, count_read
from reshard._rules.cuts import carry_cuts, present_count
from reshard._rules.flow import Link, Value
from reshard._rules.lines import RuleError
from reshard._rules.moves import Weave, move
from reshard._rules.operations import Verb

_DEEPEST = 100
"""Each step wraps a tensor in a few nodes, which Python's stack must hold when it is read."""
_MOST_SHAPES = 6


class Inputs(NamedTuple):
    weights: Mapping[Value, Attached]
    """Of the source keys."""
    stored: Stored
    packed: Mapping[str, str]
    """Quantized tensors, each with the name of its method."""
    scalar: ScalarReader
    left_out: Mapping[str, str]
    keeps_cuts: bool


class Evaluation:
    """A value that has no source has no weight."""

    def __init__(self, inputs: Inputs, written: Mapping[Value, int]) -> None:
        self._inputs = inputs
        self.weights = dict(inputs.weights)
        self.written = dict(written)
        """The shard count of each fused tensor that a step writes."""
        self.read: dict[Value, Count] = {}
        """The same for each that a step reads, by the step's first output."""
        self.warnings: dict[str, list[str]] = {}
        """By topic."""

    def run(self, links: Sequence[Link]) -> "Evaluation":
        for link in links:
            self.attempt(link, self._run)
        return self

    def attempt(self, link: Link, action: Callable[[Link], None]) -> None:
        try:
            action(link)
        except ConversionError as error:
            raise self._explained(link, error) from None

    def warn(self, topic: str, link: Link, message: str) -> None:
        self.warnings.setdefault(topic, []).append(f"{message} ({link.step.statement.mark.line})")

    def _run(self, link: Link) -> None:
        weights = [self.weights[value] for value in link.inputs if value in self.weights]
        if not weights:
            return
        if len(weights) < len(link.inputs):
            key = next(value.key for value in link.inputs if value not in self.weights)
            reason = self._inputs.left_out.get(key)
            lack = f"was left out ({reason})" if reason else "has no source"
            raise ConversionError(f"{key} {lack}, but the other parts are there.")
        is_needed = any(value.is_needed for value in link.outputs)
        results = self._moved(link, weights, is_needed)
        if link.step.operation.verb is Verb.CAST:
            results = [self._cast(link, results[0])]
        self.weights.update(zip(link.outputs, results, strict=True))

    def _moved(self, link: Link, weights: Sequence[Attached], is_needed: bool) -> list[Attached]:
        step, first = link.step, weights[0]
        if step.operation.verb in (Verb.COPY, Verb.CAST) and not (
            step.inputs[0].name.turned or step.outputs[0].name.turned
        ):
            return [first]
        if is_needed:
            self._check_alike(link, weights)
        weave = self._weave(link, first) if step.operation.is_by_rank else Weave()
        elementwise: list[dict[Slot, Member]] = [{} for _ in link.outputs]
        for slot in first.elementwise:
            members = [weight.elementwise[slot] for weight in weights if slot in weight.elementwise]
            if len(members) < len(weights):
                continue
            tensors = move(step, [member.tensor for member in members], weave)
            if len(members) == len(tensors) == 1 and tensors[0] is members[0].content:
                return [first]
            origins = members[0].origins
            if len(members) > 1:
                origins = tuple(dict.fromkeys(chain.from_iterable(s.origins for s in members)))
            is_lost = step.operation.verb is Verb.REGROUP and not self._inputs.keeps_cuts
            cuts = [()] * len(tensors) if is_lost else carry_cuts(step, members, tensors, weave)
            for result, tensor, shards in zip(elementwise, tensors, cuts, strict=True):
                result[slot] = Member(members[0].entry, tensor, shards, origins)
        if is_needed:
            self._check_movable(link, weights)
        depth = _deeper(max(weight.depth for weight in weights))
        shapes = (next((s.tensor.shape for s in result.values()), None) for result in elementwise)
        return [
            Attached(shape, result, first.others, None, depth)
            for shape, result in zip(shapes, elementwise, strict=True)
        ]

    def _weave(self, link: Link, first: Attached) -> Weave:
        result, read, written = link.outputs[0], 1, 1
        if len(link.inputs) == 1:
            self.read[result] = count_read(link, self.weights, self._inputs.stored, self.written)
            read = self.read[result].number
        if len(link.outputs) == 1:
            if result not in self.written and self._inputs.keeps_cuts and first.elementwise:
                self.written[result] = present_count(
                    link.step, next(iter(first.elementwise.values()))
                )
            written = self.written.setdefault(result, 1)
        elif link.step.operation.tag == "fused_in_proj" and link.step.shapes is None:
            message = f"Without --like, {link.inputs[0].key} is taken apart into equal parts"
            self.warn("equal parts", link, message)
        return Weave(read, written)

    def _cast(self, link: Link, weight: Attached) -> Attached:
        _, _, dtype, stated, *_ = link.step.operation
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
            raise ConversionError(f"{key} means nothing without its scales. Pass --dequantize.")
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
        for slot, member in first.others.items() if len(weights) > 1 else ():
            if len({self._inputs.scalar(weight.others[slot].entry) for weight in weights}) > 1:
                message = (
                    f"The parts of {link.outputs[0].key} differ in {slot[1]}, so it gets "
                    f"{member.entry.name}"
                )
                self.warn("scalars", link, message)

    def _check_movable(self, link: Link, weights: Sequence[Attached]) -> None:
        for weight in weights:
            if weight.obstacle is not None:
                raise ConversionError(weight.obstacle)
            if OWN in weight.elementwise:
                self._check_unpacked(weight.elementwise[OWN], "split, fused or transposed")

    def _check_unpacked(self, member: Member, verbs: str) -> None:
        name = member.entry.name
        method = "FP4" if member.tensor.dtype == FLOAT4_PAIR else self._inputs.packed.get(name)
        if method is not None:
            raise ConversionError(
                f"{name} is packed by {method}, so it cannot be {verbs}. Rules can rename it."
            )

    def _explained(self, link: Link, error: ConversionError) -> RuleError:
        kinds: dict[str, str] = {}
        for value, term in zip(link.inputs, link.step.inputs, strict=True):
            if value in self.weights and (elementwise := self.weights[value].elementwise):
                tensor, is_turned = next(iter(elementwise.values())).tensor, term.name.turned
                kind = f"{tensor.dtype} {list(tensor.shape[:: -1 if is_turned else 1])}"
                if len(link.inputs) <= _MOST_SHAPES or kind not in kinds.values():
                    kinds[value.key + "^T" * is_turned] = kind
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
