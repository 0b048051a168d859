"""The table's expressions, which work out lengths and conditions from a config.

A text is a setting of the config, and a list is `[operation, arguments...]`. Anything else stands
for itself. What a config does not settle is UNKNOWN, and so is whatever is computed from that.
"""

import math
import operator
from collections.abc import Callable, Iterator
from enum import Enum
from itertools import starmap
from typing import Any, NamedTuple

from reshard._architectures.table import Json, common

LONGEST = 100_000
"""The most items in a list. A damaged config must not fill the memory."""


class Absent(Enum):
    UNKNOWN = "unknown"
    UNSET = "unset"


UNKNOWN, UNSET = Absent.UNKNOWN, Absent.UNSET


class Scope(NamedTuple):
    config: Any
    """A `Settings`, or UNKNOWN."""
    items: tuple[Any, ...] = ()
    """The present item of each loop, from the outermost."""
    rounds: tuple[int, ...] = ()
    """The position of each, which tells equal items apart."""

    def within(self, at: int, item: Any) -> "Scope":
        return Scope(self.config, (*self.items, item), (*self.rounds, at))


def _times(left: Any, right: Any) -> Any:
    for sequence, count in ((left, right), (right, left)):
        if isinstance(sequence, list | str) and len(sequence) * count > LONGEST:
            raise OverflowError
    return left * right


def _range(*bounds: int) -> list[int]:
    if len(numbers := range(*bounds)) > LONGEST:
        raise OverflowError
    return list(numbers)


def _power(base: float, exponent: float) -> Any:
    math.pow(base, exponent)  # Raises where the result would be huge, or no real number.
    return base**exponent


def _put(collection: Any, at: Any, value: Any) -> Any:
    result = collection.copy()
    result[at] = value
    return result


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args: getattr(owner, name)(*args)


_KINDS = {"int": int, "bool": bool, "float": float, "str": str, "list": list, "dict": dict}
_MOVING: dict[str, Callable[..., Any]] = {
    "at": operator.getitem,
    "slice": lambda sequence, *bounds: sequence[slice(*bounds)],
    "put": _put,
    "len": len,
    "zip": lambda *sequences: [list(items) for items in zip(*sequences, strict=False)],
    "reversed": lambda sequence: list(reversed(sequence)),
    "is": operator.is_,
    "kind in": lambda value, kinds: isinstance(value, tuple(_KINDS[kind] for kind in kinds)),
    "sides": lambda size, count: size if isinstance(size, list | tuple) else [size] * count,
}
"""The operations that do not look into a list's items, which may thus be unknown."""
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_MOVING,
    "+": operator.add,
    "-": operator.sub,
    "*": _times,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    "not": operator.not_,
    "in": lambda item, collection: item in collection,
    "range": _range,
    "set": lambda items: sorted(set(items)),
    "text": lambda *parts: "".join(map(str, parts)),
    "items": lambda mapping: [list(pair) for pair in mapping.items()],
    "keys": list,
    "mapping": dict,
    "values": lambda mapping: list(mapping.values()),
    "present names": lambda kinds: [common("layer types").get(kind, kind) for kind in kinds],
    **{own.__name__: own for own in (abs, all, any, float, int, max, min, round, sorted, str, sum)},
    **{own.__name__: own for own in (math.ceil, math.floor, math.log2, math.prod, math.sqrt)},
    **{name: _method(name) for name in ("count", "endswith", "get", "index", "lower")},
    **{name: _method(name) for name in ("replace", "split", "startswith", "strip")},
}


def evaluate(node: Json, scope: Scope) -> Any:
    if type(node) is str:
        return _setting(scope.config, node)
    if type(node) is not list:
        return node
    if special := _SPECIAL.get(node[0]):
        return special(scope, *node[1:])
    args = [evaluate(arg, scope) for arg in node[1:]]
    for arg in args:
        if arg is UNKNOWN or (type(arg) is list and node[0] not in _MOVING and UNKNOWN in arg):
            return UNKNOWN
    try:
        return FUNCTIONS[node[0]](*args)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return UNKNOWN  # transformers would fail too, or set the config up in an unknown way.


def _is_config(value: Any) -> bool:
    return hasattr(value, "of_layer")


def _setting(config: Any, key: str) -> Any:
    value = config.get(key) if _is_config(config) else UNKNOWN
    return UNKNOWN if value is UNSET else value


def _has(scope: Scope, owner: Json, key: str) -> Any:
    config = evaluate(owner, scope)
    if not _is_config(config):
        return UNKNOWN if config is UNKNOWN else False
    value = config.get(key)
    return value if value is UNKNOWN else value is not UNSET


def _if(scope: Scope, test: Json, then: Json, otherwise: Json) -> Any:
    if (holds := evaluate(test, scope)) is not UNKNOWN:
        return evaluate(then if holds else otherwise, scope)
    one, other = evaluate(then, scope), evaluate(otherwise, scope)
    return one if one == other else UNKNOWN


def _list(scope: Scope, *items: Json) -> Any:
    result = []
    for item in items:
        if type(item) is not list or item[0] != "spread":
            result.append(evaluate(item, scope))
        elif isinstance(more := evaluate(item[1], scope), list | str | dict):
            result += more
        else:
            return UNKNOWN
    return result


def rounds_of(sequence: Json, scope: Scope) -> Iterator[Scope] | None:
    """Give the scope of each round of a loop, or None if their number is unknown."""
    items = evaluate(sequence, scope)
    return starmap(scope.within, enumerate(items)) if isinstance(items, list | str | dict) else None


def _for(scope: Scope, sequence: Json, each: Json) -> Any:
    if (rounds := rounds_of(sequence, scope)) is None:
        return UNKNOWN
    result: list[Any] = []
    for own in rounds:
        if type(more := evaluate(each, own)) is not list or len(result) > LONGEST:
            return UNKNOWN
        result += more
    return result


def _fold(scope: Scope, sequence: Json, start: Json, step: Json) -> Any:
    """Give a value after a loop has changed it. A round sees it as one more item."""
    if (rounds := rounds_of(sequence, scope)) is None:
        return UNKNOWN
    value = evaluate(start, scope)
    for own in rounds:
        value = evaluate(step, own.within(0, value))
    return value


def _dict(scope: Scope, *sides: Json) -> dict[Any, Any]:
    values = [evaluate(side, scope) for side in sides]
    pairs = zip(values[::2], values[1::2], strict=True)
    return {key: value for key, value in pairs if value is not UNSET}


def _on_config(method: str) -> Callable[..., Any]:
    def run(scope: Scope, *args: Json) -> Any:
        config, *values = (evaluate(arg, scope) for arg in args)
        is_known = _is_config(config) and UNKNOWN not in values
        return getattr(config, method)(*values) if is_known else UNKNOWN

    return run


_SPECIAL: dict[str, Callable[..., Any]] = {
    "'": lambda _, text: text,
    "unknown": lambda _: UNKNOWN,
    "unset": lambda _: UNSET,
    "config": lambda scope: scope.config,
    "item": lambda scope, loop: scope.items[loop],
    "key": lambda scope, owner, key: _setting(evaluate(owner, scope), key),
    "has": _has,
    "if": _if,
    "list": _list,
    "for": _for,
    "fold": _fold,
    "dict": _dict,
    "with": _on_config("changed"),
    "layer": _on_config("of_layer"),
    "text config": _on_config("of_text"),
    "new": lambda scope, *args: _on_config("new")(scope, ["config"], *args),
}
