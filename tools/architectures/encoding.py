"""Terms and modules as the table has them. reshard/_architectures explains each form."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from tools.architectures.layers import layer_of
from tools.architectures.modules import CHOICE, DTYPE, Activation, AnyModel
from tools.architectures.operators import IN_DOUBT, NAMED, NUMBERED
from tools.architectures.values import (
    CONSTANTS,
    OPAQUE,
    UNSET,
    Instance,
    List,
    Term,
    Value,
    Weight,
    frozen,
    is_term,
    items_of,
    leaves,
)

Json = Any
UNKNOWN_JSON, OPEN = ["unknown"], ["open"]
_SINUSOIDS = ("MarianSinusoidalPositionalEmbedding",)
"""The classes whose weight holds the sines of each position, and then its cosines."""
_LONGEST_TERM = 1500
"""In characters. Conditions within conditions can double a term's text again and again."""


class _TooLong(Exception):
    pass


class Terms:
    """Encodes terms that read one config, within some loops."""

    def __init__(self, config: Value, loops: tuple[Term, ...] = ()) -> None:
        self.config, self.loops = config, loops

    def within(self, variable: Term) -> "Terms":
        return Terms(self.config, (*self.loops, variable))

    def __call__(self, value: Value) -> Json:
        try:
            encoded = self._encode(frozen(value), iter(range(_LONGEST_TERM)))
        except _TooLong:
            return UNKNOWN_JSON
        return encoded

    def _encode(self, value: Value, budget: Iterator[int]) -> Json:
        if next(budget, None) is None:
            raise _TooLong
        if value is self.config:
            return ["config"]
        if isinstance(value, str):
            return ["'", value]
        if isinstance(value, CONSTANTS):
            return value if value is None or math.isfinite(value) else UNKNOWN_JSON
        if not isinstance(value, Term) or value.op in ("opaque", "taken", "config"):
            return UNKNOWN_JSON
        match value.op, *value.args:
            case "item", _:
                return ["item", self.loops.index(value)] if value in self.loops else UNKNOWN_JSON
            case "key", config, name if config is self.config:
                return name
            case "key" | "has", config, name:
                return [value.op, self._encode(config, budget), name]
            case "fold", variable, held, rounds, start, step:
                inner = self.within(variable).within(held)._encode(step, budget)
                return ["fold", self._encode(rounds, budget), self._encode(start, budget), inner]
            case "for", variable, rounds, each:
                inner = self.within(variable)._encode(each, budget)
                return ["for", self._encode(rounds, budget), inner]
        args = [self._encode(frozen(arg), budget) for arg in value.args]
        return args[1] if value.op == "if" and _are_same(*args[1:]) else [value.op, *args]


def _are_same(one: Json, other: Json) -> bool:
    return json.dumps(one) == json.dumps(other)  # For Python, 1 equals true.


