"""The values that code has while it is followed: terms over a config, objects, and tensors."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Value = Any
"""A plain Python value, or one of the classes below."""

CONSTANTS = (type(None), bool, int, float, str)
CLOCK = itertools.count()


class Term:
    """An operation that waits for a config. Equal terms are one object."""

    __slots__ = ("args", "op")
    _made: dict[Hashable, Term] = {}  # noqa: RUF012
    op: str
    args: tuple[Value, ...]

    def __new__(cls, op: str, *args: Value) -> Term:
        key = op, *map(_identity, args)
        if (term := cls._made.get(key)) is None:
            term = cls._made[key] = super().__new__(cls)
            term.op, term.args = op, args
        return term

    def __repr__(self) -> str:
        return f"{self.op}{list(self.args)}"


def _identity(value: Value) -> Hashable:
    if type(value) is tuple:
        return tuple(map(_identity, value))
    return (type(value), value) if isinstance(value, CONSTANTS) else id(value)


UNKNOWN = Term("unknown")
"""A number, a text or the like that the generator cannot work out."""
OPAQUE = Term("opaque")
"""The same for what may be a module, and so may have any weights."""
UNSET = Term("unset")
"""What a variable or an attribute is before it has been assigned."""


class Cell:
    """An object that code can change. All changes go through `State.write`."""

    def __init__(self, **fields: Value) -> None:
        self.fields: dict[Any, Value] = fields
        self.born = next(CLOCK)


class Instance(Cell):
    def __init__(self, cls: type) -> None:
        super().__init__()
        self.cls = cls


class Config(Cell):
    """A config, whose fields are the settings that code has overwritten."""

    def __init__(self, base: Term, cls: type | None) -> None:
        super().__init__()
        self.base, self.cls = base, cls
        self.parts: dict[str, Config] = {}
        self.usual_type: str | None = None
        """The `model_type` of a part, unless its file states another."""


class List(Cell):
    """A list. An item `Term("spread", sequence)` stands for as many as that sequence has."""

    def __init__(self, items: tuple[Value, ...] = ()) -> None:
        super().__init__(items=items)
        self.last_read = -1

    @property
    def items(self) -> tuple[Value, ...]:
        self.last_read = next(CLOCK)
        return self.fields["items"]


class Dict(Cell):
    """A dict. It has the key UNKNOWN if it has any that is no constant."""

    def __init__(self, fields: dict[Any, Value] | None = None) -> None:
        super().__init__()
        self.fields.update(fields or {})


class Frame(Cell):
    """The variables of one call."""

    def __init__(self, names: dict[str, Any], outer: Frame | None = None) -> None:
        super().__init__()
        self.globals, self.outer = names, outer


class Closure(NamedTuple):
    """A function that the followed code has defined."""

    node: ast.FunctionDef | ast.Lambda
    frame: Frame


class Native(NamedTuple):
    """A function of the generator that stands for one of Python, torch or transformers."""

    run: Callable[..., Value]


class Method(NamedTuple):
    function: Value
    receiver: Value


class Super(NamedTuple):
    after: type
    receiver: Value


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[Value, ...] | None = None
    dtype: Value = None
    """None is the dtype in which the model is built."""
    is_zero: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Weight(Tensor):
    """A parameter or a buffer."""

    is_buffer: bool = False
    is_saved: Value = True
    depth: int = 0
    """The number of loops around the code that made it. Deeper ones share it."""


def is_term(value: Value, op: str) -> bool:
    return isinstance(value, Term) and value.op == op


def is_plain(value: Value) -> bool:
    """Whether it is known in full, so that Python itself can work on it."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return not isinstance(value, Term | Cell | Tensor | Closure | Native | Method | Super)


