"""Following both ways of a branch, and a loop whose length depends on the config."""

from collections.abc import Callable
from typing import NamedTuple

from tools.architectures.values import (
    CLOCK,
    OPAQUE,
    UNKNOWN,
    UNSET,
    Cell,
    List,
    Tensor,
    Term,
    Value,
    choice,
    frozen,
    is_data,
    is_term,
    leaves,
)

Place = tuple[Cell, object]


class Refused(Exception):
    """The followed code raises an error here, so no model comes this way."""


class _Trial(NamedTuple):
    result: Value
    writes: dict[Place, Value]


class State:
    def __init__(self) -> None:
        self._trails: list[tuple[int, dict[Place, Value]]] = []
        self._assumed: dict[Term, bool] = {}
        self.depth = 0
        """The number of loops around the present code."""

    def write(self, cell: Cell, key: object, value: Value) -> None:
        if self._trails and cell.born < self._trails[-1][0]:
            self._trails[-1][1].setdefault((cell, key), cell.fields.get(key, UNSET))
        _put(cell, key, value)

    def append(self, target: List, items: tuple[Value, ...]) -> None:
        self.write(target, "items", target.fields["items"] + items)

    def settled(self, value: Value) -> Value:
        """Choose, where the branches around the present code have decided."""
        while is_term(value, "if") and value.args[0] in self._assumed:
            value = value.args[1 if self._assumed[value.args[0]] else 2]
        return value

    def branch(self, test: Value, then: Callable[[], Value], other: Callable[[], Value]) -> Value:
        """Follow both ways, and have each changed value depend on `test`."""
        if is_term(test, "not"):
            return self.branch(test.args[0], other, then)
        if isinstance(test, Term):
            test = self._assumed.get(test, test)
        if not isinstance(test, Term):
            return then() if test else other()
        trials = [self._assuming(test, True, then), self._assuming(test, False, other)]
        possible = [trial for trial in trials if trial is not None]
        if not possible:
            raise Refused
        first, second = possible[0], possible[-1]
        for cell, key in {**first.writes, **second.writes}:
            old = cell.fields.get(key, UNSET)
            values = (trial.writes.get((cell, key), old) for trial in (first, second))
            self.write(
                cell, key, (_merge_items if isinstance(cell, List) else choice)(test, *values)
            )
        return choice(test, first.result, second.result)

    def on_each(self, value: Value, run: Callable[[Value], Value]) -> Value:
        """Run something on each thing that a value may be."""
        if not is_term(value, "if"):
            return run(value)
        test, then, other = value.args
        return self.branch(test, lambda: self.on_each(then, run), lambda: self.on_each(other, run))

    def loop(self, sequence: Value, body: Callable[[Value], bool]) -> None:
        """Follow a loop's body once. It returns whether it may leave the loop early.

        Lists get what all rounds append. A value that one round leaves for the next is unknown
        within the loop, and after it is what the rounds make of it in turn.
        """
        variable, carried = Term("item", next(CLOCK)), dict[Place, Value]()
        is_readable = is_data(sequence := frozen(sequence))

        def one_round() -> bool:
            for (cell, key), value in carried.items():
                self.write(cell, key, value)
            return body(variable if is_readable else OPAQUE)

        self.depth += 1
        try:
            while True:
                start, trial = next(CLOCK), self._tried(one_round)
                if trial is None or not (more := _carried(trial.writes, carried, start)):
                    break
                carried |= more
        finally:
            self.depth -= 1
        if trial is None:
            return
        rounds = sequence if is_readable and not trial.result else UNKNOWN
        for (cell, key), value in trial.writes.items():
            old = cell.fields.get(key, UNSET)
            before = carried.get((cell, key), old)
            if value is old or value is before:
                continue
            if isinstance(cell, List) and value[: len(before)] == before:
                each = Term("list", *value[len(before) :])
                self.append(cell, (Term("spread", Term("for", variable, rounds, each)),))
            elif (cell, key) in carried and is_data(value) and is_data(old):
                start, step, held = (_as_one(cell, own) for own in (old, value, before))
                folded = Term("fold", variable, held, rounds, start, step)
                self.write(cell, key, _as_field(cell, folded))
            else:
                self.write(cell, key, _blurred(cell, value))

    def _assuming(self, test: Term, holds: bool, run: Callable[[], Value]) -> _Trial | None:
        if test is not UNKNOWN:
            self._assumed[test] = holds
        try:
            return self._tried(run)
        finally:
            self._assumed.pop(test, None)

    def _tried(self, run: Callable[[], Value]) -> _Trial | None:
        """Run something, and undo its changes to older objects. None if it is refused."""
        trail: dict[Place, Value] = {}
        self._trails.append((next(CLOCK), trail))
        try:
            result = run()
            return _Trial(result, {(cell, key): cell.fields.get(key, UNSET) for cell, key in trail})
        except Refused:
            return None
        finally:
            self._trails.pop()
            for (cell, key), old in trail.items():
                _put(cell, key, old)


def _put(cell: Cell, key: object, value: Value) -> None:
    # torch registers a module when it is assigned, wherever a None stood before.
    if value is UNSET or (cell.fields.get(key, UNSET) is None and not is_data(value)):
        cell.fields.pop(key, None)
    if value is not UNSET:
        cell.fields[key] = value


def _merge_items(
    test: Term, then: tuple[Value, ...], other: tuple[Value, ...]
) -> tuple[Value, ...]:
    shared = 0
    while shared < min(len(then), len(other)) and then[shared] is other[shared]:
        shared += 1
    rests = then[shared:], other[shared:]
    if len(then) == len(other) and not any(is_term(x, "spread") for rest in rests for x in rest):
        return choice(test, then, other)
    return (*then[:shared], Term("spread", choice(test, *(Term("list", *rest) for rest in rests))))


def _carried(
    writes: dict[Place, Value], known: dict[Place, Value], start: int
) -> dict[Place, Value]:
    """Find the values that one round may leave for the next, as that round sees them."""
    found = {}
    for (cell, key), value in writes.items():
        old = cell.fields.get(key, UNSET)
        if (cell, key) in known or old is UNSET or old is value:
            continue
        if isinstance(cell, List) and value[: len(old)] == old:
            if cell.last_read > start:
                found[cell, key] = old + _blurred(cell, value)
        elif is_data(value) and is_data(old):
            found[cell, key] = _as_field(cell, Term("item", next(CLOCK)))
        else:
            found[cell, key] = _blurred(cell, value)
    return found


def _blurred(cell: Cell, value: Value) -> Value:
    is_module = not is_data(value) and not all(type(x) is Tensor for x in leaves(value))
    return _as_field(cell, OPAQUE if is_module else UNKNOWN)


def _as_field(cell: Cell, value: Value) -> Value:
    return (Term("spread", value),) if isinstance(cell, List) else value


def _as_one(cell: Cell, field: Value) -> Value:
    return frozen(List(field) if isinstance(cell, List) else field)
