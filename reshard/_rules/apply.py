"""Rules, applied to a checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import some_of
from reshard._core.facts import RankOrder
from reshard._edits.attached import Slot, attach, entries_by_key, shaped_alike
from reshard._edits.rank_order import rank_order
from reshard._layout.blocks import Block, even_count
from reshard._rules.counts import Count, Stored, count_written
from reshard._rules.evaluation import Evaluation, Setting
from reshard._rules.expansion import Step, Term, expand
from reshard._rules.flow import Flow, Value, trace_flow
from reshard._rules.patterns import Keys
from reshard._rules.programs import Program
from reshard._rules.quantized import require_moved_alike
from reshard._rules.results import require_fit, with_results
from reshard._rules.reversal import with_shapes
from reshard._rules.syntax import Statement

_ByKey = Mapping[str, Mapping[Slot, Entry]]


def apply_program(program: Program, checkpoint: Checkpoint, setting: Setting) -> Checkpoint:
    have, template = entries_by_key(checkpoint), setting.template
    wanted = {} if template is None else entries_by_key(template)
    steps, unmatched = expand(program, have, None if template is None else wanted)
    if program.reverse:
        steps = with_shapes(steps, wanted)
    flow = trace_flow(steps, have, wanted, partial(_require_left_out, checkpoint, have))
    for term, step in flow.idle:
        _refuse_state(checkpoint, have, term)
        if term.key not in checkpoint.log.dropped:
            unmatched.append(step.statement)
    weights = {value: attach(key, have[key], setting.scalar) for key, value in flow.sources.items()}
    source = _stored("source", checkpoint, have, setting)

    def evaluate(counts: Mapping[Value, Count]) -> tuple[Evaluation, Checkpoint]:
        evaluation = Evaluation(weights, source, checkpoint.log.dropped, setting, counts)
        evaluation.run(flow.links)
        result = with_results(checkpoint, flow, evaluation.weights)
        if template is not None:
            result = require_fit(result, flow, template, wanted)
        return evaluation, result

    # Shapes do not depend on shard counts, but a layout depends on shapes: so a draft comes first.
    evaluation, result = evaluate({})
    written = _written_counts(result, flow, evaluation, setting, wanted)
    if any(count.number != evaluation.written[value] for value, count in written.items()):
        evaluation, result = evaluate(written)
    require_moved_alike(checkpoint, result, flow, evaluation.weights)
    _warn_of_counts(evaluation, written, checkpoint, setting.has_row_cuts)
    return _warn_of_unmatched(_log_evaluation(result, evaluation, written), program, unmatched)


def _require_left_out(source: Checkpoint, have: _ByKey, term: Term, step: Step, flow: Flow) -> None:
    """Refuse an unknown name, unless --include, --exclude or --state took it away."""
    if not term.key:
        raise term.name.mark.error("A split that drops a part cannot be reversed.")
    _refuse_state(source, have, term)
    if term.key not in source.log.dropped:
        hint = Keys([*have, *flow.latest]).suggestion(term.key)
        if not hint and all(other.key in have for other in step.outputs):
            hint = " The source has the other side: is --reverse right?"
        raise term.name.mark.error(
            f"The source has no {term.key}, and no rule before this one makes it.{hint}"
        )


def _refuse_state(source: Checkpoint, have: _ByKey, term: Term) -> None:
    entry = source.entries.get(term.key)
    owner = entry.parameter if entry else None
    if entry is None and term.key in source.log.dropped:
        stem = term.key.rpartition(".")[0]
        owner = stem if stem in have else None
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
    """Return its shards or, if it was cut anew after it was fused, those that it had then."""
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
        by_key = entries_by_key(setting.reference)
        destination = _stored("destination", setting.reference, by_key, setting)
    elif fusing and setting.layout is not None and (layout := setting.layout(draft)).ranks > 1:
        by_key = entries_by_key(draft)

        def blocks(key: str) -> dict[str, Sequence[Block]]:
            # The weight decides: its state is cut like it, or into rows of its blocks.
            return {e.name: layout.blocks(e) for e in list(shaped_alike(by_key[key]).values())[:1]}

        destination = Stored("destination", by_key, blocks)
    else:
        return {link.outputs[0]: Count(1) for link in fusing}
    count = partial(count_written, weights=evaluation.weights, destination=destination)
    return {link.outputs[0]: evaluation.attempt(link, count) for link in fusing}


def _log_evaluation(
    result: Checkpoint, evaluation: Evaluation, written: Mapping[Value, Count]
) -> Checkpoint:
    """Add the warnings, and note the shard counts, since a wrong one gives the right shapes."""
    for verb, counts in (("read", evaluation.read), ("written", written)):
        numbers = sorted({count.number for count in counts.values()})
        if numbers not in ([], [1]):
            listed = " or ".join(map(str, numbers))
            result = result.note(f"Fused tensors are {verb} in the order of {listed} shards")
    for first, *more in evaluation.warnings.values():
        result = result.warn(f"{first}. So it is for {len(more):,} more." if more else f"{first}.")
    return result


def _warn_of_counts(
    evaluation: Evaluation, written: Mapping[Value, Count], source: Checkpoint, has_row_cuts: bool
) -> None:
    """Warn of each shard count that may come from other cuts than those of tensor parallelism."""
    is_by_rows = evaluation.read and not _is_cut(source.of_kind(Kind.WEIGHT), slice(1, None))
    for verb, counts in (("read", evaluation.read), ("written", written)):
        for value, (number, key, axis, is_borrowed) in counts.items():
            link = value.maker
            assert link is not None
            taken = f"The {number} blocks of {key} on axis {axis} are taken for tensor ranks"
            if number == 1:
                if (verb, axis) == ("read", 0) and _is_cut([source.entries.get(key)], slice(1, 2)):
                    doubt = f"{key} is cut on axis 1, but the tag goes by axis 0"
                    advice = "If its columns are the fused ones, the tag needs the other axis"
                    evaluation.warn("axis", link, f"{doubt}. {advice}")
            elif is_borrowed:
                evaluation.warn(verb, link, f"{taken}, though a rule splits or joins there")
            elif verb == "read" and key and is_by_rows:
                advice = "If FSDP cut them, merge the checkpoint first, or use a plain split"
                evaluation.warn("rows", link, f"{taken}. {advice}")
            elif verb == "written" and axis == 0 and has_row_cuts:
                evaluation.warn("fsdp", link, f"{taken}, though --fsdp made some of them")


def _is_cut(entries: Iterable[Entry | None], axes: slice) -> bool:
    return any(any(shard.box.offset[axes]) for entry in entries if entry for shard in entry.shards)


def _warn_of_unmatched(result: Checkpoint, program: Program, found: list[Statement]) -> Checkpoint:
    if not program.statements:
        return result.warn(f"{program.file} holds no rules.")
    statements = sorted(dict.fromkeys(found), key=lambda statement: statement.mark.line.number)
    if not statements:
        return result
    first = statements[0]
    names = first.right + first.left if program.reverse else first.left + first.right
    line, key = first.mark.line, next(name.key for name in names if name.key)
    if len(statements) == 1:
        return result.warn(f"The rule on {line} matches nothing: there is no {key}.")
    numbers = some_of(dict.fromkeys(str(s.mark.line.number) for s in statements), 8)
    return result.warn(
        f"{len(statements):,} rules in {program.file} match nothing: {line.unit}s {numbers}. "
        f"The first looks for {key}."
    )
