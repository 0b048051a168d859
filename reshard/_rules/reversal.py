"""The shapes that a reversed reshape or concat must restore, from the rules run forwards."""

from collections.abc import Mapping, Sequence

from reshard._core.box import Shape
from reshard._core.dtypes import UINT8
from reshard._core.errors import ConversionError
from reshard._core.graph import Damaged
from reshard._rules.expansion import Step
from reshard._rules.moves import Weave, move
from reshard._rules.operations import Verb, operation_of


def with_shapes(steps: Sequence[Step], destination: Mapping[str, Shape]) -> list[Step]:
    known, result = dict(destination), []
    for step in reversed(steps):
        made: Sequence[Shape] = ()
        if step.operation.verb in (Verb.ADD, Verb.REMOVE):
            pass
        elif all(term.key in known for term in step.outputs):
            made = _forwards(step, [known[term.key] for term in step.outputs])
            shapes = [known[key][:: -1 if name.turned else 1] for key, name in step.outputs]
            step = step._replace(shapes=shapes)
        elif step.operation.verb is Verb.RESHAPE and -1 not in step.operation.numbers:
            made = [step.operation.numbers]
        for term in step.inputs:
            known.pop(term.key, None)
        known.update((term.key, shape) for term, shape in zip(step.inputs, made, strict=False))
        result.append(step)
    return result[::-1]


def _forwards(step: Step, shapes: Sequence[Shape]) -> list[Shape]:
    operation = operation_of(step.statement, len(step.outputs), len(step.inputs))
    blanks = [Damaged(UINT8, shape, "only a shape") for shape in shapes]
    try:
        made = move(Step(step.statement, operation, step.outputs, step.inputs), blanks, Weave())
    except ConversionError:
        return []  # The reversed step meets the same fault, with real tensors to show.
    return [tensor.shape for tensor in made]
