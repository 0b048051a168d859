"""Running the steps, on each weight and on all that follows it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from reshard._core import ops
from reshard._core.checkpoint import Kind
from reshard._core.dtypes import FLOAT4_PAIR, needs_scale
from reshard._core.errors import WEIGHTS_ALONE, ConversionError
from reshard._edits.attached import OWN, Bundle, ScalarReader, Slot, Strand
from reshard._rules.counts import Count, Stored, count_read
from reshard._rules.cuts import carried, present_count
from reshard._rules.flow import Link, Value
from reshard._rules.lines import RuleError
from reshard._rules.moves import Weave, moved
from reshard._rules.operations import Verb

_DEEPEST = 100
"""Each step wraps a tensor in a few nodes, which Python's stack must hold when it is read."""
_MOST_SHAPES = 6


class Inputs(NamedTuple):
    bundles: Mapping[Value, Bundle]
    """Of the source keys."""
    stored: Stored
    packed: Mapping[str, str]
    """Quantized tensors, each with the name of its method."""
    scalar: ScalarReader
    left_out: Mapping[str, str]
    keeps_cuts: bool


class Evaluation:
    """A value that has no source has no bundle."""

    def __init__(self, inputs: Inputs, written: Mapping[Value, int]) -> None:
        self._inputs = inputs
        self.bundles = dict(inputs.bundles)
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
        bundles = [self.bundles[value] for value in link.inputs if value in self.bundles]
        if not bundles:
            return
        if len(bundles) < len(link.inputs):
            key = next(value.key for value in link.inputs if value not in self.bundles)
            reason = self._inputs.left_out.get(key)
            lack = f"was left out ({reason})" if reason else "has no source"
            raise ConversionError(f"{key} {lack}, but the other parts are there.")
        is_needed = any(value.is_needed for value in link.outputs)
        results = self._moved(link, bundles, is_needed)
        if link.step.operation.verb is Verb.CAST:
            results = [self._cast(link, results[0])]
        self.bundles.update(zip(link.outputs, results, strict=True))

    def _moved(self, link: Link, bundles: Sequence[Bundle], is_needed: bool) -> list[Bundle]:
        step, first = link.step, bundles[0]
        if step.operation.verb in (Verb.COPY, Verb.CAST) and not (
            step.inputs[0].name.turned or step.outputs[0].name.turned
        ):
            return [first]
        if is_needed:
            self._check_alike(link, bundles)
        weave = self._weave(link, first) if step.operation.is_by_rank else Weave()
        moving: list[dict[Slot, Strand]] = [{} for _ in link.outputs]
        for slot in first.moving:
            strands = [bundle.moving[slot] for bundle in bundles if slot in bundle.moving]
            if len(strands) < len(bundles):
                continue
            tensors = moved(step, [strand.tensor for strand in strands], weave)
            if len(strands) == len(tensors) == 1 and tensors[0] is strands[0].content:
                return [first]
            origins = strands[0].origins
            if len(strands) > 1:
                origins = tuple(dict.fromkeys(chain.from_iterable(s.origins for s in strands)))
            is_lost = step.operation.verb is Verb.REGROUP and not self._inputs.keeps_cuts
            cuts = [()] * len(tensors) if is_lost else carried(step, strands, tensors, weave)
            for result, tensor, shards in zip(moving, tensors, cuts, strict=True):
                result[slot] = Strand(strands[0].entry, tensor, shards, origins)
        if is_needed:
            self._check_movable(link, bundles)
        depth = _deeper(max(bundle.depth for bundle in bundles))
        shapes = (next((s.tensor.shape for s in result.values()), None) for result in moving)
        return [
            Bundle(shape, result, first.copied, None, depth)
            for shape, result in zip(shapes, moving, strict=True)
        ]

    def _weave(self, link: Link, first: Bundle) -> Weave:
        result, read, written = link.outputs[0], 1, 1
        if len(link.inputs) == 1:
            self.read[result] = count_read(link, self.bundles, self._inputs.stored, self.written)
            read = self.read[result].number
        if len(link.outputs) == 1:
            if result not in self.written and self._inputs.keeps_cuts and first.moving:
                self.written[result] = present_count(link.step, next(iter(first.moving.values())))
            written = self.written.setdefault(result, 1)
        elif link.step.operation.tag == "fused_in_proj" and link.step.shapes is None:
            message = f"Without --like, {link.inputs[0].key} is taken apart into equal parts"
            self.warn("equal parts", link, message)
        return Weave(read, written)

    def _cast(self, link: Link, bundle: Bundle) -> Bundle:
        _, _, dtype, stated, *_ = link.step.operation
        assert dtype is not None
        if OWN in bundle.copied:
            raise ConversionError(bundle.obstacle)
        if (own := bundle.moving.get(OWN)) is None or own.entry.kind is Kind.OPTIMIZER:
            return bundle
        key, old = link.inputs[0].key, own.tensor
        if stated is not None and stated != old.dtype:
            self.warn("dtype", link, f"{key} is {old.dtype}, but its cast says {stated}")
        if dtype == old.dtype:
            return bundle
        self._check_unpacked(own, "cast")
        if needs_scale(old.dtype):
            raise ConversionError(f"{key} means nothing without its scales. Pass --dequantize.")
        moving = {**bundle.moving, OWN: own._replace(content=ops.cast(old, dtype))}
        return bundle._replace(moving=moving, depth=_deeper(bundle.depth))

    def _check_alike(self, link: Link, bundles: Sequence[Bundle]) -> None:
        first, key = bundles[0], link.inputs[0].key
        for value, bundle in zip(link.inputs[1:], bundles[1:], strict=True):
            if (
                bundle.moving.keys() != first.moving.keys()
                or bundle.copied.keys() != first.copied.keys()
            ):
                if obstacle := first.obstacle or bundle.obstacle:
                    raise ConversionError(obstacle)
                raise ConversionError(
                    f"{key} has {_contents(first)}, but {value.key} has {_contents(bundle)}. "
                    f"{WEIGHTS_ALONE}"
                )
        for slot, strand in first.copied.items() if len(bundles) > 1 else ():
            if len({self._inputs.scalar(bundle.copied[slot].entry) for bundle in bundles}) > 1:
                message = (
                    f"The parts of {link.outputs[0].key} differ in {slot[1]}, so it gets "
                    f"{strand.entry.name}"
                )
                self.warn("scalars", link, message)

    def _check_movable(self, link: Link, bundles: Sequence[Bundle]) -> None:
        for bundle in bundles:
            if bundle.obstacle is not None:
                raise ConversionError(bundle.obstacle)
            if OWN in bundle.moving:
                self._check_unpacked(bundle.moving[OWN], "split, fused or transposed")

    def _check_unpacked(self, strand: Strand, verbs: str) -> None:
        name = strand.entry.name
        method = "FP4" if strand.tensor.dtype == FLOAT4_PAIR else self._inputs.packed.get(name)
        if method is not None:
            raise ConversionError(
                f"{name} is packed by {method}, so it cannot be {verbs}. Rules can rename it."
            )

    def _explained(self, link: Link, error: ConversionError) -> RuleError:
        kinds: dict[str, str] = {}
        for value, term in zip(link.inputs, link.step.inputs, strict=True):
            if value in self.bundles and (moving := self.bundles[value].moving):
                tensor, is_turned = next(iter(moving.values())).tensor, term.name.turned
                kind = f"{tensor.dtype} {list(tensor.shape[:: -1 if is_turned else 1])}"
                if len(link.inputs) <= _MOST_SHAPES or kind not in kinds.values():
                    kinds[value.key + "^T" * is_turned] = kind
        shown = [f"  {key} is {kind}" for key, kind in kinds.items()][:_MOST_SHAPES]
        return RuleError(*link.step.statement.mark.error(str(error)).args, *shown)


def _contents(bundle: Bundle) -> str:
    return ", ".join(slot or "its values" for _, slot in bundle.strands)


def _deeper(depth: int) -> int:
    if depth >= _DEEPEST:
        raise ConversionError(
            f"A tensor can go through at most {_DEEPEST} operations. Join many parts in one "
            "statement, not one at a time."
        )
    return depth + 1
