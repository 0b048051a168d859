"""Python's operators, on values that may depend on the config."""

from collections.abc import Mapping

from torch import nn

from reshard._architectures.expressions import FUNCTIONS
from tools.architectures import tensors
from tools.architectures.values import (
    CONSTANTS,
    OPAQUE,
    UNKNOWN,
    UNSET,
    Config,
    Dict,
    Instance,
    List,
    Tensor,
    Term,
    Value,
    choice,
    frozen,
    is_data,
    is_plain,
    is_term,
    items_of,
    known_items,
    leaves,
    negation,
    on_leaves,
)

NUMBERED, NAMED = "#", "@"
"""The fields in which a module has its children by position, and those with computed names."""
IN_DOUBT = "<in doubt>"
"""The field of a module that code may have taken weights from, in a way that is not followed."""
STATED = "<stated>"
"""The key that marks the keywords of a config's `__post_init__`: the rest of its file."""
_NEVER_NONE = frozenset(("+", "-", "*", "/", "//", "%", "len", "list", "for", "range", "dict"))


def apply(name: str, *args: Value) -> Value:
    """Work out one of the table's functions now, or else make a term of it."""
    if any(isinstance(leaf, Tensor) for arg in args for leaf in leaves(arg)):
        return tensors.elementwise(*args) if name not in ("==", "<", "<=") else UNKNOWN
    args = tuple(map(_plain_if_known, args))
    if all(map(is_plain, args)):
        try:
            result = FUNCTIONS[name](*args)
        except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError):
            return UNKNOWN
        return _as_tuples(result)
    for at, arg in enumerate(args):
        rest = args[:at] + args[at + 1 :]
        if is_term(arg, "if") and all(map(is_plain, (*leaves(arg), *rest))):
            return on_leaves(
                lambda leaf, at=at: apply(name, *args[:at], leaf, *args[at + 1 :]), arg
            )
    args = tuple(map(frozen, args))
    if UNKNOWN in args or not all(map(is_data, args)):
        return UNKNOWN
    return Term(name, *args)


def _plain_if_known(value: Value) -> Value:
    """Give a list or tuple of constants as the table's functions take it."""
    items = known_items(value) if isinstance(value, List | tuple) else None
    return list(items) if items is not None and is_plain(items) else value


def _as_tuples(value: Value) -> Value:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def arithmetic(name: str, left: Value, right: Value) -> Value:
    if name == "*" and isinstance(right, List | tuple):
        left, right = right, left
    if isinstance(left, List | tuple | list) and name == "*":
        if type(right) is int:
            return _like(left, items_of(left) * right)
        rounds = Term("for", Term("item", -1), apply("range", right), Term("list", *items_of(left)))
        return List((Term("spread", rounds),))
    if name == "+" and any(isinstance(side, List | tuple | list) for side in (left, right)):
        return _like(left, items_of(left) + items_of(right))
    if name == "|" and isinstance(left, Dict | dict) and isinstance(right, Dict | dict):
        return Dict(fields_of(left) | fields_of(right))
    if type(right) is int and right == 1 and name in ("*", "//") and is_data(left):
        return left
    return apply(name, left, right) if name in FUNCTIONS else UNKNOWN


def _like(model: Value, items: tuple[Value, ...]) -> Value:
    is_fixed = type(model) is tuple and not any(is_term(item, "spread") for item in items)
    return items if is_fixed else List(items)


def fields_of(mapping: Value) -> dict[object, Value]:
    if isinstance(mapping, Dict):
        return dict(mapping.fields)
    return dict(mapping) if isinstance(mapping, dict) else {UNKNOWN: UNKNOWN}


def truth(value: Value) -> Value:
    """Give True, False, or a term whose truth is that of the value."""
    if is_term(value, "if"):
        test, then, otherwise = value.args
        then, otherwise = (True if side is test else truth(side) for side in (then, otherwise))
        if value.args[2] is test:
            otherwise = False
        if type(then) is type(otherwise) is bool and then != otherwise:
            return test if then else negation(test)
        return choice(test, then, otherwise)
    if isinstance(value, Tensor) or value is OPAQUE or value is UNSET:
        return UNKNOWN
    if isinstance(value, List | Dict) or (isinstance(value, Instance) and NUMBERED in value.fields):
        return truth(length(value))
    return value if isinstance(value, Term) else bool(value)


