"""What stands for Python's own functions and methods."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import PreTrainedConfig

from tools.architectures import configs, operators
from tools.architectures.operators import NUMBERED, STATED, apply, fields_of, or_default, truth
from tools.architectures.state import State
from tools.architectures.values import (
    OPAQUE,
    UNKNOWN,
    UNSET,
    Config,
    Dict,
    Instance,
    List,
    Native,
    Super,
    Tensor,
    Term,
    Value,
    Weight,
    choice,
    frozen,
    is_data,
    is_plain,
    is_term,
    items_of,
    known_items,
    negation,
    on_leaves,
)

if TYPE_CHECKING:
    from tools.architectures.objects import Objects

_ON_DATA = ("split", "startswith", "endswith", "lower", "replace", "count", "index", "strip")


def method(objects: Objects, owner: Value, name: str) -> Value:
    """Give an attribute of a collection, of a text, or of a term that may be a config."""
    if isinstance(owner, Dict | dict) and name in _OF_DICTS:
        return Native(partial(_OF_DICTS[name], objects, owner))
    if isinstance(owner, List) and name in _OF_LISTS:
        return Native(partial(_OF_LISTS[name], objects.state, owner))
    if owner is OPAQUE or owner is UNKNOWN:
        return owner
    if name in (*_ON_DATA, "get", "items", "keys", "values"):
        return Native(partial(apply, name, owner))
    if name == "copy":
        return Native(partial(_copy, objects, owner))
    is_method = hasattr(str, name) or hasattr(list, name) or hasattr(dict, name)
    return Term("key", owner, name) if isinstance(owner, Term) and not is_method else UNKNOWN


def _get(_: Objects, mapping: Value, key: Value, default: Value = None) -> Value:
    if isinstance(mapping, Dict) and STATED in mapping.fields:
        return configs.keyword(mapping, key, default)
    return or_default(operators.item(mapping, key), default)


def _pop(objects: Objects, mapping: Dict, key: Value, default: Value = UNKNOWN) -> Value:
    found = _get(objects, mapping, key, default)
    objects.set_item(mapping, key, configs.TAKEN if STATED in mapping.fields else UNSET)
    return found


def _set_default(objects: Objects, mapping: Dict, key: Value, default: Value = None) -> Value:
    objects.set_item(mapping, key, found := _get(objects, mapping, key, default))
    return found


def _update(objects: Objects, mapping: Dict, *other: Value, **more: Value) -> None:
    for key, value in fields_of(_dict(objects, *other, **more)).items():
        objects.set_item(mapping, key, value)


def _view(part: Callable[[Value, Value], Value], _: Objects, mapping: Value) -> Value:
    keys, fields = known_items(mapping), fields_of(mapping)
    if keys is None:
        return UNKNOWN if is_data(mapping) else OPAQUE
    return tuple(part(key, fields[key]) for key in keys)


_OF_DICTS: dict[str, Callable[..., Value]] = {
    "get": _get,
    "pop": _pop,
    "setdefault": _set_default,
    "update": _update,
    "copy": lambda _, mapping: Dict(fields_of(mapping)),
    "keys": partial(_view, lambda key, _: key),
    "values": partial(_view, lambda _, value: value),
    "items": partial(_view, lambda *pair: pair),
}


def _spoil(state: State, target: List, *_: Value) -> Value:
    unknown = UNKNOWN if is_data(target) else OPAQUE
    state.write(target, "items", (Term("spread", unknown),))
    return unknown


def set_at(state: State, target: Value, at: Value, value: Value) -> None:
    if not isinstance(target, List):
        return
    items = list(known_items(target) or ())
    if type(at) is int and -len(items) <= at < len(items):
        items[at] = value
        state.write(target, "items", tuple(items))
    elif is_data(target) and not isinstance(at, slice):
        state.write(target, "items", (Term("spread", apply("put", target, at, value)),))
    else:
        _spoil(state, target)


def _insert(state: State, target: List, at: Value, value: Value) -> None:
    if type(at) is int and at == 0:
        state.write(target, "items", (value, *target.items))
    else:
        _spoil(state, target)


_OF_LISTS: dict[str, Callable[..., Value]] = {
    "append": lambda state, target, item: state.append(target, (item,)),
    "extend": lambda state, target, more: state.append(target, items_of(more)),
    "insert": _insert,
    **dict.fromkeys(("pop", "remove", "sort", "reverse", "add", "discard", "update"), _spoil),
}


def _dict(_: Objects, source: Value = (), **more: Value) -> Value:
    if isinstance(source, Dict | dict):
        return Dict(fields_of(source) | more)
    pairs = known_items(source)
    if pairs is None or not all(type(own) is tuple and is_plain(own[0]) for own in pairs):
        if is_data(source):
            return UNKNOWN if more else apply("mapping", source)
        return Dict({UNKNOWN: frozen(source)})
    return Dict(dict(pairs) | more)


def _iterable(_: Objects, value: Value) -> Value:
    return value.fields.get(NUMBERED, OPAQUE) if isinstance(value, Instance) else value


def _list(objects: Objects, source: Value = ()) -> Value:
    return List(items_of(_iterable(objects, source)))


def _tuple(objects: Objects, source: Value = ()) -> Value:
    items = known_items(source)
    return _list(objects, source) if items is None else items


def _rearranged(name: str, real: Callable[..., Value]) -> Callable[..., Value]:
    """Stand for a function that only moves the items of its arguments."""

    def run(objects: Objects, *sources: Value, **_: Value) -> Value:
        sources = tuple(_iterable(objects, source) for source in sources)
        known = [known_items(source) for source in sources]
        if None not in known:
            return tuple(real(*known))
        return apply(name, *sources) if is_data(tuple(map(frozen, sources))) else OPAQUE

    return run


def _enumerate(objects: Objects, source: Value, start: Value = 0) -> Value:
    source = _iterable(objects, source)
    positions = apply("range", start, apply("+", start, operators.length(source)))
    return _rearranged("zip", zip)(objects, positions, source)


def _function(name: str) -> Callable[..., Value]:
    return lambda _, *args: apply(name, *args)


def _instance_of(objects: Objects, value: Value, wanted: Value) -> Value:
    if is_term(value, "if"):
        return truth(on_leaves(lambda leaf: _instance_of(objects, leaf, wanted), value))
    if not is_plain(wanted) or value in (UNKNOWN, OPAQUE):
        return UNKNOWN
    if isinstance(value, Term):
        return _is_kind(value, wanted)
    if isinstance(value, Instance | Config):
        return issubclass(value.cls or PreTrainedConfig, wanted)
    classes = {List: list, Dict: dict, Tensor: torch.Tensor, Weight: nn.Parameter}
    return issubclass(classes.get(type(value), type(value)), wanted)


def _is_kind(value: Term, wanted: Value) -> Value:
    real = {"int": int, "bool": bool, "float": float, "str": str, "list": list, "dict": dict}
    kinds = tuple(name for name, cls in real.items() if issubclass(cls, wanted))
    if issubclass(tuple, wanted) and "list" not in kinds:  # A default may be one, and a file's not.
        return choice(apply("kind in", value, ("list",)), UNKNOWN, apply("kind in", value, kinds))
    return apply("kind in", value, kinds) if kinds else UNKNOWN


def _get_attribute(objects: Objects, owner: Value, name: Value, default: Value = UNKNOWN) -> Value:
    if is_term(name, "if"):
        return objects.state.on_each(name, lambda own: _get_attribute(objects, owner, own, default))
    if not is_plain(name):
        return OPAQUE if isinstance(owner, Instance) else UNKNOWN

    def completed(found: Value) -> Value:
        is_setting = isinstance(owner, Config | Term) and is_term(found, "key")
        if is_setting and found.args[1:] == (name,) and default is not UNKNOWN:
            return choice(Term("has", *found.args), found, default)
        return default if found is UNSET else found

    return on_leaves(completed, objects.attribute(owner, name))


def _has_attribute(objects: Objects, owner: Value, name: Value) -> Value:
    if isinstance(owner, Config) and is_plain(name) and name in owner.parts:
        return True
    found = _get_attribute(objects, owner, name, UNSET)
    return UNKNOWN if found in (UNKNOWN, OPAQUE) else negation(operators.is_unset(found))


def _copy(objects: Objects, value: Value) -> Value:
    """Copy in depth. For what the generator asks, a shallow copy is the same."""
    if isinstance(value, Term) and not is_data(value):
        return Term(value.op, *_copy(objects, value.args))
    if isinstance(value, Weight):
        return dataclasses.replace(value, depth=objects.state.depth + value.depth)
    if type(value) is tuple:
        return tuple(_copy(objects, item) for item in value)
    if isinstance(value, Config):
        return configs.copied(value)
    if isinstance(value, List):
        return List(_copy(objects, value.items))
    if isinstance(value, Instance | Dict):
        twin = Instance(value.cls) if isinstance(value, Instance) else Dict()
        twin.fields |= {key: _copy(objects, own) for key, own in value.fields.items()}
        return twin
    return value


def _partial(objects: Objects, function: Value, *first: Value, **given: Value) -> Native:
    return Native(lambda *args, **more: objects.call(function, [*first, *args], given | more))


FUNCTIONS: dict[Value, Callable[..., Value]] = {
    **{
        real: _function(real.__name__)
        for real in (abs, all, any, float, int, max, min, range, round, sorted, sum, str)
    },
    **{real: _function(real.__name__) for real in (math.ceil, math.floor, math.prod, math.sqrt)},
    math.log2: _function("log2"),
    set: lambda _, source=(): apply("set", source) if source != () else List(),
    pow: _function("**"),
    bool: lambda _, value=False: choice(truth(value), True, False),
    len: lambda _, value: operators.length(value),
    iter: _iterable,
    list: _list,
    tuple: _tuple,
    dict: _dict,
    OrderedDict: _dict,
    zip: _rearranged("zip", zip),
    reversed: _rearranged("reversed", reversed),
    enumerate: _enumerate,
    itertools.repeat: lambda _, item, count: operators.arithmetic("*", (item,), count),
    isinstance: _instance_of,
    type: lambda _, value: getattr(value, "cls", None) or UNKNOWN,
    super: lambda _, after, receiver: Super(after, receiver),
    getattr: _get_attribute,
    hasattr: _has_attribute,
    setattr: lambda objects, *args: objects.set_attribute(*args),
    delattr: lambda objects, *args: objects.set_attribute(*args, UNSET),
    copy.copy: _copy,
    copy.deepcopy: _copy,
    partial: _partial,
}