def is_data(value: Value) -> bool:
    """Whether it is a number, a text or a collection of such, known or not."""
    if isinstance(value, Term):
        return value is not OPAQUE and (value.op not in _HOLDERS or all(map(is_data, value.args)))
    if isinstance(value, List | Dict):
        return all(map(is_data, value.fields.values()))
    return all(map(is_data, value)) if type(value) is tuple else isinstance(value, CONSTANTS)


_HOLDERS = frozenset(("if", "list", "spread", "for"))


def negation(condition: Value) -> Value:
    if not isinstance(condition, Term):
        return not condition
    return condition.args[0] if condition.op == "not" else Term("not", condition)


def choice(condition: Value, then: Value, otherwise: Value) -> Value:
    """Give `then if condition else otherwise`, in its simplest form."""
    if not isinstance(condition, Term):
        return then if condition else otherwise
    if condition.op == "not":
        return choice(condition.args[0], otherwise, then)
    if condition is not UNKNOWN:  # Two unknown conditions are not the same one.
        if is_term(then, "if") and then.args[0] is condition:
            then = then.args[1]
        if is_term(otherwise, "if") and otherwise.args[0] is condition:
            otherwise = otherwise.args[2]
    if _identity(then) == _identity(otherwise):
        return then
    if type(then) is type(otherwise) is tuple and len(then) == len(otherwise):
        return tuple(choice(condition, *pair) for pair in zip(then, otherwise, strict=True))
    return Term("if", condition, then, otherwise)


def leaves(value: Value) -> list[Value]:
    """List what a value may be, whatever its conditions."""
    if is_term(value, "if"):
        return leaves(value.args[1]) + leaves(value.args[2])
    return [value]


def on_leaves(function: Callable[[Value], Value], value: Value) -> Value:
    """Apply a function without side effects to each thing that a value may be."""
    if is_term(value, "if"):
        condition, then, otherwise = value.args
        return choice(condition, on_leaves(function, then), on_leaves(function, otherwise))
    return function(value)


def known_items(value: Value) -> tuple[Value, ...] | None:
    """List the items of a collection, unless their number depends on the config."""
    if isinstance(value, List):
        value = value.items
    elif isinstance(value, Dict):
        is_open = UNKNOWN in value.fields or any(UNSET in leaves(v) for v in value.fields.values())
        return None if is_open else tuple(value.fields)
    elif is_term(value, "list"):
        value = value.args
    elif isinstance(value, set | frozenset):
        return tuple(sorted(value, key=repr))
    if not isinstance(value, tuple | list | range | str | dict) or isinstance(value, _RECORDS):
        return None
    return None if any(is_term(item, "spread") for item in value) else tuple(value)


_RECORDS = (Closure, Native, Method, Super)


def items_of(value: Value) -> tuple[Value, ...]:
    """List the items of a collection, with a spread for any that depend on the config."""
    if isinstance(value, List):
        return value.items
    if is_term(value, "list"):
        return value.args
    known = known_items(value)
    return (Term("spread", frozen(value)),) if known is None else known


def frozen(value: Value) -> Value:
    """Give a value as it is now, as a term may hold it."""
    if isinstance(value, List):
        items = tuple(map(frozen, value.items))
        return items[0].args[0] if len(items) == 1 and is_term(items[0], "spread") else _list(items)
    if type(value) in (tuple, list, range, set, frozenset):
        return _list(tuple(map(frozen, known_items(value) or ())))
    if isinstance(value, Dict | dict):
        fields = value.fields if isinstance(value, Dict) else value
        if UNKNOWN in fields:
            return UNKNOWN
        return Term("dict", *(frozen(side) for pair in fields.items() for side in pair))
    if isinstance(value, Config):
        changed = {key: part for key, part in value.parts.items() if frozen(part) is not part.base}
        changes = frozen(changed | value.fields)
        if changes is UNKNOWN:
            return UNKNOWN
        return Term("with", value.base, changes) if changes.args else value.base
    return on_leaves(frozen, value) if is_term(value, "if") else value


def _list(items: tuple[Value, ...]) -> Term:
    return Term("list", *items)
