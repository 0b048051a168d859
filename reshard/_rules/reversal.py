"""The shapes that a reversed reshape or concat must restore, from the rules run forwards."""

from collections.abc import Mapping, Sequence

from reshard._core.box import Shape
from reshard._core.checkpoint import Entry
from reshard._core.dtypes import UINT8
from reshard._core.errors import ConversionError
from reshard._core.graph import Damaged
from reshard._edits.attached import Slot, shaped_alike
from reshard._rules.expansion import Step
from reshard._rules.moves import Weave, move
from reshard._rules.operations import Verb, parse_operation


def with_shapes(steps: Sequence[Step], wanted: Mapping[str, Mapping[Slot, Entry]]) -> list[Step]:
    known = {key: e.tensor.shape for key, own in wanted.items() for e in shaped_alike(own).values()}
    result = []
    for step in reversed(steps):
        made: Sequence[Shape] = ()
        moves = step.operation.verb not in (Verb.ADD, Verb.REMOVE)
        if moves and all(term.key in known for term in step.outputs):
            made = _run_forwards(step, [known[term.key] for term in step.outputs])
            step = step._replace(shapes=[term.orient(known[term.key]) for term in step.outputs])
        elif step.operation.verb is Verb.RESHAPE and -1 not in step.operation.numbers:
            made = [step.operation.numbers]
        for term in step.inputs:
            known.pop(term.key, None)
        known.update((term.key, shape) for term, shape in zip(step.inputs, made, strict=False))
        result.append(step)
    return result[::-1]


def _run_forwards(step: Step, shapes: Sequence[Shape]) -> list[Shape]:
    operation = parse_operation(step.statement, len(step.outputs), len(step.inputs))
    blanks = [Damaged(UINT8, shape, "only a shape") for shape in shapes]
    try:
        made = move(Step(step.statement, operation, step.outputs, step.inputs), blanks, Weave())
    except ConversionError:
        return []  # The reversed step meets the same fault, with real tensors to show.
    return [tensor.shape for tensor in made]