class Modules:
    """Encodes the modules of one model. What has no weights becomes None."""

    def __init__(
        self,
        root: Instance,
        declared: Callable[[Instance, Terms], Json],
        standalone: Callable[[type], Json],
    ) -> None:
        self._root, self._declared, self._standalone = root, declared, standalone
        self._uses: Counter[Weight] = Counter()
        self._around: list[Instance] = []
        self._shared: list[Weight] = []

    def encode(self, terms: Terms) -> Json:
        self._node(self._root, terms)
        self._shared = [weight for weight, uses in self._uses.items() if uses > 1]
        return self._node(self._root, terms)

    def _node(self, value: Value, terms: Terms) -> Json:
        if is_term(value, "if"):
            return self._either(value, terms, self._node)
        if isinstance(value, Weight):
            return self._weight(value, terms)
        if not isinstance(value, Instance) or value in self._around:
            return OPEN if value is OPAQUE else None
        if value.cls is Activation:
            return ["activation", terms(value.fields[CHOICE])]
        self._around.append(value)
        try:
            node = self._model(value, terms)
            node = ["if", UNKNOWN_JSON, node, None] if node and IN_DOUBT in value.fields else node
            return ["fp32", node] if node and DTYPE in value.fields else node
        finally:
            self._around.pop()

    def _either(self, value: Term, terms: Terms, encode: Callable[[Value, Terms], Json]) -> Json:
        """Encode a choice. A weight that both ways have is still used once."""
        test, before, ways, uses = value.args[0], self._uses, [], Counter[Weight]()
        for way in value.args[1:]:
            self._uses = Counter()
            ways.append(encode(way, terms))
            uses |= self._uses
        self._uses = before + uses
        return ways[0] if _are_same(*ways) else ["if", terms(test), *ways]

    def _weight(self, weight: Weight, terms: Terms) -> Json:
        if weight.is_saved is False:
            return None
        self._uses[weight] += 1 if weight.depth >= len(terms.loops) else 2
        node = ["buffer" if weight.is_buffer else "parameter", None]
        if weight.shape is not None:
            node[1] = [terms(length) for length in weight.shape]
        facts: dict[str, Json] = {}
        if weight.dtype is torch.float32:
            facts["fp32"] = True
        if weight.is_buffer and weight.is_zero:
            facts["values"] = "zeros"
        elif self._around[-1].cls.__name__ in _SINUSOIDS:
            facts["values"] = "sinusoids"
        if len(weight.shape or ()) > 1 and (layer := layer_of(self._around)):
            facts["layer"] = layer
        if weight in self._shared:
            facts["shared"] = [self._shared.index(weight), weight.depth]
        node += [facts] if facts else []
        return node if weight.is_saved is True else ["if", terms(weight.is_saved), node, None]

    def _model(self, module: Instance, terms: Terms) -> Json:
        """Encode a module, as a reference to another entry if it is that."""
        if issubclass(module.cls, AnyModel):
            auto, config = module.fields[CHOICE]
            names = (
                name
                for name in module.fields
                if name not in (CHOICE, "config", DTYPE, IN_DOUBT, NAMED)
            )
            changes = {name: self._change(module.fields[name], terms) for name in names}
            return ["auto", auto, terms(config), *([changes] if changes else [])]
        node = self._children(module, terms)
        if not issubclass(module.cls, PreTrainedModel):
            return node or None
        config = frozen(module.fields.get("config", OPAQUE))
        if module is not self._root and '"shared"' not in json.dumps(node):
            alone = Modules(module, self._declared, self._standalone)
            if _are_same(alone._node(module, Terms(config)), self._standalone(module.cls)):
                return ["model", module.cls.__name__, terms(config)]
        return {".": self._declared(module, terms), **node}

    def _change(self, value: Value, terms: Terms) -> Json:
        if is_term(value, "if"):
            return self._either(value, terms, self._change)
        return ["keep"] if value is UNSET else self._node(value, terms)

    def _children(self, module: Instance, terms: Terms) -> dict[str, Json]:
        found = {}
        for name in sorted(module.fields, key=lambda name: _rank(name, module.fields[name])):
            value = module.fields[name]
            if name in (NUMBERED, NAMED):
                node = self._sequence(value, terms, self._node if name == NUMBERED else self._pair)
                node = node if _has_weights(node) else None
            else:
                node = self._node(value, terms)
            if node is not None:
                found[name] = node
        return found

    def _pair(self, value: Value, terms: Terms) -> Json:
        if is_term(value, "list") or type(value) is tuple:
            name, module = items_of(value)
            node = self._node(module, terms)
            return node and ["named", terms(name), node]
        return OPEN

    def _sequence(self, value: Value, terms: Terms, item: Callable[[Value, Terms], Json]) -> Json:
        def sequence(inner: Value, own: Terms) -> Json:
            return self._sequence(inner, own, item)

        if is_term(value, "if"):
            return self._either(value, terms, sequence)
        if is_term(value, "for"):
            variable, rounds, each = value.args
            return ["for", terms(rounds), sequence(each, terms.within(variable))]
        if value is None:
            return ["list"]
        if not isinstance(value, List) and not is_term(value, "list"):
            return OPEN
        items = [
            ["spread", sequence(own.args[0], terms)] if is_term(own, "spread") else item(own, terms)
            for own in items_of(value)
        ]
        is_one = len(items) == 1 and isinstance(items[0], list) and items[0][0] == "spread"
        return items[0][1] if is_one else ["list", *items]


def _rank(name: str, value: Value) -> int:
    """Sort as a state dict does: a module's parameters, its buffers, and then its children."""
    weights = [leaf for leaf in leaves(value) if isinstance(leaf, Weight)]
    if name == NUMBERED:
        return 3
    return 2 if not weights else int(weights[0].is_buffer)


def _has_weights(sequence: Json) -> bool:
    match sequence:
        case ["list", *items]:
            return any(map(_has_weights, items))
        case ["spread" | "for", *_, inner]:
            return _has_weights(inner)
        case ["if", _, *ways]:
            return any(map(_has_weights, ways))
    return sequence is not None