def length(value: Value) -> Value:
    if isinstance(value, Instance):
        value = value.fields.get(NUMBERED, UNKNOWN)
    items = known_items(value)
    return apply("len", value) if items is None else len(items)


def is_same(left: Value, right: Value) -> Value:
    """Give `left is right`."""
    if is_term(left, "if"):
        return truth(on_leaves(lambda leaf: is_same(leaf, right), left))
    if not isinstance(right, CONSTANTS):
        return UNKNOWN if isinstance(left, Term) or isinstance(right, Term) else left is right
    if isinstance(left, Config) and left.base.op != "config":  # A part may be absent.
        return Term("is", left.base, right)
    if not isinstance(left, Term) or left.op in _NEVER_NONE:
        return left is right
    return UNKNOWN if left in (UNKNOWN, OPAQUE, UNSET) else Term("is", left, right)


def equal(left: Value, right: Value) -> Value:
    if is_term(left, "if") and not is_data(left):
        return on_leaves(lambda leaf: equal(leaf, right), left)
    return apply("==", left, right)


def contains(collection: Value, item: Value) -> Value:
    if isinstance(collection, Dict) and STATED in collection.fields:
        return Term("has", Term("stated"), item) if item not in collection.fields else UNKNOWN
    if isinstance(collection, Dict) and is_plain(item) and UNKNOWN not in collection.fields:
        return negation(is_unset(collection.fields.get(item, UNSET)))
    if isinstance(collection, Dict | dict):
        collection = known_items(collection) or UNKNOWN
    return apply("in", item, collection)


def is_unset(value: Value) -> Value:
    return truth(on_leaves(lambda leaf: leaf is UNSET, value))


def or_default(value: Value, default: Value) -> Value:
    return on_leaves(lambda leaf: default if leaf is UNSET else leaf, value)


def when_set(value: Value) -> Value:
    """Drop the ways on which a value was never assigned: code that reads it there fails."""
    if not is_term(value, "if"):
        return value
    test, then, otherwise = value.args
    then, otherwise = when_set(then), when_set(otherwise)
    if then is UNSET or otherwise is UNSET:
        return otherwise if then is UNSET else then
    return choice(test, then, otherwise)


def item(collection: Value, key: Value) -> Value:
    """Give `collection[key]`, or UNSET for a key that a dict lacks."""
    if is_term(collection, "if") and not is_data(collection):
        return on_leaves(lambda leaf: item(leaf, key), collection)
    if isinstance(collection, Tensor):
        return tensors.indexed(collection, key)
    if isinstance(collection, Instance):
        if issubclass(collection.cls, nn.ModuleDict):
            return collection.fields.get(key, OPAQUE) if is_plain(key) else OPAQUE
        collection = collection.fields.get(NUMBERED, OPAQUE)
    if isinstance(collection, Dict | Mapping):
        return _value_under(collection, key)
    return _item_at(collection, key)


def _item_at(sequence: Value, key: Value) -> Value:
    items = known_items(sequence)
    if isinstance(key, slice):
        bounds = key.start, key.stop, key.step
        if items is not None and is_plain(bounds):
            return sequence[key] if type(sequence) is str else _like(sequence, items[key])
        return apply("slice", sequence, *bounds) if is_data(sequence) else OPAQUE
    if items is not None and type(key) is int:
        return items[key] if -len(items) <= key < len(items) else UNKNOWN
    if is_term(sequence, "key") and sequence.args[1] == "per_layer_config":
        return Config(Term("layer", sequence.args[0], key), None)
    return apply("at", sequence, key) if is_data(frozen(sequence)) else OPAQUE


def _value_under(mapping: Dict | Mapping[Value, Value], key: Value) -> Value:
    if type(mapping) not in (Dict, dict):  # Such as transformers' lazy tables of all its classes.
        return OPAQUE
    fields = fields_of(mapping)
    if UNKNOWN in fields:
        return UNKNOWN if is_data(mapping) else OPAQUE
    if is_plain(key):
        return fields.get(key, UNSET)
    result = UNSET
    for own in reversed(fields):
        result = choice(truth(equal(key, own)), fields[own], result)
    return result
