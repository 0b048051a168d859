"""Rules, applied to a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import needs_scale
from reshard._core.errors import some_of
from reshard._core.facts import RankOrder
from reshard._core.graph import Node
from reshard._edits.attached import OWN, ScalarReader, Slot, attach, entries_by_key, shaped_alike
from reshard._edits.rank_order import rank_order
from reshard._layout.blocks import Block, Layout, even_count
from reshard._rules.counts import Count, Stored, count_written
from reshard._rules.evaluation import Evaluation, Inputs
from reshard._rules.expansion import Step, Term, expand
from reshard._rules.flow import Flow, Link, Value, flow_of
from reshard._rules.operations import Verb
from reshard._rules.patterns import Keys
from reshard._rules.programs import Program
from reshard._rules.results import require_fit, with_results
from reshard._rules.reversal import with_shapes
from reshard._rules.syntax import Statement

_ByKey = Mapping[str, Mapping[Slot, Entry]]


class Setting(NamedTuple):
    """What rules need to know of the job."""

    scalar: ScalarReader
    packed: Mapping[str, str]
    """Quantized tensors, each with the name of its method."""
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


def apply_program(program: Program, checkpoint: Checkpoint, setting: Setting) -> Checkpoint:
    have = entries_by_key(checkpoint)
    wanted = {} if setting.template is None else entries_by_key(setting.template)
    steps, unmatched = expand(program, have, None if setting.template is None else wanted)
    if program.reverse and (wanted or any(s.operation.verb is Verb.RESHAPE for s in steps)):
        shaped = ((key, shaped_alike(entries).values()) for key, entries in wanted.items())
        steps = with_shapes(steps, {key: e.tensor.shape for key, found in shaped for e in found})
    names = _Names(checkpoint, have)
    flow = flow_of(steps, have, wanted, names.require_left_out)
    for term, _ in flow.idle:
        names.refuse_state(term)
    inputs = Inputs(
        {value: attach(key, have[key], setting.scalar) for key, value in flow.sources.items()},
        _stored("source", checkpoint, have, setting),
        setting.packed,
        setting.scalar,
        checkpoint.log.dropped,
        setting.keeps_cuts,
    )
    # Shapes do not depend on shard counts, but a layout depends on shapes: so a draft comes first.
    evaluation = Evaluation(inputs, {}).run(flow.links)
    result = with_results(checkpoint, flow, evaluation.weights)
    if setting.template is not None:
        require_fit(result, flow, setting.template, wanted)
    written = _written_counts(result, flow, evaluation, setting, wanted)
    if any(count.number != evaluation.written[value] for value, count in written.items()):
        numbers = {value: count.number for value, count in written.items()}
        evaluation = Evaluation(inputs, numbers).run(flow.links)
        result = with_results(checkpoint, flow, evaluation.weights)
    if setting.template is not None:
        result = require_fit(result, flow, setting.template, wanted)
    idle = [step.statement for term, step in flow.idle if term.key not in checkpoint.log.dropped]
    _warn_of_scales(flow, evaluation, have)
    result = _with_counts(result, checkpoint, flow, evaluation, written, setting)
    for first, *more in evaluation.warnings.values():
        result = result.warn(first + f". So it is for {len(more):,} more" * bool(more) + ".")
    return _with_unmatched(result, program, [*unmatched, *idle])


class _Names:
    def __init__(self, checkpoint: Checkpoint, have: _ByKey) -> None:
        self._checkpoint, self._have = checkpoint, have

    def require_left_out(self, term: Term, step: Step, flow: Flow) -> None:
        """A rule for a tensor that --include, --exclude or --state took away does nothing."""
        if not term.key:
            raise term.name.mark.error("A split that drops a part cannot be reversed.")
        self.refuse_state(term)
        if term.key not in self._checkpoint.log.dropped:
            hint = Keys([*self._have, *flow.latest]).suggestion(term.key)
            if not hint and all(other.key in self._have for other in step.outputs):
                hint = " The source has the other side: is --reverse right?"
            raise term.name.mark.error(
                f"The source has no {term.key}, and no rule before this one makes it.{hint}"
            )

    def refuse_state(self, term: Term) -> None:
        entry = self._checkpoint.entries.get(term.key)
        owner = entry.parameter if entry else None
        if entry is None and term.key in self._checkpoint.log.dropped:
            stem = term.key.rpartition(".")[0]
            owner = stem if stem in self._have else None
        if owner is not None:
            raise term.name.mark.error(
                f"{term.key} belongs to {owner} and follows it. Rules name only the weight."
            )


def _stored(side: str, checkpoint: Checkpoint, by_key: _ByKey, setting: Setting) -> Stored:
    is_in_rank_order = setting.is_in_rank_order(checkpoint)

    def blocks(key: str) -> dict[str, Sequence[Block]]:
        return {
            entry.name: _in_rank_order(entry, rank_order(checkpoint, entry.tensor))
            for entry in shaped_alike(by_key[key]).values()
            if entry.shards and is_in_rank_order
        }

    return Stored(side, by_key, blocks)


def _in_rank_order(entry: Entry, order: RankOrder | None) -> list[Block]:
    """Its shards or, if it has been cut anew since it was fused, those that it had then."""
    blocks = [Block(shard.box, (shard.rank,)) for shard in entry.shards]
    if order is None:
        return blocks
    axis = order.axis if len(entry.tensor.shape) == 2 else 0
    if even_count((box for box, _ in blocks), axis) == order.ranks:
        return blocks
    boxes = entry.tensor.box.split(axis, order.ranks)
    return [Block(box, (rank,)) for rank, box in enumerate(boxes)]


def _written_counts(
    draft: Checkpoint, flow: Flow, evaluation: Evaluation, setting: Setting, wanted: _ByKey
) -> dict[Value, Count]:
    fusing = [link for link in flow.links if link.outputs[0] in evaluation.written]
    if fusing and setting.template is not None:
        destination = _stored("destination", setting.template, wanted, setting)
    elif fusing and setting.reference is not None:
        destination = _stored(
            "destination", setting.reference, entries_by_key(setting.reference), setting
        )
    elif fusing and setting.layout is not None and (layout := setting.layout(draft)).ranks > 1:
        by_key = entries_by_key(draft)

        def blocks(key: str) -> dict[str, Sequence[Block]]:
            """The weight decides: its state is cut like it, or into rows of its blocks."""
            return {e.name: layout.blocks(e) for e in list(shaped_alike(by_key[key]).values())[:1]}

        destination = Stored("destination", by_key, blocks)
    else:
        return {link.outputs[0]: Count(1) for link in fusing}
    counts: dict[Value, Count] = {}

    def count(link: Link) -> None:
        counts[link.outputs[0]] = count_written(link, evaluation.weights, destination)

    for link in fusing:
        evaluation.attempt(link, count)
    return counts


def _with_counts(
    result: Checkpoint,
    source: Checkpoint,
    flow: Flow,
    evaluation: Evaluation,
    written: Mapping[Value, Count],
    setting: Setting,
) -> Checkpoint:
    """Say what the counts were taken to be, since a wrong one gives the right shapes."""
    cuts = (shard.box.offset for entry in source.of_kind(Kind.WEIGHT) for shard in entry.shards)
    is_by_rows = bool(evaluation.read) and not any(any(offset[1:]) for offset in cuts)
    for verb, counts in (("read", evaluation.read), ("written", written)):
        numbers = sorted({count.number for count in counts.values()})
        if numbers not in ([], [1]):
            listed = " or ".join(map(str, numbers))
            result = result.note(f"Fused tensors are {verb} in the order of {listed} shards")
        for value, (number, key, axis, is_borrowed) in counts.items():
            assert value.maker is not None
            taken = f"The {number} blocks of {key} on axis {axis} are taken for tensor ranks"
            if number > 1 and is_borrowed:
                evaluation.warn(verb, value.maker, f"{taken}, though a rule splits or joins there")
            elif number > 1 and key and verb == "read" and is_by_rows:
                advice = "If FSDP cut them, merge the checkpoint first, or use a plain split"
                evaluation.warn("rows", value.maker, f"{taken}. {advice}")
            elif number > 1 and axis == 0 and verb == "written" and setting.has_row_cuts:
                evaluation.warn("fsdp", value.maker, f"{taken}, though --fsdp made some of them")
            elif verb == "read" and number == 1 and axis == 0 and _has_column_cuts(source, key):
                advice = "If its columns are the fused ones, the tag needs the other axis"
                evaluation.warn(
                    "axis",
                    value.maker,
                    f"{key} is cut on axis 1, but the tag goes by axis 0. {advice}",
                )
    return result


def _has_column_cuts(checkpoint: Checkpoint, key: str) -> bool:
    shards = checkpoint.entries[key].shards if key in checkpoint.entries else ()
    return any(any(shard.box.offset[1:2]) for shard in shards)


def _warn_of_scales(flow: Flow, evaluation: Evaluation, have: _ByKey) -> None:
    for key, value in flow.sources.items():
        own = have[key].get(OWN)
        if (
            own
            and isinstance(own.content, Node)
            and needs_scale(own.content.dtype)
            and value.readers
        ):
            for scale in (f"{key}_scale_inv", f"{key}_scale"):
                made = value.readers[0].outputs[0]
                is_changed = made.key != key or evaluation.weights[made].depth
                if is_changed and scale in have and scale not in flow.sources:
                    message = f"A rule moves {key}, but none moves {scale}"
                    evaluation.warn("scales", value.readers[0], message)


def _with_unmatched(result: Checkpoint, program: Program, found: Sequence[Statement]) -> Checkpoint:
    if not program.statements:
        return result.warn(f"{program.file} holds no rules.")
    statements = sorted(dict.fromkeys(found), key=lambda statement: statement.mark.line.number)
    if not statements:
        return result
    first = statements[0]
    line, names = first.mark.line, (first.left, first.right)[:: -1 if program.reverse else 1]
    key = next(name.key for side in names for name in side if name.key)
    if len(statements) == 1:
        return result.warn(f"The rule on {line} matches nothing: there is no {key}.")
    numbers = some_of(dict.fromkeys(str(s.mark.line.number) for s in statements), 8)
    return result.warn(
        f"{len(statements):,} rules in {program.file} match nothing: {line.unit}s {numbers}. "
        f"The first looks for {key}."
    )
