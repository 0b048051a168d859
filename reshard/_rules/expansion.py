"""From statements to steps, which name single tensors and stand in the order in which they run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._rules.operations import Operation, Verb, invert, parse_operation
from reshard._rules.patterns import STAR, Keys, in_numeric_order
from reshard._rules.programs import Program
from reshard._rules.syntax import OFFSET, PLACEHOLDERS, Name, Statement

_Ids = Mapping[str, str]


class Term(NamedTuple):
    key: str
    name: Name
    """What was written. In reverse, a name with `^T` is an output."""

    def orient(self, shape: Shape) -> Shape:
        return shape[::-1] if self.name.transposed else shape


class Step(NamedTuple):
    statement: Statement
    operation: Operation
    inputs: Sequence[Term]
    outputs: Sequence[Term]
    probe: str | None = None
    """The key whose shards count, if not the fused tensor's."""
    shapes: Sequence[Shape] | None = None
    """The outputs' shapes before `^T`, of a reversed step, where a run forwards tells them."""

    @property
    def transposes(self) -> bool:
        return self.inputs[0].name.transposed or self.outputs[0].name.transposed

    @property
    def is_bare(self) -> bool:
        """Whether the step is `x -> x`, which says that x stays."""
        is_copy = self.operation.verb is Verb.COPY and not self.transposes
        return is_copy and self.inputs[0].key == self.outputs[0].key


def expand(
    program: Program, sources: Collection[str], destinations: Collection[str] | None
) -> tuple[list[Step], list[Statement]]:
    """Return the steps, and the statements that match nothing."""
    expander = _Expander(program.reverse, sources, destinations)
    steps: list[Step] = []
    unmatched = []
    for statement in program.statements[:: -1 if program.reverse else 1]:
        found = list(expander.steps(statement))
        if not found:
            unmatched.append(statement)
        if program.reverse:
            found.reverse()
            # Forwards these names were source keys or fed a later statement, which needed them.
            expander.readable.add(term.key for step in found for term in step.outputs)
        steps += found
    if program.reverse:
        return _without_ties(steps, sources), unmatched[::-1]
    return steps, unmatched


def _without_ties(steps: Sequence[Step], sources: Collection[str]) -> list[Step]:
    """Make a reversed `e -> head` only remove the head: after `e -> e`, the stored e decides e."""
    kept: set[str] = set()
    result = []
    for step in reversed(steps):
        written = step.outputs[0].key
        if step.is_bare and written in sources:
            kept.add(written)
        elif len(step.inputs) == len(step.outputs) == 1 and written != step.inputs[0].key:
            if written in kept and step.inputs[0].key:
                step = step._replace(operation=Operation(Verb.REMOVE))
            kept.discard(step.inputs[0].key)
        else:
            kept.difference_update(term.key for term in (*step.inputs, *step.outputs))
        result.append(step)
    return result[::-1]


class _Expander:
    def __init__(
        self, reverse: bool, sources: Collection[str], destinations: Collection[str] | None
    ) -> None:
        self._reverse, self._sources = reverse, sources
        self.readable = Keys(sources)
        self._writable = None if destinations is None else Keys(destinations)

    def steps(self, statement: Statement) -> Iterator[Step]:
        operations: dict[tuple[int, int], Operation] = {}
        probe = statement.attributes.get("tp_probe_key")
        for left_ids, right_ids in self._ids(statement):
            left = self._terms(statement.left, left_ids, is_read=not self._reverse)
            right = self._terms(statement.right, right_ids, is_read=self._reverse)
            if (form := (len(left), len(right))) not in operations:
                operation = parse_operation(statement, *form)
                operations[form] = invert(operation, statement) if self._reverse else operation
            sides = (right, left) if self._reverse else (left, right)
            key = _fill_in(probe.text, right_ids) if probe else None
            yield Step(statement, operations[form], *sides, key)

    def _ids(self, statement: Statement) -> Iterator[tuple[_Ids, _Ids]]:
        """Yield what the placeholders stand for left and right of the arrow, once for each step."""
        sides = [(statement.left, True), (statement.right, False)][:: -1 if self._reverse else 1]
        name, is_left = next((name, left) for side, left in sides for name in side if name.key)
        present = [placeholder for placeholder in PLACEHOLDERS if placeholder in name.placeholders]
        if not present:
            yield {}, {}
            return
        keys = self.readable if is_left != self._reverse else self._writable
        if keys is None:
            return
        pattern = name.key if name.array is None else f"{name.key}_{name.array.start}"
        for ids in keys.numbers_of(pattern, present):
            other = ids
            if OFFSET in ids:
                other = {**ids, OFFSET: _shift(name, ids[OFFSET], -1 if is_left else 1)}
            yield (ids, other) if is_left else (other, ids)

    def _terms(self, names: Sequence[Name], ids: _Ids, is_read: bool) -> list[Term]:
        terms = []
        for name in names:
            key = _fill_in(name.key, ids)
            if name.array is None and STAR not in key:
                terms.append(Term(key, name))
                continue
            keys = [key] if name.array is None else [f"{key}_{number}" for number in name.array]
            for key in keys:
                terms += [Term(found, name) for found in self._expand_star(key, name, is_read)]
        return terms

    def _expand_star(self, key: str, name: Name, is_read: bool) -> list[str]:
        if STAR not in key or key in self._sources:
            return [key]
        keys = self.readable if is_read else self._writable
        if keys is None:
            raise name.mark.error(
                "On the side that is written, * stands for keys of the destination, and there is "
                "none. Pass --like, or list the names."
            )
        found = sorted(keys.matching(key), key=lambda match: in_numeric_order(match[1][STAR]))
        if not found:
            raise name.mark.error(
                f"{key} matches no key of the {'source' if is_read else 'destination'}: * stands "
                f"for a number.{keys.suggestion(key)}"
            )
        return [key for key, _ in found]


def _fill_in(key: str, ids: _Ids) -> str:
    for placeholder, digits in ids.items():
        key = key.replace(placeholder, digits)
    return key


def _shift(name: Name, digits: str, by: int) -> str:
    if len(digits) > 18 or int(digits) + by < 0:
        raise name.mark.error(
            f"{name.key.replace(OFFSET, digits)} exists, and {OFFSET} cannot number it one lower. "
            "Use literal numbers, or --exclude it."
        )
    return str(int(digits) + by).zfill(len(digits) if digits.startswith("0") else 0)
